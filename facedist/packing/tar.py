"""The members of a tar, in one pass over a stream.

Not `tarfile`, which takes a damaged header for the end of the archive, and is many times slower.
"""

import os
import re
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from facedist.errors import DataError
from facedist.faces.images import MAX_IMAGE_BYTES

_BLOCK = 512
_ZEROS = bytes(_BLOCK)
_MAX_PADDING = 16 << 20
_ADLER_MODULUS = 65521
_PAX_PATH = re.compile(rb"(?:^|\n)\d+ path=([^\n]*)\n")


class Member(NamedTuple):
    name: str  # only ever text: it is never made a path
    offset: int
    content: bytes


def read_members(read: Callable[[int], bytes], where: str) -> Iterator[Member]:
    """The plain files, to the end of the stream: archives that were joined count as one."""
    at, padding, long_name = 0, 0, None
    while header := read(_BLOCK):
        if header == _ZEROS[: len(header)]:
            at, padding = at + len(header), padding + len(header)
            if padding > _MAX_PADDING:
                raise DataError(f"{where} has nothing but zeros from byte {at - padding:,}. Copy it again.")
            continue
        size = _checked_size(header, where, at)
        content = read(size + -size % _BLOCK)
        if len(content) < size:
            raise DataError(f"{where} is truncated in the member at byte {at:,}. Copy it again.")
        kind = header[156:157]
        if kind == b"x":
            long_name = path[1] if (path := _PAX_PATH.search(content)) else None
        elif kind == b"L":
            long_name = content.partition(b"\0")[0]
        else:
            if kind in b"0\0007":
                name = long_name or header[:100].partition(b"\0")[0]
                if not long_name and header[345] and header[257:263] == b"ustar\0":
                    name = header[345:500].partition(b"\0")[0] + b"/" + name
                yield Member(os.fsdecode(name), at + _BLOCK, content[:size])
            long_name = None
        at, padding = at + _BLOCK + len(content), 0
    if padding < _BLOCK:
        raise DataError(f"{where} is truncated: it stops at byte {at:,}, without a tar's end. Copy it again.")


def _checked_size(header: bytes, where: str, at: int) -> int:
    if at and len(header) < _BLOCK:
        raise DataError(f"{where} is truncated in the member at byte {at:,}. Copy it again.")
    try:
        size, checksum = int(header[124:136].strip(b"\0 ") or b"0", 8), int(header[148:156].strip(b"\0 "), 8)
    except ValueError:
        size = checksum = -1
    # The low half of Adler-32 is the sum of the bytes, and quicker than `sum`. The checksum's field counts as spaces.
    total = (zlib.adler32(header, 0) & 0xFFFF) - sum(header[148:156]) + 8 * ord(" ")
    if size < 0 or len(header) < _BLOCK or (total - checksum) % _ADLER_MODULUS:
        problem = f"has a damaged header at byte {at:,}. Copy it again" if at else "is not a tar file, or is damaged"
        raise DataError(f"{where} {problem}.")
    if size > MAX_IMAGE_BYTES:
        raise DataError(f"{where}: the member at byte {at:,} is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB.")
    return size
