"""FLatten-Swin (Han et al., "FLatten Transformer: Vision Transformer using Focused Linear Attention", 2023)."""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from timm.layers import Mlp
from timm.models.swin_transformer import PatchMerging, SwinTransformerBlock, window_partition, window_reverse
from torch import Tensor, nn

from facedist.backbones.maps import Block, Patches, depthwise, split_heads
from facedist.backbones.pyramid import Design, StageShape
from facedist.config.section import Count

_EPSILON = 1e-6


class FocusedLinearAttention(nn.Module):
    """Within windows of side `window`, on a map that is first rolled by `shift`. Nothing masks what wraps around."""

    def __init__(self, width: int, num_heads: int, window: int, shift: int) -> None:
        super().__init__()
        self.num_heads, self.window, self.shift = num_heads, window, shift
        self.qkv = nn.Linear(width, 3 * width)
        self.position_table = nn.Parameter(torch.zeros(window, window, width))
        self.softness = nn.Parameter(torch.zeros(width))
        self.local = depthwise(width // num_heads, 5)  # one for all heads
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        side, window = x.shape[1], (self.window, self.window)
        if side == self.window:
            return self._attend(x)
        x = x.roll((-self.shift, -self.shift), (1, 2)) if self.shift else x
        x = window_reverse(self._attend(window_partition(x, window)), window, side, side)
        return x.roll((self.shift, self.shift), (1, 2)) if self.shift else x

    def _attend(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).chunk(3, -1)
        queries, keys, values = (
            split_heads(part, self.num_heads)
            for part in (self._focus(query), self._focus(key + self.position_table), value)
        )
        summary = keys.mT @ values / keys.shape[2]
        mixed = queries @ summary / (queries @ keys.mean(2, keepdim=True).mT + _EPSILON)
        assert self.local.bias is not None
        weight, bias = self.local.weight.repeat(self.num_heads, 1, 1, 1), self.local.bias.repeat(self.num_heads)
        local = F.conv2d(value.permute(0, 3, 1, 2), weight, bias, padding=2, groups=len(bias)).permute(0, 2, 3, 1)
        return self.proj(local + mixed.transpose(1, 2).reshape(x.shape))

    def _focus(self, x: Tensor) -> Tensor:
        """Cubes each token's channels and keeps its length. The division makes it fp32 under autocast."""
        x = (x.relu() + _EPSILON) / F.softplus(self.softness)
        cubed = x**3
        return cubed * (x.norm(dim=-1, keepdim=True) / cubed.norm(dim=-1, keepdim=True))


class FLatten(Design):
    linear_stages: Annotated[int, Field(ge=0, le=4)] = 2
    linear_window_size: Count | None = None  # the whole map
    window_size: Count = 7

    def entry(self, stage: StageShape) -> nn.Module:
        if stage.number:
            return PatchMerging(stage.width // 2)
        return nn.Sequential(Patches(3, stage.width, 4, 4), nn.LayerNorm(stage.width))

    def block(self, stage: StageShape, number: int, drop_path: float) -> nn.Module:
        is_linear, side, width = stage.number < self.linear_stages, stage.side, stage.width
        window = min(side, (self.linear_window_size or side) if is_linear else self.window_size)
        shift = window // 2 * (number % 2)
        if not is_linear:
            return SwinTransformerBlock(
                width, (side, side), stage.num_heads, window_size=window, shift_size=shift, drop_path=drop_path
            )
        if side % window:
            raise ValueError(f"linear_window_size {window} does not divide stage {stage.number + 1}'s side, {side}")
        attention = FocusedLinearAttention(width, stage.num_heads, window, shift)
        return Block(width, attention, Mlp(width, 4 * width), drop_path)


DESIGNS = {"flatten_swin_t": FLatten(embed_dim=96, depths=[2, 2, 6, 2], num_heads=[3, 6, 12, 24], drop_path_rate=0.2)}
