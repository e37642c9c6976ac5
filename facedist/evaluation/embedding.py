"""Embedding a benchmark's images on any number of ranks, with the same result."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from typing import TYPE_CHECKING

import numpy as np

from facedist.errors import DataError
from facedist.evaluation.cache import EmbeddingCache
from facedist.inference.crops import Crop
from facedist.inference.model import FaceModel
from facedist.inference.network import Embeddings
from facedist.terminal import Meter, say

if TYPE_CHECKING:
    from facedist.distributed import World

# Whole batches of any network. An embedding's last bits depend on its batch, which thus never depends on the ranks.
CHUNK_IMAGES = 256

Guard = Callable[[], AbstractContextManager[None]]


def embed_shared(
    model: FaceModel,
    count: int,
    to_crop: Callable[[int], Crop],
    world: "World | None",
    *,
    flip: bool = True,
    cache: EmbeddingCache | None = None,
    show_progress: bool = True,
    guard: Guard = nullcontext,
) -> Iterator[Embeddings]:
    """The raw embeddings of images 0 to `count`, in order and in parts. Ranks take chunks in turn, and all get all.

    Every rank enters `guard` once in each turn, for its own work.
    """
    rank, size = (world.rank, world.size) if world else (0, 1)
    chunks = [range(count)[start : start + CHUNK_IMAGES] for start in range(0, count, CHUNK_IMAGES)]
    pulse = world.watchdog.pulse if world else lambda: None

    def embed(some: list[range]) -> Generator[Embeddings, None, None]:
        images = [image for chunk in some for image in chunk]
        return _in_chunks(model.embed_each(images, to_crop, flip=flip, on_progress=lambda done: pulse()))

    stored = {chunk for chunk in chunks[rank::size] if cache and cache.has(chunk)}
    if cache and stored and not rank:
        say(f"Reusing the embeddings in {cache.folder}.")
    # One pass over all that is missing, so that images are read while the network works on those before.
    missing = embed([chunk for chunk in chunks[rank::size] if chunk not in stored])

    def own_part(chunk: range) -> Embeddings:
        if cache and chunk in stored and (part := cache.read(chunk)) is not None:
            return part
        [part] = embed([chunk]) if chunk in stored else [next(missing)]
        if cache:
            cache.write(chunk, part)
        return part

    with closing(missing), Meter("embed", count, visible=show_progress and not rank) as meter:
        for first in range(0, len(chunks), size):
            turn = chunks[first : first + size]
            with guard():
                part = own_part(turn[rank]) if rank < len(turn) else np.empty((0, model.embedding_size), np.float32)
            if world and size > 1:
                part = _gather(part, world)[: sum(map(len, turn))]
            if not (np.isfinite(part).all() and part.any(1).all()):
                raise DataError("the model gives embeddings that are zero or not finite, so it has no score.")
            pulse()
            meter.update(turn[-1].stop)
            yield part


def _gather(part: Embeddings, world: "World") -> Embeddings:
    import torch  # which one process with an ONNX model never needs

    from facedist.distributed import all_gather

    padded = torch.from_numpy(np.pad(part, [(0, CHUNK_IMAGES - len(part)), (0, 0)]))
    return all_gather(padded.to(world.device)).cpu().numpy()


def _in_chunks(batches: Iterable[Embeddings]) -> Generator[Embeddings, None, None]:
    waiting: list[Embeddings] = []
    for batch in batches:
        waiting.append(batch)
        if (total := sum(map(len, waiting))) >= CHUNK_IMAGES:
            assert total == CHUNK_IMAGES
            yield np.concatenate(waiting)
            waiting = []
    if waiting:
        yield np.concatenate(waiting)
