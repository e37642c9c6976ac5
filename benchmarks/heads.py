"""The head alone: forward, backward and the update, by SGD with momentum, at 512 dimensions."""

import gc
import statistics
from collections.abc import Callable
from functools import partial
from itertools import count

import peer
import psutil
import torch
from baselines import PlainHead, plain_optimizer
from inputs import Setup
from measuring import Work, head_flops, seconds_for, share_of_matrix_rate, working_memory
from table import duration, print_ratio, print_row
from torch import Tensor, nn

from facedist.config.schema import Config
from facedist.training.identities import build_head

_CLASS_COUNTS = (100_000, 300_000, 1_000_000, 3_000_000, 8_000_000, 15_000_000)


def head(setup: Setup) -> None:
    for margin in ("cosface", "arcface"):
        _compare(setup, setup.classes, 1, margin)


def sampled(setup: Setup) -> None:
    """At 2M classes the baselines spread over more than 24 GiB of glibc's heap."""
    roomy = setup.on_gpu or psutil.virtual_memory().available > 40 * 2**30
    _compare(setup, setup.many_classes or (3001 if setup.quick else 2_000_000 if roomy else 1_000_000), 0.2, "cosface")


def _compare(setup: Setup, total: int, rate: float, margin: str) -> None:
    """The sides run one after another, because two large heads need not fit together."""
    config, device = _config(setup, rate, margin), setup.world.device
    builders = {"plain autograd head": lambda config, total: PlainHead(config, total).to(device)}
    if setup.arcface_torch:
        builders["PartialFC_V2"] = partial(peer.partial_fc_v2, setup.arcface_torch, device=device)
    ours, our_bytes = _measure(setup, config, total, partial(_our_step, setup))
    for against, build in builders.items():
        theirs, their_bytes = _measure(setup, config, total, partial(_their_step, build))
        notes = f"{_share(setup, config, total, ours)}; works in {_gib(our_bytes)} against {_gib(their_bytes)}"
        notes += "; bf16 against fp32, as each ships" * (config.engine.precision == "bf16")
        notes += "; only theirs moves unsampled centres" * (rate < 1)
        print_ratio(f"Head, {margin}, {total:,} classes at rate {rate}", against, theirs, ours, notes)


def classes(setup: Setup) -> None:
    """Ends with as many as fit in 90% of the free memory, judging by the sizes before."""
    config = _config(setup, 0.1, "cosface")
    free = torch.cuda.mem_get_info()[0] if setup.on_gpu else psutil.virtual_memory().available
    most = float("inf")
    for wanted in (1000, 3000) if setup.quick else (*_CLASS_COUNTS, most):
        total = int(min(wanted, most))
        seconds, working = _measure(setup, config, total, partial(_our_step, setup))
        held = 2 * 4 * config.model.embedding_size * total
        notes = f"{_share(setup, config, total, seconds)}; holds {_gib(held)}, and works in {_gib(working)} more"
        print_row(f"Head, {total:,} classes at rate 0.1", ours=duration(statistics.median(seconds)), notes=notes)
        if total < wanted:
            break
        most = round(0.9 * free / (held + working) * total, -5)


def _config(setup: Setup, rate: float, margin: str) -> Config:
    batch_size = 16 if setup.quick else 1024
    return setup.config(f"global_batch_size={batch_size}", f"head.sample_rate={rate}", f"head.margin={margin}")


def _our_step(setup: Setup, config: Config, total: int, embeddings: Tensor, labels: Tensor) -> Work:
    ours, steps = build_head(config, total, setup.world), count()

    def step() -> None:
        ours.begin_step(labels[None], next(steps))
        ours.loss(embeddings, 0).backward()
        ours.end_step(config.head.optimizer.lr)

    return step


def _their_step(
    build: Callable[[Config, int], nn.Module], config: Config, total: int, embeddings: Tensor, labels: Tensor
) -> Work:
    theirs = build(config, total)
    optimizer = plain_optimizer(config.head.optimizer, theirs)

    def step() -> None:
        theirs(embeddings, labels.clone()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _measure(setup: Setup, config: Config, total: int, make_step: Callable[..., Work]) -> tuple[list[float], int]:
    """Each round's seconds, and the working memory. Every step has new embeddings and labels."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    device, batch_size = setup.world.device, config.global_batch_size
    embeddings = torch.empty(batch_size, config.model.embedding_size, device=device, requires_grad=True)
    labels = torch.empty(batch_size, dtype=torch.int64, device=device)
    step = make_step(config, total, embeddings, labels)

    def fresh_step() -> None:
        # On one batch a head soon learns it, and its softmax fills with values too small for a CPU's fast path.
        embeddings.detach().normal_()
        labels.random_(total)
        step()

    seconds_for(fresh_step, 2)
    return [seconds_for(fresh_step, 10 if setup.on_gpu else 1) for _ in range(5)], working_memory(fresh_step, device)


def _share(setup: Setup, config: Config, total: int, seconds: list[float]) -> str:
    flops = head_flops(config.global_batch_size, config.head.sample_rate * total, config.model.embedding_size)
    return share_of_matrix_rate(flops, statistics.median(seconds), setup.world.device)


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
