"""The loss of the attribute heads."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from facedist.checkpoint.state import State
from facedist.config.schema import Config
from facedist.data.attributes import AttributeTable, Codes
from facedist.distributed import World
from facedist.heads.attributes import AttributeHeads, draw_task
from facedist.seeding import derive_seed
from facedist.shards.record import UNLABELLED
from facedist.training.objective import Objective


class Multitask(Objective):
    """Every head runs in every step. A task that is not drawn, or has no label in the global batch, has weight 0.

    Every rank has all labels from the shards' index, so it knows a task's count of them without asking the others.
    """

    def __init__(self, config: Config, table: AttributeTable, width: int, world: World) -> None:
        settings, self._seed, self._rank = config.attributes, config.seed, world.rank
        self._roulette, self._task_weights = settings.mode == "roulette", np.array(list(table.tasks.values()))
        torch.manual_seed(derive_seed(config.seed, "attributes"))
        self._heads = heads = AttributeHeads({name: table.values[name] for name in table.tasks}, width, world.device)
        figures = [f"{figure}/{name}" for figure in ("attribute_loss", "accuracy") for name in table.tasks]
        weights = {"weight": heads.weight, "bias": heads.bias}
        super().__init__("attributes", settings.share, settings.lr, weights, figures)

    def begin_step(self, codes: Codes, intact: NDArray[np.bool_], step: int) -> None:
        labels, shares = codes[..., : len(self._task_weights)], self._task_weights / self._task_weights.sum()
        if self._roulette:
            shares = np.eye(len(shares))[draw_task(shares.tolist(), self._seed, step)]
        counts = (labels >= 0).sum((0, 1, 2))
        self._learning = (shares > 0) & (counts > 0)
        self._per_label = self._send((shares / counts.clip(min=1)).astype(np.float32))
        self._labels = self._send(np.where(intact[..., None], labels[:, self._rank], UNLABELLED).astype(np.int64))
        self._sums = torch.zeros(2, len(shares), device=self._device)

    def own_part(self, features: Tensor, micro_step: int) -> Tensor:
        losses, right = self._heads.score(features, self._labels[micro_step])
        self._sums += torch.stack([losses.detach(), right])
        return losses @ self._per_label

    def tally(self) -> Tensor:
        loss, seen = (self._sums[0] @ self._per_label)[None], (self._labels >= 0).sum((0, 1))
        steps = torch.full_like(loss, self._rank == 0 and bool(self._learning.any()))
        return torch.stack([torch.cat([loss, self._sums.flatten()]), torch.cat([steps, seen, seen])])

    def end_step(self, factor: float) -> None:
        learning = np.repeat(self._learning, [len(rows) for rows in self._heads.rows.values()])
        self._update(factor, self._send(np.flatnonzero(learning)))

    def state(self) -> State:
        return super().state() | self._heads.state()
