"""A linear layer and a softmax for each attribute. With two values, that is binary cross-entropy."""

import json
from bisect import bisect
from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from facedist.checkpoint.state import Piece, State
from facedist.seeding import derive_seed

_INITIAL_LOGIT = 0.01


def draw_task(weights: Sequence[float], seed: int, step: int) -> int:
    """The weighted roulette."""
    point = derive_seed(seed, "roulette", step) / 2**63 * sum(weights)
    return bisect(list(accumulate(weights[:-1])), point)


class AttributeHeads:
    """All heads as one matrix, with a row for each value of each task. They start near zero, so that a pretrained
    backbone gets little gradient from a random layer.
    """

    def __init__(self, values: Mapping[str, Sequence[object]], width: int, device: torch.device) -> None:
        self._values, self.rows, end = values, dict[str, range](), 0
        for name, own in values.items():
            self.rows[name] = range(end, end := end + len(own))
        self.weight = (torch.randn(end, width) * _INITIAL_LOGIT / width**0.5).to(device).requires_grad_()
        self.bias = torch.zeros(end, 1, device=device, requires_grad=True)
        most = max(map(len, values.values()))
        places = [[*rows, *[end] * (most - len(rows))] for rows in self.rows.values()]
        self._places = torch.tensor(places, device=device)

    def score(self, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """For `labels`, [n, tasks], negative where missing: each task's summed loss, and its count of right answers."""
        logits = F.pad(F.linear(features, self.weight, self.bias[:, 0]), (0, 1), value=-torch.inf)
        logits = logits.gather(1, self._places.flatten().expand(len(logits), -1)).unflatten(1, self._places.shape)
        losses = -logits.log_softmax(2).gather(2, labels.clamp(min=0)[..., None])[..., 0]
        return (losses * (labels >= 0)).sum(0), (logits.argmax(2) == labels).sum(0)

    def state(self) -> State:
        """Each head by its name, with the names of its values as the bytes of a JSON list."""
        state: State = {}
        for name, rows in self.rows.items():
            own = {
                "weight": self.weight.detach()[rows.start : rows.stop],
                "bias": self.bias.detach()[rows.start : rows.stop, 0],
                "values": torch.tensor(list(json.dumps(self._values[name]).encode()), dtype=torch.uint8),
            }
            state |= {f"attributes/{name}/{part}": Piece(tensor, shared=True) for part, tensor in own.items()}
        return state
