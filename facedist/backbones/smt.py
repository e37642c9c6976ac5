"""SMT (Lin et al., "Scale-Aware Modulation Meet Transformer", 2023)."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from facedist.backbones.maps import BatchNorm, Block, Conv, Residual, attend, depthwise
from facedist.backbones.pyramid import Design, PerStage, StageShape

_KERNELS = (3, 5, 7, 9)
_EPSILON = 1e-6


class Modulation(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        if width % len(_KERNELS):
            raise ValueError(f"embed_dim is not a multiple of {len(_KERNELS)}")
        part = width // len(_KERNELS)
        self.v, self.s, self.proj = nn.Linear(width, width), nn.Linear(width, width), nn.Linear(width, width)
        self.scales = nn.ModuleList(depthwise(part, kernel) for kernel in _KERNELS)
        self.merge = nn.Sequential(
            Conv(width, 2 * width, 1, groups=part), BatchNorm(2 * width), nn.GELU(), Conv(2 * width, width, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = self.s(x).chunk(len(_KERNELS), -1)
        interleaved = torch.stack([scale(part) for scale, part in zip(self.scales, parts, strict=True)], -1).flatten(3)
        return self.proj(self.merge(interleaved) * self.v(x))


class Attention(nn.Module):
    def __init__(self, width: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.qkv, self.local, self.proj = nn.Linear(width, 3 * width), depthwise(width, 3), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).chunk(3, -1)
        return self.proj(attend(query, key, value, self.num_heads) + self.local(value))


class SMT(Design):
    mlp_ratios: PerStage
    stem_kernel: Literal[3, 7]

    def entry(self, stage: StageShape) -> nn.Module:
        width = stage.width
        if stage.number:
            return nn.Sequential(self.end(width // 2), Conv(width // 2, width, 3, 2, 1), nn.LayerNorm(width))
        first = Conv(3, width, self.stem_kernel, 2, self.stem_kernel // 2, bias=False)
        return nn.Sequential(first, BatchNorm(width), nn.ReLU(), Conv(width, width, 2, 2), nn.LayerNorm(width))

    def block(self, stage: StageShape, number: int, drop_path: float) -> nn.Module:
        width, hidden = stage.width, stage.width * self.mlp_ratios[stage.number]
        attends = stage.number == 3 or (stage.number == 2 and number % 2)
        mix = Attention(width, stage.num_heads) if attends else Modulation(width)
        mlp = nn.Sequential(
            nn.Linear(width, hidden), Residual(depthwise(hidden, 3)), nn.GELU(), nn.Linear(hidden, width)
        )
        return Block(width, mix, mlp, drop_path, _EPSILON)

    def end(self, width: int) -> nn.Module:
        return nn.LayerNorm(width, _EPSILON)

    def initialise(self, layer: nn.Module) -> None:
        super().initialise(layer)
        if isinstance(layer, nn.Conv2d):
            fan_out = math.prod(layer.kernel_size) * layer.out_channels // layer.groups
            nn.init.normal_(layer.weight, std=math.sqrt(2 / fan_out))
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


_HEADS = [1, 1, 8, 16]  # the first two stages only modulate
DESIGNS = {
    "smt_t": SMT(
        embed_dim=64, depths=[2, 2, 8, 1], num_heads=_HEADS, mlp_ratios=[4, 4, 4, 2], stem_kernel=3, drop_path_rate=0.1
    ),
    "smt_b": SMT(
        embed_dim=64, depths=[4, 6, 28, 2], num_heads=_HEADS, mlp_ratios=[8, 6, 4, 2], stem_kernel=7, drop_path_rate=0.3
    ),
}
