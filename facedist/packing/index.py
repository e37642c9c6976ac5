"""An index and a manifest for plain WebDataset tars, which stay where and as they are."""

import hashlib
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from facedist.errors import DataError
from facedist.faces.images import image_sides, is_ready
from facedist.faces.names import is_image_name
from facedist.locations import is_url
from facedist.packing.foreign import Scans, scan_tar
from facedist.packing.left_out import LeftOut
from facedist.packing.selection import not_excluded, renumber
from facedist.packing.staging import Result, staging_in
from facedist.packing.tar import read_members
from facedist.packing.tar_streams import PIPE, list_tars, open_tar
from facedist.packing.workers import Tick
from facedist.shards.manifest import MAX_IMAGE_SIZE, Manifest, ShardInfo
from facedist.shards.record import INDEX_NAME
from facedist.shards.writer import write_array
from facedist.terminal import say

_IMAGES_TO_FIND_SIZE = 100
_USE_PACK = "Use `facedist pack`, which takes them"


def index(patterns: Sequence[str], out: Path, *, exclude: Path | None = None) -> Manifest:
    """`out` is new or empty, or is the tars' own folder."""
    tars = list_tars(patterns)
    if piped := next((tar for tar in tars if tar.startswith(PIPE)), None):
        raise _no_offsets(piped)
    size = _usual_size(tars)
    is_their_folder = out.resolve() in {Path(tar).parent.resolve() for tar in tars if not is_url(tar)}
    with staging_in(out, may_hold_more=is_their_folder) as staging:
        scans = Scans(tars, staging, f"index {size}", lambda number, tick: _scan(tars[number], size, tick))
        way_out = "`facedist pack` converts images of other formats and sizes"
        left_out = LeftOut(staging, len(scans.rows) + len(scans.unreadable), way_out)
        left_out.add(scans.unreadable, [])
        rows, ends, identities = scans.rows, scans.ends, scans.identities
        if exclude:
            kept = np.flatnonzero(not_excluded(identities, {}, exclude)[rows["label"]])
            if not len(kept):
                raise DataError(f"{exclude} leaves no image.")
            rows, ends = rows[kept], np.searchsorted(kept, ends)
            classes, identities = renumber(identities, rows["label"])
            rows["label"] = classes[rows["label"]]
        counts = np.diff(ends, prepend=0).tolist()
        manifest = Manifest(
            source_format="indexed",
            image_size=size,
            seed=0,
            shuffled=_is_shuffled(rows["label"]),
            num_samples=len(rows),
            num_identities=len(identities),
            index_sha256=write_array(staging.folder / INDEX_NAME, [rows], len(rows)),
            shards=[
                ShardInfo(name=_name(tar, out), origin=tar, num_samples=count, **facts["file"])
                for tar, count, facts in zip(tars, counts, scans.facts, strict=True)
            ],
            identities=identities,
        )
        manifest.save(staging.folder)
        staging.commit([INDEX_NAME, *left_out.write()])
    say(f"The images are {size}x{size}, and were taken as aligned crops: no face was detected or aligned.")
    left_out.report()
    return manifest


def _name(tar: str, out: Path) -> str:
    return (
        unquote(tar.rpartition("/")[2])
        if is_url(tar)
        else os.path.relpath(Path(tar).parent.resolve() / Path(tar).name, out.resolve())
    )


def _no_offsets(tar: str) -> DataError:
    return DataError(f"{tar} is compressed or piped, so training could not enter it at an offset. {_USE_PACK}.")


def _usual_size(tars: list[str]) -> int:
    sizes = Counter[tuple[int, int]]()
    for tar in tars:
        with open_tar(tar) as (read, is_plain):
            if not is_plain:
                raise _no_offsets(tar)
            images = (member.content for member in read_members(read, tar) if is_image_name(member.name))
            for image in islice(images, _IMAGES_TO_FIND_SIZE):
                with suppress(DataError):
                    sizes[image_sides(image)] += 1
        for (width, height), _ in sizes.most_common(1):
            if width != height or width > MAX_IMAGE_SIZE:
                raise DataError(f"{tar} has images of {width}x{height}, which are not face crops. {_USE_PACK}.")
            return width
    raise DataError(f"{tars[0]} holds no image. A sample is KEY.jpg and KEY.cls.")


def _scan(tar: str, size: int, tick: Tick) -> Result:
    digest, length = hashlib.sha256(), 0

    def keep(image: bytes, offset: int) -> int:
        if not is_ready(image, size):
            raise DataError(f"it is not an intact, upright {size}x{size} JPEG")
        return offset

    def read_and_hash(count: int) -> bytes:
        nonlocal length
        digest.update(data := read(count))
        length += len(data)
        return data

    with open_tar(tar) as (read, is_plain):
        if not is_plain:
            raise _no_offsets(tar)
        result = scan_tar(read_and_hash, tar, keep, tick)
    file = {"num_bytes": length, "sha256": digest.hexdigest()}
    return Result({**result.facts, "file": file}, {"rows": result.arrays["rows"]})


def _is_shuffled(labels: NDArray[np.uint32]) -> bool:
    """Whether neighbours share a class no more often than by chance, so that a run of them is as varied as any draw."""
    by_chance = np.square(np.bincount(labels) / len(labels)).sum()
    return len(labels) > 1 and bool((labels[1:] == labels[:-1]).mean() <= by_chance + 0.02)
