"""`facedist pack` and `index` as whole commands, against loops in a process that is running already."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from baselines import align_loop, count_loop, reshard_loop, shard_writer_loop
from inputs import Setup
from measuring import seconds_for
from PIL import Image
from table import print_ratio

from facedist.faces.align import template

Side = Callable[[Path], object]  # writes into a new folder


def pack(setup: Setup) -> None:
    cores = sorted(os.sched_getaffinity(0))
    cases = [(100, cores)] if setup.quick else [(5000, cores), (100_000, cores), (100_000, cores[:1])]
    for count, allowed in cases:
        records = setup.write_recordio(count)
        os.sched_setaffinity(0, allowed)
        sides = partial(shard_writer_loop, records), _command("pack", records)
        _compare(setup, f"Pack {count:,} records on {len(allowed)} core(s)", "bare ShardWriter loop", *sides)


def foreign(setup: Setup) -> None:
    count = 100 if setup.quick else 100_000
    shard_writer_loop(setup.write_recordio(count), folder := setup.scratch / "tars")
    tars = sorted(folder.iterdir())
    _compare(
        setup,
        f"Index {count:,} samples",
        "counting with webdataset",
        lambda _: count_loop(tars),
        _command("index", folder),
    )
    subprocess.run(["gzip", "-1", *tars], check=True)
    sides = partial(reshard_loop, sorted(folder.iterdir())), _command("pack", folder)
    _compare(setup, f"Pack {count:,} samples from .tar.gz", "webdataset into ShardWriter", *sides)


def align(setup: Setup) -> None:
    """Photos of 250x250, as LFW's and CACD's are."""
    count, chance, photos = 20 if setup.quick else 20_000, np.random.default_rng(0), {}
    for number, crop in enumerate(setup.crops(min(count, 200))):
        crop.resize((250, 250), Image.Resampling.BICUBIC).save(setup.scratch / f"{number}.jpg", quality=90)
    for number in range(count):
        if number >= 200:
            shutil.copy(setup.scratch / f"{number % 200}.jpg", setup.scratch / f"{number}.jpg")
        photos[setup.scratch / f"{number}.jpg"] = 1.25 * template(112) + 55 + chance.normal(0, 3, (5, 2))
    rows = [
        f"{path},{number % 10}," + ",".join(map(str, points.ravel()))
        for number, (path, points) in enumerate(photos.items())
    ]
    (listed := setup.scratch / "list.csv").write_text("\n".join(["path,identity,x1,y1,x2,y2,x3,y3,x4,y4,x5,y5", *rows]))
    sides = partial(align_loop, photos), _command("pack", listed, "--align")
    _compare(setup, f"Pack {count:,} photos with --align", "OpenCV and scikit-image loop", *sides)


def _compare(setup: Setup, work: str, against: str, *sides: Side) -> None:
    out, seconds = setup.scratch / "out", [[] for _ in sides]
    for _ in range(1 if setup.quick else 3):
        for side, found in zip(sides, seconds, strict=True):
            found.append(seconds_for(partial(side, out)))
            shutil.rmtree(out, ignore_errors=True)
    print_ratio(work, against, *seconds)


def _command(*arguments: str | Path) -> Side:
    return lambda out: subprocess.run(
        [sys.executable, "-m", "facedist", *arguments, out], check=True, capture_output=True
    )
