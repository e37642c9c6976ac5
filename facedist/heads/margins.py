"""Margins. Each changes one logit per sample, so each is a small fp32 function of the target cosines."""

import math

import torch
from torch import Tensor, nn

_COSINE_LIMIT = 1 - 1e-7  # acos has no finite gradient at 1


def _add_angle(cosines: Tensor, multiplier: float, angle: Tensor) -> Tensor:
    """cos(multiplier * theta + angle), kept falling where that would pass pi and rise again.

    Past that point it is the cosine less a constant, as in the ArcFace authors' first code.
    """
    theta = cosines.clamp(-_COSINE_LIMIT, _COSINE_LIMIT).acos()
    turning_point = (math.pi - angle) / multiplier
    gap = math.pi - turning_point
    return torch.where(
        theta <= turning_point, (multiplier * theta + angle).clamp(min=0).cos(), cosines - gap * gap.sin()
    )


class Margin(nn.Module):
    """`forward(cosines, norms)` lowers each sample's cosine with its own centre. Both are [n]."""

    def end_step(self, norms: Tensor) -> None:
        """Take note of the embedding lengths of a whole global batch."""


class CombinedMargin(Margin):
    """cos(m1 * theta + m2) - m3. CosFace sets only m3, and ArcFace only m2."""

    def __init__(self, angle_multiplier: float = 1, angular_margin: float = 0, cosine_margin: float = 0) -> None:
        super().__init__()
        self._multiplier, self._angular, self._cosine = angle_multiplier, angular_margin, cosine_margin

    def forward(self, cosines: Tensor, norms: Tensor) -> Tensor:
        if self._angular or self._multiplier != 1:
            cosines = _add_angle(cosines, self._multiplier, torch.full_like(cosines, self._angular))
        return cosines - self._cosine


class AdaFace(Margin):
    """Kim, Jain and Liu (2022): a margin that follows the embedding's length, a proxy for image quality.

    The running statistics are those of the previous step, so no split of the batch changes the result.
    """

    norm_mean: Tensor
    norm_std: Tensor
    _MOMENTUM = 0.01

    def __init__(self, adaptive_margin: float, concentration: float) -> None:
        super().__init__()
        self._margin, self._concentration = adaptive_margin, concentration
        self.register_buffer("norm_mean", torch.tensor(20.0))
        self.register_buffer("norm_std", torch.tensor(100.0))

    def forward(self, cosines: Tensor, norms: Tensor) -> Tensor:
        quality = (self._concentration * (norms - self.norm_mean) / (self.norm_std + 1e-3)).clamp(-1, 1)
        return _add_angle(cosines, 1, -self._margin * quality) - self._margin * (1 + quality)

    def end_step(self, norms: Tensor) -> None:
        self.norm_mean.lerp_(norms.mean(), self._MOMENTUM)
        self.norm_std.lerp_(norms.std(), self._MOMENTUM)
