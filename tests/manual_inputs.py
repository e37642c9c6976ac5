"""Toy stand-ins for all that the manual's examples expect their reader to have, under the manual's names."""

import gzip
import pickle
import shutil
from pathlib import Path

import timm
import torch
from models import drawn
from sets import VGG_ATTRIBUTES, _labelled_people, tar_bytes
from support import ROOT, encoded, make_folder, write_recordio
from test_baselines import arcface_iresnet, normalised
from test_mood_sentiment import save_model
from videos import scene, write_video

from facedist.cli.playlist import DEFAULT_SENTIMENT_MODEL
from facedist.faces.align import template
from facedist.faces.synthetic import draw_face, write_pairs, write_people
from facedist.shards.expressions import EXPRESSIONS


def face(person, picture=0):
    return encoded(draw_face(person, picture), "JPEG")


def furnish(hub, yunet):
    """The current folder, and the hub's cache in `hub`."""
    Path("crop.jpg").write_bytes(face(0))
    Path("photos").mkdir()
    for name in ("a.jpg", "b.jpg", "photo.jpg", "photos/1.jpg"):
        scene("crop.jpg").save(name)  # YuNet finds this cartoon, though not every one
    write_video("clip.mp4", [("crop.jpg", 3)])
    shutil.copy(ROOT / "tests" / "lyrics" / "topics-en.csv", "songs.csv")
    _training_sets()
    _benchmarks()
    _models(hub, yunet)


def _training_sets():
    write_people(Path("FACES"), range(8), 4)
    write_recordio(Path("ms1m-retinaface-t1"), [(number, number, face(number)) for number in range(40)])
    for number in range(100):
        tar = tar_bytes([(f"{number}.jpg", face(number % 4)), (f"{number}.cls", b"%d" % (number % 4))])
        Path(f"webface-{number:04d}.tar").write_bytes(tar)
        if number < 2:
            Path(f"glint360k-{number:04d}.tar.gz").write_bytes(gzip.compress(tar))

    files, labels = _labelled_people(VGG_ATTRIBUTES, people=4)
    vggface2 = make_folder(Path("VGG-Face2"), files)
    points = ",".join(map(str, (template(112) + 56).ravel()))
    for name in labels:
        scene(path := vggface2 / "train" / name, (224, 224)).save(path)
    header = "NAME_ID," + ",".join(f"P{point}{axis}" for point in "12345" for axis in "XY")
    tables = {"bb_landmark/loose_landmark_train.csv": [header, *(f"{name[:-4]},{points}" for name in labels)]}
    for number, attribute in enumerate(VGG_ATTRIBUTES, 1):
        tables[f"attributes/{number:02d}-{attribute}.txt"] = [
            f"{name}\t{own[attribute]:d}" for name, own in labels.items()
        ]
    make_folder(vggface2, {name: "\n".join(lines).encode() for name, lines in tables.items()})

    for number, expression in enumerate(EXPRESSIONS):
        grey = encoded(draw_face(number, 0).convert("L").resize((48, 48)), "JPEG")
        make_folder(Path("fer2013"), {f"{split}/{expression}/1.jpg": grey for split in ("train", "test")})


def _benchmarks():
    for folder, people in ((Path(), range(100, 105)), (Path("lfw"), range(200, 205))):
        write_people(folder / "people", people, 3)
        write_pairs(folder / "pairs.txt", people, 3)
    for path in Path("lfw").rglob("*.jpg"):
        shutil.copy("a.jpg", path)
    for person, name in enumerate(("lfw", "cfp_fp", "agedb_30")):
        images = [face(person), face(person, 1), face(person), face(person + 1)] * 10
        Path(f"{name}.bin").write_bytes(pickle.dumps((images, [True, False] * 10)))
    points = " ".join(map(str, template(112).ravel()))
    meta = {
        "face_tid_mid": "".join(f"{number}.jpg {number} {number}\n" for number in range(3)),
        "name_5pts_score": "".join(f"{number}.jpg {points} 1\n" for number in range(3)),
        "template_pair_label": "0 1 1\n0 2 0\n",
    }
    make_folder(Path("IJBC/meta"), {f"ijbc_{name}.txt": text.encode() for name, text in meta.items()})
    make_folder(Path("IJBC/loose_crop"), {f"{number}.jpg": face(number // 2, number) for number in range(3)})


def _models(hub, yunet):
    def page(name):
        folder, commit = hub / f"models--{name.replace('/', '--')}", "0" * 40
        make_folder(folder, {"refs/main": commit.encode(), f"snapshots/{commit}/README.md": b""})
        return folder / "snapshots" / commit

    torch.save(arcface_iresnet((2, 2, 2, 2), normalised(drawn(1)))[0], "backbone.pt")
    save_model(page(DEFAULT_SENTIMENT_MODEL), room=500)
    args = {"img_size": 112, "depth": 1}
    network = timm.create_model("vit_tiny_patch16_224", num_classes=64, **args)
    face_model = page("gaunernst/vit_tiny_patch8_112.cosface_ms1mv3")
    timm.models.save_for_hf(network, face_model, model_args=args, safe_serialization=True)
    if yunet:
        shutil.copy(yunet, page("opencv/face_detection_yunet") / "face_detection_yunet_2023mar.onnx")
