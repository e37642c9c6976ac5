"""Expression models: their crops, their scores and their exports."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from models import command, drawn, refusal, write_run
from PIL import Image, ImageEnhance
from sets import EXPRESSIONS, packed, write_fer_csv
from support import FACEDIST, flip_byte, run
from videos import scene

import facedist
from facedist.checkpoint.store import list_checkpoints, load_record
from facedist.errors import CheckpointError
from facedist.faces.align import align
from facedist.faces.detect import Detector
from facedist.faces.framing import cut
from facedist.faces.images import decode_photo
from facedist.faces.synthetic import draw_face
from facedist.inference.crops import NoFaceError
from facedist.inference.expression_head import head_in_checkpoint
from facedist.packing.pack import pack
from facedist.shards.expressions import Framing
from facedist.shards.reader import ShardSet

SUBSET = Framing(fer2013_box=True, grey=True, equalised=True)


def scored(capsys, *arguments):
    return json.loads(command(capsys, "evaluate", *arguments, "--json").out)


def some_faces(fer2013, folder, count):
    for name in EXPRESSIONS:
        (folder / name).mkdir(parents=True)
        for path in sorted((fer2013 / "test" / name).iterdir())[:count]:
            shutil.copy(path, folder / name)
    return folder


def drawn_set(folder, size):
    for number in range(14):
        (folder / EXPRESSIONS[number % 7]).mkdir(parents=True, exist_ok=True)
        draw_face(number, 0).resize((size, size)).save(folder / EXPRESSIONS[number % 7] / f"{number}.png")
    return folder


def edited(export, folder, **changes):
    shutil.copytree(export, folder)
    record = json.loads((folder / "model.json").read_text())
    record["expression"] |= changes
    (folder / "model.json").write_text(json.dumps(record))
    return folder


@pytest.fixture(scope="module")
def small(fer2013, tmp_path_factory):
    return some_faces(fer2013, tmp_path_factory.mktemp("small") / "faces", 6)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """A run of a few steps that learns identities, hats, and an attribute `emotion` in an order of its own."""
    folder = tmp_path_factory.mktemp("both")
    rows = ["path,identity,emotion,hat"]
    for number in range(24):
        draw_face(number % 6, number).save(folder / f"{number}.png")
        rows.append(
            f"{number}.png,{number % 6},{['Sadness', 'Happiness', 'Anger', 'Contempt'][number % 4]},{number % 2}"
        )
    (folder / "list.csv").write_text("\n".join(rows))
    pack(folder / "list.csv", folder / "shards")
    settings = ["attributes.tasks=all", "max_steps=2", "global_batch_size=8", "model.input_size=32"]
    run(*FACEDIST, "train", "tiny", f"data.shards={folder / 'shards'}", f"run_dir={folder / 'run'}", *settings)
    return folder


@pytest.fixture(scope="module")
def exported(expression_run, tmp_path_factory):
    from facedist.inference.export import export

    export(facedist.load_model(expression_run, device="cpu"), folder := tmp_path_factory.mktemp("export"), onnx=True)
    return folder


def test_the_recipe_reaches_half_on_the_test_faces(expression_run, fer2013, capsys):
    result = scored(capsys, expression_run, fer2013 / "test")
    matrix = np.array(result["confusion_matrix"])
    assert result["accuracy"] >= 0.5
    assert result["labels"] == EXPRESSIONS
    assert matrix.sum(1).tolist() == [len(list((fer2013 / "test" / name).iterdir())) for name in EXPRESSIONS]
    assert result["accuracy"] == pytest.approx(matrix.trace() / 655)
    assert list(result["recall"].values()) == pytest.approx(matrix.diagonal() / matrix.sum(1))
    assert load_record(list_checkpoints(expression_run)[-1]).framing == SUBSET


def test_folders_a_csv_and_shards_of_the_same_faces_score_alike(expression_run, small, tmp_path, capsys):
    expected = np.array(scored(capsys, expression_run, small)["confusion_matrix"])
    rows = [("Emotion", "Pixels", "Usage"), ("3", "0 " * 2304, "Training")]
    for number, path in enumerate(small.glob("*/*")):
        pixels = " ".join(map(str, np.asarray(decode_photo(path.read_bytes()))[..., 0].flat))
        rows.append((str(EXPRESSIONS.index(path.parent.name)), pixels, "PublicTest" if number % 3 else "PrivateTest"))
    (table := tmp_path / "saved.csv").write_text("".join(";".join(row) + "\r\n" for row in rows), encoding="utf-16")
    assert scored(capsys, expression_run, table)["confusion_matrix"] == expected.tolist()
    assert scored(capsys, expression_run, table, "--split", "private-test")["num_images"] == 14

    pack(small, tmp_path / "shards")  # whose JPEGs differ a little
    assert np.abs(scored(capsys, expression_run, tmp_path / "shards")["confusion_matrix"] - expected).sum() <= 8
    stored = decode_photo(ShardSet(tmp_path / "shards").jpeg(0))
    assert np.array_equal(facedist.load_expression_model(expression_run).crop(stored, aligned=True), stored)

    shutil.copytree(small, tmp_path / "set" / "test")
    shutil.copytree(small / "sad", tmp_path / "set" / "train" / "sad")
    shutil.copytree(small / "fear", tmp_path / "set" / "train" / "fear")
    (tmp_path / "set" / "test" / "angry").rename(tmp_path / "set" / "test" / "Anger")
    assert scored(capsys, expression_run, tmp_path / "set")["confusion_matrix"] == expected.tolist()
    rows = [line.split() for line in command(capsys, "evaluate", expression_run, small).out.splitlines()[-7:]]
    assert [row[:-1] for row in rows] == [
        [name, *map(str, row)] for name, row in zip(EXPRESSIONS, expected, strict=True)
    ]


@pytest.mark.parametrize("aligned", [False, True])
def test_one_of_the_sets_images_is_read_as_evaluate_reads_it(exported, small, yunet, tmp_path, capsys, aligned):
    path = edited(exported, tmp_path / "model", framing=SUBSET.model_dump() | {"aligned": aligned})
    detector = yunet if aligned else tmp_path / "not needed"
    expected = scored(capsys, path, small, "--detector", detector)["confusion_matrix"]
    model = facedist.load_expression_model(path, detector=detector)
    answers = [[model.read(face).expression for face in (small / name).iterdir()] for name in EXPRESSIONS]
    assert [[row.count(name) for name in EXPRESSIONS] for row in answers] == expected
    assert np.array_equal(model.crop(face := next(small.glob("sad/*"))), model.crop(face, aligned=True))
    with pytest.raises(NoFaceError):
        facedist.load_expression_model(path, detector=yunet).read(Image.new("L", (48, 48), 90))


@pytest.mark.parametrize(
    "names",
    ["0 1 2 3 4 5 6", "0_Anger 1-disgusted Scared JOY Sadness 5.surprised neutrality"],
    ids=["numbers", "words"],
)
def test_folders_may_be_numbered_or_spelt_otherwise(small, tmp_path, names):
    for name, other in zip(EXPRESSIONS, names.split(), strict=True):
        shutil.copytree(small / name, tmp_path / "set" / "train" / other)
    expected = {(path.parent.name, path.read_bytes()) for path in small.glob("*/*")}
    for number, folder in enumerate([tmp_path / "set", tmp_path / "set" / "train"]):
        assert pack(folder, out := tmp_path / str(number), image_size=48).identities == []
        assert {(name, jpeg) for name, _, jpeg in packed(out)} == expected


def test_seven_numbered_people_are_no_expressions(exported, tmp_path, capsys):
    people = drawn_set(tmp_path / "people", 48)
    for number, name in enumerate(EXPRESSIONS):
        (people / name).rename(people / str(number))
    assert pack(people, tmp_path / "shards").num_identities == 7
    assert "named happy, sad and so on" in refusal(capsys, "evaluate", exported, people)


def test_a_checkpoint_knows_its_framing_without_its_shards(both):
    checkpoint = list_checkpoints(both / "run")[-1]
    record, network = load_record(checkpoint), facedist.load_model(checkpoint, device="cpu").source.network
    record.config.data.shards = str(both / "deleted")
    assert head_in_checkpoint(checkpoint, record, network).record.framing == Framing(aligned=True)


def test_a_face_in_a_dim_tilted_photo_is_read_about_as_well_as_the_sets_own(expression_run, fer2013, yunet):
    model, chance = facedist.load_expression_model(expression_run, detector=yunet), np.random.default_rng(0)
    right = []
    for path in sorted(fer2013.glob("test/*/*"))[::5]:
        photo = scene(path, (240, 180), chance.uniform(0.4, 0.6), chance.uniform(-25, 25), chance.uniform(-0.1, 0.1, 2))
        try:
            found = model.read(ImageEnhance.Brightness(photo).enhance(0.5))
        except NoFaceError:
            continue
        right.append([reading.expression == path.parent.name for reading in (found, model.read(path, aligned=True))])
    in_photo, own = np.mean(right, 0)
    assert len(right) > 100
    assert in_photo > own - 0.1


@pytest.mark.parametrize("aligned", [False, True])
def test_a_crop_from_a_photo_is_like_the_one_that_was_packed(small, yunet, tmp_path, aligned):
    manifest = pack(small, tmp_path / "shards", **{"align": True, "detector": yunet} if aligned else {})
    assert manifest.framing == SUBSET.model_copy(update={"aligned": aligned})
    assert manifest.num_samples == 42
    assert pack(tmp_path / "shards", tmp_path / "again").framing == manifest.framing
    shards, detector = ShardSet(tmp_path / "shards"), Detector(yunet)
    stored = np.mean([np.asarray(decode_photo(shards.jpeg(number))) for number in range(manifest.num_samples)], 0)
    photos = [ImageEnhance.Brightness(scene(path, degrees=15)).enhance(0.6) for path in small.glob("*/*")]
    found = [(photo, face.points) for photo in photos if (face := detector.find(photo))]
    ours = np.mean([np.asarray(cut(photo, points, manifest.framing, 112)) for photo, points in found], 0)
    plain = np.mean([np.asarray(align(photo, points, 112)) for photo, points in found], 0)
    assert np.abs(ours - stored).mean() < 0.5 * np.abs(plain - stored).mean()


def test_smiles_in_colour_photos_read_as_happy(expression_run, samples, yunet, capsys):
    """Model-labelled: the first three smile broadly, and the others do not."""
    photos = sorted(samples.glob("unaligned/*/*.jpg"))
    model = facedist.load_expression_model(expression_run, detector=yunet)
    smiling = [place for place in (0, 9, 60, 12, 21, 78) if model.read(photos[place]).expression == "happy"]
    assert smiling == [0, 9, 60]

    arguments = ["expression", expression_run, photos[0], "--detector", yunet]
    result = json.loads(command(capsys, *arguments, "--json").out)
    assert list(shares := result["probabilities"]) == EXPRESSIONS
    assert sum(shares.values()) == pytest.approx(1)
    assert result["negativity"] == pytest.approx(sum(shares[name] for name in ("angry", "disgust", "fear", "sad")))
    rows = [line.split()[:2] for line in command(capsys, *arguments).out.splitlines()]
    assert rows == [[name, f"{share:.3f}"] for name, share in (shares | {"negativity": result["negativity"]}).items()]


def test_a_set_says_what_kind_of_crop_it_holds(tmp_path, capsys):
    assert pack(write_fer_csv(tmp_path / "fer2013.csv"), tmp_path / "a").framing == Framing(fer2013_box=True, grey=True)
    assert pack(drawn_set(tmp_path / "crops", 112), tmp_path / "b").framing == Framing(aligned=True)
    output = command(capsys, "pack", drawn_set(tmp_path / "photos", 200), tmp_path / "c")
    assert "add --align" in output.err
    assert "of unknown framing, colour" in output.out


def test_an_export_and_its_onnx_file_read_as_the_run_does(expression_run, exported, small, tmp_path, capsys):
    face = next(small.glob("sad/*"))
    expected = facedist.load_expression_model(expression_run).read(face, aligned=True).probabilities
    for path in (exported, shutil.copy(exported / "model.onnx", tmp_path)):
        model = facedist.load_expression_model(path)
        assert model.framing == SUBSET
        assert model.read(face, aligned=True).probabilities == pytest.approx(expected, abs=1e-4)
    assert "# Facial expression model" in (exported / "README.md").read_text()
    flip_byte(shutil.copytree(exported, tmp_path / "damaged") / "expression.safetensors", -5)
    assert "expression.safetensors is missing or damaged" in refusal(capsys, "evaluate", tmp_path / "damaged", small)


def test_a_model_without_the_identity_loss_compares_nobody(expression_run, exported, faces, tmp_path, capsys):
    face = next(faces.glob("test/*/*"))
    for model in (expression_run, exported, exported / "model.onnx"):
        assert "without the identity loss" in refusal(capsys, "compare", model, face, face, "--aligned")
    assert "without the identity loss" in refusal(capsys, "embed", exported, face, "--out", tmp_path / "x.npz")
    assert "without the identity loss" in refusal(capsys, "evaluate", exported, faces / "pairs.txt")


def test_classes_are_matched_by_meaning_and_a_model_may_have_both_heads(both, tmp_path, capsys):
    model, crop = facedist.load_expression_model(both / "run"), drawn(1)[0]
    state = safetensors.torch.load_file(list_checkpoints(both / "run")[-1] / "state-00000.safetensors")
    with torch.no_grad():
        features = facedist.load_model(both / "run", device="cpu").source.network.module.features(
            torch.from_numpy(np.stack([crop, crop[:, ::-1]]))
        )
    logits = features.mean(0) @ state["attributes/emotion/weight@0"].T + state["attributes/emotion/bias@0"]
    own = dict(zip(["angry", "contempt", "happy", "sad"], logits.softmax(0).tolist(), strict=True))
    reading = model.read(crop, aligned=True)
    assert reading.probabilities == pytest.approx(dict.fromkeys(EXPRESSIONS, 0) | own, abs=1e-6)
    assert reading.negativity == pytest.approx(own["angry"] + own["sad"])
    matrix = scored(capsys, both / "run", both / "shards")["confusion_matrix"]
    assert np.sum(matrix, 1).tolist() == [6, 0, 0, 6, 6, 0, 0, 6]

    command(capsys, "export", both / "run", tmp_path / "out", "--onnx")
    onnx = tmp_path / "out" / "model.onnx"
    assert facedist.load_expression_model(onnx).read(crop, True).probabilities == pytest.approx(
        reading.probabilities, abs=1e-5
    )
    assert facedist.load_model(onnx).embed(crop, True) @ facedist.load_model(both / "run").embed(crop, True) > 0.9999


def test_sets_and_models_of_different_framing_are_brought_together(exported, small, yunet, tmp_path, capsys):
    own = scored(capsys, exported, small)["accuracy"]
    pack(small, tmp_path / "aligned", align=True, detector=yunet)
    assert scored(capsys, exported, tmp_path / "aligned")["accuracy"] > own - 0.2
    detector = Detector(yunet)
    for path in small.glob("*/*"):
        (tmp_path / "photos" / path.parent.name).mkdir(parents=True, exist_ok=True)
        if detector.find(photo := scene(path)):
            photo.save(tmp_path / "photos" / path.parent.name / f"{path.stem}.png")
    assert scored(capsys, exported, tmp_path / "photos", "--detector", yunet)["accuracy"] > own - 0.2
    aligned = edited(exported, tmp_path / "model", framing=SUBSET.model_dump() | {"aligned": True})
    assert scored(capsys, aligned, small, "--detector", yunet)["num_images"] == 42  # with those that show no face


def test_two_ranks_score_as_one_does(both, capsys):
    shared = run(*FACEDIST, "evaluate", both / "run", both / "shards", "--json", "--nproc", 2)
    assert json.loads(shared.stdout) == scored(capsys, both / "run", both / "shards")


def test_ranks_say_once_which_split_they_take(exported, small, tmp_path):
    for split in ("train", "test"):
        shutil.copytree(small, tmp_path / split)
    said = run(*FACEDIST, "evaluate", exported, tmp_path, "--nproc", 2).stderr
    assert said.count("Taking the test split") == 1


def test_mistakes_are_named(exported, small, shards, faces, yunet, tmp_path, capsys):
    face = next(small.glob("sad/*"))
    write_run(tmp_path / "run")
    assert "has no expression head" in refusal(capsys, "expression", tmp_path / "run", face)
    assert "has no expression head" in refusal(capsys, "evaluate", tmp_path / "run", small)
    assert "have no expressions" in refusal(capsys, "evaluate", exported, shards)
    assert "--cache has no effect" in refusal(capsys, "evaluate", exported, small, "--cache", tmp_path)
    assert "--split is for expressions" in refusal(capsys, "evaluate", exported, faces / "pairs.txt", "--split", "test")
    (shutil.copytree(small, tmp_path / "set") / "sad" / "torn.jpg").write_bytes(face.read_bytes()[:400])
    assert "cannot read sad/torn.jpg" in refusal(capsys, "evaluate", exported, tmp_path / "set")
    Image.new("RGB", (300, 200), "grey").save(blank := tmp_path / "blank.png")
    assert f"no face was found in {blank}" in refusal(capsys, "expression", exported, blank, "--detector", yunet)
    assert "it is no crop" in refusal(capsys, "expression", exported, blank, "--aligned")
    with pytest.raises(CheckpointError, match="Pack them with --align"):
        facedist.load_expression_model(edited(exported, tmp_path / "loose", framing={})).read(face)
    with pytest.raises(CheckpointError, match="does not fit"):
        facedist.load_expression_model(edited(exported, tmp_path / "short", labels=["sad", "happy"]))


def test_a_report_shows_the_scores_and_the_matrix(expression_run, exported, small, tmp_path, capsys):
    results = [scored(capsys, model, small) for model in (expression_run, exported)]  # one model
    hostile = {"model": "<b>$x", "model_digest": "0", "labels": ["<script>$\\frac{", *EXPRESSIONS[1:]]}
    (saved := tmp_path / "results.json").write_text("\n".join(map(json.dumps, [*results, results[0] | hostile])))
    command(capsys, "report", saved, expression_run, "--out", tmp_path / "page.html", "--figures", tmp_path / "figures")
    page = (tmp_path / "page.html").read_text()
    assert f"{100 * results[0]['accuracy']:.2f}" in page
    assert "Accuracy of expression" in page
    assert "<script>" not in page
    assert len(list(tmp_path.glob("figures/faces-confusion-*.png"))) == 2
    face = next(small.glob("sad/*"))
    assert "scores expressions" in refusal(capsys, "compare", exported, face, face, "--result", saved)
