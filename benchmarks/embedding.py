"""From JPEG crops on disk to embeddings with the flip test, against the loop of arcface_torch's evaluation scripts.

That loop reads a batch with OpenCV, makes floats of it on the host, and waits for the network's answer. Its network
is the plain one of the same library: with --arcface-torch, InsightFace's own IResNet. Both sides run in fp32; on a GPU
they also run in half precision, which for theirs is fp16.
"""

import statistics
from functools import partial

import cv2
import numpy as np
import peer
import timm
import torch
from inputs import Setup
from measuring import take_turns
from table import print_ratio
from torch import nn

from facedist.backbones.embedder import Embedder
from facedist.backbones.iresnet import BLOCKS, IResNet
from facedist.config.schema import Model
from facedist.inference.crops import to_crop
from facedist.inference.model import FaceModel
from facedist.inference.sources import Source, network_of

_THEIR_BATCH_SIZE = 64


def embed(setup: Setup) -> None:
    device, depth = setup.world.device, 1 if setup.quick else 12
    iresnet, vit = "iresnet18" if setup.quick else "iresnet50", {"patch_size": 8, "depth": depth}
    networks = {
        f"IResNet-{iresnet[7:]}": (
            Model(backbone=iresnet),
            lambda: nn.Sequential(IResNet(BLOCKS[iresnet]), nn.Linear(512 * 49, 512), nn.BatchNorm1d(512)),
            32,
        ),
        "ViT-Ti/8": (
            Model(backbone="timm:vit_tiny_patch16_224", args=vit, input_size=112),
            lambda: timm.create_model("vit_tiny_patch16_224", num_classes=512, img_size=112, **vit),
            64,
        ),
        "ViT-B/16 at 224": (
            Model(backbone="timm:vit_base_patch16_224", args={"depth": depth}),
            lambda: nn.Sequential(
                nn.Upsample(224, mode="bicubic"),
                timm.create_model("vit_base_patch16_224", num_classes=512, depth=depth),
            ),
            8,
        ),
    }
    files = [str(setup.scratch / f"{number}.jpg") for number in range(2 if setup.quick else 4096)]
    for crop, file in zip(setup.crops(len(files)), files, strict=True):
        crop.save(file, quality=95)

    for name, (settings, plain, count_on_cpu) in networks.items():
        some, weights = files if setup.on_gpu else files[:count_on_cpu], Embedder(settings).state_dict()
        for half in (False, True)[: 1 + setup.on_gpu]:
            # Their network chooses its own precision: fp16 on a GPU.
            is_own = setup.arcface_torch and settings.backbone == iresnet and half == setup.on_gpu
            theirs = (peer.iresnet(setup.arcface_torch, iresnet, device) if is_own else plain()).to(device).eval()
            ours = FaceModel(Source(network_of(settings, weights, setup.scratch, 112, device, half)), name)
            sides = {"theirs": partial(_their_loop, theirs, some, device, half), "ours": partial(_ours, ours, some)}
            seconds = take_turns(sides, rounds=1 if setup.quick else 3, repeats=1, warmup=1)
            work = f"Embed {len(some):,} crops and mirrors, {name}, {'half' if half else 'fp32'}"
            against = "arcface_torch's loop, own network" if is_own else "arcface_torch's loop, plain"
            print_ratio(
                work,
                against,
                seconds["theirs"],
                seconds["ours"],
                f"{len(some) / statistics.median(seconds['ours']):,.1f} img/s",
            )


def _ours(model: FaceModel, files: list[str]) -> np.ndarray:
    return np.concatenate(list(model.embed_each(files, partial(to_crop, size=112), flip=True)))


@torch.no_grad()
def _their_loop(network: nn.Module, files: list[str], device: torch.device, half: bool) -> np.ndarray:
    parts = []
    for start in range(0, len(files), _THEIR_BATCH_SIZE):
        crops = [cv2.cvtColor(cv2.imread(file), cv2.COLOR_BGR2RGB) for file in files[start : start + _THEIR_BATCH_SIZE]]
        batch = np.ascontiguousarray([view.transpose(2, 0, 1) for crop in crops for view in (crop, crop[:, ::-1])])
        pixels = torch.from_numpy(batch).float().to(device) / 127.5 - 1
        with torch.autocast(device.type, torch.float16, enabled=half):
            parts.append(network(pixels).float().unflatten(0, (-1, 2)).sum(1).cpu().numpy())
    return np.concatenate(parts)
