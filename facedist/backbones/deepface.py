"""DeepFace (Taigman et al., 2014), up to F7. Its softmax, F8, is whichever head the run trains."""

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from facedist.backbones.contract import Rate, Width, with_args
from facedist.backbones.locally_connected import LocallyConnected
from facedist.config.schema import Model
from facedist.config.section import Section


class Design(Section):
    channels: Width = 16
    num_features: Width = 4096
    drop_rate: Rate = 0


class DeepFace(nn.Module):
    def __init__(self, design: Design, size: int) -> None:
        super().__init__()
        channels = design.channels
        self.c1 = nn.Conv2d(3, 2 * channels, 11)
        self.m2 = nn.MaxPool2d(3, 2, padding=1)
        self.c3 = nn.Conv2d(2 * channels, channels, 9)
        self.l4 = LocallyConnected((size - 9) // 2 - 8, channels, channels, 9)
        self.l5 = LocallyConnected(self.l4.output_side, channels, channels, 7, stride=2)
        self.l6 = LocallyConnected(self.l5.output_side, channels, channels, 5)
        self.f7 = nn.Linear(self.l6.output_side**2 * channels, design.num_features)
        self.dropout = nn.Dropout(design.drop_rate)
        for layer in (self.c1, self.c3, self.f7):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        self._recompute = False

    def set_grad_checkpointing(self) -> None:
        self._recompute = True

    def layer_groups(self) -> list[tuple[str, list[nn.Module]]]:
        return [(name, [layer]) for name, layer in self.named_children() if list(layer.parameters())]

    def no_weight_decay(self) -> set[str]:
        return {"l4.bias", "l5.bias", "l6.bias"}

    def forward(self, images: Tensor) -> Tensor:
        maps = checkpoint(self._front, images, use_reentrant=False) if self._recompute else self._front(images)
        for layer in (self.l4, self.l5, self.l6):
            maps = layer(maps).relu()
        features = self.f7(maps.flatten(0, 2).T).relu().float()
        # A mean square of 1, not a length of 1, under which a head would need weights 64 times as large.
        return self.dropout(F.normalize(features) * self.f7.out_features**0.5)

    def _front(self, images: Tensor) -> Tensor:
        """It holds nearly all activations. ReLU and the maximum commute, so ReLU takes the smaller map."""
        return self.c3(self.m2(self.c1(images)).relu()).relu().permute(2, 3, 1, 0).contiguous()


def build(settings: Model, size: int) -> DeepFace:
    return DeepFace(with_args(Design(), settings), size)
