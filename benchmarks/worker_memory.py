"""worker_memory.py FOLDER IMAGES SHARE: print the private bytes of a loader worker that reads a share of a large set.

The set is made in the new FOLDER, with 20 images for each identity. Its index is of full size, but points at the same
few images again and again. Use a process for each measurement: a worker starts as a copy of its parent.
"""

import sys
from pathlib import Path

import numpy as np
import psutil
import torch

from facedist.config.schema import Data
from facedist.data.mixture import Mixture
from facedist.data.order import BatchLayout
from facedist.data.stream import Batches, stream
from facedist.faces.synthetic import write_people
from facedist.files import flush_to_disk
from facedist.packing.pack import pack
from facedist.shards.writer import write_array

_ROWS_PER_PART = 100_000


def write_set(folder: Path, count: int) -> None:
    write_people(folder / "faces", range(10), 10)
    manifest = pack(folder / "faces", folder / "shards")
    rows = np.resize(np.load(folder / "shards" / "index.npy"), _ROWS_PER_PART)

    def part(first: int) -> np.ndarray:
        rows["label"] = np.arange(first, first + len(rows)) % (count // 20)
        return rows[: count - first]

    checksum = write_array(folder / "shards" / "index.npy", map(part, range(0, count, len(rows))), count)
    flush_to_disk(folder / "shards" / "index.npy")  # or its pages would count as dirty
    manifest.identities = [str(number) for number in range(count // 20)]
    manifest.num_samples = manifest.shards[0].num_samples = count
    manifest.num_identities, manifest.index_sha256 = count // 20, checksum
    manifest.save(folder / "shards")


def main(folder: Path, count: int, share: float) -> None:
    write_set(folder, count)
    data = Mixture(Data(shards=folder / "shards", max_images=int(share * count)))
    batches = stream(Batches(data, BatchLayout(1, 1, 64), 0, 0), range(1 << 30), 1, torch.device("cpu"))
    for _ in range(300):
        next(batches)
    (worker,) = psutil.Process().children()
    print(sum(area.private_dirty for area in worker.memory_maps()))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
