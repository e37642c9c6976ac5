"""Cutting an image into patches."""

import torch.nn.functional as F
from torch import Tensor, nn


class PatchProjection(nn.Conv2d):
    """The same convolution as one matrix product. Convolution kernels are slow on 3 channels and a wide stride."""

    def forward(self, images: Tensor) -> Tensor:
        height, width = self.kernel_size
        rows, columns = images.shape[2] // height, images.shape[3] // width
        pixels = images[:, :, : rows * height, : columns * width].permute(0, 2, 3, 1)
        patches = pixels.unflatten(2, (columns, width)).unflatten(1, (rows, height)).transpose(2, 3).flatten(3)
        return F.linear(patches, self.weight.permute(0, 2, 3, 1).flatten(1), self.bias).permute(0, 3, 1, 2)


def find_patch_convolution(network: nn.Module) -> nn.Conv2d | None:
    """The network's first convolution, if it steps by its own size."""
    first = next((module for module in network.modules() if isinstance(module, nn.Conv2d)), None)
    return first if first and first.kernel_size == first.stride and first.padding == (0, 0) else None


def multiply_patches(convolution: nn.Conv2d) -> None:
    """A subclass may do more than convolve, and is left alone."""
    if type(convolution) is nn.Conv2d and convolution.groups == 1 and convolution.dilation == (1, 1):
        convolution.__class__ = PatchProjection
