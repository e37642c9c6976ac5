"""Scoring an expression head on labelled faces: folders by expression, FER2013's CSV, or shards."""

import hashlib
import re
from collections import deque
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from facedist.errors import DataError
from facedist.evaluation.embedding import embed_shared
from facedist.evaluation.scored import what_was_scored
from facedist.faces.images import reading
from facedist.inference.crops import Crop, to_photo
from facedist.inference.expression import ExpressionModel
from facedist.packing.annotations import open_table
from facedist.packing.fer2013 import PixelSource, find_pixel_table, open_expression_folders
from facedist.packing.folders import Folder
from facedist.packing.repack import ShardSource
from facedist.packing.selection import in_split
from facedist.packing.source import Source
from facedist.packing.survey import expression_column, survey
from facedist.paths import is_dir, is_file
from facedist.results import ExpressionResult
from facedist.shards.expressions import EXPRESSIONS, Framing, expression_name
from facedist.shards.record import MANIFEST_NAME
from facedist.terminal import printable

if TYPE_CHECKING:
    from facedist.distributed import World

_HEADER_BYTES = 4096
_PIXELS_COLUMN = re.compile(rb'(^|[\s,;"\xbf\xfe\xff])pixels["\s,;]', re.IGNORECASE)  # perhaps after a byte order mark


@dataclass(frozen=True)
class ExpressionSet:
    name: str
    source: Source
    images: NDArray[np.int64]  # those of the source that are scored
    names: list[str]  # of the classes
    labels: NDArray[np.int64]  # places in `names`, for each of `images`
    framing: Framing
    align: bool | None  # whether the user called them photos, or crops

    @cached_property
    def digest(self) -> str:
        """Of its labels, wherever its files lie."""
        return hashlib.sha256(repr(self.names).encode() + self.labels.tobytes()).hexdigest()

    @property
    def protocol(self) -> str:
        images = {True: "photos, aligned by YuNet", False: "taken as crops", None: str(self.framing)}[self.align]
        return f"expressions, flip test; {images}"


def read_expression_set(path: Path, split: str | None, align: bool | None) -> ExpressionSet | None:
    """None if `path` is another kind of benchmark."""
    if not (source := _open(path)):
        return None
    if not (column := expression_column(source)):
        raise DataError(f"the shards in {path} have no expressions. Identities are scored on a list of pairs.")
    has_several = source.splits is not None and len(source.splits.values) > 1
    split = split or ("test" if has_several else None)
    values, codes = source.attributes[column]
    if not len(images := np.flatnonzero(in_split(source, split) & (codes >= 0))):
        raise DataError(f"no image of {path} has an expression.")
    own = [expression_name(value) for value in values]
    names = list(dict.fromkeys([*EXPRESSIONS, *own]))
    labels = np.array([names.index(name) for name in own])[codes[images]]
    name = "/".join(path.resolve().parts[-2:]) if path.name.lower() in ("test", "val", "train") else path.resolve().stem
    framing = survey(source, images) or Framing()
    return ExpressionSet(f"{name}/{split}" if split else name, source, images, names, labels, framing, align)


def _open(path: Path) -> Source | None:
    if is_dir(path):
        if is_file(path / MANIFEST_NAME):
            return ShardSource(str(path))
        if table := find_pixel_table(folder := Folder(path)):
            return _open(table)
        return None if "meta" in folder.folders else open_expression_folders(folder)  # IJB has half a million files
    if not is_file(path) or path.suffix.lower() == ".bin":
        return None
    with path.open("rb") as file:
        if not _PIXELS_COLUMN.search(file.read(_HEADER_BYTES).replace(b"\0", b"")):
            return None
    return PixelSource(path, *open_table(path, ()))


def score_expressions(
    model: ExpressionModel, faces: ExpressionSet, world: "World | None" = None
) -> ExpressionResult | None:
    """Every rank calls this alike, and rank 0 gets the result."""
    classifier = model.classifier
    parts = embed_shared(classifier, len(faces.images), lambda place: _crop(model, faces, place), world)
    if world and not world.is_main:
        deque(parts, maxlen=0)
        return None
    labels = list(dict.fromkeys([*faces.names, *model.labels]))
    places = np.array([labels.index(label) for label in model.labels])
    answers = np.concatenate([places[model.probabilities(part).argmax(1)] for part in parts])
    matrix = np.bincount(faces.labels * len(labels) + answers, minlength=len(labels) ** 2).reshape(len(labels), -1)
    recall = [right / total if total else None for right, total in zip(matrix.diagonal(), matrix.sum(1), strict=True)]
    labels = list(map(printable, labels))
    return ExpressionResult(
        **what_was_scored(classifier, faces),
        num_images=len(answers),
        accuracy=matrix.trace() / len(answers),
        balanced_accuracy=float(np.mean([share for share in recall if share is not None])),
        labels=labels,
        recall=dict(zip(labels, recall, strict=True)),
        confusion_matrix=matrix.tolist(),
    )


def _crop(model: ExpressionModel, faces: ExpressionSet, place: int) -> Crop:
    """The set's image, framed as the model's own were."""
    image = int(faces.images[place])
    name = faces.source.describe(image)
    with reading(name), faces.source.reader() as read:
        data = read(image)
    photo, own = to_photo(data, name), faces.framing
    if faces.align:
        return model.find(photo, name)
    if faces.align is False:
        own = model.framing.model_copy(update={"equalised": own.equalised})
    return model.reframe(photo, own, name)
