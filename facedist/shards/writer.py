"""Writing shards and the arrays beside them."""

import hashlib
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from facedist.files import flush_to_disk, sha256
from facedist.shards import record
from facedist.shards.manifest import ShardInfo


def write_shard(path: Path, samples: Iterable[record.Sample]) -> tuple[ShardInfo, NDArray[np.void]]:
    """Write one tar; return its entry for the manifest and its rows of the index."""
    rows, digest, offset = [], hashlib.sha256(), 0
    with path.open("wb", buffering=1 << 20) as file:
        for sample in samples:
            rows.append((offset + record.HEADER_SIZE, len(sample.jpeg), zlib.crc32(sample.jpeg), sample.label))
            members = record.encode(sample)
            digest.update(members)
            offset += file.write(members)
        digest.update(record.END_OF_SHARD)
        offset += file.write(record.END_OF_SHARD)
    flush_to_disk(path)
    info = ShardInfo(name=path.name, num_samples=len(rows), num_bytes=offset, sha256=digest.hexdigest())
    return info, np.array(rows, dtype=record.INDEX_ROW)


def write_array(path: Path, parts: Iterable[NDArray[Any]], count: int) -> str:
    """Write parts that have `count` rows in all as one .npy file, holding one at a time. Returns its checksum."""
    with path.open("wb") as file:
        for part in parts:
            if not file.tell():
                header = {"descr": np.lib.format.dtype_to_descr(part.dtype), "fortran_order": False}
                np.lib.format.write_array_header_1_0(file, {**header, "shape": (count, *part.shape[1:])})
            file.write(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
    return sha256(path)
