"""Randomness without state: each value is a function of the seed and of where it is used.

Nothing here depends on a library's generator, so an upgrade cannot change the order of samples.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

_FEISTEL_ROUNDS = 6
_MIN_HALF_BITS = 4  # narrower halves give visibly uneven permutations


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed for one purpose, as in `derive_seed(seed, "dropout", step)`."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def _hash(values: NDArray[np.uint64], seed: int) -> NDArray[np.uint64]:
    """Output number `values` of the SplitMix64 generator (Steele, Lea and Flood, 2014)."""
    state = values * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


def uniforms(positions: NDArray[np.int64], count: int, seed: int) -> NDArray[np.float32]:
    """`count` values in [0, 1) for each position: [len(positions), count]."""
    counters = (positions[:, None] * count + np.arange(count)).astype(np.uint64)
    return (_hash(counters, seed) >> np.uint64(40)).astype(np.float32) / np.float32(1 << 24)


def permute(values: NDArray[np.int64], size: int, seed: int) -> NDArray[np.int64]:
    """Where a random permutation of range(size) sends `values`, in time and memory that do not grow with `size`.

    A Feistel network permutes the next power of four; a result past `size` goes through it again.
    """
    half = np.uint64(max(_MIN_HALF_BITS, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = [derive_seed(seed, number) for number in range(_FEISTEL_ROUNDS)]
    result = values.astype(np.uint64)
    pending = np.arange(len(result))
    while len(pending):
        left, right = result[pending] >> half, result[pending] & mask
        for key in keys:
            left, right = right, left ^ (_hash(right, key) & mask)
        result[pending] = (left << half) | right
        pending = pending[result[pending] >= size]
    return result.astype(np.int64)
