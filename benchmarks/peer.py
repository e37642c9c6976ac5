"""InsightFace's own head and IResNet, from the checkout that --arcface-torch names."""

import runpy
import warnings
from pathlib import Path

import torch
from torch import nn

from facedist.config.schema import Config

warnings.filterwarnings("ignore", r".*torch\.cuda\.amp\.autocast")


def partial_fc_v2(checkout: Path, config: Config, classes: int, device: torch.device) -> nn.Module:
    """With its fp16 switch off, as its trainer has it."""
    if device.type == "cpu":
        torch.Tensor.cuda = lambda tensor: tensor  # the head calls it on what it creates
    head = config.head
    margin = _load(checkout / "losses.py", "CombinedMarginLoss")(
        head.scale, 1.0, head.angular_margin or 0.0, head.cosine_margin or 0.0
    )
    kind = _load(checkout / "partial_fc_v2.py", "PartialFC_V2")
    return kind(margin, config.model.embedding_size, classes, head.sample_rate, False).to(device)


def iresnet(checkout: Path, name: str, device: torch.device) -> nn.Module:
    return _OwnPrecision(_load(checkout / "backbones" / "iresnet.py", name)(fp16=device.type == "cuda")).to(device)


class _OwnPrecision(nn.Sequential):
    """The network turns autocast on by itself, for all but its last layer."""

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(images.device.type, enabled=False):
            return super().forward(images)


def _load(path: Path, name: str) -> type:
    return runpy.run_path(str(path))[name]
