"""Expressions over time: videos, and a stand-in for a camera's driver."""

import http.server
import json
import math
import random
import struct
import threading
import time
from collections import deque
from itertools import islice

import numpy as np
import pytest
from models import command, refusal
from support import mutate
from videos import clear_faces, scene, write_frames, write_video

from facedist import load_expression_model
from facedist.errors import DataError
from facedist.faces import inputs
from facedist.faces.detect import import_opencv
from facedist.faces.inputs import open_input
from facedist.inference.expression import ExpressionModel, Mean, Reading


@pytest.fixture(scope="module")
def model(expression_run, yunet):
    return load_expression_model(expression_run, detector=yunet)


@pytest.fixture(scope="module")
def sad(model, fer2013):
    return clear_faces(model, fer2013, "sad", 1)[0]


@pytest.fixture(scope="module")
def happy(model, fer2013):
    return clear_faces(model, fer2013, "happy", 1)[0]


@pytest.fixture
def arguments(expression_run, yunet):
    return lambda source: ["expression", expression_run, source, "--detector", yunet]


@pytest.fixture
def camera(monkeypatch):
    """100 frames a second. Like a driver, it keeps the first four that nobody takes and drops the later ones."""

    class Camera:
        shown, is_on, breaks_after = scene(None), False, math.inf

        def __init__(self, device, api):
            Camera.is_on, self.queue, self.taken, self.last, self.before = True, deque(), 0, time.monotonic(), None

        def grab(self):
            missed = int((time.monotonic() - self.last) * 100) if self.before else 0
            self.queue.extend([self.before] * min(missed, 4 - len(self.queue)))
            if not self.queue:
                time.sleep(0.01)
            self.frame = self.queue.popleft() if self.queue else Camera.shown
            self.taken, self.last, self.before = self.taken + 1, time.monotonic(), Camera.shown
            return self.taken < Camera.breaks_after

        def retrieve(self):
            return True, np.asarray(self.frame)[..., ::-1].copy()

        def isOpened(self):
            return True

        def release(self):
            Camera.is_on = False

    monkeypatch.setattr(import_opencv(), "VideoCapture", Camera)
    return Camera


def test_a_video_follows_a_face_from_sad_to_happy(model, sad, happy, arguments, tmp_path, capsys):
    path = write_video(tmp_path / "video.mp4", [(None, 1), (sad, 2), (None, 1), (happy, 3)])
    result = json.loads(command(capsys, *arguments(path), "--json").out)
    by_second = {moment["second"]: moment["negativity"] for moment in result["timeline"]}
    assert (result["frames"], result["frames_with_face"], result["complete"]) == (35, 25, True)
    assert by_second[2.8] > 0.6 > result["negativity"] > 0.2 > by_second[6.8]
    assert by_second[3.4] is None
    assert by_second[2.8] > by_second[4] > by_second[4.4] > by_second[5] > by_second[6.8]
    rows = command(capsys, *arguments(path), "--seconds", 5).out.partition("\n\n")[0].splitlines()
    assert [row.split()[0] for row in rows] == ["second", "1.0", "2.0", "3.0", "4.0"]
    assert rows[3].endswith("no face")

    source = open_input(path)
    assert (source.kind, source.seconds) == ("video", 7)
    assert model.first_reading(source).negativity > 0.6
    assert model.read_at(source, 2).negativity > 0.6 > 0.2 > model.read_at(source, 1000).negativity


def test_smoothing_goes_by_seconds_whatever_the_frame_rate(model, sad, happy, tmp_path):
    curves = []
    for fps in (5, 60):
        source = open_input(write_video(tmp_path / f"{fps}.avi", [(sad, 1), (happy, 2)], fps=fps, codec="MJPG"))
        curves.append([moment.reading.negativity for moment in model.watch(source)])
    assert curves[0] == pytest.approx(curves[1], abs=0.05)
    mean = Mean(1)
    mean.add(Reading({"sad": 1}), 0)
    assert mean.add(Reading({"sad": 0}), 1).probabilities["sad"] == pytest.approx(1 / (1 + math.e))
    assert mean.add(Reading({"sad": 1}), 60).probabilities["sad"] == pytest.approx(1)


def test_one_of_two_moving_people_is_kept_to(model, sad, happy, tmp_path):
    def frame(number):  # the sad face grows to be a little the larger
        both = scene(happy, (640, 240), 0.5, offset=(-0.25 + number / 1000, 0))
        both.paste(scene(sad, (320, 240), 0.35 + min(number, 20) / 100), (320, 0))
        return both

    moments = list(model.watch(open_input(write_frames(tmp_path / "two.mp4", map(frame, range(50))))))
    assert {moment.unsmoothed.expression for moment in moments} == {"happy"}
    assert moments[-1].num_faces == 2


def test_a_phones_rotation_is_applied(happy, tmp_path):
    data = write_frames(tmp_path / "plain.mp4", [scene(happy).rotate(90, expand=True)] * 3).read_bytes()
    matrix = data.index(b"tkhd") + 44
    turned = struct.pack(">9i", 0, 1 << 16, 0, -(1 << 16), 0, 0, 0, 0, 1 << 30)
    (path := tmp_path / "phone.mp4").write_bytes(data[:matrix] + turned + data[matrix + 36 :])
    assert np.abs(next(open_input(path).frames()).pixels - np.asarray(scene(happy), float)).mean() < 5


def test_a_video_that_is_cut_short_is_read_as_far_as_it_goes(happy, arguments, tmp_path, capsys):
    data = write_video(tmp_path / "whole.avi", [(happy, 8)], codec="MJPG").read_bytes()
    (path := tmp_path / "50%d: cut\udcff.avi").write_bytes(data[: len(data) // 3])
    output = command(capsys, *arguments(path), "--json")
    assert json.loads(output.out)["expression"] == "happy"
    assert "cut short" in output.err
    assert json.loads(output.out)["complete"] is False
    assert json.loads(command(capsys, *arguments(path), "--json", "--seconds", 1).out)["complete"] is True
    assert open_input(path).seconds == pytest.approx(8 / 3, abs=0.5)


def test_a_recording_that_does_not_state_its_length_is_not_read_to_open_it(tmp_path, monkeypatch):
    data = write_video(path := tmp_path / "live.mkv", [(None, 3)], (64, 48)).read_bytes()
    duration = data.index(b"\x44\x89\x88")
    path.write_bytes(data[:duration] + b"\xec\x89" + bytes(9) + data[duration + 11 :])  # now a void element
    decode, taken = inputs._decode, []
    monkeypatch.setattr(inputs, "_decode", lambda capture: (taken.append(each) or each for each in decode(capture)))
    source = open_input(path)
    assert (source.stated_seconds, taken) == (0, [0])
    assert source.seconds == pytest.approx(2.9)


def test_bad_inputs_are_named(arguments, tmp_path, capsys):
    blank = write_video(tmp_path / "blank.mp4", [(None, 1)])
    output = command(capsys, *arguments(blank), "--json", status=1)
    assert (output.out, "no face was found" in output.err) == ("", True)
    for name, data in {"cut.mp4": blank.read_bytes()[:600], "notes.txt": b"words " * 999}.items():
        (tmp_path / name).write_bytes(data)
        assert "neither a photo nor a video" in refusal(capsys, *arguments(tmp_path / name))
    for name in ("empty.mov", "empty.jpg"):
        (tmp_path / name).touch()
        assert f"{name} is empty" in refusal(capsys, *arguments(tmp_path / name))
    assert "does not exist" in refusal(capsys, *arguments(tmp_path / "absent.mp4"))
    assert "is not a file" in refusal(capsys, *arguments(tmp_path))
    assert "there is no camera /dev/video987" in refusal(capsys, *arguments(987))
    assert "--aligned is for a photo" in refusal(capsys, *arguments(blank), "--aligned")


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_a_damaged_video_gives_frames_or_a_message(tmp_path, suffix):
    data, chance = write_video(tmp_path / f"whole.{suffix}", [(None, 2)], (64, 48)).read_bytes(), random.Random(0)
    counts = []
    for _ in range(30):
        (path := tmp_path / f"damaged.{suffix}").write_bytes(mutate(data, chance))
        try:
            counts.append(len(list(open_input(path).frames())))
        except DataError as error:
            assert path.name in str(error)
    assert min(counts) > 0 and max(counts) == 10


def test_nothing_is_fetched_and_no_other_file_is_opened(tmp_path):
    video, asked = write_video(tmp_path / "other.avi", [(None, 1)]), []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.ts"
        lists = {
            "list.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n",
            "list.mp4": "ffconcat version 1.0\nfile other.avi\n",
        }
        for name, text in lists.items():
            (tmp_path / name).write_text(text)
        for text in (url, f"concat:{video}", *(tmp_path / name for name in lists)):
            with pytest.raises(DataError):
                open_input(text)
        server.shutdown()
    assert asked == []


def test_a_camera_gives_what_it_sees_now_and_is_off_in_between(model, sad, happy, camera):
    source = open_input("0")
    assert (source.kind, source.seconds, camera.is_on) == ("camera", None, False)
    camera.shown, frames = scene(sad), source.frames()
    next(frames)
    time.sleep(0.3)
    camera.shown = scene(happy)
    assert np.array_equal(next(frames).pixels, scene(happy))
    frames.close()
    assert model.read_at(source).expression == "happy"
    assert not camera.is_on


def test_what_a_camera_saw_is_kept_after_ctrl_c_or_a_failure(happy, camera, arguments, capsys, monkeypatch):
    camera.shown, camera.breaks_after = scene(happy), 80
    output = command(capsys, *arguments("/dev/video0"), "--json", status=1)
    assert "gives no picture" in output.err
    assert json.loads(output.out)["complete"] is False

    def interrupted(*given, watch=ExpressionModel.watch):
        yield from islice(watch(*given), 2)
        raise KeyboardInterrupt

    camera.breaks_after = math.inf
    monkeypatch.setattr(ExpressionModel, "watch", interrupted)
    result = json.loads(command(capsys, *arguments(0), "--json").out)
    assert (result["frames"], result["expression"], camera.is_on) == (2, "happy", False)
