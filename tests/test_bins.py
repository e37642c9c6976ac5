"""InsightFace's .bin files are pickles, from which only data may load."""

import io
import os
import pickle
import random
import struct
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image
from support import V1_RUN, encoded, evaluated, jpeg, mutate, refusal

from facedist.errors import DataError
from facedist.evaluation.bins import read_bin
from facedist.evaluation.verification import pair_crops

IMAGES = [jpeg(number % 30, 8) for number in range(46)]
SAME = [number % 2 == 0 for number in range(23)]


def read(tmp_path, content):
    (tmp_path / "set.bin").write_bytes(content)
    return read_bin(tmp_path / "set.bin")


def entries(pair_list):
    return [pair_list.images[place].source for place in pair_list.pairs.ravel()]


def test_real_files_of_python_2_and_3_give_what_pickle_gives(samples):
    images, same = pickle.loads((samples / "bin" / "lfw100_py2.bin").read_bytes(), encoding="bytes")
    old, new = (read_bin(samples / "bin" / f"lfw100_py{version}.bin") for version in (2, 3))
    assert entries(old) == entries(new) == images
    assert old.same.tolist() == new.same.tolist() == same
    result = evaluated(V1_RUN, samples / "bin" / "lfw100_py2.bin")
    assert (result.num_pairs, result.benchmark) == (100, "lfw100_py2")
    assert "10 consecutive folds" in result.protocol


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize(
    ("image", "labels"),
    [
        (bytes, list),
        (lambda data: np.frombuffer(data, np.uint8), lambda same: list(np.array(same))),
        (lambda data: np.frombuffer(data, np.uint8).reshape(-1, 1).copy(), np.array),
        (bytes, lambda same: np.array(same, int)),
        (bytearray, lambda same: list(map(float, same))),
    ],
)
def test_every_packers_form_reads_alike(tmp_path, protocol, image, labels):
    pair_list = read(tmp_path, pickle.dumps(([image(data) for data in IMAGES], labels(SAME)), protocol))
    assert (entries(pair_list), pair_list.same.tolist(), len(pair_list.images)) == (IMAGES, SAME, 30)
    assert np.bincount(pair_list.folds).tolist() == [3] * 3 + [2] * 7


def test_numpy_1s_names_are_known_too(tmp_path):
    content = pickle.dumps(([np.frombuffer(data, np.uint8) for data in IMAGES], SAME), 2)
    assert b"numpy._core" in content
    assert entries(read(tmp_path, content.replace(b"numpy._core", b"numpy.core"))) == IMAGES


def test_code_is_named_and_never_runs(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for protocol in (2, 5):
        with pytest.raises(DataError, match=r"it would run 'posix\.mkdir'"):
            read(tmp_path, pickle.dumps(([MakesAFolder()] * 46, SAME), protocol))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a pickle"),
        (pickle.dumps((IMAGES[1:], SAME)), "two images for each of its 23 labels"),
        (pickle.dumps((IMAGES, [2] * 23)), "not truth values"),
        (pickle.dumps((IMAGES, np.array(SAME, object))), "not truth values"),
        (pickle.dumps(([np.array([1], object)] * 46, SAME)), "image 0 is not an encoded file"),
        (pickle.dumps(([1 << 40] * 46, SAME)), "is damaged"),
        (pickle.dumps({"images": IMAGES}), "more than images and labels"),
        (pickle.dumps((IMAGES, SAME))[:-9], "is damaged"),
        (b"\x80\x04\x8e" + struct.pack("<Q", 1 << 40) + b".", "is damaged"),
        (b"\x80\x02]r" + struct.pack("<I", 1 << 30) + b".", "is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_refused_in_little_memory(tmp_path, content, message):
    tracemalloc.start()
    with pytest.raises(DataError, match=rf"set\.bin .*{message}"):
        read(tmp_path, content)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20


def test_one_image_named_many_times_is_held_once(tmp_path):
    assert len(read(tmp_path, pickle.dumps(([bytes(1 << 20)] * 20_000, [True, False] * 5_000), 2)).images) == 1


def test_any_damage_gives_a_list_or_a_message(tmp_path):
    chance, arrays = random.Random(0), [np.frombuffer(data[:5], np.uint8) for data in IMAGES]
    originals = [pickle.dumps((arrays, list(np.array(SAME))), protocol) for protocol in (2, 4, 5)]
    refused = 1500
    for _ in range(1500):
        with suppress(DataError):
            pair_list = read(tmp_path, mutate(chance.choice(originals), chance))
            assert len(pair_list.pairs) == len(pair_list.same)
            refused -= 1
    assert 1000 < refused < 1500


def test_an_old_narrow_crop_gets_margins_and_is_not_stretched(tmp_path):
    wide = np.asarray(Image.open(io.BytesIO(jpeg(0))))
    narrow = encoded(Image.fromarray(wide[:, 8:-8]), "PNG")
    crop = pair_crops(read(tmp_path, pickle.dumps(([narrow] * 46, SAME))), 112, None)(0)
    np.testing.assert_array_equal(crop, np.pad(wide[:, 8:-8], [(0, 0), (8, 8), (0, 0)]))


def test_larger_images_are_crops_too(tmp_path):
    (tmp_path / "set.bin").write_bytes(pickle.dumps(([jpeg(number, 128) for number in range(46)], SAME)))
    assert evaluated(V1_RUN, tmp_path / "set.bin").num_pairs == 23


def test_an_entry_that_is_no_image_is_named(tmp_path):
    read(tmp_path, pickle.dumps(([*IMAGES[:45], b"text"], SAME)))
    assert f"image 45 of {tmp_path / 'set.bin'}: it is not an image" in refusal(V1_RUN, tmp_path / "set.bin")
