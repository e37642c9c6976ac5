"""CLIP's loss (Radford et al., 2021), for images that may share a caption or have none."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

FRESH_SCALE, _MAX_SCALE = 1 / 0.07, 100  # both CLIP's
_EXCLUDED = -1e4  # finite, so that an image with no negatives adds 0 and not NaN


def contrastive_loss(images: Tensor, captions: Tensor, targets: Tensor) -> Tensor:
    """For `images` of the logits' scale, [n, d], different unit `captions`, [k, d], and each image's place among
    those, [n], negative for none.

    An image picks its caption from all. Its caption picks it from itself and the images of other captions.
    """
    logits = images @ captions.T
    own, present = targets[:, None] == torch.arange(len(captions), device=targets.device), targets >= 0
    matched = (logits * own).sum(1)
    to_caption = logits.masked_fill(~own.any(0), _EXCLUDED).logsumexp(1) - matched
    negatives = logits.masked_fill(own | ~present[:, None], _EXCLUDED).logsumexp(0)
    to_image = F.softplus((negatives * own).sum(1) - matched)
    return ((to_caption + to_image) * present).sum() / (2 * present.sum().clamp(min=1))


class ImageSide:
    """A backbone's features to the text tower's space, at the length of the logits' scale. It has a projection only
    if it is given `widths`, from and to.
    """

    def __init__(self, scale: float, widths: tuple[int, int] | None, device: torch.device) -> None:
        weights = {"log_scale": torch.full((1, 1), math.log(min(scale, _MAX_SCALE)))}
        if widths:
            weights["projection"] = torch.randn(widths[1], widths[0]) / math.sqrt(widths[0])
        self.weights = {name: weight.to(device).requires_grad_() for name, weight in weights.items()}

    @property
    def scale(self) -> Tensor:
        return self.weights["log_scale"][0, 0].exp()

    def __call__(self, features: Tensor) -> Tensor:
        if "projection" in self.weights:
            features = F.linear(features, self.weights["projection"])
        return self.scale * F.normalize(features)

    def clamp(self) -> None:
        """After an update, and not in the pass, where a scale at its limit would get no gradient to leave it."""
        self.weights["log_scale"].detach().clamp_(0, math.log(_MAX_SCALE))
