"""From the embeddings of IJB's images to the scores of its pairs."""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from facedist.evaluation.ijb import TemplateSet
from facedist.evaluation.metrics import Scores
from facedist.evaluation.similarity import dot_products, unit_rows


def template_scores(parts: Iterable[NDArray[np.float32]], benchmark: TemplateSet, size: int) -> Scores:
    """`parts` are the images' raw embeddings of `size` values, in order."""
    return dot_products(unit_rows(_pool(parts, benchmark, size)), *benchmark.pairs.T)


def _pool(parts: Iterable[NDArray[np.float32]], benchmark: TemplateSet, size: int) -> NDArray[np.float32]:
    """The sum of each template's media, each the mean of its images.

    It adds in fp32 and in InsightFace's order, since a FAR of 1e-6 turns on the order of a few scores.
    """
    counts = np.bincount(benchmark.media).astype(np.float32)[:, None]
    bounds = np.append(0, np.bincount(benchmark.templates).cumsum()).tolist()  # of each template's media
    last_images = np.zeros(len(bounds) - 1, np.int64)
    np.maximum.at(last_images, benchmark.templates[benchmark.media], np.arange(len(benchmark.media)))
    completes = {image: template for template, image in enumerate(last_images.tolist())}
    pooled = np.empty((len(completes), size), np.float32)
    sums: dict[int, NDArray[np.float32]] = {}  # of the media whose templates are not yet complete
    rows = chain.from_iterable(_weighted(parts, benchmark))
    for image, (medium, row) in enumerate(zip(benchmark.media.tolist(), rows, strict=True)):
        if (total := sums.setdefault(medium, row)) is not row:
            total += row
        if image in completes:
            template = completes[image]
            first, end = bounds[template : template + 2]
            pooled[template] = (np.array([sums.pop(own) for own in range(first, end)]) / counts[first:end]).sum(0)
    return pooled


def _weighted(parts: Iterable[NDArray[np.float32]], benchmark: TemplateSet) -> Iterator[NDArray[np.float32]]:
    """New arrays, which pooling may add into."""
    start = 0
    for part in parts:
        own, start = slice(start, start + len(part)), start + len(part)
        if not benchmark.switches.norm:
            part = part / np.sqrt(np.square(part).sum(1, keepdims=True)).clip(np.finfo(np.float32).tiny)
        yield part * benchmark.detector_scores[own, None] if benchmark.switches.detector else part.copy()
