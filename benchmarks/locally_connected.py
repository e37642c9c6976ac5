"""DeepFace's largest locally connected layer against unfolding and one einsum, forward and backward."""

from functools import partial

import torch
import torch.nn.functional as F
from inputs import Setup
from measuring import take_turns, working_memory
from table import print_ratio
from torch import Tensor

from facedist.backbones.locally_connected import LocallyConnected

_SIDE, _CHANNELS, _KERNEL, _IMAGES = 63, 16, 9, 64


def _unfolded(maps: Tensor, weight: Tensor) -> None:
    output = torch.einsum("nkp,pok->nop", F.unfold(maps, _KERNEL), weight)
    torch.autograd.grad(output.square().sum(), (maps, weight))


def _in_place(maps: Tensor, layer: LocallyConnected) -> None:
    torch.autograd.grad(layer(maps).square().sum(), (maps, layer.weight))


def deepface(setup: Setup) -> None:
    setup.config()  # for the allocator's settings, or page faults would count against the larger side
    device, (side, images) = setup.world.device, (12, 2) if setup.quick else (_SIDE, _IMAGES)
    layer = LocallyConnected(side, _CHANNELS, _CHANNELS, _KERNEL).to(device)
    maps = torch.randn(images, _CHANNELS, side, side, device=device, requires_grad=True)
    sides = {  # each in the layout that suits it
        "unfold": partial(_unfolded, maps, layer.weight.detach().flatten(3).flatten(0, 1).requires_grad_()),
        "ours": partial(_in_place, maps.detach().permute(2, 3, 1, 0).contiguous().requires_grad_(), layer),
    }
    seconds = take_turns(sides, rounds=3, repeats=1, warmup=1)
    memory = " against ".join(f"{working_memory(sides[name], device) / 2**20:,.0f} MiB" for name in ("ours", "unfold"))
    print_ratio(f"L4 on {images} images, fp32", "unfold and einsum", seconds["unfold"], seconds["ours"], memory)
