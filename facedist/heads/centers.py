"""One rank's class centres: which take part in a step, and how those are updated."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from facedist.compiling import compile_if
from facedist.heads.row_optimizers import RowOptimizer
from facedist.seeding import derive_seed

_INITIAL_STD = 0.01
_CLASSES_PER_DRAW = 1024
# A CPU's block stays in its cache from one operation to the next. A GPU's only has to bound the temporaries.
_BLOCK_ROWS = {"cpu": 4096, "cuda": 1 << 18}
_ALIGNMENT = 8  # a GPU's fast matrix kernels need rows of logits that start at a multiple of 16 bytes
_UPDATE_OPTIONS: dict[str, dict[str, int]] = {
    "cpu": {"max_fusion_size": 2},  # the C++ back end raises a KeyError when it fuses all of SGD's update in place
    "cuda": {"triton.autotune_pointwise": False},  # to time a kernel, it would first copy all the centres to the host
}


def class_range(num_classes: int, rank: int, world_size: int) -> range:
    """The classes whose centres live on `rank`. Sizes differ by at most one."""
    return range(num_classes * rank // world_size, num_classes * (rank + 1) // world_size)


def initial_centers(classes: range, size: int, seed: int, device: torch.device) -> Tensor:
    """Random centres, [len(classes), size]. A class starts from the same one whichever rank holds it."""
    centers = torch.empty(len(classes), size, device=device)
    for start in range(classes.start - classes.start % _CLASSES_PER_DRAW, classes.stop, _CLASSES_PER_DRAW):
        generator = torch.Generator().manual_seed(derive_seed(seed, "centers", start))
        block = torch.randn(_CLASSES_PER_DRAW, size, generator=generator).mul_(_INITIAL_STD)
        first, end = max(start, classes.start), min(start + _CLASSES_PER_DRAW, classes.stop)
        centers[first - classes.start : end - classes.start] = block[first - start : end - start]
    return centers


@dataclass
class Block:
    """A stretch of the centres that a step uses."""

    places: range  # among those centres
    unit: Tensor  # of length 1, in the products' dtype: [len(places) and a few rows of padding, size]
    inverse_lengths: Tensor  # [len(places), 1]
    gradient: Tensor | None = None  # for `unit`, from the samples of other classes

    def collect(self, gradient: Tensor) -> None:
        self.gradient = gradient if self.gradient is None else self.gradient.float().add_(gradient)


@dataclass
class Selection:
    """The centres that one optimizer step uses on this rank."""

    rows: Tensor | None  # their places among this rank's centres, ascending; None for all of them
    columns: Tensor  # for each label, its centre's place among them, or -1 if another rank holds it
    targets: Tensor  # for each label, that centre at length 1, or zeros: an fp32 leaf, [*labels.shape, size]
    blocks: list[Block]


class Centers:
    """The centres of `classes` with their optimizer. No shape depends on the labels, so nothing waits for the host.

    `dtype` is that of the head's three large matrix products; all else is fp32.
    """

    def __init__(
        self,
        classes: range,
        size: int,
        optimizer: RowOptimizer,
        *,
        num_sampled: int,
        seed: int,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        compiled: bool = False,
        block_rows: int | None = None,
    ) -> None:
        self.classes, self.num_sampled = classes, num_sampled
        self.weight = initial_centers(classes, size, seed, device)
        self.state = optimizer.new_state(self.weight)
        self._optimizer, self._seed, self._dtype = optimizer, seed, dtype
        self._generator = torch.Generator(device)
        block_rows = block_rows or _BLOCK_ROWS[device.type]
        self._places = [range(num_sampled)[start : start + block_rows] for start in range(0, num_sampled, block_rows)]
        self._find_targets = compile_if(compiled, _find_targets)
        self._unit_rows = compile_if(compiled, _unit_rows)
        self._sum_by_class = compile_if(compiled, _sum_by_class)
        self._update_rows = compile_if(compiled, _update_rows, **_UPDATE_OPTIONS[device.type])

    def select(self, labels: Tensor, step: int) -> Selection:
        """Every centre that `labels`, the whole global batch's, name here, and random others up to `num_sampled`."""
        count, rows = len(self.classes), None
        columns, targets = self._find_targets(self.weight, labels - self.classes.start)
        if self.num_sampled < count:
            self._generator.manual_seed(derive_seed(self._seed, "negatives", step, self.classes.start))
            # Integers, because ties among fp32 draws would favour some of millions of classes.
            priority = torch.randint(
                2**31 - 1, (count + 1,), generator=self._generator, device=labels.device, dtype=torch.int32
            )
            priority.index_fill_(0, columns.flatten() % (count + 1), 2**31 - 1)  # -1 is the spare slot
            rows = priority[:count].topk(self.num_sampled, sorted=False).indices.sort().values
            columns = torch.where(columns < 0, -1, torch.searchsorted(rows, columns))
        blocks = []
        for places in self._places:
            own, weight, _ = self._storage(rows, places)
            blocks.append(Block(places, *self._unit_rows(weight, own, self._dtype)))
        return Selection(rows, columns, targets.requires_grad_(), blocks)

    def update(self, selection: Selection, lr: float) -> None:
        """Apply the gradient that `selection` has collected. Rows outside it keep their values and their state."""
        assert selection.targets.grad is not None
        slots, sums = self._sum_by_class(selection.targets.grad, selection.columns, self.num_sampled)
        rate = torch.full((), lr, device=sums.device)  # a tensor, so that a new rate does not recompile
        for block in selection.blocks:
            assert block.gradient is not None
            own_slots = slots[block.places.start : block.places.stop]
            storage = self._storage(selection.rows, block.places)
            self._update_rows(self._optimizer, *storage, block.inverse_lengths, block.gradient, own_slots, sums, rate)

    def _storage(self, rows: Tensor | None, places: range) -> tuple[Tensor | None, Tensor, dict[str, Tensor]]:
        """Where a block's centres and state lie: at some rows of the whole tensors, or as slices of them."""
        part = slice(places.start, places.stop)
        if rows is None:
            return None, self.weight[part], {name: tensor[part] for name, tensor in self.state.items()}
        return rows[part], self.weight, self.state


def sampled_count(num_local: int, sample_rate: float, global_batch_size: int) -> int:
    """How many of a rank's centres a step uses: at least enough for a batch whose classes all live there."""
    return min(num_local, max(math.ceil(sample_rate * num_local), global_batch_size))


def _take(tensor: Tensor, rows: Tensor | None) -> Tensor:
    return tensor if rows is None else tensor.index_select(0, rows)


def _inverse_lengths(centers: Tensor) -> Tensor:
    return centers.norm(dim=-1, keepdim=True).clamp(min=1e-12).reciprocal()


def _find_targets(weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    owned = (labels >= 0) & (labels < len(weight))
    centers = weight[labels * owned]
    return torch.where(owned, labels, -1), centers * (_inverse_lengths(centers) * owned[..., None])


def _unit_rows(weight: Tensor, rows: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    centers = _take(weight, rows)
    inverse_lengths = _inverse_lengths(centers)
    unit = (centers * inverse_lengths).to(dtype)
    return F.pad(unit, (0, 0, 0, padding)) if (padding := -len(unit) % _ALIGNMENT) else unit, inverse_lengths


def _sum_by_class(gradients: Tensor, columns: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For each of `count` centres a slot, and for each slot the sum of the `gradients` that belong to its centre.

    The update then gathers them. To scatter them instead, it would have to write its whole gradient out in fp32.
    """
    gradients, columns = gradients.flatten(0, -2), columns.flatten() % (count + 1)
    samples = torch.arange(len(columns), device=columns.device)
    slots = columns.new_full((count + 1,), len(columns)).scatter_reduce_(0, columns, samples, "amin")
    return slots, gradients.new_zeros(len(columns) + 1, gradients.shape[1]).index_add_(0, slots[columns], gradients)


def _update_rows(
    optimizer: RowOptimizer,
    rows: Tensor | None,
    weight: Tensor,
    state: dict[str, Tensor],
    inverse_lengths: Tensor,
    as_negative: Tensor,
    slots: Tensor,
    as_target: Tensor,
    lr: Tensor,
) -> None:
    centers = _take(weight, rows)
    row_state = {name: _take(tensor, rows) for name, tensor in state.items()}
    gradient = as_target.index_select(0, slots).add_(as_negative[: len(slots)])
    # Back through the normalisation: drop the part along each centre, and divide by its length.
    along = torch.linalg.vecdot(centers, gradient)[:, None] * inverse_lengths.square()
    optimizer.step(centers, row_state, gradient.addcmul_(centers, -along).mul_(inverse_lengths), lr)
    if rows is not None:
        weight.index_copy_(0, rows, centers)
        for name, tensor in state.items():
            tensor.index_copy_(0, rows, row_state[name])
