"""An embedder from settings and weights that anyone may have written."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from facedist.backbones.embedder import Embedder
from facedist.config.schema import Model
from facedist.errors import CheckpointError, ConfigError

# By these, timm and open_clip read or download first weights. None of them shapes the network.
_WEIGHT_SOURCES = {"checkpoint_path", "cache_dir", "pretrained_cfg", "pretrained_cfg_overlay", "timm_model_pretrained"}
RANDOM_FILLS = {"normal_", "uniform_", "trunc_normal_", "kaiming_normal_", "kaiming_uniform_"}


def architecture_args(args: Mapping[str, Any], source: str | Path) -> dict[str, Any]:
    """`args` without any that would make a library read a file or the network."""
    kept = {key: value for key, value in args.items() if key not in _WEIGHT_SOURCES}
    for key, value in kept.items():
        # As in timm_model_name, which would take `local-dir:PATH` or `hf-hub:REPO`.
        if isinstance(value, dict) or re.search(r"[:/\\]", str(value)):
            raise CheckpointError(f"{source} is refused: its argument {key!r} points outside the model.")
    return kept


def architecture(settings: Model, source: str | Path) -> Model:
    return settings.without_weights().model_copy(update={"args": architecture_args(settings.args, source)})


def build_embedder(settings: Model, weights: dict[str, Tensor], source: Path) -> Embedder:
    """Nothing is read or downloaded."""
    settings = architecture(settings, source)
    try:
        with _Unfilled():
            embedder = Embedder(settings)
    except ConfigError as error:
        raise CheckpointError(f"the network of {source} cannot be built: {error}") from None
    embedder.load_weights(weights, source)
    return embedder.eval()


class _Unfilled(TorchFunctionMode):
    """Weights start as zeros: drawing them takes longer than loading those that replace them."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in RANDOM_FILLS:
            tensor = args[0] if args else kwargs["tensor"]
            tensor.detach().zero_()
            return tensor
        return function(*args, **(kwargs or {}))
