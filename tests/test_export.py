"""`facedist export`: what it writes equals the model, and holds nothing else."""

import json
import shutil
import socket
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from models import CNN, assert_near, command, drawn, raw, refusal, unit, write_run
from PIL import Image
from support import ROOT, flip_byte

from facedist import load_model
from facedist.errors import CheckpointError, DataError, FormatTooNewError
from facedist.inference import export, to_onnx
from facedist.results import read_results, results_path

NETWORKS = {
    "iresnet": {"backbone": "iresnet18", "input_size": 32},
    "vit, enlarged": {"backbone": "timm:vit_tiny_patch16_224", "args": {"depth": 2, "embed_dim": 24}},
    "cnn, reduced": CNN,
    "clip": {"backbone": "open_clip:ViT-B-16-quickgelu", "args": {"layers": 2, "width": 64}, "input_size": 112},
}


@pytest.fixture
def exported(tmp_path):
    return shutil.copytree(ROOT / "tests" / "fixtures" / "v1" / "export", tmp_path / "export")


@pytest.fixture
def no_network(monkeypatch):
    tries = []

    def refuse(*arguments):
        tries.append(arguments)
        raise OSError("no network")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    yield
    assert tries == []


def edit_record(folder, **architecture):
    record = json.loads((folder / "model.json").read_text())
    record["architecture"] |= architecture
    (folder / "model.json").write_text(json.dumps(record))


@pytest.mark.parametrize("name", NETWORKS)
def test_onnxruntime_gives_the_models_embeddings_of_real_faces(name, lfw_dev, tmp_path, capsys, no_network):
    crops = np.stack([np.asarray(Image.open(path)) for path in sorted((lfw_dev / "test").rglob("*.jpg"))[:66:2]])
    embedder = write_run(tmp_path / "run", NETWORKS[name], crops, pretrained="/home/someone/weights.pt")
    command(capsys, "export", tmp_path / "run", out := tmp_path / "out", "--onnx")
    with torch.no_grad():
        expected = embedder(torch.from_numpy(crops)).numpy()
    assert np.median(unit(expected) @ unit(expected).T) < 0.5  # or any vector would be near

    session = onnxruntime.InferenceSession(out / "model.onnx")
    for count in (1, 2, 3, 33):
        [found] = session.run(None, {"images": crops[:count]})
        assert np.vecdot(unit(found), unit(expected[:count])).min() >= 0.9999
        assert_near(found, expected[:count], 1e-3)

    digest = load_model(tmp_path / "run").digest
    shutil.rmtree(tmp_path / "run")
    assert load_model(out).digest == digest == json.loads((out / "model.json").read_text())["digest"]
    for path in (out, out / "model.safetensors", out / "model.onnx"):
        assert_near(raw(load_model(path), crops), expected, 1e-3)
    assert sorted(path.name for path in out.iterdir()) == ["README.md", "model.json", "model.onnx", "model.safetensors"]
    for private in (tmp_path, ROOT, sys.prefix, "someone", "private-shards"):
        assert [path.name for path in out.iterdir() if str(private).encode() in path.read_bytes()] == []


def test_the_threshold_is_that_of_the_runs_evaluation_of_these_weights(unbroken, tmp_path, capsys):
    for step, model in ((90, unbroken), (load_model(unbroken / "best").source.training.steps, unbroken / "best")):
        command(capsys, "export", model, out := tmp_path / model.name)
        [result] = read_results(results_path(unbroken, step))
        calibration = load_model(out).calibration
        assert (calibration.threshold, calibration.benchmark) == (result.threshold, result.benchmark)
        assert f"{result.threshold:.4f}" in (out / "README.md").read_text()

    write_run(other := tmp_path / "other")
    (other / "evaluations").mkdir()
    shutil.copy(results_path(unbroken, 90), results_path(other, 7))
    assert "no threshold" in command(capsys, "export", other, tmp_path / "plain").err
    assert load_model(tmp_path / "plain").compare(*drawn(2), aligned=True).same is None


def test_a_benchmark_or_its_saved_result_gives_the_threshold(faces, tmp_path, capsys):
    write_run(run_dir := tmp_path / "run")
    result = json.loads(command(capsys, "evaluate", run_dir, faces / "pairs.txt", "--json").out)
    (tmp_path / "r.json").write_text(json.dumps(result | {"benchmark": "`<img src=x>\n# [a](b)"}))
    command(capsys, "export", run_dir, tmp_path / "a", "--benchmark", faces / "pairs.txt")
    command(capsys, "export", run_dir, tmp_path / "b", "--result", tmp_path / "r.json")
    command(capsys, "export", tmp_path / "a", tmp_path / "again")
    for name in ("a", "b", "again"):
        assert load_model(tmp_path / name).calibration.threshold == result["threshold"]
    assert r"`__img src=x_\n# [a](b)`" in (tmp_path / "b" / "README.md").read_text()
    assert "without --benchmark" in refusal(capsys, "export", run_dir, tmp_path / "c", "--images", faces)


def test_the_cards_onnx_example_gives_the_cosine_that_compare_does(exported, monkeypatch):
    monkeypatch.chdir(exported)
    exec((exported / "README.md").read_text().split("```python")[2].split("```")[0], names := {})
    crops = drawn(2, 16)
    for model in (exported, exported / "model.onnx"):
        comparison = load_model(model).compare(*crops, aligned=True)
        assert comparison.cosine == pytest.approx(np.dot(*names["embed"](crops)), abs=1e-5)
        assert comparison.same is not None


def test_an_export_that_differs_or_is_interrupted_leaves_nothing(exported, tmp_path, capsys, monkeypatch):
    write_run(run_dir := tmp_path / "run", {**CNN, "embedding_size": 4})
    out = tmp_path / "exports" / "new"
    monkeypatch.setattr(
        to_onnx, "write_onnx", lambda _, size, path, *outputs: shutil.copy(exported / "model.onnx", path)
    )
    assert "model.onnx would differ" in refusal(capsys, "export", run_dir, out, "--onnx")
    write = export.write_tensors
    monkeypatch.setattr(export, "write_tensors", lambda path, all: write(path, {key: all[key] * 2 for key in all}))
    assert "model.safetensors would differ" in refusal(capsys, "export", run_dir, out)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(export, "write_tensors", interrupt)
    command(capsys, "export", run_dir, out, status=1)
    assert list(out.parent.iterdir()) == []


def test_only_a_new_or_empty_folder_is_written(exported, tmp_path, capsys, monkeypatch):
    assert "already exists" in refusal(capsys, "export", exported, exported)
    assert "already exists" in refusal(capsys, "export", exported, exported / "README.md")
    (empty := tmp_path / "empty").mkdir(0o700)
    monkeypatch.chdir(empty)
    command(capsys, "export", exported, ".")
    assert load_model(".").digest == load_model(exported).digest
    assert (empty.stat().st_mode & 0o777, len(list(empty.iterdir()))) == (0o700, 3)


def test_a_damaged_or_newer_export_is_refused(exported):
    flip_byte(exported / "model.safetensors", -3)
    with pytest.raises(CheckpointError, match=r"model\.safetensors is missing or damaged"):
        load_model(exported)
    (exported / "model.json").write_text('{"format_version": 99}')
    with pytest.raises(FormatTooNewError):
        load_model(exported)
    (exported / "model.json").write_text("{")
    with pytest.raises(DataError, match=r"model\.json is damaged"):
        load_model(exported)
    assert load_model(exported / "model.onnx").calibration is None


def test_the_record_cannot_make_a_library_read_files_or_download(exported, tmp_path, no_network):
    expected, args = raw(load_model(exported), drawn(2)), load_model(exported).source.architecture.args
    absent = str(tmp_path / "absent.pt")  # reading it would fail
    for pretrained in (True, absent):
        edit_record(exported, pretrained=pretrained, args={**args, "checkpoint_path": absent, "cache_dir": absent})
        assert_near(raw(load_model(exported), drawn(2)), expected)

    tower = {"timm_model_name": "resnet10t", "timm_model_pretrained": True}
    for backbone, args, message in (
        (f"timm:local-dir:{tmp_path}", {}, "timm has no model"),
        (f"open_clip:local-dir:{tmp_path}", {}, "has no image tower"),
        ("open_clip:ViT-B-32", {"timm_model_name": f"local-dir:{tmp_path}"}, "points outside the model"),
        ("open_clip:ViT-B-32", tower, "does not fit"),
    ):
        edit_record(exported, backbone=backbone, args=args, input_size=32)
        with pytest.raises(CheckpointError, match=message):
            load_model(exported)
