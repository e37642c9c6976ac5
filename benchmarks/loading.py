"""Images from one core: a DataLoader's one worker and the process that receives from it share that core."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from baselines import stock_loader
from inputs import Setup
from measuring import seconds_for
from table import print_ratio, rate

from facedist.config.schema import Data
from facedist.data.mixture import Mixture
from facedist.data.order import BatchLayout
from facedist.data.stream import Batches, batches_in_hand, stream

LATENCY_SECONDS = 0.005


def loader(setup: Setup) -> None:
    shards, batch_size = setup.write_shards(), 8 if setup.quick else 256
    setup.config()  # for the allocator's settings, which both sides then have
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    torch.set_num_threads(1)

    def ours(run_length: int, latency: float = 0, **settings: object) -> Iterator[object]:
        batches = Batches(
            Mixture(Data(**{"shards": shards, "run_length": run_length, **settings})),
            BatchLayout(1, 1, batch_size),
            0,
            0,
        )
        batches.data.open_cache()
        with _slow_reads(latency):
            return stream(batches, range(1 << 30), 1, torch.device("cpu"))

    def compare(work: str, against: str, *sides: Callable[[], Iterator[object]], notes: str = "") -> None:
        rounds = [[_seconds_for_a_batch(side(), setup.quick) for side in sides] for _ in range(1 if setup.quick else 3)]
        print_ratio(work, against, *zip(*rounds, strict=True), notes, show=rate(batch_size))

    for side in (112, 224):
        stock = partial(stock_loader, list(map(str, shards.glob("*.tar"))), batch_size, side)
        work, notes = f"Loader on one core, for a network at {side}", "facedist leaves the transforms to the device"
        compare(work, "stock webdataset and Pillow", stock, partial(ours, 16), notes=notes)
    for length in (16, 1):
        sides = partial(ours, length), partial(ours, length, LATENCY_SECONDS)
        compare(f"Loader with 5 ms added to each read, runs of {length}", "itself with none added", *sides)
    if setup.served_at:
        url = f"{setup.served_at}/{setup.scratch.name}/{shards.name}"
        stock = partial(stock_loader, [f"{url}/{path.name}" for path in shards.glob("*.tar")], batch_size, 112)
        for name, length, cache in (("runs of 16", 16, None), ("runs of 64", 64, None), ("cached", 16, setup.scratch)):
            side = partial(ours, length, shards=url, cache=cache)
            compare(f"Loader from a server, {name}", "stock webdataset and Pillow", stock, side)


@contextmanager
def _slow_reads(seconds: float) -> Iterator[None]:
    """For the workers that are forked in the block."""
    read = os.pread

    def slow_read(*arguments: int) -> bytes:
        time.sleep(seconds)
        return read(*arguments)

    with mock.patch("os.pread", slow_read if seconds else read):
        yield


def _seconds_for_a_batch(batches: Iterator[object], quick: bool) -> float:
    first = seconds_for(lambda: next(batches), batches_in_hand(1))
    return seconds_for(lambda: next(batches), 2 if quick else max(10, round(4 / first)))
