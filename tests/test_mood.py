"""`facedist playlist`, with a real sentiment model."""

import json
import sys

import pytest
import transformers
from click.testing import CliRunner
from support import FACEDIST, ROOT, run
from videos import clear_faces, scene, write_video

from facedist.apps.mood.songs import read_songs
from facedist.cli.main import facedist
from facedist.errors import FacedistError
from facedist.faces import inputs
from facedist.inference.expression import load_expression_model

MODEL = "nlptown/bert-base-multilingual-uncased-sentiment"
MOODS, TOPICS, JAPANESE = (ROOT / "tests" / "lyrics" / f"{name}.csv" for name in ("moods", "topics-en", "topics-ja"))
SAD, HAPPY = {"Nothing Left", "Ashes"}, {"Golden", "Best Day"}


def invoke(*arguments, keys=None):
    command = ["playlist", *map(str, arguments), "--sentiment-model", MODEL]
    result = CliRunner().invoke(facedist, command, input=keys, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def playlist(*arguments, **options):
    return json.loads(invoke(*arguments, "--json", **options).stdout)["songs"]


def column(songs, name):
    return [song[name] for song in songs]


@pytest.fixture(scope="module")
def reader(expression_run, yunet):
    return ["--model", expression_run, "--detector", yunet]


@pytest.fixture(scope="module")
def looks(expression_run, yunet, fer2013):
    model = load_expression_model(expression_run, detector=yunet)
    return {name: clear_faces(model, fer2013, name, 1)[0] for name in ("sad", "happy")}


def test_a_sad_listener_starts_low_and_rises_and_a_cheerful_one_starts_higher():
    sad, middling, cheerful = (playlist(MOODS, "--negativity", value) for value in (0.95, 0.4, 0.05))
    for songs in (sad, middling, cheerful):
        assert column(songs, "sentiment") == sorted(column(songs, "sentiment"))
        assert songs[-1]["title"] in HAPPY
    assert sad[0]["title"] in SAD and sad[0]["sentiment"] < 0.1 and len(sad) >= 9
    assert middling[0]["sentiment"] == pytest.approx(0.6, abs=0.1)
    assert cheerful[0] == min(sad, key=lambda song: abs(song["sentiment"] - 0.95)) | {"negativity": 0.05}


def test_songs_that_are_left_out_are_accounted_for():
    assert "The playlist has" not in invoke(MOODS, "--negativity", 1).stderr
    assert "3 of 10 songs, which is the limit that --length" in invoke(MOODS, "--negativity", 1, "--length", 3).stderr
    assert "1 of 10 songs: it only rises" in invoke(MOODS, "--negativity", 0).stderr


def test_scores_are_near_those_of_the_library_in_fp32():
    ours = {song["title"]: song["sentiment"] for song in playlist(MOODS, "--negativity", 1)}
    classify = transformers.pipeline("text-classification", MODEL, top_k=None, device="cpu")
    for song in read_songs(MOODS):
        stars = sum(int(one["label"][0]) * one["score"] for one in classify([song.lyrics])[0])
        assert ours[song.title] == pytest.approx((stars - 1) / 4, abs=0.01)


def test_a_cached_run_needs_neither_torch_nor_the_network():
    expected = playlist(MOODS, "--negativity", 1)
    command = ["-m", "facedist", "playlist", MOODS, "--negativity", 1, "--sentiment-model", MODEL, "--json"]
    result = run(sys.executable, "-X", "importtime", *command, env={"HF_ENDPOINT": "http://127.0.0.1:9"})
    assert json.loads(result.stdout)["songs"] == expected
    assert not {"torch", "transformers"} & {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_from_a_video_of_real_faces_to_a_playlist_that_follows_them(reader, looks, tmp_path):
    def video(name, *parts):
        return [MOODS, "--length", 5, *reader, "--face", write_video(tmp_path / f"{name}.mp4", parts, fps=2)]

    steady = playlist(*video("steady", (None, 1), (looks["sad"], 8)))
    assert steady[0]["negativity"] > 0.7 and steady[0]["sentiment"] < 0.4
    assert column(steady, "sentiment") == sorted(column(steady, "sentiment")) and len(steady) == 5

    easing, out = video("easing", (looks["sad"], 2), (looks["happy"], 14)), tmp_path / "out.m3u"
    eased = json.loads(run(*FACEDIST, "playlist", *easing, "--sentiment-model", MODEL, "--m3u", out, "--json").stdout)
    first, second, *_ = eased["songs"]
    assert first["negativity"] > 0.7 and first["sentiment"] < 0.4
    assert second["negativity"] < 0.2 and second["sentiment"] > steady[1]["sentiment"] + 0.2
    assert out.read_text().splitlines()[1::2] == [f"#EXTINF:-1,Test Songs - {song['title']}" for song in eased["songs"]]

    timed = playlist(*video("timed", (looks["sad"], 4), (None, 4), (looks["happy"], 4)), "--song-seconds", 3)
    assert [value > 0.5 for value in column(timed, "negativity")][:4] == [True, True, True, False]


def test_a_camera_is_read_at_each_enter(reader, looks, tmp_path, monkeypatch):
    """No camera is at hand, so each time that it is opened it shows a video."""
    views = [
        write_video(tmp_path / f"{n}.mp4", [(face, 2)], fps=2)
        for n, face in enumerate([looks["sad"], None, looks["happy"]])
    ]
    views = iter(list(map(inputs.open_input, views)))
    monkeypatch.setattr(inputs, "open_input", lambda text: inputs.Input("camera", tmp_path))
    monkeypatch.setattr(inputs, "_camera_frames", lambda *_: next(views).frames())
    result = invoke(MOODS, "--face", 0, *reader, "--json", keys="\n\n")
    songs = json.loads(result.stdout)["songs"]
    assert [value > 0.5 for value in column(songs, "negativity")] == [True, True] + [False] * (len(songs) - 2)
    assert songs[2]["sentiment"] > 0.7
    assert f"Play Test Songs - {songs[0]['title']}" in result.stderr and "No face is in view" in result.stderr


def test_a_photo_is_read_once_and_a_bad_face_is_refused(reader, looks, tmp_path):
    scene(looks["happy"]).save(tmp_path / "happy.jpg")
    assert playlist(MOODS, "--face", tmp_path / "happy.jpg", *reader)[0]["sentiment"] > 0.7
    scene(None).save(tmp_path / "wall.jpg")
    write_video(tmp_path / "wall.mp4", [(None, 1)])
    (tmp_path / "cut.mp4").write_bytes((tmp_path / "wall.mp4").read_bytes()[:200])
    for name, message in [
        ("wall.jpg", "no face"),
        ("wall.mp4", "no face"),
        ("cut.mp4", "nor a video that can be read"),
    ]:
        with pytest.raises(FacedistError, match=message):
            invoke(MOODS, "--face", tmp_path / name, *reader, "--m3u", tmp_path / "out.m3u")
    assert not (tmp_path / "out.m3u").exists()


def test_a_listed_topic_can_be_picked():
    seeds = ["--seed-words", "冬,雪", "--seed-words", "夏,花火"]
    listed = json.loads(invoke(JAPANESE, "--list-topics", *seeds, "--json").stdout)["topics"]
    assert "花火" in listed[1]["words"]
    assert invoke(JAPANESE, "--list-topics", *seeds).stdout.splitlines()[2].startswith("2 夏")
    by_name, by_number = (playlist(JAPANESE, "--negativity", 1, "--topic", topic, *seeds) for topic in ("夏", 2))
    assert by_name == by_number
    assert sorted(column(by_name, "title")) == sorted(listed[1]["songs"])


def test_titles_stay_text(tmp_path):
    title = "[red]:smile:\x1b[2J\x9b海👩\u200d🎤"
    (tmp_path / "songs.csv").write_text(f"title,lyrics\n{title},I love you\n{title}2,\n", encoding="utf-8")
    result = invoke(tmp_path / "songs.csv", "--negativity", 0.5)
    assert result.stdout.splitlines()[1].endswith("  [red]:smile:\\x1b[2J\\x9b海👩\u200d🎤")
    assert "\\x1b[2J" in result.stderr
    assert playlist(tmp_path / "songs.csv", "--negativity", 0.5)[0]["title"] == title


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give the listener's mood in one way"),
        (["--negativity", 1, "--face", "a.jpg"], "give the listener's mood in one way"),
        (["--negativity", "nan"], "--negativity is nan"),
        (["--face", "a.jpg"], "--face needs --model"),
        (["--face", "absent.mp4", "--model", "run"], "absent.mp4 does not exist"),
        (["--negativity", 1, "--seed-words", "sea"], "--seed-words needs --topic or --list-topics"),
        (["--list-topics", "--m3u", "out.m3u"], "--m3u has no effect"),
        (["--negativity", 1, "--m3u", MOODS, "--overwrite"], "is the table of songs"),
        (["--negativity", 1, "--m3u", "song.mp3", "--overwrite"], "ends in .m3u"),
        (["--negativity", 1, "--m3u", MOODS / "out.m3u"], "cannot be written to"),
    ],
)
def test_a_mistake_in_the_options_gets_its_cause(arguments, message):
    with pytest.raises(FacedistError, match=message):
        invoke(MOODS, *arguments)


def test_an_old_playlist_is_replaced_only_on_request(tmp_path):
    (out := tmp_path / "out.m3u8").write_text("old")
    with pytest.raises(FacedistError, match="already exists"):
        invoke(MOODS, "--negativity", 1, "--m3u", out)
    assert out.read_text() == "old"
    invoke(MOODS, "--negativity", 1, "--m3u", out, "--overwrite")
    assert out.read_text().startswith("#EXTM3U\n")
