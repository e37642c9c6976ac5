"""BiFormer (Zhu et al., "BiFormer: Vision Transformer with Bi-Level Routing Attention", 2023)."""

import math

import torch
import torch.nn.functional as F
from timm.layers import Mlp
from timm.models.swin_transformer import window_partition, window_reverse
from torch import Tensor, nn

from facedist.backbones.maps import BatchNorm, Block, Conv, attend, depthwise
from facedist.backbones.pyramid import Design, StageShape

_GRID = 7  # regions along a side
_ROUTES = (1, 4, 16)  # regions that each one attends to, by stage


class RoutingAttention(nn.Module):
    regions: Tensor

    def __init__(self, width: int, num_heads: int, side: int, routes: int) -> None:
        super().__init__()
        self.num_heads, self.routes, self.scale = num_heads, routes, width**-0.5
        self.region_side = math.ceil(side / _GRID)
        self.qkv, self.local, self.proj = nn.Linear(width, 3 * width), depthwise(width, 5), nn.Linear(width, width)
        line = torch.arange(_GRID * self.region_side) // self.region_side
        self.register_buffer("regions", (line[:, None] * _GRID + line).flatten(), persistent=False)  # of each token

    def forward(self, x: Tensor) -> Tensor:
        side, width = x.shape[2:]
        padding = _GRID * self.region_side - side
        qkv = self.qkv(F.pad(x, (0, 0, 0, padding, 0, padding)) if padding else x)
        grid = (_GRID, self.region_side)
        means = qkv.detach()[..., : 2 * width].unflatten(2, grid).unflatten(1, grid).mean((2, 4)).flatten(1, 2)
        affinity = means[..., :width] @ means[..., width:].mT
        chosen = affinity.topk(self.routes).indices
        # Where a region reads a third of the map, masking the rest costs less than copying that third for each.
        mixed = self._masked(qkv, chosen) if 4 * self.routes > _GRID**2 else self._gathered(qkv, chosen)
        mixed = mixed + self.local(qkv[..., 2 * width :])
        return self.proj(mixed[:, :side, :side] if padding else mixed)

    def _masked(self, qkv: Tensor, chosen: Tensor) -> Tensor:
        is_read = (chosen[..., None] == self.regions).any(2)  # [n, regions, tokens]
        query, key, value = qkv.chunk(3, -1)
        return attend(query, key, value, self.num_heads, is_read[:, None, self.regions], self.scale)

    def _gathered(self, qkv: Tensor, chosen: Tensor) -> Tensor:
        count, side, _, width = qkv.shape
        region = (self.region_side, self.region_side)
        query, pairs = (window_partition(part, region) for part in qkv.split([width // 3, 2 * width // 3], -1))
        rows = chosen + _GRID**2 * torch.arange(count, device=chosen.device)[:, None, None]
        key, value = pairs.index_select(0, rows.flatten()).unflatten(0, (-1, self.routes)).chunk(2, -1)
        return window_reverse(attend(query, key, value, self.num_heads, scale=self.scale), region, side, side)


class Attention(nn.Module):
    def __init__(self, width: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.local, self.proj = depthwise(width, 5), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).chunk(3, -1)
        return self.proj(attend(query, key, value, self.num_heads) + self.local(x))


def _halving(inputs: int, outputs: int) -> list[nn.Module]:
    return [Conv(inputs, outputs, 3, 2, 1), BatchNorm(outputs)]


class BiFormer(Design):
    def entry(self, stage: StageShape) -> nn.Module:
        stem = [] if stage.number else [*_halving(3, stage.width // 2), nn.GELU()]
        return nn.Sequential(*stem, *_halving(stage.width // 2, stage.width))

    def block(self, stage: StageShape, number: int, drop_path: float) -> nn.Module:
        width = stage.width
        attention = (
            RoutingAttention(width, stage.num_heads, stage.side, _ROUTES[stage.number])
            if stage.number < len(_ROUTES)
            else Attention(width, stage.num_heads)
        )
        return Block(width, attention, Mlp(width, 3 * width), drop_path, eps=1e-6, local=True)

    def end(self, width: int) -> nn.Module:
        return BatchNorm(width)


DESIGNS = {
    "biformer_t": BiFormer(embed_dim=64, depths=[2, 2, 8, 2], num_heads=[2, 4, 8, 8], drop_path_rate=0.1),
    "biformer_s": BiFormer(embed_dim=64, depths=[4, 4, 18, 4], num_heads=[2, 4, 8, 8], drop_path_rate=0.15),
    "biformer_b": BiFormer(embed_dim=96, depths=[4, 4, 18, 4], num_heads=[3, 6, 12, 8], drop_path_rate=0.4),
}
