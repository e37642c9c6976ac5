"""IResNet, the usual baseline for faces (Deng et al., "ArcFace", 2019). Its last linear layer is the neck's."""

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from facedist.config.schema import Model
from facedist.errors import ConfigError

BLOCKS = {
    "iresnet18": (2, 2, 2, 2),
    "iresnet34": (3, 4, 6, 3),
    "iresnet50": (3, 4, 14, 3),
    "iresnet100": (3, 13, 30, 3),
    "iresnet200": (6, 26, 60, 6),
}
_WIDTHS = (64, 128, 256, 512)


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.normal_(convolution.weight, std=0.1)
    return [convolution, nn.BatchNorm2d(outputs)]


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            nn.BatchNorm2d(inputs),
            *_convolution(inputs, outputs, 3),
            nn.PReLU(outputs),
            *_convolution(outputs, outputs, 3, stride),
        )
        self.shortcut = nn.Sequential(*_convolution(inputs, outputs, 1, stride) if stride > 1 else ())

    def forward(self, features: Tensor) -> Tensor:
        return self.branch(features) + self.shortcut(features)


class IResNet(nn.Module):
    def __init__(self, depths: tuple[int, ...]) -> None:
        super().__init__()
        width = _WIDTHS[0]
        self.stem = nn.Sequential(*_convolution(3, width, 3), nn.PReLU(width))
        self.blocks = nn.Sequential()
        for depth, next_width in zip(depths, _WIDTHS, strict=True):
            for number in range(depth):
                self.blocks.append(_Block(width, next_width, stride=1 if number else 2))
                width = next_width
        self.norm = nn.BatchNorm2d(width)
        self._recompute = False

    def set_grad_checkpointing(self) -> None:
        self._recompute = True

    def layer_groups(self) -> list[tuple[str, list[nn.Module]]]:
        return [(name, [layer]) for name, layer in (("stem", self.stem), *self.blocks.named_children())]

    def forward(self, images: Tensor) -> Tensor:
        features = self.stem(images)
        for block in self.blocks:
            features = checkpoint(block, features, use_reentrant=False) if self._recompute else block(features)
        return self.norm(features).flatten(1)


def build(settings: Model) -> IResNet:
    if settings.args:
        raise ConfigError(f"model.args: {settings.backbone} takes none.")
    return IResNet(BLOCKS[settings.backbone])
