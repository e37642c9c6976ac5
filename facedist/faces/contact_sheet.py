"""One picture of a shard set's crops, to judge their alignment and labels by eye."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageDraw

from facedist.errors import DataError
from facedist.faces.images import decode_crop
from facedist.files import replacing
from facedist.paths import exists
from facedist.seeding import derive_seed, permute
from facedist.shards.reader import ShardSet
from facedist.terminal import printable

_ROWS, _COLUMNS, _SIDE, _CAPTION = 12, 10, 112, 18
_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG", ".webp": "WEBP"}
_SIGNATURE = "facedist contact sheet"


def save_contact_sheet(shards: ShardSet, path: Path) -> None:
    """A row of images for each of a few classes, always the same ones. A damaged image is red."""
    if path.suffix.lower() not in _FORMATS:
        raise DataError(f"{path} should end in one of {', '.join(_FORMATS)}.")
    if exists(path) and not _is_sheet(path):
        raise DataError(f"{path} exists and is not a contact sheet. Remove it, or give --contact-sheet another name.")
    present = np.flatnonzero(shards.class_sizes())
    classes = np.sort(present[permute(np.arange(min(_ROWS, len(present))), len(present), derive_seed("sheet"))])
    sheet = Image.new("RGB", (_COLUMNS * _SIDE, len(classes) * (_SIDE + _CAPTION)), "white")
    for row, label in enumerate(classes.tolist()):
        name, top = str(shards.manifest.classes[label]), row * (_SIDE + _CAPTION)
        caption = printable(f"{name} {shards.manifest.aliases.get(name, '')}"[:200])
        ImageDraw.Draw(sheet).text((2, top + 2), caption, "black", font_size=_CAPTION - 5)
        for column, sample in enumerate(shards.samples_of(label)[:_COLUMNS].tolist()):
            jpeg, left = shards.jpeg(sample), column * _SIDE
            crop = Image.fromarray(decode_crop(jpeg, _SIDE)) if jpeg else Image.new("RGB", (_SIDE, _SIDE), "red")
            sheet.paste(crop, (left, top + _CAPTION))
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = _SIGNATURE
    with replacing(path) as file:
        sheet.save(file, _FORMATS[path.suffix.lower()], quality=90, exif=exif)


def _is_sheet(path: Path) -> bool:
    with suppress(OSError, Image.DecompressionBombError), Image.open(path, formats=list(_FORMATS.values())) as image:
        return image.getexif().get(ExifTags.Base.Software) == _SIGNATURE
    return False
