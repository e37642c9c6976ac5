"""facedist's own shards as a source, to drop people from them, mend them or reshuffle them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress

import numpy as np
from numpy.typing import NDArray

from facedist.errors import DataError
from facedist.packing.attributes import Column
from facedist.packing.source import Source
from facedist.shards.reader import ShardSet


class ShardSource(Source):
    def __init__(self, location: str) -> None:
        self.shards = ShardSet(location)
        manifest, codes = self.shards.manifest, self.shards.attribute_codes()
        super().__init__("shards", manifest.identities, self.shards.index["label"].astype(np.int64))
        self.attributes = {each.name: Column(each.values, codes[:, at]) for at, each in enumerate(manifest.attributes)}
        self.aliases, self.alignment = manifest.aliases, manifest.alignment
        self.class_attribute = manifest.class_attribute

    def reader(self) -> AbstractContextManager[Callable[[int], bytes]]:
        return nullcontext(self._read)

    def describe(self, number: int) -> str:
        return self.shards.describe(number)

    def stamp(self, numbers: NDArray[np.int64]) -> str:
        return self.shards.manifest.index_sha256

    def _read(self, number: int) -> bytes:
        with suppress(FileNotFoundError):
            if image := self.shards.jpeg(number):
                return image
        raise DataError("it is damaged or missing")
