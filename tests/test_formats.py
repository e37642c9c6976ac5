"""Each stored format that was ever released still opens whole. fixtures/ has a folder for each."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import simplejpeg
from sets import packed
from support import FACEDIST, ROOT, metrics, read_jpegs, read_with_webdataset, run

from facedist.checkpoint import store
from facedist.inference import export_format
from facedist.inference.model import load_model
from facedist.shards import record
from facedist.shards.reader import ShardSet
from facedist.shards.verify import find_damage

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.fixture(params=sorted(path.name for path in FIXTURES.glob("v*")))
def stored(request, tmp_path):
    folder = shutil.copytree(FIXTURES / request.param, tmp_path / "copy")
    return folder, json.loads((folder / "expected.json").read_text())


def versions(pattern):
    return {json.loads(path.read_text())["format_version"] for path in FIXTURES.glob(pattern)}


def test_every_version_has_a_fixture():
    assert versions("v*/run/checkpoints/*/checkpoint.json") == set(range(1, store.FORMAT_VERSION + 1))
    assert versions("v*/shards/manifest.json") == set(range(1, record.FORMAT_VERSION + 1))
    assert versions("v*/export/model.json") == set(range(1, export_format.FORMAT_VERSION + 1))


def test_the_shards_hold_the_same_samples(stored):
    folder, expected = stored
    shards = ShardSet(folder / "shards")
    samples = np.arange(shards.manifest.num_samples)
    assert shards.labels(samples).tolist() == expected["labels"]
    assert hashlib.sha256(b"".join(read_jpegs(shards, samples))).hexdigest() == expected["images_sha256"]
    assert [int(sample["cls"]) for sample in read_with_webdataset(folder / "shards")] == expected["labels"]


def test_attributes_classes_and_indexed_tars_keep_their_meaning(stored):
    folder, expected = stored
    for name in ("described", "expressions"):
        assert [[label, attributes] for label, attributes, _ in packed(folder / name)] == expected[name]
    assert list(find_damage(ShardSet(folder / "described"))) == list(find_damage(ShardSet(folder / "indexed"))) == []
    assert ShardSet(folder / "indexed").labels(np.arange(len(expected["labels"]))).tolist() == expected["labels"]


@pytest.mark.parametrize("model", ["run", "export", "export/model.onnx"])
def test_the_checkpoint_and_its_export_give_the_same_embeddings(stored, model):
    folder, expected = stored
    jpegs = read_jpegs(ShardSet(folder / "shards"), np.arange(2))
    [embeddings] = load_model(folder / model).embed_each(jpegs, simplejpeg.decode_jpeg, flip=True)
    np.testing.assert_allclose(embeddings, expected["embeddings"], rtol=1e-3, atol=1e-3)


def test_the_export_keeps_its_digest_and_threshold(stored):
    folder, _ = stored
    written = json.loads((folder / "export" / "model.json").read_text())
    model = load_model(folder / "export")
    assert model.digest == load_model(folder / "run").digest == written["digest"]
    assert model.calibration.model_dump() == written["calibration"]


def test_the_run_continues_as_it_did_when_it_was_saved(stored):
    folder, expected = stored
    result = run(*FACEDIST, "train", "recipe.yaml", "data.shards=shards", "run_dir=run", cwd=folder)
    assert "Resuming from step 3" in result.stderr
    assert [row["loss"] for row in metrics(folder / "run")] == pytest.approx(expected["losses"], rel=1e-3)
