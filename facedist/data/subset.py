"""The part of one shard set that a run uses."""

import hashlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from facedist.config.schema import Data
from facedist.errors import DataError
from facedist.seeding import derive_seed, permute
from facedist.shards.exclusion import Exclusion
from facedist.shards.reader import ShardSet

_PART = 1 << 15  # samples at a time: a permutation of millions at once needs a gigabyte


class Subset:
    """Exclusions come first, then the limit on identities, then that on images. With one seed, a lower limit gives
    part of what a higher one does. Its arrays are never written again, so forked workers share them.
    """

    def __init__(self, shards: ShardSet, settings: Data, exclusion: Exclusion | None) -> None:
        self.shards, manifest = shards, shards.manifest
        self.num_samples, self.num_classes = manifest.num_samples, len(manifest.classes)
        self.fingerprint = manifest.index_sha256
        self._samples: NDArray[np.uint32] | None = None  # ascending, or None for all
        self._classes = np.arange(self.num_classes)
        if manifest.class_attribute and (exclusion or settings.max_identities):
            raise DataError(f"{shards.location} has no identities for data.exclude or data.max_identities to choose.")
        samples = self._of_kept_classes(settings, exclusion) if exclusion or settings.max_identities else None
        count = self.num_samples if samples is None else len(samples)
        if settings.max_images and settings.max_images < count:
            chosen = _choose(settings.max_images, count, derive_seed(settings.subset_seed, "images"))
            samples = chosen if samples is None else samples[chosen]
        if samples is None:
            return
        self._samples, self.num_samples = samples, len(samples)
        self.fingerprint = hashlib.sha256(self.fingerprint.encode() + hashlib.sha256(samples.data).digest()).hexdigest()
        if not manifest.class_attribute:
            present = np.zeros(self.num_classes, bool)
            for part in self.scan():
                present[shards.index["label"][part]] = True
            self._classes, self.num_classes = np.cumsum(present) - 1, int(present.sum())

    def stored(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """The set's own numbers for these of the subset."""
        return numbers if self._samples is None else self._samples[numbers].astype(np.int64)

    def scan(self, count: int = _PART) -> Iterator[NDArray[np.int64]]:
        """Those numbers for the whole subset, `count` at a time."""
        for first in range(0, self.num_samples, count):
            yield self.stored(np.arange(first, min(first + count, self.num_samples)))

    def labels(self, samples: NDArray[np.int64]) -> NDArray[np.int64]:
        return self._classes[self.shards.labels(samples)]

    def stand_ins(self, sample: int) -> list[int]:
        """The subset's other samples of this one's class, from the next one on."""
        same = self.shards.samples_of(int(self.shards.index["label"][sample]))
        if self._samples is not None:
            places = np.searchsorted(self._samples, same.astype(np.uint32)).clip(max=self.num_samples - 1)
            same = same[self._samples[places] == same]
        return [*same[same > sample].tolist(), *same[same < sample].tolist()]

    def _of_kept_classes(self, settings: Data, exclusion: Exclusion | None) -> NDArray[np.uint32] | None:
        manifest, sizes = self.shards.manifest, self.shards.class_sizes()
        kept = (sizes > 0) & (exclusion.keeps(manifest.identities, manifest.aliases) if exclusion else True)
        if not len(classes := np.flatnonzero(kept)):
            raise DataError(f"data.exclude leaves nobody in {self.shards.location}.")
        if settings.max_identities and settings.max_identities < len(classes):
            chosen = _choose(settings.max_identities, len(classes), derive_seed(settings.subset_seed, "identities"))
            kept[np.delete(classes, chosen)] = False
        if sizes[kept].sum() == self.num_samples:
            return None
        parts = [
            (first + np.flatnonzero(kept[labels])).astype(np.uint32) for first, labels in self.shards.scan_labels()
        ]
        return np.concatenate(parts)


def _choose(count: int, among: int, seed: int) -> NDArray[np.uint32]:
    chosen = np.empty(count, np.uint32)
    for first in range(0, count, _PART):
        chosen[first : first + _PART] = permute(np.arange(first, min(first + _PART, count)), among, seed)
    chosen.sort()
    return chosen
