"""When the listener's face is read between songs."""

import sys
import time
from typing import TYPE_CHECKING

from facedist.terminal import say

if TYPE_CHECKING:
    from facedist.faces.inputs import Input
    from facedist.inference.expression import ExpressionModel


class FaceListener:
    """A song lasts `song_seconds`. Without it, songs share a video evenly, and with a camera they end at Enter."""

    def __init__(self, model: "ExpressionModel", source: "Input", song_seconds: float | None) -> None:
        self._model, self._source, self._song_seconds = model, source, song_seconds
        self._second, self._ended = 0.0, source.kind == "photo"

    @property
    def is_live(self) -> bool:
        return self._source.kind == "camera" and not self._ended

    def first(self) -> float:
        return self._model.first_reading(self._source).negativity

    def __call__(self, songs_to_come: int) -> float | None:
        if self.is_live:
            self._wait()
        elif not self._ended:
            self._advance(songs_to_come)
        if self._ended:
            return None
        if reading := self._model.read_at(self._source, self._second):
            return reading.negativity
        say(f"No face {'is in view' if self.is_live else f'at {self._second:.1f} s'}, so the last reading stands.")
        return None

    def _advance(self, songs_to_come: int) -> None:
        seconds = self._source.seconds or 0.0
        self._ended = self._second >= seconds
        self._second = min(seconds, self._second + (self._song_seconds or (seconds - self._second) / songs_to_come))

    def _wait(self) -> None:
        try:
            if self._song_seconds:
                time.sleep(self._song_seconds)
            else:
                say("Press Enter when it ends, or Ctrl-C for the rest of the playlist.")
                self._ended = not sys.stdin.readline()
        except KeyboardInterrupt:
            self._ended = True
