import csv
import io
import json

import huggingface_hub
import numpy as np
import pytest
from PIL import Image
from sets import packed
from skimage.registration import phase_cross_correlation
from skimage.transform import SimilarityTransform, warp
from support import encoded, jpeg, make_folder, read_with_webdataset

from facedist.errors import DataError
from facedist.faces.align import align, template
from facedist.faces.detect import Detector
from facedist.packing.pack import pack
from facedist.shards.reader import ShardSet
from facedist.shards.verify import find_damage

ARCFACE = np.array([(38.2946, 51.6963), (73.5318, 51.5014), (56.0252, 71.7366), (41.5493, 92.3655), (70.7299, 92.2041)])


@pytest.fixture(scope="module")
def photos(samples):
    """Each unaligned photo and its landmarks, in the order of their keys."""
    with (samples / "unaligned-landmarks.csv").open() as file:
        rows = sorted(csv.DictReader(file), key=lambda row: row["path"].split("/"))
    points = [np.array([[float(row[f"{axis}{point}"]) for axis in "xy"] for point in "12345"]) for row in rows]
    return [(Image.open(samples / "unaligned" / row["path"]), own) for row, own in zip(rows, points, strict=True)]


def where_points_land(size, points, side, wanted):
    """Put a spot on each point in turn, and warp it. Returns its worst distance from scikit-image's place."""
    expected = SimilarityTransform.from_estimate(points, wanted)
    rows, columns = np.mgrid[: size[1], : size[0]]
    distances = []
    for (x, y), target in zip(points, expected(points), strict=True):
        spot = np.exp(-((columns - x) ** 2 + (rows - y) ** 2) * (expected.scale / 2) ** 2 / 2)
        crop = np.asarray(align(Image.fromarray((255 * spot).round().astype(np.uint8)), points, side), float)
        found = (np.mgrid[:side, :side][::-1] * crop).sum((1, 2)) / crop.sum()
        distances.append(np.linalg.norm(found - target))
    return max(distances)


def test_real_landmarks_land_where_scikit_image_puts_them(photos):
    assert len(photos) == 120
    assert max(where_points_land(photo.size, points, 112, ARCFACE) for photo, points in photos) < 0.1


@pytest.mark.parametrize("seed", range(12))
def test_at_any_turn_scale_and_crop_size_too(seed):
    chance = np.random.default_rng(seed)
    side, wanted = [(112, ARCFACE), (224, 2 * ARCFACE), (256, 2 * ARCFACE + [16, 0]), (56, ARCFACE / 2)][seed % 4]
    placed = SimilarityTransform(scale=chance.uniform(0.7, 6), rotation=chance.uniform(-3, 3), translation=(330, 300))
    points = placed(ARCFACE - ARCFACE.mean(0) + chance.normal(0, 2, (5, 2)))
    np.testing.assert_allclose(template(side), wanted)
    assert where_points_land((701, 603), points, side, wanted) < 0.1


@pytest.mark.parametrize("by", ["landmarks", "detector"])
def test_packed_crops_are_scikit_images(photos, samples, yunet, tmp_path, capsys, by):
    options = {"landmarks": [samples / "unaligned-landmarks.csv"]} if by == "landmarks" else {"detector": yunet}
    assert pack(samples / "unaligned", tmp_path, align=True, **options).alignment == "five-point"
    assert f"Aligned 120 image(s) to the {'landmarks' if by == 'landmarks' else 'face'}" in capsys.readouterr().err
    for (photo, points), (_, _, stored) in zip(photos, packed(tmp_path), strict=True):
        back = SimilarityTransform.from_estimate(points, ARCFACE).inverse
        expected = warp(np.asarray(photo), back, output_shape=(112, 112), order=1, preserve_range=True)
        crop = np.asarray(Image.open(io.BytesIO(stored)), float)
        assert np.abs(crop - expected).mean() < 2
        assert np.abs(phase_cross_correlation(crop.mean(2), expected.mean(2), upsample_factor=20)[0]).max() <= 0.1


def test_a_large_face_is_averaged_and_not_sampled():
    stripes = Image.fromarray(np.tile(np.array([0, 255], np.uint8), (896, 448)))
    assert np.ptp(np.asarray(align(stripes, ARCFACE * 8.01, 112))[5:-5, 5:-5]) < 5


def scene(size, *faces):
    """Photos pasted at (photo, scale, centre). Returns the scene, and where the first one's landmarks are."""
    canvas = Image.new("RGB", size, "grey")
    for (photo, points), scale, centre in reversed(faces):
        side = round(250 * scale)
        corner = np.array(centre) - side // 2
        canvas.paste(photo.resize((side, side)), tuple(corner.tolist()))
        placed = (points + 0.5) * side / 250 - 0.5 + corner
    return canvas, placed


@pytest.mark.parametrize(
    ("size", "wanted", "other"),
    [
        ((900, 400), (1, (450, 200)), (1.3, (110, 200))),
        ((900, 600), (1.6, (620, 300)), (0.4, (400, 300))),
        ((4000, 3000), (1.5, (2000, 1400)), (1.5, (400, 400))),
        ((3000, 3000), (26, (1500, 1500)), (0.1, (0, 0))),
    ],
    ids=["central over larger", "large over tiny", "small in a large photo", "filling a large photo"],
)
def test_the_central_large_face_is_found(photos, yunet, size, wanted, other):
    photo, expected = scene(size, (photos[0], *wanted), (photos[60], *other))
    error = np.linalg.norm(Detector(yunet).find(photo).points - expected, axis=1).mean()
    assert error < 0.25 * np.linalg.norm(expected[0] - expected[1])  # YuNet's points move by 0.15 of it between scales


def test_a_portrait_takes_one_small_view_and_a_distant_face_a_larger(photos, yunet, monkeypatch):
    detector, views = Detector(yunet), []
    monkeypatch.setattr(detector, "_detect", lambda view: views.append(view.size) or Detector._detect(detector, view))
    for scale, expected_views in ((4, [(320, 240)]), (1.5, [(320, 240), (640, 480)])):
        views.clear()
        photo, expected = scene((1600, 1200), (photos[0], scale, (800, 600)))
        error = np.linalg.norm(detector.find(photo).points - expected, axis=1).mean()
        assert error < 0.25 * np.linalg.norm(expected[0] - expected[1])
        assert views[:2] == expected_views


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_face_that_no_tag_turns_gives_the_upright_crop(photos, yunet, turns):
    detector, errors = Detector(yunet), []
    for photo in (photo.crop((20, 0, 230, 250)) for photo, _ in photos[:40]):
        if face := detector.find(turned := photo.rotate(90 * turns, expand=True)):
            expected = align(photo, detector.find(photo).points, 112)
            errors.append(np.abs(np.subtract(align(turned, face.points, 112), expected, dtype=float)).mean())
    assert len(errors) > 10
    assert np.quantile(errors, 0.8) < 0.1


def test_a_turned_photo_gives_the_same_crop_and_one_with_no_face_is_listed(photos, yunet, tmp_path, capsys):
    exif, photo = Image.Exif(), photos[0][0]
    exif[0x0112] = 6
    files = {
        "a/1.png": encoded(photo, "PNG"),
        "a/2.png": encoded(photo.transpose(Image.Transpose.ROTATE_90), "PNG", exif=exif),
        "a/wall.png": encoded(Image.new("RGB", (300, 200), "grey"), "PNG"),
        "a/dot.png": encoded(Image.new("RGB", (1, 1)), "PNG"),
    }
    pack(make_folder(tmp_path / "in", files), tmp_path / "out", align=True, detector=yunet)
    first, second = packed(tmp_path / "out")
    assert first == second
    assert (tmp_path / "out" / "no-face.txt").read_text() == "a/dot.png\na/wall.png\n"
    assert "Left out 2 image(s) with no face" in capsys.readouterr().err


@pytest.mark.parametrize("per_shard", [1, 5])
def test_a_person_with_no_usable_face_gets_no_class(photos, yunet, tmp_path, capsys, per_shard):
    files = {f"p{number:02d}/1.png": encoded(photos[number][0], "PNG") for number in range(12)}
    lost = {"p00": "p00/1.png", "p05": "p05/1.png"}
    files |= dict.fromkeys(lost.values(), encoded(Image.new("RGB", (99, 99), "grey"), "PNG"))
    (tmp_path / "who.csv").write_text("path,who\n" + "".join(f"{name},{name[:3]}\n" for name in files))
    options = {"align": True, "detector": yunet, "samples_per_shard": per_shard, "attributes": [tmp_path / "who.csv"]}
    manifest = pack(make_folder(tmp_path / "in", files), tmp_path / "out", **options)
    assert "leaves out 2 identities with no usable image, such as p00" in capsys.readouterr().err
    assert manifest.identities == [name[:3] for name in files if name[:3] not in lost]
    assert not list(find_damage(ShardSet(tmp_path / "out")))
    assert ShardSet(tmp_path / "out").class_sizes().tolist() == [1] * 10
    for sample in read_with_webdataset(tmp_path / "out"):
        person = f"p{int(sample['__key__']):02d}"
        assert manifest.identities[int(sample["cls"])] == json.loads(sample["json"])["who"] == person


def test_a_list_may_give_landmarks_for_some_images_with_decimal_commas(photos, yunet, tmp_path):
    photo, points = photos[0]
    given = ";".join(map(str, points.ravel())).replace(".", ",")
    text = f"path;identity;x1;y1;x2;y2;x3;y3;x4;y4;x5;y5\n1.png;a;{given}\n2.png;a\n"
    make_folder(tmp_path, {"list.csv": text.encode(), "1.png": encoded(photo, "PNG"), "2.png": encoded(photo, "PNG")})
    pack(tmp_path / "list.csv", tmp_path / "out", align=True, detector=yunet)
    first, second = (np.asarray(Image.open(io.BytesIO(image)), float) for _, _, image in packed(tmp_path / "out"))
    assert np.abs(first - second).mean() < 1


@pytest.mark.parametrize("points", [ARCFACE / 112, ARCFACE * 4, np.zeros((5, 2))], ids=["0 to 1", "outside", "zeros"])
def test_landmarks_that_are_not_this_images_are_refused(points):
    with pytest.raises(DataError, match="not pixels of a face in this 112x112 image"):
        align(Image.new("RGB", (112, 112)), points, 112)


def test_the_default_weights_are_the_makers_and_are_fetched_once(photos, yunet, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    hub = {("opencv/face_detection_yunet", "face_detection_yunet_2023mar.onnx"): str(yunet)}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *name: hub[name])
    np.testing.assert_allclose(Detector().find(photos[0][0]).points, photos[0][1], atol=0.05)
    hub.clear()
    with pytest.raises(DataError, match=r"could not be downloaded.*--detector"):
        Detector()
    kept = {"refs/main": b"0" * 40, f"snapshots/{'0' * 40}/face_detection_yunet_2023mar.onnx": yunet.read_bytes()}
    make_folder(tmp_path / "models--opencv--face_detection_yunet", kept)
    assert Detector().weights == yunet.read_bytes()


def test_wrong_weights_are_named(tmp_path):
    source = make_folder(tmp_path / "in", {"a/1.jpg": jpeg(0)})
    with pytest.raises(DataError, match=r"1\.jpg is not a YuNet model"):
        pack(source, tmp_path / "out", align=True, detector=source / "a/1.jpg")
