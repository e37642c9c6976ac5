"""A photo, a video or a camera on this machine, and its frames."""

import math
import os
import re
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from facedist.errors import DataError
from facedist.faces.detect import import_opencv
from facedist.faces.images import MAX_IMAGE_PIXELS, image_sides, read_image_file, reading
from facedist.faces.names import is_image_name
from facedist.locations import local_path
from facedist.paths import exists, is_file
from facedist.terminal import printable, say

FRAMES_PER_SECOND = 5  # that are looked at. An expression lasts half a second or more
# FFmpeg picks a reader by content, and those for playlists and lists of files would open whatever they name.
_FFMPEG_OPTIONS = "protocol_whitelist;file|format_whitelist;mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,yuv4mpegpipe"
_SKIPPING = "|avdiscard;nonref"  # frames that no other depends on are not decoded
_OPTIONS_VARIABLE = "OPENCV_FFMPEG_CAPTURE_OPTIONS"
_OPENING = threading.Lock()
_FAILURES_AT_END = 100  # in a row. A damaged packet fails just as the end does
_MAX_SECONDS = 7 * 24 * 3600  # a header that says more is wrong
_SLACK_SECONDS = 1  # by which a header's length may be too long
_QUEUED_FRAMES = 4  # that OpenCV lets a camera's driver hold
_WARM_UP_SECONDS = 0.5  # while a camera sets its exposure


class Frame(NamedTuple):
    second: float
    pixels: NDArray[np.uint8]  # upright BGR


@dataclass(frozen=True)
class Input:
    """It holds nothing open, so a camera is on only while its frames are taken."""

    kind: Literal["photo", "video", "camera"]
    path: Path
    stated_seconds: float = 0  # a video's length by its header. A browser's recording has none
    rate: float = 0  # its frames in a second

    @cached_property
    def seconds(self) -> float | None:
        """A video's length. Late, because it may take a pass over the file."""
        return _length(self.path, self.stated_seconds) if self.kind == "video" else None

    @property
    def name(self) -> str:
        return printable(str(self.path))

    def ends_early(self, last_second: float, end: float = math.inf) -> bool:
        """Whether a video whose last frame came then stopped well before both `end` and the length in its header."""
        return last_second < 0.95 * min(end, self.stated_seconds) - 2

    def frames(self, start: float = 0, end: float = math.inf) -> Generator[Frame, None, None]:
        """FRAMES_PER_SECOND of them. A camera's seconds count from now."""
        assert self.kind != "photo"
        return _video_frames(self, start, end) if self.kind == "video" else _camera_frames(self.path, end - start)


def open_input(text: str | Path) -> Input:
    """`text` is a file, a camera's number, or its device. It is never taken as a URL."""
    path = local_path(text)
    if re.fullmatch("[0-9]+", str(text)) and not is_file(path):
        path = Path(f"/dev/video{int(str(text))}")
    if re.fullmatch(r"/dev/video[0-9]+", os.path.realpath(path)):
        with _camera(path):
            return Input("camera", path)
    name = printable(str(text))
    if not is_file(path):
        problem = "is not a file" if exists(path) else "does not exist"
        raise DataError(f"{name} {problem}. Name a photo or a video on this machine, or a camera's number, such as 0.")
    if not path.stat().st_size:
        raise DataError(f"{name} is empty. Did its copy or its recording fail?")
    with reading(name) if is_image_name(path.name) else suppress(DataError):
        image_sides(read_image_file(path))
        return Input("photo", path)
    return Input("video", path, *_timing(path))


@contextmanager
def _video(path: Path, options: str = "") -> Iterator[Any]:
    cv2 = import_opencv()
    with path.open("rb") as file:  # FFmpeg would read meaning into a name's colons and percent signs
        with _OPENING:
            before, os.environ[_OPTIONS_VARIABLE] = os.environ.get(_OPTIONS_VARIABLE, ""), _FFMPEG_OPTIONS + options
            try:
                capture = cv2.VideoCapture(f"/dev/fd/{file.fileno()}", cv2.CAP_FFMPEG)
            finally:
                os.environ[_OPTIONS_VARIABLE] = before
        try:
            if capture.get(cv2.CAP_PROP_FRAME_WIDTH) * capture.get(cv2.CAP_PROP_FRAME_HEIGHT) > MAX_IMAGE_PIXELS:
                raise DataError(f"{printable(str(path))} is past the limit of {MAX_IMAGE_PIXELS:,} pixels in a frame.")
            capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
            yield capture
        finally:
            capture.release()


def _timing(path: Path) -> tuple[float, float]:
    cv2 = import_opencv()
    with _video(path) as capture:
        if next(_decode(capture), None) is None:
            raise DataError(
                f"{printable(str(path))} is neither a photo nor a video that can be read. Is it damaged, or was its "
                "recording cut off? MP4, MOV, WebM, MKV and AVI are read, and playlists are not."
            )
        count, rate = capture.get(cv2.CAP_PROP_FRAME_COUNT), capture.get(cv2.CAP_PROP_FPS)
        return (count / rate, rate) if 0 < count < _MAX_SECONDS * rate else (0, 0)


def _length(path: Path, stated: float) -> float:
    """A header's length may be that of the sound, or of the file before it was cut short."""
    cv2, near_end = import_opencv(), max(0, stated - _SLACK_SECONDS)
    with _video(path) as capture:
        capture.set(cv2.CAP_PROP_POS_MSEC, 1000 * near_end)
        if stated and next(_decode(capture), -math.inf) >= near_end - _SLACK_SECONDS:
            return stated
    with _video(path) as capture:
        capture.set(cv2.CAP_PROP_FORMAT, -1)  # packets, which are not decoded
        return max(_decode(capture), default=0)


def _decode(capture: Any) -> Iterator[float]:
    """The second of each frame, which `retrieve` then gives. Most are never converted to BGR."""
    position, failures = import_opencv().CAP_PROP_POS_MSEC, 0
    while failures < _FAILURES_AT_END:
        if capture.grab():
            failures = 0
            yield max(0, capture.get(position) / 1000)
        else:
            failures += 1


def _video_frames(video: Input, start: float, end: float, *, may_seek: bool = True) -> Generator[Frame, None, None]:
    first_slot = last_slot = int(start * FRAMES_PER_SECOND) - 1
    second, may_seek = 0.0, may_seek and start > 0
    has_spare_frames = not start and video.rate > 4 * FRAMES_PER_SECOND
    with _video(video.path, _SKIPPING * has_spare_frames) as capture:
        if may_seek:
            capture.set(import_opencv().CAP_PROP_POS_MSEC, 1000 * start)
        for second in _decode(capture):
            if second >= end:
                break
            if (slot := int(second * FRAMES_PER_SECOND + 1e-3)) > last_slot:
                last_slot = slot
                if (pixels := capture.retrieve()[1]) is not None:
                    yield Frame(second, _with_square_pixels(pixels, capture))
    if may_seek and last_slot == first_slot:  # OpenCV seeks by counting frames, and overshoots if their rate varies
        yield from _video_frames(video, start, end, may_seek=False)
    elif end == math.inf and video.ends_early(second):
        say(
            f"warning: the frames of {video.name} end at {second:.1f} s of {video.stated_seconds:.1f}. Is it cut short?"
        )


def _with_square_pixels(pixels: NDArray[np.uint8], capture: Any) -> NDArray[np.uint8]:
    """DVDs and camcorders store a frame narrower or wider than it is shown."""
    cv2 = import_opencv()
    with suppress(ZeroDivisionError):
        ratio = capture.get(cv2.CAP_PROP_SAR_NUM) / capture.get(cv2.CAP_PROP_SAR_DEN)
        if ratio != 1 and 1 / 3 < ratio < 3:
            across, down = (1, ratio) if capture.get(cv2.CAP_PROP_ORIENTATION_META) % 180 else (ratio, 1)
            return cv2.resize(pixels, None, fx=across, fy=down)
    return pixels


@contextmanager
def _camera(device: Path) -> Iterator[Any]:
    cv2 = import_opencv()
    capture = cv2.VideoCapture(os.path.realpath(device), cv2.CAP_V4L2)
    try:
        if not capture.isOpened():
            if not exists(device):
                known = ", ".join(sorted(map(str, Path("/dev").glob("video[0-9]*")))) or "none"
                raise DataError(f"there is no camera {device}. This machine has {known}.")
            if not os.access(device, os.R_OK | os.W_OK):
                raise DataError(f"you may not use the camera {device}. Join the group `video`.")
            raise DataError(f"the camera {device} does not open. Is another program using it?")
        yield capture
    finally:
        capture.release()


def _camera_frames(device: Path, seconds: float) -> Generator[Frame, None, None]:
    with _camera(device) as capture:

        def fresh(due: float) -> NDArray[np.uint8]:
            """The driver's queue filled while the last frame was in use, however long ago that was."""
            taken = 0
            while capture.grab():
                taken += 1
                if taken > _QUEUED_FRAMES and time.monotonic() >= due and (pixels := capture.retrieve()[1]) is not None:
                    return pixels
            raise DataError(f"the camera {device} gives no picture. Is it unplugged, or is another program using it?")

        pixels, second = fresh(time.monotonic() + _WARM_UP_SECONDS), 0.0
        began = time.monotonic()
        while second < seconds:
            yield Frame(second, pixels)
            pixels = fresh(began + (int(second * FRAMES_PER_SECOND) + 1) / FRAMES_PER_SECOND)
            second = time.monotonic() - began
