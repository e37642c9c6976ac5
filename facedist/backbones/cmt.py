"""CMT (Guo et al., "CMT: Convolutional Neural Networks Meet Vision Transformers", 2022), in its authors' version."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from facedist.backbones.contract import Width
from facedist.backbones.maps import BatchNorm, Block, Conv, Residual, attend, depthwise
from facedist.backbones.pyramid import Design, StageShape

_REDUCTIONS = (8, 4, 2, 1)  # of the side of keys and values, by stage


class ReducedAttention(nn.Module):
    def __init__(self, width: int, num_heads: int, reduction: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.q, self.kv, self.proj = nn.Linear(width, width), nn.Linear(width, 2 * width), nn.Linear(width, width)
        self.shrink = nn.Sequential()
        if reduction > 1:
            self.shrink.extend([Conv(width, width, reduction, reduction, groups=width), BatchNorm(width)])

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        key, value = self.kv(self.shrink(x)).chunk(2, -1)
        return self.proj(attend(self.q(x), key, value, self.num_heads, bias[None]))


def _activated(layer: nn.Module, width: int) -> list[nn.Module]:
    return [layer, nn.GELU(), BatchNorm(width)]


class CMT(Design):
    stem_width: Width
    mlp_ratio: Annotated[float, Field(ge=1, le=64)]
    num_features: Width = 1280

    def entry(self, stage: StageShape) -> nn.Module:
        layers, inputs = nn.Sequential(), stage.width // 2 if stage.number else self.stem_width
        for channels, stride in () if stage.number else ((3, 2), (inputs, 1), (inputs, 1)):
            layers.extend(_activated(Conv(channels, inputs, 3, stride, 1), inputs))
        return layers.extend([Conv(inputs, stage.width, 2, 2), nn.LayerNorm(stage.width)])

    def shared_table(self, stage: StageShape) -> nn.Parameter:
        keys = (stage.side // _REDUCTIONS[stage.number]) ** 2
        return nn.Parameter(torch.randn(stage.num_heads, stage.side**2, keys))

    def block(self, stage: StageShape, number: int, drop_path: float) -> nn.Module:
        width, hidden = stage.width, int(stage.width * self.mlp_ratio)
        mlp = nn.Sequential(
            *_activated(Conv(width, hidden, 1), hidden),
            *_activated(Residual(depthwise(hidden, 3)), hidden),
            Conv(hidden, width, 1),
            BatchNorm(width),
        )
        attention = ReducedAttention(width, stage.num_heads, _REDUCTIONS[stage.number])
        return Block(width, attention, mlp, drop_path, eps=1e-6, local=True)

    def end(self, width: int) -> nn.Module:
        return nn.Sequential(Conv(width, self.num_features, 1), BatchNorm(self.num_features), nn.SiLU())

    def initialise(self, layer: nn.Module) -> None:
        super().initialise(layer)
        if isinstance(layer, nn.Conv2d) and layer.bias is not None:
            nn.init.kaiming_normal_(layer.weight, mode="fan_out")
            nn.init.zeros_(layer.bias)


DESIGNS = {
    "cmt_ti": CMT(
        embed_dim=46,
        depths=[2, 2, 10, 2],
        num_heads=[1, 2, 4, 8],
        stem_width=16,
        mlp_ratio=3.6,
        drop_path_rate=0.1,
        drop_rate=0.1,
    ),
    "cmt_b": CMT(
        embed_dim=76,
        depths=[4, 4, 20, 4],
        num_heads=[1, 2, 4, 8],
        stem_width=38,
        mlp_ratio=4,
        drop_path_rate=0.25,
        drop_rate=0.3,
    ),
}
