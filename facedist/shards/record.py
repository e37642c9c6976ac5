"""One sample on disk: `KEY.jpg`, `KEY.cls` and perhaps `KEY.json` in a USTAR file, and one row of the index."""

import json
import tarfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

FORMAT_VERSION = 1
MANIFEST_NAME = "manifest.json"
INDEX_NAME = "index.npy"
ATTRIBUTES_NAME = "attributes.npy"
UNLABELLED = -1  # the code of an attribute that a sample has no value for

# Where a sample's JPEG lies in its shard. Rows follow the samples' order, shard after shard.
INDEX_ROW = np.dtype([("offset", "<u8"), ("size", "<u4"), ("crc32", "<u4"), ("label", "<u4")])

HEADER_SIZE = tarfile.BLOCKSIZE
END_OF_SHARD = bytes(2 * tarfile.BLOCKSIZE)

# A header but for its name, size and checksum. It has no owner and no time, so equal samples give equal bytes.
_BLANK = tarfile.TarInfo("").tobuf(tarfile.USTAR_FORMAT)
_MODE_AND_OWNER, _TIME, _TYPE_AND_REST = _BLANK[100:124], _BLANK[135:148], _BLANK[154:]
_FIXED_SUM = int(_BLANK[148:154], 8) - sum(_BLANK[124:135])


class Sample(NamedTuple):
    key: int
    label: int
    jpeg: bytes
    attributes: bytes = b""  # JSON, in a set that has any


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


def encode(sample: Sample) -> bytes:
    """The sample's tar members. The JPEG starts HEADER_SIZE bytes in."""
    members = _member(b"%09d.jpg" % sample.key, sample.jpeg) + _member(b"%09d.cls" % sample.key, b"%d" % sample.label)
    return members + _member(b"%09d.json" % sample.key, sample.attributes) if sample.attributes else members


def attribute_encoder(attributes: Sequence[tuple[str, Sequence[object]]]) -> Callable[[NDArray[Any]], bytes]:
    """From each attribute's name and values, a function from a sample's codes to its JSON."""
    if not attributes:
        return lambda codes: b""
    pairs = [[json.dumps({name: value})[1:-1].encode() for value in values] for name, values in attributes]
    return lambda codes: (
        b"{%s}" % b", ".join([texts[code] for texts, code in zip(pairs, codes.tolist(), strict=True) if code >= 0])
    )


def _member(name: bytes, content: bytes) -> bytes:
    """What tarfile would write. Through tarfile, the headers take over a third of packing's time."""
    size = b"%011o" % len(content)
    checksum = _FIXED_SUM + sum(name + size)
    fields = (name.ljust(100, b"\0"), _MODE_AND_OWNER, size, _TIME, b"%06o" % checksum, _TYPE_AND_REST)
    return b"".join((*fields, content, bytes(-len(content) % tarfile.BLOCKSIZE)))
