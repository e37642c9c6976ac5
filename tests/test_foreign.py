"""WebDataset tars that something else wrote."""

import gzip
import io
import pickle
import random
import shutil
import tarfile
from contextlib import nullcontext
from importlib import import_module
from unittest.mock import MagicMock

import numpy as np
import pytest
from sets import packed, tar_bytes, write_foreign
from support import contents, jpeg, make_folder, mixture, mutate, read_jpegs

from facedist.errors import DataError, FaultError
from facedist.packing import tar_streams
from facedist.packing.index import index
from facedist.packing.pack import pack
from facedist.packing.tar import read_members
from facedist.shards.reader import ShardSet
from facedist.shards.verify import find_damage

FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]


def indexed(folder):
    shards = ShardSet(folder)
    samples = np.arange(shards.manifest.num_samples)
    names = [shards.manifest.identities[label] for label in shards.labels(samples)]
    return list(zip(names, read_jpegs(shards, samples), strict=True))


@pytest.fixture
def foreign(tmp_path):
    return write_foreign(tmp_path / "tars")


EXPECTED = [(str(3 * (number // 10)), jpeg(number)) for number in range(170)]


def test_indexed_tars_are_left_as_they_are_and_give_every_sample(foreign, tmp_path):
    before = contents(tmp_path / "tars")
    manifest = index([foreign], tmp_path / "out")
    assert [shard.num_samples for shard in manifest.shards] == [7, 50, 113]
    assert indexed(tmp_path / "out") == EXPECTED
    assert contents(tmp_path / "tars") == before
    assert sorted(contents(tmp_path / "out")) == ["index.npy", "manifest.json"]
    assert list(find_damage(ShardSet(tmp_path / "out"))) == []


def test_an_index_can_move_alone_or_with_its_tars_or_lie_among_them(tmp_path):
    (tmp_path / "old").mkdir()
    write_foreign(tmp_path / "old" / "tars")
    index([str(tmp_path / "old" / "tars")], tmp_path / "old" / "out")
    assert indexed(shutil.copytree(tmp_path / "old" / "out", tmp_path / "alone")) == EXPECTED
    new = (tmp_path / "old").rename(tmp_path / "new")
    assert indexed(new / "out") == EXPECTED
    with pytest.raises(DataError, match=r"foreign-0000\.tar is missing.*`facedist index` again"):
        mixture(tmp_path / "alone")
    index([f"{new}/tars/*.tar"], new / "tars")
    assert indexed(new / "tars") == EXPECTED
    (shutil.copytree(new / "tars", tmp_path / "copy") / "foreign-0001.tar").unlink()
    assert list(find_damage(ShardSet(tmp_path / "copy"))) == [f"{tmp_path}/copy/foreign-0001.tar is missing."]


def test_sorted_tars_are_read_fully_shuffled_and_shuffled_ones_in_runs(shards, tmp_path):
    image = jpeg(0, 8)
    members = [
        (f"{n}.{kind}", image if kind == "jpg" else b"%d" % (n // 50)) for n in range(10_000) for kind in ("jpg", "cls")
    ]
    index([str(make_folder(tmp_path, {"sorted.tar": tar_bytes(members)}) / "sorted.tar")], tmp_path / "sorted")
    data = mixture(tmp_path / "sorted", run_length=16)
    batches = data.labels(data.draw(np.arange(10_000), 0)).reshape(-1, 100)
    assert np.mean([len(set(batch)) for batch in batches]) == pytest.approx(200 * (1 - 0.995**100), rel=0.02)
    index([str(shards)], tmp_path / "shuffled")
    assert (np.diff(mixture(tmp_path / "shuffled").draw(np.arange(16), 0).samples) % 205 == 1).all()


def test_an_index_can_leave_people_out(foreign, tmp_path):
    (tmp_path / "gone.txt").write_text("0\n6\n")
    manifest = index([foreign], tmp_path / "out", exclude=tmp_path / "gone.txt")
    assert ([shard.num_samples for shard in manifest.shards], manifest.num_identities) == ([0, 37, 113], 15)
    assert indexed(tmp_path / "out") == [sample for sample in EXPECTED if sample[0] not in ("0", "6")]


@pytest.mark.parametrize("form", ["plain", "folder", "gz", "bz2", "xz", "zst", "pipe", "gzip in a pipe"])
def test_pack_takes_tars_in_any_form(foreign, tmp_path, form):
    if module := {"gz": "gzip", "bz2": "bz2", "xz": "lzma", "zst": "compression.zstd"}.get(form):
        for path in list((tmp_path / "tars").iterdir()):
            path.with_suffix(f".tar.{form}").write_bytes(import_module(module).compress(path.read_bytes()))
    source = {
        "plain": foreign,
        "folder": tmp_path / "tars",
        "pipe": f"pipe:cat {foreign}",
        "gzip in a pipe": f"pipe:gzip -c {foreign}",
    }
    pack(source.get(form, f"{foreign}.{form}"), tmp_path / "out", samples_per_shard=60)
    assert [(name, image) for name, _, image in packed(tmp_path / "out")] == EXPECTED
    assert len(contents(tmp_path / "out")) == 5


@pytest.mark.parametrize("change", [lambda data: data[: len(data) // 2], lambda data: data[:4] + b"\xff" * 99])
def test_a_damaged_zstd_tar_is_refused(foreign, tmp_path, change):
    whole = import_module("compression.zstd").compress(next((tmp_path / "tars").iterdir()).read_bytes())
    (tmp_path / "set.tar.zst").write_bytes(change(whole))
    with pytest.raises(DataError, match=r"set\.tar\.zst is damaged or truncated"):
        pack(tmp_path / "set.tar.zst", tmp_path / "out")


def test_a_server_that_goes_away_has_not_damaged_its_tar(monkeypatch):
    stream = MagicMock(**{"peek.return_value": b"", "read.side_effect": FaultError("it is away")})
    monkeypatch.setattr(tar_streams, "open_stream", lambda _: nullcontext(stream))
    with pytest.raises(FaultError), tar_streams.open_tar("http://127.0.0.1:9/set.tar") as (read, _):
        read(512)


def test_a_failed_pipe_is_named_and_what_the_others_gave_is_not_trusted_later(foreign, tmp_path):
    source, hidden = f"pipe:cat {foreign}", (tmp_path / "tars" / "foreign-0002.tar").rename(tmp_path / "hidden")
    with pytest.raises(DataError, match=r"foreign-0002\.tar failed with status 1"):
        pack(source, tmp_path / "out")
    hidden.rename(tmp_path / "tars" / "foreign-0002.tar")
    (tmp_path / "tars" / "foreign-0000.tar").write_bytes(tar_bytes([("a.face.jpg", jpeg(999)), ("a.cls", b"5")]))
    pack(source, tmp_path / "out")
    assert [(name, image) for name, _, image in packed(tmp_path / "out")] == [("5", jpeg(999)), *EXPECTED[7:]]


def test_an_unreadable_member_is_listed_by_name(foreign, tmp_path):
    (tmp_path / "tars" / "foreign-0000.tar").write_bytes(tar_bytes([("a.jpg", b"?"), ("a.cls", b"1"), *SAMPLE]))
    assert pack(foreign, tmp_path / "out").num_samples == 164
    assert (tmp_path / "out" / "unreadable.txt").read_text().endswith("foreign-0000.tar: a.jpg: it is not an image\n")


SAMPLE = [("a.jpg", jpeg(0)), ("a.cls", b"1")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (gzip.compress(tar_bytes(SAMPLE)), "compressed or piped.*facedist pack"),
        (b"<html>" * 200, "is not a tar file"),
        (b"", "truncated"),
        (tar_bytes(SAMPLE)[:1000], "truncated in the member at byte 0"),
        (tar_bytes(SAMPLE).rstrip(b"\0") + bytes(511), "without a tar's end"),
        (tar_bytes(SAMPLE).replace(b"a.cls", b"b.cls"), "damaged header at byte"),
        (tar_bytes(SAMPLE[:1]), r"a\.jpg: it has no \.cls member"),
        (
            tar_bytes([*SAMPLE, ("b.jpg", jpeg(0, 100)), ("b.cls", b"1")]),
            r"(?s)facedist pack.*b\.jpg: it is not an intact",
        ),
        (tar_bytes([*SAMPLE, ("b.jpg", jpeg(0)), ("b.cls", b"-1")]), "holds no class"),
        (bytes(17 << 20), "nothing but zeros"),
    ],
    ids=range(10),
)
def test_a_tar_that_cannot_be_indexed_says_why(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        index([str(make_folder(tmp_path, {"x.tar": content}) / "x.tar")], tmp_path / "out")
    assert not (tmp_path / "out" / "manifest.json").exists()


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("foreign-{0000..0003}.tar", r"foreign-0003\.tar does not exist"),
        ("foreign-{0000,0000}.tar", "named twice"),
        ("foreign-{0000..0002.tar", "brace with no partner"),
        ("{0..999999}{0..999999}.tar", "more tars than the limit"),
    ],
)
def test_a_wrong_pattern_is_named(foreign, tmp_path, pattern, message):
    with pytest.raises(DataError, match=message):
        index([f"{tmp_path}/tars/{pattern}"], tmp_path / "out")


def test_a_member_past_the_limit_is_refused_from_its_header():
    header = tarfile.TarInfo("a.jpg")
    header.size = 1 << 32
    with pytest.raises(DataError, match="larger than the limit"):
        list(read_members(io.BytesIO(header.tobuf()).read, "x.tar"))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_member_is_unpickled_and_no_name_becomes_a_path(tmp_path):
    keys = ["../../escaped", f"{tmp_path}/absolute", "J. R. O'Neil/1"]
    parts = {"jpg": jpeg(0), "cls": b"4\r\n", "pyd": pickle.dumps(Trap(tmp_path / "ran")), "mask.png": b"?"}
    members = [(f"{key}.{kind}", content) for key in keys for kind, content in parts.items()]
    content = tar_bytes([*members, ("__MACOSX/._1.jpg", b"?"), ("._1.cls", b"?")], tarfile.PAX_FORMAT)
    make_folder(tmp_path, {"a/b/x.tar": content, "a/b/x.tgz": gzip.compress(content)})
    assert pack(tmp_path / "a/b/x.tgz", tmp_path / "a/b/packed").num_samples == 3
    assert index([f"{tmp_path}/a/b/x.tar"], tmp_path / "a/b/indexed").identities == ["4"]
    files = {path.name for path in tmp_path.rglob("*") if path.is_file()}
    assert files == {"x.tar", "x.tgz", "index.npy", "manifest.json", "shard-000000.tar"}


@pytest.mark.parametrize("seed", range(30))
def test_members_are_those_that_tarfile_finds(seed):
    chance, tar_format = random.Random(seed), FORMATS[seed % 3]
    longest = 45 if tar_format == tarfile.USTAR_FORMAT else 120
    names = ["/".join("".join(chance.choices("ab .é", k=chance.randint(1, longest))) for _ in "ab") for _ in range(9)]
    content = tar_bytes([(name, chance.randbytes(chance.choice([0, 1, 512, 1500]))) for name in names], tar_format)
    with tarfile.open(fileobj=io.BytesIO(content)) as tar:
        expected = [(member.name, member.offset_data, tar.extractfile(member).read()) for member in tar]
    assert list(read_members(io.BytesIO(content).read, "x.tar")) == expected


@pytest.mark.parametrize("seed", range(12))
def test_an_index_finds_every_sample_whatever_the_layout(tmp_path, seed):
    chance, expected = random.Random(seed), []
    for shard in range(chance.randint(1, 4)):
        samples = [(str(chance.randrange(5)), jpeg(100 * shard + n, 8)) for n in range(chance.randint(not shard, 20))]
        members = [(f"d/{n}.cls", label.encode()) for n, (label, _) in enumerate(samples)]
        members += [(f"d/{n}.JPG", image) for n, (_, image) in enumerate(samples)]
        members += [(f"d/{n}.npy", bytes(chance.randrange(1 << 17))) for n in range(3)]
        chance.shuffle(members)
        (tmp_path / f"{shard}.tar").write_bytes(tar_bytes(members, chance.choice(FORMATS)))
        expected += samples
    index([str(tmp_path)], tmp_path / "out")
    assert sorted(indexed(tmp_path / "out")) == sorted(expected)


@pytest.mark.parametrize("compress", [bytes, gzip.compress], ids=["index", "pack"])
def test_a_mutated_tar_gives_a_message_or_every_sample(tmp_path, compress):
    members = [(f"{n}.{kind}", jpeg(n, 8) if kind == "jpg" else b"%d" % n) for n in range(3) for kind in ("jpg", "cls")]
    data = compress(tar_bytes(members).rstrip(b"\0") + bytes(511 + 1024))
    chance, refused = random.Random(0), 0
    for number in range(100):
        (tmp_path / "x.tar").write_bytes(mutate(data, chance))
        try:
            (index if compress is bytes else pack)([f"{tmp_path}/x.tar"], tmp_path / str(number))
        except DataError:
            refused += 1
        else:
            assert len(indexed(tmp_path / str(number))) == 3
    assert refused > 40
