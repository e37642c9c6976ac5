"""What each named backbone costs, by building it."""

import torch
from torch.overrides import TorchFunctionMode

from facedist.backbones.embedder import Embedder
from facedist.config.schema import Model
from facedist.inference.building import RANDOM_FILLS
from facedist.inference.torch_network import TorchNetwork

_KEEP_SHAPE = {"batch_norm", "layer_norm", "gelu", "relu", "prelu", "softmax"}
_FILLS = RANDOM_FILLS | {"erfinv_", "clamp_"}  # with the steps of timm's truncated normal


def measure(name):
    """Its row of `facedist models --json`, from shapes alone: no weight is allocated."""
    settings = Model(backbone=name)
    with _SkippingUncounted():
        with torch.device("meta"):
            embedder = Embedder(settings)
        size = embedder.preprocess.size
        network = TorchNetwork(embedder, size, settings.embedding_size)
        gflops = network.gflops()
    own = sum(map(torch.numel, embedder.backbone.parameters()))
    counts = {"parameters": network.parameters(), "backbone_parameters": own, "gflops": round(gflops, 3)}
    return {"name": name, **counts, "input_size": size}


class _SkippingUncounted(TorchFunctionMode):
    """The meta device runs these in Python, slowly, and they count as no operations."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in _KEEP_SHAPE | _FILLS or (
            name in ("add", "add_") and args[0].shape == getattr(args[1], "shape", None)
        ):
            return args[0] if args else kwargs["tensor"]
        return function(*args[: 2 if name == "linear" else None], **kwargs)  # without its bias
