"""DAT (Xia et al., "Vision Transformer with Deformable Attention", 2022)."""

import torch
import torch.nn.functional as F
from timm.layers import Mlp
from timm.models.swin_transformer import SwinTransformerBlock, WindowAttention
from torch import Tensor, nn

from facedist.backbones.maps import Block, Conv, Patches, attend, depthwise
from facedist.backbones.pyramid import Design, StageShape

_HEADS_IN_GROUP = 4
_OFFSET_KERNELS = {2: 5, 3: 3}  # of the stages that deform


class DeformableAttention(nn.Module):
    """Keys and values are sampled where the queries point. Positions are (x, y) in -1..1, and fp32 under autocast."""

    centers: Tensor

    def __init__(self, width: int, num_heads: int, side: int, kernel: int) -> None:
        super().__init__()
        self.num_heads, self.groups = num_heads, max(1, num_heads // _HEADS_IN_GROUP)
        if num_heads % self.groups:
            raise ValueError(f"{num_heads} heads do not form groups of {_HEADS_IN_GROUP}")
        part = width // self.groups
        self.q, self.kv, self.proj = nn.Linear(width, width), nn.Linear(width, 2 * width), nn.Linear(width, width)
        self.offsets = nn.Sequential(
            depthwise(part, kernel), nn.LayerNorm(part), nn.GELU(), nn.Linear(part, 2, bias=False)
        )
        self.bias_table = nn.Parameter(torch.empty(num_heads, 2 * side - 1, 2 * side - 1).normal_(std=0.01))
        line = (2 * torch.arange(side) + 1) / side - 1
        self.register_buffer("centers", torch.stack(torch.meshgrid(line, line, indexing="xy"), -1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        count, side, _, width = x.shape
        query = self.q(x)
        positions = self.centers + self.offsets(self._by_group(query)).type_as(self.centers).tanh() * (2 / side)
        sampled = _sample(self._by_group(x).permute(0, 3, 1, 2), positions)
        key, value = self.kv(sampled.reshape(count, width, side * side).mT).chunk(2, -1)

        apart = self.centers.view(-1, 1, 2) / 2 - positions.flatten(1, 2)[:, None] / 2
        tables = self.bias_table.unflatten(0, (self.groups, -1)).repeat(count, 1, 1, 1)
        bias = _sample(tables, apart).reshape(count, self.num_heads, side * side, side * side)
        return self.proj(attend(query, key, value, self.num_heads, bias))

    def _by_group(self, x: Tensor) -> Tensor:
        """Each group of channels as a map of its own."""
        return x.unflatten(-1, (self.groups, -1)).permute(0, 3, 1, 2, 4).flatten(0, 1)


def _sample(planes: Tensor, positions: Tensor) -> Tensor:
    return F.grid_sample(planes.type_as(positions), positions, align_corners=True)


class DAT(Design):
    def entry(self, stage: StageShape) -> nn.Module:
        width = stage.width
        cut = Conv(width // 2, width, 2, 2, bias=False) if stage.number else Patches(3, width, 4, 4)
        return nn.Sequential(cut, nn.LayerNorm(width))

    def block(self, stage: StageShape, number: int, drop_path: float) -> nn.Module:
        side, width = stage.side, stage.width
        if number % 2 and stage.number in _OFFSET_KERNELS:
            attention = DeformableAttention(width, stage.num_heads, side, _OFFSET_KERNELS[stage.number])
            return Block(width, attention, Mlp(width, 4 * width), drop_path)
        return SwinTransformerBlock(
            width, (side, side), stage.num_heads, shift_size=4 * (number % 2), drop_path=drop_path
        )

    def initialise(self, layer: nn.Module) -> None:
        """Other layers keep torch's defaults."""
        if isinstance(layer, WindowAttention):
            nn.init.normal_(layer.relative_position_bias_table, std=0.01)


DESIGNS = {"dat_t": DAT(embed_dim=96, depths=[2, 2, 6, 2], num_heads=[3, 6, 12, 24], drop_path_rate=0.2)}
