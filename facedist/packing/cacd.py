"""CACD (Chen, Chen and Hsu, 2014): one folder of `AGE_NAME_NUMBER.jpg`."""

import re
import unicodedata

import numpy as np

from facedist.errors import DataError
from facedist.faces.names import is_image_name
from facedist.packing.attributes import Column
from facedist.packing.folders import FileSource, Folder
from facedist.packing.source import Names, number_classes
from facedist.terminal import printable

_NAME = re.compile(r"([1-9]\d?)_(.+)_\d{4}\.\w+")


def open_cacd(root: Folder) -> FileSource | None:
    """`root` holds the images, or the folder CACD2000. None if this is another set."""
    inner = [name for name in root.folders if name.lower() == "cacd2000"]
    folder = root / inner[0] if inner else root
    names = list(filter(is_image_name, folder.files))
    matches = [_NAME.fullmatch(unicodedata.normalize("NFC", name)) for name in names]
    found = [match for match in matches if match]
    if 2 * len(found) <= len(names):
        return open_cacd(folder) if inner else None
    if len(found) < len(names):
        odd = folder.path / names[matches.index(None)]
        raise DataError(printable(f"{odd} is not named AGE_NAME_NUMBER like the rest of CACD. Rename or remove it."))
    files, numbers = Names(), np.arange(len(names))
    for name in names:
        files.append(name)
    classes = number_classes([printable(match[2]) for match in found], numbers)
    source = FileSource("cacd", *classes, folder.path, files, 1)
    source.attributes["age"] = Column.of([int(match[1]) for match in found], numbers)
    source.alignment = "none"
    return source
