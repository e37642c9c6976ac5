"""Which of a source's images are packed, and the classes that remain."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from facedist.errors import DataError
from facedist.faces.images import image_sides
from facedist.packing.attributes import Column
from facedist.packing.source import Source
from facedist.packing.staging import Result, Staging
from facedist.packing.workers import Tick, in_workers
from facedist.shards.exclusion import Exclusion
from facedist.tables import column_name
from facedist.terminal import Meter, say

_IMAGES_PER_TASK = 2000
_ALSO_IN_SPLIT = {"train": ["training"], "test": ["public_test", "private_test"]}


class Selection(NamedTuple):
    images: NDArray[np.int64]
    classes: NDArray[np.int64]  # the new class of each of the source's
    identities: list[str]


def select(source: Source, staging: Staging, split: str | None, exclude: Path | None, min_size: int) -> Selection:
    kept = in_split(source, split)
    if exclude:
        kept &= not_excluded(source.identities, source.aliases, exclude)[source.labels]
    images = np.flatnonzero(kept)
    if min_size and len(images):
        large = _large_enough(source, staging, images, min_size)
        say(f"Left out {(~large).sum():,} of {len(images):,} images, which have a side under {min_size} pixels.")
        images = images[large]
    if not len(images):
        raise DataError("no image is left to pack. Check --min-size and --exclude.")
    if source.class_attribute:
        return Selection(images, np.arange(source.labels.max() + 1), [])
    if exclude:
        _forget_values(source, images)
    return Selection(images, *renumber(source.identities, source.labels[images]))


def _forget_values(source: Source, images: NDArray[np.int64]) -> None:
    """A category that only excluded people had may be their name or address."""
    for name, (values, codes) in source.attributes.items():
        if values and not isinstance(values[0], bool):
            used = set(np.unique(codes[images]).tolist())
            source.attributes[name] = Column.of(
                [value if at in used else None for at, value in enumerate(values)], codes
            )


def not_excluded(identities: list[str], aliases: dict[str, str], path: Path) -> NDArray[np.bool_]:
    if not identities:
        raise DataError("--exclude names identities, and this set has none.")
    exclusion = Exclusion(path)
    kept = exclusion.keeps(identities, aliases)
    say(exclusion.report())
    return kept


def renumber(identities: list[str], labels: NDArray[np.int64]) -> tuple[NDArray[np.int64], list[str]]:
    """Each class's new number, and the names of those that `labels` has."""
    present = np.bincount(labels, minlength=len(identities)) > 0
    return np.cumsum(present) - 1, [name for name, kept in zip(identities, present.tolist(), strict=True) if kept]


def in_split(source: Source, split: str | None) -> NDArray[np.bool_]:
    """By default only the training images, so that a test set never slips into training."""
    if source.splits is None:
        if split not in (None, "all"):
            raise DataError(f"--split is {split}, but this source has no splits.")
        return np.ones(len(source.labels), bool)
    names, codes = source.splits
    wanted = column_name(split or ("train" if len(names) > 1 else "all"))
    chosen = [wanted in ("all", name) or name in _ALSO_IN_SPLIT.get(wanted, ()) for name in names]
    listed = ", ".join(str(name) or "(blank)" for name in names)
    if not any(chosen):
        raise DataError(f"this source has no split called {wanted}. Give --split one of: {listed}, all.")
    kept = np.array(chosen)[codes]
    if not kept.all():
        say(f"Taking the {wanted} split, {kept.sum():,} of {len(kept):,} images. --split may be: {listed}, all.")
    elif split is None and names != ["train"] and names[0]:
        say(f"All the images are of the {listed} split.")
    return kept


def _large_enough(source: Source, staging: Staging, images: NDArray[np.int64], min_size: int) -> NDArray[np.bool_]:
    def measure(number: int, tick: Tick) -> NDArray[np.int64]:
        part = images[number * _IMAGES_PER_TASK : (number + 1) * _IMAGES_PER_TASK]

        def work() -> Result:
            sides = np.full(len(part), np.iinfo(np.int64).max)  # an unreadable one stays, to be listed
            with source.reader() as read:
                for place, image in enumerate(part.tolist()):
                    try:
                        sides[place] = min(image_sides(read(image)))
                    except DataError:
                        continue
            return Result({}, {"sides": sides})

        result = staging.remember(f"sides-{number:06d}", [part, source.stamp(part)], work)
        tick(len(part))
        return result.arrays["sides"]

    with (
        Meter("measure", len(images)) as meter,
        in_workers(measure, -(-len(images) // _IMAGES_PER_TASK), meter) as parts,
    ):
        return np.concatenate([sides >= min_size for sides in parts])
