"""Scores of pairs of embeddings, in float64 as InsightFace has them, and in bounded memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from facedist.evaluation.metrics import Scores

Vectors = NDArray[np.float64]  # [n, size]
Places = NDArray[np.integer[Any]]  # rows of Vectors

_PAIRS_IN_CACHE, _CELLS_IN_CACHE = 64, 1 << 14
_CELLS_PER_PRODUCT = 1 << 23
_CELLS_PER_PAIR = 64  # of a matrix product, in the time that fetching one pair's two rows takes


def unit_rows(embeddings: NDArray[np.floating[Any]]) -> Vectors:
    """A row of zeros stays so."""
    vectors = embeddings.astype(np.float64)
    lengths = np.sqrt(np.vecdot(vectors, vectors))[:, None]
    return np.divide(vectors, lengths, out=vectors, where=lengths > 0)


def squared_distances(vectors: Vectors, first: Places, second: Places) -> Scores:
    return _pair_by_pair(vectors, first, second, lambda one, other: np.square(one - other).sum(1))


def dot_products(vectors: Vectors, first: Places, second: Places) -> Scores:
    """Where the pairs fill much of a gallery-by-probe table, that whole table is quicker to compute than they are."""
    (rows, row_of), (columns, column_of) = _renumber(first, len(vectors)), _renumber(second, len(vectors))
    if len(rows) * len(columns) > _CELLS_PER_PAIR * len(first):
        return _pair_by_pair(vectors, first, second, np.vecdot)
    height, probes, scores = max(1, _CELLS_PER_PRODUCT // len(columns)), vectors[columns], np.empty(len(first))
    bands, table = range(0, len(rows), height), np.empty((min(height, len(rows)), len(columns)))
    band_of = (row_of // height).astype(np.min_scalar_type(len(bands)))[first]
    for band, top in enumerate(bands):
        gallery = vectors[rows[top : top + height]]
        np.matmul(gallery, probes.T, out=table[: len(gallery)])
        own, offset_of = np.flatnonzero(band_of == band), (row_of - top) * len(columns)
        for start in range(0, len(own), _CELLS_IN_CACHE):
            some = own[start : start + _CELLS_IN_CACHE]
            scores[some] = table.take(offset_of.take(first[some]) + column_of.take(second[some]))
    return scores


def _renumber(places: Places, count: int) -> tuple[Places, Places]:
    """The places that occur, and for each place its number among them."""
    is_used = np.zeros(count, bool)
    is_used[places] = True
    return np.flatnonzero(is_used), is_used.cumsum() - 1


def _pair_by_pair(
    vectors: Vectors, first: Places, second: Places, measure: Callable[[Vectors, Vectors], Scores]
) -> Scores:
    scores = np.empty(len(first))
    for start in range(0, len(first), _PAIRS_IN_CACHE):
        block = slice(start, start + _PAIRS_IN_CACHE)
        scores[block] = measure(vectors[first[block]], vectors[second[block]])
    return scores
