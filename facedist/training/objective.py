"""What the losses beside the margin loss have in common."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from facedist.checkpoint.state import Piece, State
from facedist.data.attributes import Codes
from facedist.heads.row_optimizers import RowAdamW

_ADAM = RowAdamW(weight_decay=0, beta1=0.9, beta2=0.999)
_PLAIN_WIDTH = 512


class Objective(ABC):
    """A loss on the backbone's features, with a few `weights` of its own: matrices that every rank holds whole.

    They stay outside ZeRO, which steps an unused weight with a zero gradient, so that momentum would go on moving it.
    """

    def __init__(self, name: str, share: float, lr: float, weights: dict[str, Tensor], figures: list[str]) -> None:
        self.share, self.weights, self.figures = share, weights, [f"loss_{name}", *figures]
        self._name, self._lr, self._device = name, lr, next(iter(weights.values())).device
        self._moments = {key: _ADAM.new_state(weight.detach()) for key, weight in weights.items()}

    @abstractmethod
    def begin_step(self, codes: Codes, intact: NDArray[np.bool_], step: int) -> None:
        """`codes` are everyone's, [passes, ranks, n, columns]. `intact` is this rank's, [passes, n]."""

    @abstractmethod
    def own_part(self, features: Tensor, micro_step: int) -> Tensor:
        """A number whose gradients, summed over all ranks and passes, are the loss's."""

    @abstractmethod
    def tally(self) -> Tensor:
        """This rank's part of the sum and of the count of each of `figures` in this step: [2, figures]."""

    @abstractmethod
    def end_step(self, factor: float) -> None:
        """Apply the `weights`' gradients, at `factor` times the rate."""

    def state(self) -> State:
        return {
            f"heads/{kind}/{self._name}.{key}": Piece(tensor, shared=True)
            for key, moments in self._moments.items()
            for kind, tensor in moments.items()
        }

    def _update(self, factor: float, rows: Tensor | slice = slice(None)) -> None:
        """Adam on `rows`. The others, and their moments, stay as they are."""
        for key, weight in self.weights.items():
            assert weight.grad is not None
            # Adam moves every input's weight by the rate, so a logit moves in proportion to the number of inputs.
            lr = torch.full((), factor * self._lr * min(1, _PLAIN_WIDTH / weight.shape[1]), device=self._device)
            whole = {"weight": weight.detach(), **self._moments[key]}
            chosen = {kind: tensor[rows] for kind, tensor in whole.items()}
            _ADAM.step(chosen["weight"], chosen, weight.grad[rows], lr)
            for kind, tensor in whole.items():
                tensor[rows] = chosen[kind]

    def _send(self, values: NDArray[np.generic] | Tensor) -> Tensor:
        """To the device, without waiting for it."""
        tensor = torch.as_tensor(values)
        return tensor.pin_memory().to(self._device, non_blocking=True) if self._device.type == "cuda" else tensor
