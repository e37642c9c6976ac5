"""What every backbone family provides."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import Field, ValidationError
from torch import nn

from facedist.config.schema import Model
from facedist.config.section import Section
from facedist.errors import ConfigError
from facedist.locations import local_path
from facedist.paths import is_file

Width = Annotated[int, Field(ge=1, le=8192)]
Rate = Annotated[float, Field(ge=0, lt=1)]


class Backbone(nn.Module):
    """`forward` maps normalised RGB, [n, 3, input_size, input_size], to features, [n, any width]."""

    network: nn.Module
    native_size: int  # the side that the network was designed for
    input_size: int
    mean: Sequence[float]  # of RGB in 0..1, as its weights expect
    std: Sequence[float]

    def recompute_activations(self) -> None:
        """Keep only each block's input for the backward pass."""
        network: Any = self.network
        with blaming("engine.recompute_activations: this backbone cannot", "Lower micro_batch_size instead."):
            network.set_grad_checkpointing()


def with_args[Design: Section](design: Design, settings: Model) -> Design:
    """`design` as `model.args` changes it."""
    name, defaults = settings.backbone, design.model_dump()
    if unknown := [key for key in settings.args if key not in defaults]:
        raise ConfigError(f"model.args: {name} has no {unknown[0]!r}. It takes {', '.join(defaults)}.")
    try:
        return design.model_validate(defaults | settings.args)
    except ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0])
        raise ConfigError(
            f"model.args.{key} is {settings.args[key]!r}. {problem['msg']}; {name}'s own is {defaults[key]}."
        ) from None


def weights_file(key: str, pretrained: str, otherwise: str) -> str:
    """`pretrained`, the value of `key`, as the path of a file; `otherwise` ends the message if there is none."""
    if not is_file(path := local_path(pretrained)):
        raise ConfigError(f"{key} is {pretrained!r}, which is not a file. {otherwise}")
    return str(path)


@contextmanager
def blaming(problem: str, way_out: str) -> Iterator[None]:
    """Report whatever timm, open_clip or the model hub raise in the block as a wrong setting."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        raise ConfigError(f"{problem} ({cause}). {way_out}") from error


def no_weights(key: str) -> str:
    return f"Check the network, set {key} to a file of weights for this model, or to false for fresh ones."
