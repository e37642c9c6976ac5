"""From embeddings to scores, against InsightFace's scripts: their functions with --arcface-torch, else their method.

Both sides get the same embeddings and read the same files, and neither touches an image.
Each row says how far their results differ.
"""

import ast
import contextlib
import io
import resource
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import sklearn.preprocessing
import torch
from inputs import Setup
from measuring import seconds_for, take_turns
from numpy.typing import NDArray
from sklearn.metrics import auc, roc_curve
from sklearn.model_selection import KFold
from table import print_ratio

from facedist.evaluation.embedding import CHUNK_IMAGES
from facedist.evaluation.ijb import Switches, read_template_set
from facedist.evaluation.metrics import Roc, held_out_decisions, held_out_tars
from facedist.evaluation.pairs import consecutive_folds
from facedist.evaluation.similarity import squared_distances, unit_rows
from facedist.evaluation.templates import template_scores

Array = NDArray[Any]

_SIZE = 512
_IJB_C = {"images": 469_375, "gallery": 3_531, "probes": 19_593, "pairs": 15_658_489}
_TOY = {"images": 2_000, "gallery": 40, "probes": 160, "pairs": 3_000}


def ijb(setup: Setup) -> None:
    shape = _TOY if setup.quick else _IJB_C
    embeddings, figures = write_ijb(setup.scratch, **shape), {}
    peer = _functions(setup.arcface_torch / "eval_ijbc.py") if setup.arcface_torch else None
    pool, score = (peer.image2template_feature, peer.verification) if peer else (_pool_each, _score_each)

    def ours() -> None:
        benchmark = read_template_set(setup.scratch, None, Switches())
        parts = (embeddings[start : start + CHUNK_IMAGES] for start in range(0, len(embeddings), CHUNK_IMAGES))
        roc = Roc(template_scores(parts, benchmark, _SIZE), benchmark.same)
        figures["ours"] = [roc.auc, *roc.nearest_tars().values()]
        _ = roc.curves(), roc.eer, roc.best_threshold, roc.impostor_cosine

    def theirs() -> None:
        meta = setup.scratch / "meta"
        templates, media = np.loadtxt(meta / "ijbc_face_tid_mid.txt", int, usecols=(1, 2), unpack=True)
        first, second, labels = np.loadtxt(meta / "ijbc_template_pair_label.txt", int, unpack=True)
        weights = np.loadtxt(meta / "ijbc_name_5pts_score.txt", np.float32, usecols=11)
        with contextlib.redirect_stdout(io.StringIO()):
            scores = score(*pool(embeddings * weights[:, None], templates, media), first, second)
        far, tar, _ = roc_curve(labels, scores)
        nearest = [np.abs(far[::-1] - 10**-power).argmin() for power in range(1, 7)]
        figures["theirs"] = [auc(far, tar), *tar[::-1][nearest]]

    seconds = [seconds_for(ours) for _ in range(3)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6 * 1.024
    their_seconds = seconds_for(theirs)
    gap = max(abs(one - other) for one, other in zip(*figures.values(), strict=True) if one is not None)
    notes = f"peak {peak:.2f} GB with the embeddings' {embeddings.nbytes / 1e9:.2f}; TAR and AUC differ by {gap:.0e}"
    against = "eval_ijbc.py" if peer else "pair by pair, as eval_ijbc.py"
    print_ratio(f"IJB meta files to ROC, {shape['pairs']:,} pairs", against, [their_seconds] * 3, seconds, notes)


def pairs(setup: Setup) -> None:
    count, chance, figures = 200 if setup.quick else 6_000, np.random.default_rng(0), {}
    same, places = np.arange(count) % 100 < 50, np.arange(2 * count)
    embeddings = chance.standard_normal((2 * count, _SIZE), np.float32)
    embeddings[1::2] += embeddings[::2] * (same * chance.uniform(0, 1.5, count))[:, None]
    peer = _functions(setup.arcface_torch / "eval" / "verification.py") if setup.arcface_torch else None

    def ours() -> None:
        distances = squared_distances(unit_rows(embeddings), places[::2], places[1::2])
        cosines, folds = 1 - distances / 2, consecutive_folds(count)[0]
        figures["ours"] = held_out_decisions(distances, same, folds).accuracy
        roc = Roc(cosines, same)
        _ = held_out_tars(cosines, same, folds), roc.auc, roc.eer, roc.curves(), roc.best_threshold

    def theirs() -> None:
        vectors, grid = sklearn.preprocessing.normalize(embeddings.astype(float)), np.arange(0, 4, 0.01)
        arguments = grid, vectors[::2], vectors[1::2], same
        figures["theirs"] = np.mean(peer.calculate_roc(*arguments)[2] if peer else _try_each_threshold(*arguments))

    seconds = take_turns({"theirs": theirs, "ours": ours}, rounds=1 if setup.quick else 5, repeats=1, warmup=1)
    notes = (
        f"every metric, against their accuracy alone, which differs by {abs(figures['ours'] - figures['theirs']):.0e}"
    )
    against = "verification.py" if peer else "a loop, as verification.py"
    print_ratio(f"Ten-fold metrics, {count:,} pairs", against, seconds["theirs"], seconds["ours"], notes)


def write_ijb(root: Path, images: int, gallery: int, probes: int, pairs: int) -> Array:
    """Meta files, with pairs from all over the gallery-by-probe table. Returns the embeddings."""
    chance, count = np.random.default_rng(0), gallery + probes
    ids = np.sort(chance.choice(8 * count, count, replace=False))
    people = np.append(np.arange(gallery), chance.integers(gallery, size=probes))
    templates = np.sort(np.append(np.arange(count), chance.integers(count, size=images - count)))
    media = np.cumsum(chance.random(images) < 0.3)
    (root / "meta").mkdir()
    with (root / "meta" / "ijbc_face_tid_mid.txt").open("w") as listed:
        listed.writelines(f"{image}.jpg {ids[templates[image]]} {media[image]}\n" for image in range(images))
    with (root / "meta" / "ijbc_name_5pts_score.txt").open("w") as marked:
        for image, row in enumerate(chance.random((images, 11)) * [*[150] * 10, 1]):
            marked.write(f"{image}.jpg {' '.join(f'{value:.3f}' for value in row.tolist())}\n")
    with (root / "meta" / "ijbc_template_pair_label.txt").open("w") as paired:
        for person in range(gallery):
            is_own, share = people[gallery:] == person, (pairs + person) // gallery
            drawn = np.sort(np.argsort(chance.random(probes) - is_own)[:share])
            rows = zip(ids[gallery + drawn].tolist(), is_own[drawn].astype(int).tolist(), strict=True)
            first = int(ids[person])
            paired.write("".join([f"{first} {second} {label}\n" for second, label in rows]))
    faces, strengths = chance.standard_normal((gallery, _SIZE), np.float32), chance.uniform(0, 0.4, count)
    embeddings = chance.standard_normal((images, _SIZE), np.float32)
    for start in range(0, images, 4096):
        own = templates[start : start + 4096]
        embeddings[start : start + 4096] += faces[people[own]] * strengths[own, None]
    return embeddings


def _functions(script: Path) -> SimpleNamespace:
    """Its definitions alone, since the scripts import MXNet, or run when they are imported."""
    body = [node for node in ast.parse(script.read_bytes()).body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    names = {"np": np, "sklearn": sklearn, "KFold": KFold, "torch": torch}
    exec(compile(ast.Module(body, []), script, "exec"), names)
    return SimpleNamespace(**names)


def _pool_each(embeddings: Array, templates: Array, media: Array) -> tuple[Array, Array]:
    ids, pooled = np.unique(templates), []
    for own in (np.flatnonzero(templates == template) for template in ids):
        pooled.append(sum(embeddings[own[media[own] == medium]].mean(0) for medium in np.unique(media[own])))
    return sklearn.preprocessing.normalize(np.array(pooled, float)), ids


def _score_each(vectors: Array, ids: Array, first: Array, second: Array) -> Array:
    blocks = np.array_split(ids.searchsorted([first, second]), len(first) // 100_000 + 1, axis=1)
    return np.concatenate([(vectors[one] * vectors[other]).sum(1) for one, other in blocks])


def _try_each_threshold(grid: Array, first: Array, second: Array, same: Array) -> list[float]:
    distances = np.square(first - second).sum(1)

    def accuracy(threshold: float, some: Array) -> float:
        return np.mean((distances[some] < threshold) == same[some])

    return [accuracy(max(grid, key=lambda at: accuracy(at, others)), own) for others, own in KFold(10).split(same)]
