"""A convolution whose every position has filters of its own.

Maps are [rows, columns, channels, n]. With the rows under one row of outputs laid side by side, each position's window
is one stretch of memory, so a batched product reads the overlapping windows in place. Unfolding the whole map would
copy it once for each cell of the kernel, and keep that copy for the backward pass.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import register_flop_formula


class LocallyConnected(nn.Module):
    """Square maps, no padding. `weight` is [row, column, output, kernel column, kernel row, input]."""

    def __init__(self, side: int, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        self.stride, self.output_side = stride, (side - kernel) // stride + 1
        positions = (self.output_side, self.output_side)
        # It starts as a convolution, which keeps neighbouring outputs related as the next layer needs them.
        filters = nn.init.kaiming_normal_(torch.empty(outputs, kernel, kernel, inputs), nonlinearity="relu")
        self.weight = nn.Parameter(filters.repeat(*positions, 1, 1, 1, 1))
        self.bias = nn.Parameter(torch.zeros(*positions, outputs))

    def forward(self, maps: Tensor) -> Tensor:
        multiply = _multiply if torch.compiler.is_exporting() else _multiply_op  # ONNX needs the products themselves
        products = multiply(maps, self.weight.to(maps.dtype), self.stride)  # autocast does not know the operator
        return products + self.bias.to(products.dtype)[..., None]


def _windows(maps: Tensor, row: int, kernel: int, stride: int) -> Tensor:
    """What one row of outputs reads: [columns, kernel x kernel x channels, n], as overlapping views."""
    strip = maps[row * stride : row * stride + kernel].transpose(0, 1).contiguous().flatten(1, 2)
    return strip.unfold(0, kernel, stride).permute(0, 3, 1, 2).flatten(1, 2)


def _multiply(maps: Tensor, weight: Tensor, stride: int) -> Tensor:
    kernel, rows = weight.shape[3], weight.flatten(3).unbind()
    return torch.stack([filters.bmm(_windows(maps, row, kernel, stride)) for row, filters in enumerate(rows)])


def _gradients(gradient: Tensor, maps: Tensor, weight: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    _, columns, _, kernel, _, channels = weight.shape
    for_maps, for_weight = maps.new_zeros(maps.shape), weight.new_empty(weight.shape)
    strip = maps.new_empty(maps.shape[1], kernel * channels, maps.shape[3])
    for row, own in enumerate(gradient.contiguous()):
        torch.bmm(own, _windows(maps, row, kernel, stride).mT, out=for_weight[row].flatten(2))
        strip.zero_()
        for offset in range(kernel):  # windows overlap, but one column of each does not
            strip[offset::stride][:columns].baddbmm_(weight[row, :, :, offset].flatten(2).mT, own)
        for_maps[row * stride : row * stride + kernel] += strip.unflatten(1, (kernel, channels)).transpose(0, 1)
    return for_maps, for_weight


# As operators, so that the compiler does not unroll their loops.
_multiply_op = torch.library.custom_op("facedist::locally_connected", _multiply, mutates_args=())
_gradients_op = torch.library.custom_op("facedist::locally_connected_backward", _gradients, mutates_args=())
_multiply_op.register_fake(lambda maps, weight, _: maps.new_empty(*weight.shape[:3], maps.shape[3]))
_gradients_op.register_fake(lambda _, maps, weight, __: (maps.new_empty(maps.shape), weight.new_empty(weight.shape)))
register_flop_formula(torch.ops.facedist.locally_connected)(
    lambda maps, weight, *_, **__: 2 * weight.numel() * maps[3]  # of their shapes
)


def _remember(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
    *tensors, ctx.stride = inputs
    ctx.save_for_backward(*tensors)


_multiply_op.register_autograd(
    lambda ctx, gradient: (*_gradients_op(gradient, *ctx.saved_tensors, ctx.stride), None), setup_context=_remember
)
