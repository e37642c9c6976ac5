"""Keeping to one face through a video, at a fraction of the cost of searching each frame."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from facedist.faces.align import Points, similarity, template
from facedist.faces.detect import Detector, import_opencv
from facedist.faces.inputs import Frame

_SEARCH_SECONDS = 2  # between searches of the whole frame, while a face is followed
_SEARCH_SIDE = 960
_LARGER = 1.3  # another face takes over only if it is this much wider, or two people would swap at every search
_REACH = 1.25  # of the surroundings that are kept, from the face's middle, in sides of an aligned crop


class Sighting(NamedTuple):
    photo: Image.Image  # the face's surroundings
    points: Points  # in `photo`
    num_faces: int  # at the last search


class Follower:
    """`size` is the side of the crops that will be cut, and so the detail to keep."""

    def __init__(self, detector: Detector, size: int) -> None:
        self._detector, self._size = detector, size
        self._points: Points | None = None
        self._searched, self._num_faces = -np.inf, 0

    def see(self, frame: Frame) -> Sighting | None:
        points = None if self._points is None else self._near(frame.pixels, self._points)
        if points is None or frame.second - self._searched >= _SEARCH_SECONDS:
            self._searched = frame.second
            found = self._search(frame.pixels)
            if found is not None and (points is None or _side(found) > _LARGER * _side(points)):
                points = found
        self._points = points
        if points is None:
            return None
        photo, origin, factor = self._surroundings(frame.pixels, points)
        return Sighting(photo, (points - origin) / factor, max(1, self._num_faces))

    def _search(self, pixels: NDArray[np.uint8]) -> Points | None:
        factor = -(-max(pixels.shape) // _SEARCH_SIDE)
        face = self._detector.find(_reduced(pixels, factor))
        self._num_faces = face.num_faces if face else 0
        if not face:
            return None
        points = (face.points + 0.5) * factor - 0.5
        closer = self._near(pixels, points)
        return points if closer is None else closer

    def _near(self, pixels: NDArray[np.uint8], points: Points) -> Points | None:
        photo, origin, factor = self._surroundings(pixels, points)
        found = self._detector.refine(photo, (points - origin) / factor)
        return None if found is None else found * factor + origin

    def _surroundings(self, pixels: NDArray[np.uint8], points: Points) -> tuple[Image.Image, Points, int]:
        """With the place of their first pixel in the frame, and the factor by which they are reduced."""
        side, limits = _side(points), np.array(pixels.shape[1::-1])
        factor = max(1, int(side / self._size))
        start = (points.mean(0) - _REACH * side).astype(int).clip(0, limits - 1)
        end = (points.mean(0) + _REACH * side).astype(int).clip(start + 1, limits)
        return _reduced(pixels[start[1] : end[1], start[0] : end[0]], factor), start + (factor - 1) / 2, factor


def _side(points: Points) -> float:
    return abs(similarity(template(1), points)[0])


def _reduced(pixels: NDArray[np.uint8], factor: int) -> Image.Image:
    """Of BGR. OpenCV averages fastest by a whole factor."""
    cv2 = import_opencv()
    height, width = (max(1, side // factor) for side in pixels.shape[:2])
    small = cv2.resize(pixels[: height * factor, : width * factor], (width, height), interpolation=cv2.INTER_AREA)
    return Image.fromarray(cv2.cvtColor(small, cv2.COLOR_BGR2RGB))
