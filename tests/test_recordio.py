import csv
import hashlib
import math
import random

import psutil
import pytest
from support import MAGIC, jpeg, mutate, read_with_webdataset, write_recordio

from facedist.errors import DataError
from facedist.packing.pack import pack
from facedist.packing.recordio import RecordIOSource


def packed(source, out):
    """{record key: (identity name, image bytes)}, as stock webdataset reads them."""
    manifest = pack(source, out, samples_per_shard=50)
    found = read_with_webdataset(out)
    assert len(found) == manifest.num_samples
    return {int(sample["__key__"]): (manifest.identities[int(sample["cls"])], sample["jpg"]) for sample in found}


def test_reading_out_of_order_fetches_little_more_than_the_records(tmp_path):
    source = RecordIOSource(write_recordio(tmp_path, plain(200)) / "train.rec")
    with source.reader() as read:
        before = psutil.Process().io_counters().read_chars
        wanted = sum(len(read(number)) for number in random.Random(0).sample(range(200), 200))
        assert psutil.Process().io_counters().read_chars - before < wanted + 200 * 8192


def plain(count=6):
    return [(key, key // 2, jpeg(key)) for key in range(count)]


@pytest.mark.parametrize("layout", ["scalar-labels", "vector-labels", "no-header", "multipart"])
def test_sets_written_by_mxnet_match_their_expected_samples(samples, tmp_path, layout):
    folder = samples / "recordio" / layout
    pack(folder, tmp_path, samples_per_shard=50)
    with (folder / "expected.csv").open() as file:
        expected = [(int(row["key"]), row["label"], row["sha256"]) for row in csv.DictReader(file)]
    found = [
        (int(s["__key__"]), s["cls"].decode(), hashlib.sha256(s["jpg"]).hexdigest())
        for s in read_with_webdataset(tmp_path)
    ]
    assert sorted(found) == sorted(expected)


@pytest.mark.parametrize("label", [lambda n: n, lambda n: [n], lambda n: [n, 1]], ids=["scalar", "one", "two"])
@pytest.mark.parametrize("table", [False, True])
def test_every_image_and_nothing_else_is_packed(tmp_path, label, table):
    # Past 2^24 the table's float32 keys are wrong, and class 5 has two ranges.
    first, classes = 2**24 + 1, [5, 5, 0, 0, 900, 5]
    images = [(first + number, label(name), jpeg(number)) for number, name in enumerate(classes)]
    ranges = [(first + 6 + number, [first + 2 * number, first + 2 * number + 2], b"") for number in range(3)]
    records = [*images, (0, [first + 6, first + 9], b""), *ranges] if table else images
    found = packed(write_recordio(tmp_path / "set", records), tmp_path / "out")
    assert found == {first + number: (str(name), jpeg(number)) for number, name in enumerate(classes)}
    assert {sample["cls"] for sample in read_with_webdataset(tmp_path / "out")} == {b"0", b"1", b"2"}


@pytest.mark.parametrize("comment", [MAGIC, MAGIC * 3, MAGIC + b"gap!" + MAGIC])
def test_records_cut_at_the_magic_are_rebuilt(tmp_path, comment):
    content = b"\0\0" + comment  # lands on a multiple of 4
    image = b"\xff\xd8\xff\xfe" + (len(content) + 2).to_bytes(2) + content + jpeg(0)[2:]
    folder = write_recordio(tmp_path / "set", [(0, 1, image), (1, [2, 1], image)])
    assert image not in (folder / "train.rec").read_bytes()
    assert packed(folder, tmp_path / "out") == {0: ("1", image), 1: ("2", image)}


@pytest.mark.parametrize("name", ["", "train.rec", "train.idx"])
def test_the_set_is_recognised_by_its_folder_or_either_file(tmp_path, name):
    assert pack(write_recordio(tmp_path / "set", plain()) / name, tmp_path / "out").identities == ["0", "1", "2"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-8"])
def test_an_index_resaved_on_windows_and_reordered_reads_alike(tmp_path, encoding):
    folder = write_recordio(tmp_path / "set", plain())
    expected = packed(folder, tmp_path / "before")
    lines = (folder / "train.idx").read_text().splitlines()
    (folder / "train.idx").write_bytes(("\r\n".join(lines[::-1]) + "\r\n\r\n").encode(encoding))
    assert packed(folder, tmp_path / "after") == expected


@pytest.mark.parametrize("label", [-1, 2.5, math.nan, math.inf, 2**24, [-3, 1]])
def test_a_label_that_is_no_class_number_is_refused_by_record(tmp_path, label):
    with pytest.raises(DataError, match=r"record 77 has the label .* not a class number"):
        pack(write_recordio(tmp_path, [*plain(), (77, label, jpeg(0))]), tmp_path / "out")


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    folder = write_recordio(tmp_path, plain())
    data = (folder / "train.rec").read_bytes()
    last = int((folder / "train.idx").read_text().split()[-1])
    for size in (0, 3, 100, last, last + 7, last + 8, last + 20, len(data) - 4, len(data) - 1):
        (folder / "train.rec").write_bytes(data[:size])
        with pytest.raises(DataError, match=r"train\.rec is truncated"):
            pack(folder, tmp_path / "out")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda lines: lines[:-1], "lists no record at byte"),
        (lambda lines: lines[1:], "lists no record at byte 0"),
        (lambda lines: lines[:2] + lines[3:], "lists no record at byte"),
        (lambda lines: lines + lines[:1], "repeated key"),
        (lambda lines: [*lines, "99\t12"], "runs into the next one"),
        (lambda lines: [*lines, "words"], "a key and an offset"),
        (lambda lines: [], "a key and an offset"),
    ],
)
def test_an_index_that_does_not_cover_the_file_is_refused(tmp_path, edit, message):
    index = write_recordio(tmp_path, plain()) / "train.idx"
    index.write_text("\n".join(edit(index.read_text().splitlines())))
    with pytest.raises(DataError, match=message):
        pack(tmp_path, tmp_path / "out")


def test_a_missing_index_is_named(tmp_path):
    (write_recordio(tmp_path, plain()) / "train.idx").unlink()
    with pytest.raises(DataError, match=r"train\.idx is missing"):
        pack(tmp_path, tmp_path / "out")


@pytest.mark.parametrize("seed", range(30))
def test_any_records_are_read_back_as_written(tmp_path, seed):
    chance = random.Random(seed)
    keys = chance.sample(range(10**9), chance.randint(1, 30))
    labels = [chance.randrange(1 << chance.randint(1, 24)) for _ in keys]
    payloads = [b"".join(chance.choices([MAGIC, b"\0", b"ab", b"word"], k=chance.randint(1, 12))) for _ in keys]
    forms = [chance.choice([label, [label], [label, 1, 2]]) for label in labels]
    source = RecordIOSource(write_recordio(tmp_path, zip(keys, forms, payloads, strict=True)) / "train.rec")
    with source.reader() as read:
        assert [read(number) for number in range(len(keys))] == payloads
    assert source.keys.tolist() == keys
    assert [int(source.identities[label]) for label in source.labels] == labels


@pytest.mark.parametrize("name", ["train.rec", "train.idx"])
def test_a_mutated_set_gives_a_message_or_sound_shards(tmp_path, name):
    folder = write_recordio(tmp_path / "set", [(key, key // 2, jpeg(key, 8)) for key in range(4)])
    data, chance, refused = (folder / name).read_bytes(), random.Random(name), 0
    for number in range(60):
        (folder / name).write_bytes(mutate(data, chance))
        try:
            count = pack(folder, tmp_path / str(number), image_size=8).num_samples
        except DataError:
            refused += 1
        else:
            assert len(read_with_webdataset(tmp_path / str(number))) == count == 4
    assert refused > 20


def test_damage_to_any_header_gives_a_message_or_every_record(tmp_path):
    payloads = [b"first", b"12" * 2 + MAGIC + b"second", b"third..."]
    folder = write_recordio(tmp_path, [(key, [key, 1], payload) for key, payload in enumerate(payloads)])
    data, chance, refused = (folder / "train.rec").read_bytes(), random.Random(0), 0
    for _ in range(400):
        damaged = bytearray(data)
        damaged[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        (folder / "train.rec").write_bytes(damaged)
        try:
            source = RecordIOSource(folder / "train.rec")
        except DataError:
            refused += 1
            continue
        with source.reader() as read:
            assert all(read(number) for number in range(len(source.labels)))
    assert refused > 50
