"""A margin softmax over classes that are split among the ranks (An et al., "Partial FC", 2021).

With t a sample's margin logit and L the log-sum-exp of its other logits, its loss is softplus(L - t). Each rank
finds its own share of L, a block of centres at a time, and the targets that it holds. So the ranks exchange two
numbers per sample.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from facedist.compiling import compile_if
from facedist.distributed import all_gather
from facedist.heads.centers import Block, Centers, Selection
from facedist.heads.margins import Margin

_EXCLUDED = -1e4  # finite, so that a block whose only class is the target adds 0 and not NaN


def _scores(scaled: Tensor, centers: Tensor, columns: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """For embeddings of the logits' scale, [n, d], and the first `count` of unit `centers`, [k, d]: the negatives'
    log-sum-exp, then what the gradient needs: their softmax as numerators, [n, k], and denominators, [n]."""
    places = columns.clamp(0, count - 1)
    logits = scaled.to(centers.dtype) @ centers.T
    own = (torch.arange(len(places), device=places.device), places)
    logits[own] = logits[own].masked_fill(places == columns, _EXCLUDED)  # compiled, `scatter_` copies the matrix
    logits = logits.float()
    logits[:, count:] = _EXCLUDED
    peak = logits.amax(1)
    numerators = logits.sub_(peak[:, None]).exp_()
    denominators = numerators.sum(1)
    return peak + denominators.log(), numerators.to(centers.dtype), denominators


def _gradients(
    weights: Tensor, scaled: Tensor, centers: Tensor, numerators: Tensor, denominators: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients for `scaled` and `centers`. The weights go onto small factors, never onto the [n, k] matrix."""
    weights = (weights / denominators)[:, None]
    return weights * (numerators @ centers), numerators.T @ (weights * scaled).to(centers.dtype)


class _Negatives(torch.autograd.Function):
    """`_scores` with a backward that is two matrix products, where autograd's makes several more passes."""

    @staticmethod
    def forward(ctx: Any, scaled: Tensor, columns: Tensor, block: Block, head: "PartialFC") -> Tensor:
        negatives, *softmax = head.scores(scaled.detach(), block.unit, columns - block.places.start, len(block.places))
        ctx.block, ctx.head = block, head
        ctx.save_for_backward(scaled.detach(), block.unit, *softmax)
        return negatives

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None, None, None]:
        for_scaled, for_centers = ctx.head.gradients(weights.contiguous(), *ctx.saved_tensors)
        ctx.block.collect(for_centers)
        del ctx.block  # or whoever keeps the loss keeps every block
        return for_scaled, None, None, None


class PartialFC:
    """For each optimizer step: `begin_step`, then `loss` and one backward for each micro-batch, then `end_step`.

    The centres' gradient is a product of the same factors as the embeddings', so it is finite whenever that is.
    """

    def __init__(self, centers: Centers, margin: Margin, scale: float, compiled: bool = False) -> None:
        self.centers, self.margin, self.scale = centers, margin, scale
        self.scores, self.gradients = compile_if(compiled, _scores), compile_if(compiled, _gradients)
        self._against_targets = compile_if(compiled, _against_targets)
        self._mean_loss = compile_if(compiled, _mean_loss)
        self._selection: Selection | None = None
        self._norms: list[Tensor] = []

    def begin_step(self, labels: Tensor, step: int, strength: float = 1) -> None:
        """`labels` are all ranks': [micro_steps, n]. `strength` is the part of the margin that applies."""
        self._strength = torch.full((), strength, device=labels.device)  # a number would recompile
        self._selection = self.centers.select(labels, step)

    def loss(self, embeddings: Tensor, micro_step: int) -> Tensor:
        """The mean loss of all ranks' `embeddings`, [n, size]. Every rank must call this, and gets the same value.

        Its gradient is whole for this rank's centres, and this rank's share of the sum for `embeddings`.
        """
        selection = self._selection
        assert selection is not None
        scaled, cosines, norms = self._against_targets(embeddings, selection.targets[micro_step], self.scale)
        self._norms.append(norms)
        columns = selection.columns[micro_step]
        negatives = [_Negatives.apply(scaled, columns, block, self) for block in selection.blocks]
        local = torch.stack([torch.stack(negatives).logsumexp(0), cosines])
        everyone = all_gather(local[None])
        return self._mean_loss(local, everyone, dist.get_rank(), self.margin, self._strength, norms, self.scale)

    def end_step(self, lr: float) -> None:
        assert self._selection is not None
        self.centers.update(self._selection, lr)
        self.margin.end_step(torch.cat(self._norms))
        self.drop_step()

    def drop_step(self) -> None:
        self._selection, self._norms = None, []


def _against_targets(embeddings: Tensor, targets: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    unit = F.normalize(embeddings)
    return scale * unit, torch.linalg.vecdot(unit, targets), embeddings.detach().norm(dim=1)


def _mean_loss(
    local: Tensor, everyone: Tensor, rank: int, margin: Margin, strength: Tensor, norms: Tensor, scale: float
) -> Tensor:
    everyone = everyone.select_scatter(local, 0, rank)
    negatives, cosines = everyone[:, 0].logsumexp(0), everyone[:, 1].sum(0)
    return F.softplus(negatives - scale * cosines.lerp(margin(cosines, norms), strength)).mean()
