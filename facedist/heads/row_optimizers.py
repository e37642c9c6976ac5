"""Optimizers for class centres. They follow torch's formulas, but each row moves only when it is sampled."""

from dataclasses import dataclass

import torch
from torch import Tensor

_EPSILON = 1e-8


@dataclass(frozen=True)
class RowSGD:
    weight_decay: float
    momentum: float

    def new_state(self, rows: Tensor) -> dict[str, Tensor]:
        return {"momentum": torch.zeros_like(rows)} if self.momentum else {}

    def step(self, rows: Tensor, state: dict[str, Tensor], gradient: Tensor, lr: Tensor) -> None:
        """Change `rows` and `state` in place. `gradient` is used up."""
        direction = gradient.add_(rows, alpha=self.weight_decay)
        if self.momentum:
            direction = state["momentum"].mul_(self.momentum).add_(direction)
        rows.addcmul_(direction, -lr)


@dataclass(frozen=True)
class RowAdamW:
    weight_decay: float
    beta1: float
    beta2: float

    def new_state(self, rows: Tensor) -> dict[str, Tensor]:
        # Bias correction counts each row's own updates: a rarely sampled row is young however old the run is.
        steps = torch.zeros(len(rows), 1, dtype=torch.int32, device=rows.device)
        return {"exp_avg": torch.zeros_like(rows), "exp_avg_sq": torch.zeros_like(rows), "steps": steps}

    def step(self, rows: Tensor, state: dict[str, Tensor], gradient: Tensor, lr: Tensor) -> None:
        """Change `rows` and `state` in place."""
        steps = state["steps"].add_(1).double()  # 1 - beta2 ** steps loses digits in fp32
        mean = state["exp_avg"].lerp_(gradient, 1 - self.beta1)
        square = state["exp_avg_sq"].mul_(self.beta2).addcmul_(gradient, gradient, value=1 - self.beta2)
        deviation = (square / (1 - self.beta2**steps).float()).sqrt_().add_(_EPSILON)
        rows.mul_(1 - lr * self.weight_decay).addcdiv_(mean * (-lr / (1 - self.beta1**steps).float()), deviation)


RowOptimizer = RowSGD | RowAdamW
