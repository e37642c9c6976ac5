"""What a model needs of the library that runs it."""

from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Crops = NDArray[np.uint8]  # RGB, [n, image_size, image_size, 3]
Embeddings = NDArray[np.float32]  # [n, embedding_size]


def batch_size_for(side: int, *, on_gpu: bool) -> int:
    """A power of two up to 256, whatever the number of cores. A CPU is fastest while activations stay in its cache."""
    size = 256 if on_gpu else 16
    while size > 8 and size * side**2 > (256 if on_gpu else 16) * 128**2:
        size //= 2
    return size


class Network(Protocol):
    image_size: int
    embedding_size: int
    batch_size: int
    threads: int  # the cores that this process may use

    def digest(self) -> str: ...

    def parameters(self) -> int: ...

    def gflops(self) -> float | None: ...

    def run(self, batches: Iterable[Crops], flip: bool) -> Iterator[Embeddings]:
        """Raw embeddings of each batch, with the mirror's added if `flip`."""
        ...
