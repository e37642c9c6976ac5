"""Layers on maps of tokens, [n, height, width, channels]. To a convolution that is channels-last, with no copy."""

import torch.nn.functional as F
from timm.layers import DropPath
from torch import Tensor, nn

from facedist.backbones.patches import PatchProjection


class _OnMaps(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class Conv(_OnMaps, nn.Conv2d):
    pass


class Patches(_OnMaps, PatchProjection):
    pass


class BatchNorm(_OnMaps, nn.BatchNorm2d):
    pass


def depthwise(width: int, kernel: int) -> Conv:
    return Conv(width, width, kernel, padding=kernel // 2, groups=width)


def split_heads(x: Tensor, num_heads: int) -> Tensor:
    """A map, or a sequence of tokens, to [n, heads, tokens, channels of a head]."""
    return x.flatten(1, -2).unflatten(-1, (num_heads, -1)).transpose(1, 2)


def attend(
    query: Tensor, key: Tensor, value: Tensor, num_heads: int, bias: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """Softmax attention, in the shape of `query`. `bias` is added to the logits, or is true where they count."""
    queries, keys, values = (split_heads(part, num_heads) for part in (query, key, value))
    mixed = F.scaled_dot_product_attention(queries, keys, values, bias, scale=scale)
    return mixed.transpose(1, 2).reshape(query.shape)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Block(nn.Module):
    """A pre-norm block, with the names of timm's. `local` puts a depthwise convolution before it, to tell positions."""

    def __init__(
        self, width: int, attn: nn.Module, mlp: nn.Module, drop_path: float, eps: float = 1e-5, local: bool = False
    ) -> None:
        super().__init__()
        self.local = Residual(depthwise(width, 3)) if local else nn.Identity()
        self.norm1, self.attn = nn.LayerNorm(width, eps), attn
        self.norm2, self.mlp = nn.LayerNorm(width, eps), mlp
        self.drop_path = DropPath(drop_path)

    def forward(self, x: Tensor, *shared: Tensor) -> Tensor:
        x = self.local(x)
        x = x + self.drop_path(self.attn(self.norm1(x), *shared))
        return x + self.drop_path(self.mlp(self.norm2(x)))
