"""What kind of crop a set of expressions holds, from a sample of its images."""

from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from facedist.errors import DataError
from facedist.faces.align import CROP_SIZE
from facedist.faces.framing import is_grey
from facedist.faces.images import decode_photo
from facedist.packing.repack import ShardSource
from facedist.packing.source import Source
from facedist.shards.expressions import FER2013_SIDE, Framing, expression_attribute

_SAMPLE = 64
_MOST = 0.9
# The median distance of the grey levels from a flat histogram's is about 2 for equalised faces, and 30 for LFW's.
_FLAT_DISTANCE = 10


def expression_column(source: Source) -> str | None:
    return expression_attribute({name: column.values for name, column in source.attributes.items()})


def survey(source: Source, images: NDArray[np.int64]) -> Framing | None:
    """Of `images` as the source has them. None for a set without expressions."""
    if not expression_column(source):
        return None
    if isinstance(source, ShardSource):
        return source.shards.manifest.expression_framing
    facts = []
    with source.reader() as read:
        for image in images[:: -(-len(images) // _SAMPLE)].tolist():
            with suppress(DataError):  # whoever reads them all reports it
                facts.append(_examine(decode_photo(read(image))))
    boxes, crops, grey, distances = np.array(facts or [(False, False, False, np.inf)]).T
    return Framing(
        fer2013_box=bool((boxes * grey).mean() >= _MOST),
        aligned=bool(crops.mean() >= _MOST),
        grey=bool(grey.mean() >= _MOST),
        equalised=bool(grey.mean() >= _MOST and np.median(distances) < _FLAT_DISTANCE),
    )


def _examine(photo: Image.Image) -> tuple[bool, bool, bool, float]:
    small = photo.resize((FER2013_SIDE, FER2013_SIDE), Image.Resampling.NEAREST)
    levels = np.sort(np.asarray(small)[..., 1], axis=None)
    return (
        photo.size == (FER2013_SIDE, FER2013_SIDE),
        photo.size == (CROP_SIZE, CROP_SIZE),
        is_grey(small),
        float(np.abs(levels - np.linspace(0, 255, len(levels))).mean()),
    )
