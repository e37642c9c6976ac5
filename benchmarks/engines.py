"""What DeepSpeed adds to a step, as it is usually set up and as facedist sets it up.

The network has as many parameters as a ResNet but almost no arithmetic, and runs eagerly. The time is thus the
host's, which is what bounds a small step on a GPU.
"""

import statistics
from collections.abc import Callable

import torch
from inputs import Setup
from measuring import take_turns
from table import duration, print_ratio
from torch import Tensor

from facedist.backbones.embedder import Embedder
from facedist.config import schema
from facedist.data.order import BatchLayout
from facedist.training.engine import Engine, deepspeed
from facedist.training.laps import Laps

MODEL = schema.Model(
    backbone="timm:vit_tiny_patch16_224", args={"depth": 20, "embed_dim": 12}, input_size=16, embedding_size=8
)


def engine(setup: Setup) -> None:
    torch.set_num_threads(1)
    images = torch.zeros(2, 16, 16, 3, dtype=torch.uint8, device=setup.world.device)
    sides = {"none": without_engine(images)}
    for stage in (1, 2):
        sides |= {f"ours {stage}": our_engine(images, stage), f"usual {stage}": usual_engine(images, stage)}
    seconds = take_turns(sides, rounds=1 if setup.quick else 7, repeats=1 if setup.quick else 20, warmup=3)
    count, notes = (
        len(list(Embedder(MODEL).parameters())),
        f"{duration(statistics.median(seconds['none']))} with no engine",
    )
    for stage in (1, 2):
        work = f"Host time of a step, {count} parameters, ZeRO {stage}"
        print_ratio(work, "DeepSpeed as usually set up", seconds[f"usual {stage}"], seconds[f"ours {stage}"], notes)


def without_engine(images: Tensor) -> Callable[[], float]:
    network = Embedder(MODEL).to(images.device)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)

    def step() -> float:
        loss = network(images, before_norm=True).sum()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 5, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def usual_engine(images: Tensor, stage: int) -> Callable[[], float]:
    network = Embedder(MODEL).to(images.device)
    settings = {"train_batch_size": 2, "gradient_clipping": 5, "zero_optimization": {"stage": stage}}
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    engine, *_ = deepspeed.initialize(model=network, optimizer=optimizer, config=settings)

    def step() -> float:
        loss = engine(images, before_norm=True).sum()
        engine.backward(loss)
        engine.step()
        return loss.item()

    return step


def our_engine(images: Tensor, stage: int) -> Callable[[], float]:
    layout = BatchLayout(1, 1, len(images))
    settings, device = schema.Engine(zero_stage=stage), images.device
    engine = Engine(Embedder(MODEL).to(device), schema.Optimizer(), layout, settings, Laps(device))

    def step() -> float:
        loss = engine.features(images).sum()
        engine.backward(loss)
        engine.update(engine.gradient_norm(), skip=torch.zeros((), device=device))
        return loss.item()

    return step
