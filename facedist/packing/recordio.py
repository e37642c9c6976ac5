"""InsightFace's `train.rec` and `train.idx`, read without MXNet.

A record is an image exactly when it has a payload, and its class comes from its own header. The identity
table that some sets carry is never used: float32 rounds its keys once a set passes 2^24 records.
"""

import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from facedist.errors import DataError
from facedist.faces.images import MAX_IMAGE_BYTES
from facedist.packing.source import Source, stamp_files
from facedist.paths import is_file

_MAGIC = 0xCED7230A
_CHUNK = struct.Struct("<II")  # the magic, then 3 bits of kind and 29 of length
_LENGTH_BITS = 29
_LENGTH_MASK = (1 << _LENGTH_BITS) - 1
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
_HEADER = struct.Struct("<IfQQ")  # the number of extra labels, the scalar label, two ids
_MAX_LABEL = 1 << 24  # float32 holds every whole number up to here
_READ_AHEAD = 4096  # records are read out of order, and Python would fetch 128 KiB for each
_RECORDS_PER_SCAN = 1 << 15


class RecordIOSource(Source):
    def __init__(self, path: Path) -> None:
        self._path, self._index_path = path, path.with_suffix(".idx")
        keys, offsets = self._read_index()
        if (size := path.stat().st_size) < offsets[-1] + _CHUNK.size:
            raise self._truncated(size, int(offsets[-1]))
        labels, has_payload = np.empty(len(keys), np.float32), np.empty(len(keys), bool)
        ends = np.append(offsets[1:], size)
        if offsets[0] != 0:
            raise self._unlisted(0)
        for start in range(0, len(keys), _RECORDS_PER_SCAN):
            part = slice(start, start + _RECORDS_PER_SCAN)
            labels[part], has_payload[part] = self._scan(offsets[part], ends[part])
        self._keys, self._offsets, labels = keys[has_payload], offsets[has_payload], labels[has_payload]
        if not len(labels):
            raise DataError(f"{path} holds no images.")
        with np.errstate(invalid="ignore"):
            wrong = ~((labels >= 0) & (labels < _MAX_LABEL) & (labels == np.floor(labels)))
        if wrong.any():
            raise DataError(
                f"{path}: record {self._keys[wrong][0]} has the label {labels[wrong][0]}, which is not a class number "
                f"(a whole number from 0 to {_MAX_LABEL - 1:,}). Rebuild the file with right labels."
            )
        classes, numbers = np.unique(labels.astype(np.int64), return_inverse=True)
        super().__init__("recordio", [str(label) for label in classes.tolist()], numbers)
        self.keys = self._keys

    @contextmanager
    def reader(self) -> Iterator[Callable[[int], bytes]]:
        with self._path.open("rb", buffering=_READ_AHEAD) as file:

            def read(number: int) -> bytes:
                record, _ = self._read_record(file, int(self._offsets[number]))
                return record[_HEADER.size + 4 * _HEADER.unpack_from(record)[0] :]

            yield read

    def describe(self, number: int) -> str:
        return f"record {self._keys[number]}"

    def stamp(self, numbers: NDArray[np.int64]) -> str:
        return stamp_files([self._path.absolute()])

    def _read_index(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Keys and byte offsets, in the order of the records in the file."""
        if not is_file(self._index_path):
            raise DataError(f"{self._index_path} is missing. It comes with {self._path.name}: copy both.")
        try:
            with warnings.catch_warnings(action="error"):  # an empty file only warns
                table = np.loadtxt(self._index_path, dtype=np.int64, ndmin=2, encoding="utf-8-sig")
            keys, offsets = table[np.argsort(table[:, -1])].T
        except (ValueError, UserWarning) as error:
            raise DataError(f"{self._index_path} should have a key and an offset on each line: {error}") from None
        for name, values in (("key", np.sort(keys)), ("offset", offsets)):
            if values[0] < 0 or (np.diff(values) == 0).any():
                raise DataError(f"{self._index_path} has a negative or repeated {name}. Copy it again.")
        return keys, offsets

    def _scan(
        self, offsets: NDArray[np.int64], ends: NDArray[np.int64]
    ) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """The first label of each record and whether a payload follows, checking that it fills its place exactly."""
        with self._path.open("rb") as file:
            # Mapped for one scan only, so that the pages it touches are not all held at once.
            words = np.memmap(file, dtype="<u4", mode="r", shape=(self._path.stat().st_size // 4,))
            magic, frame, extra, scalar, first = (words.take(offsets // 4 + i, mode="clip") for i in (0, 1, 2, 3, 8))
            length = frame.astype(np.int64)  # a record in several parts has high bits set, and fails the test below
            header = _HEADER.size + 4 * extra.astype(np.int64)
            labels, has_payload = np.where(extra > 0, first, scalar).view("<f4"), length > header
            plain = (magic == _MAGIC) & (offsets % 4 == 0) & (header <= length) & (length <= MAX_IMAGE_BYTES)
            for number in np.flatnonzero(~plain | (offsets + _CHUNK.size + length + -length % 4 != ends)):
                record, end = self._read_record(file, int(offsets[number]))
                if end < ends[number]:
                    raise self._unlisted(end)
                if end > ends[number]:
                    raise self._damaged(int(offsets[number]), "runs into the next one")
                count, label, _, _ = _HEADER.unpack_from(record)
                labels[number] = struct.unpack_from("<f", record, _HEADER.size)[0] if count else label
                has_payload[number] = len(record) > _HEADER.size + 4 * count
        return labels, has_payload

    def _read_record(self, file: BinaryIO, offset: int) -> tuple[bytes, int]:
        """The record at `offset`, and the offset after it."""
        parts: list[bytes] = []
        end = file.seek(offset)
        while True:
            magic, frame = _CHUNK.unpack(self._read_exactly(file, _CHUNK.size))
            kind, length = frame >> _LENGTH_BITS, frame & _LENGTH_MASK
            if magic != _MAGIC or kind not in ((_MIDDLE, _LAST) if parts else (_WHOLE, _FIRST)):
                raise self._damaged(offset, "is not a RecordIO record")
            end += _CHUNK.size + length + -length % 4
            if end - offset > MAX_IMAGE_BYTES:
                raise self._damaged(offset, f"is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB")
            parts.append(self._read_exactly(file, length + -length % 4)[:length])
            if kind in (_WHOLE, _LAST):
                break
        # The writer cuts a record wherever the magic occurs in it, and leaves those four bytes out.
        record = _MAGIC.to_bytes(4, "little").join(parts)
        if len(record) < _HEADER.size or len(record) < _HEADER.size + 4 * _HEADER.unpack_from(record)[0]:
            raise self._damaged(offset, "is shorter than its header")
        return record, end

    def _read_exactly(self, file: BinaryIO, size: int) -> bytes:
        data = file.read(size)
        if len(data) < size:
            raise self._truncated(file.tell(), file.tell() - len(data) + size)
        return data

    def _truncated(self, size: int, needed: int) -> DataError:
        return DataError(
            f"{self._path} is truncated: it has {size:,} bytes, but its records reach byte {needed:,}. Copy it again."
        )

    def _damaged(self, offset: int, problem: str) -> DataError:
        return DataError(
            f"{self._path}: the record at byte {offset:,} {problem}. "
            f"The file is damaged, or {self._index_path.name} belongs to another: copy both again."
        )

    def _unlisted(self, offset: int) -> DataError:
        return DataError(
            f"{self._index_path} lists no record at byte {offset:,} of {self._path.name}, so images would be lost. "
            "It is cut short, or belongs to another file: copy both again."
        )
