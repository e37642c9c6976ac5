"""Plain versions of other trainers' methods, written here. None is a peer's own code: peer.py runs that."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import webdataset
from inputs import RECORD_HEADER
from torch import Tensor, nn
from torchvision import transforms

from facedist.config.schema import Config, Optimizer
from facedist.faces.align import template


class PlainHead(nn.Module):
    """Partial FC by autograd: whole logits, and a dense gradient for all centres even when few are sampled."""

    def __init__(self, config: Config, classes: int) -> None:
        super().__init__()
        self._settings = config.head
        self.centers = nn.Parameter(torch.empty(classes, config.model.embedding_size).normal_(std=0.01))

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        settings, centers = self._settings, self.centers
        if settings.sample_rate < 1:
            priority = torch.rand(len(centers), device=labels.device).index_fill_(0, labels, 2)
            rows = priority.topk(int(settings.sample_rate * len(centers))).indices.sort().values
            centers, labels = centers[rows], torch.searchsorted(rows, labels)
        cosines = F.linear(F.normalize(embeddings), F.normalize(centers)).float()
        own = (torch.arange(len(labels), device=labels.device), labels)
        targets = cosines[own]
        if settings.angular_margin:
            targets = (targets.acos() + settings.angular_margin).cos()
        cosines[own] = targets - (settings.cosine_margin or 0)
        return F.cross_entropy(settings.scale * cosines, labels)


def plain_optimizer(settings: Optimizer, module: nn.Module, fused: bool | None = None) -> torch.optim.Optimizer:
    kind, extra = (torch.optim.SGD, {"momentum": 0.9}) if settings.name == "sgd" else (torch.optim.AdamW, {})
    return kind(module.parameters(), settings.lr, weight_decay=settings.weight_decay, fused=fused, **extra)


def eager_step(config: Config, network: nn.Module, head: nn.Module, images: Tensor, labels: Tensor) -> Callable:
    """arcface_torch's recipe: the network in fp16 on a GPU, the head in fp32, a loss scaler and default optimizers."""
    optimizers = plain_optimizer(config.optimizer, network), plain_optimizer(config.head.optimizer, head)
    scaler = torch.amp.GradScaler(images.device.type, enabled=images.is_cuda)

    def step() -> float:
        with torch.autocast(images.device.type, torch.float16, enabled=images.is_cuda):
            embeddings = network(images)
        loss = head(embeddings.float(), labels.clone())
        scaler.scale(loss).backward()
        scaler.unscale_(optimizers[0])
        nn.utils.clip_grad_norm_(network.parameters(), config.engine.clip_norm)
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        return loss.item()

    return step


def compiled_step(config: Config, network: nn.Module, head: nn.Module, images: Tensor, labels: Tensor) -> Callable:
    """timm-face's recipe: network and head compiled together, in bf16 on a GPU, with fused optimizers and no wait."""
    optimizers = plain_optimizer(config.optimizer, network, True), plain_optimizer(config.head.optimizer, head, True)
    find_loss = torch.compile(lambda images, labels: head(network(images), labels), dynamic=False)

    def step() -> None:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=images.is_cuda):
            loss = find_loss(images, labels)
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), config.engine.clip_norm)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return step


def stock_loader(tars: list[str], batch_size: int, side: int) -> Iterator[list[Tensor]]:
    """webdataset, Pillow and torchvision's transforms, in one worker."""
    steps = [
        transforms.RandomHorizontalFlip(),
        transforms.Resize(side, transforms.InterpolationMode.BICUBIC),
        transforms.ToTensor(),
        transforms.Normalize(0.5, 0.5),
    ]
    samples = (
        webdataset.WebDataset(tars, resampled=True, shardshuffle=False)
        .shuffle(1000)
        .decode("pil")
        .to_tuple("jpg", "cls")
        .map_tuple(transforms.Compose(steps), int)
    )
    return iter(torch.utils.data.DataLoader(samples, batch_size, num_workers=1, multiprocessing_context="fork"))


def shard_writer_loop(records: Path, out: Path) -> None:
    """Each record into a ShardWriter as it comes: no shuffle, index, check or flush to disk."""
    out.mkdir()
    with records.open("rb") as file, webdataset.ShardWriter(f"{out}/%06d.tar", maxcount=10_000, verbose=0) as writer:
        while header := file.read(RECORD_HEADER.size):
            _, length, _, label, key, _ = RECORD_HEADER.unpack(header)
            size = length + 8 - RECORD_HEADER.size
            writer.write({"__key__": f"{key:09d}", "jpg": file.read(size + -size % 4)[:size], "cls": int(label)})


def count_loop(tars: list[Path]) -> Counter[bytes]:
    """The one pass that finds a foreign set's size and classes. It checks nothing, and keeps no offsets."""
    return Counter(sample["cls"] for sample in webdataset.WebDataset(list(map(str, tars)), shardshuffle=False))


def reshard_loop(tars: list[Path], out: Path) -> None:
    out.mkdir()
    with webdataset.ShardWriter(f"{out}/%06d.tar", maxcount=10_000, verbose=0) as writer:
        for sample in webdataset.WebDataset(list(map(str, tars)), shardshuffle=False):
            writer.write(sample)


def align_loop(photos: dict[Path, np.ndarray], out: Path) -> None:
    """The field's usual way: scikit-image's fit, and OpenCV to read, warp and encode."""
    import cv2
    from skimage.transform import SimilarityTransform

    out.mkdir()
    with webdataset.ShardWriter(f"{out}/%06d.tar", maxcount=10_000, verbose=0) as writer:
        for number, (path, points) in enumerate(photos.items()):
            matrix = SimilarityTransform.from_estimate(points, template(112)).params[:2]
            _, jpeg = cv2.imencode(".jpg", cv2.warpAffine(cv2.imread(str(path)), matrix, (112, 112)))
            writer.write({"__key__": f"{number:09d}", "jpg": jpeg.tobytes(), "cls": 0})
