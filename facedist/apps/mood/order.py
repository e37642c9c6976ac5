"""The iso-principle: meet the listener's mood, then lead it upwards in small steps."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from facedist.apps.mood.songs import Song

_NOTICED_CHANGE = 0.1  # of negativity; less is the noise of a face that holds still

# The listener's negativity now, given how many songs are still to come. None if it cannot be read.
Listener = Callable[[int], float | None]


class Entry(NamedTuple):
    song: Song
    sentiment: float
    negativity: float  # the listener's, when the song was chosen


def rise(sentiments: Sequence[float], mood: float, length: int) -> list[int]:
    """At most `length` places in the sorted `sentiments`: from the nearest to `mood`, in even steps, to the last."""
    values = np.asarray(sentiments)
    place = int(np.abs(values - mood).argmin())
    places = [place]
    for left in range(min(length, len(values) - place) - 1, 0, -1):
        target = values[place] + (values[-1] - values[place]) / left
        place += 1 + int(np.abs(values[place + 1 : len(values) - left + 1] - target).argmin())
        places.append(place)
    return places


def follow(
    sentiments: Mapping[Song, float], negativity: float, length: int, listener: Listener | None = None
) -> Iterator[Entry]:
    """Songs one by one, asking `listener` between them. None is repeated, and a steady listener gets one `rise`.

    Without a `listener`, the negativity is the user's own word, and so exact.
    """
    ranked = sorted(sentiments, key=lambda song: (sentiments[song], song.name, song.lyrics, song.file))
    unplayed = {song: sentiments[song] for song in ranked}

    def mood(negativity: float, length: int) -> float:
        """A smile reads above nearly every song. Within the reading's noise, it gives way to fill the playlist."""
        top = list(unplayed.values())[-length:]
        return min(1 - negativity, max(top[0], min(1 - negativity, top[-1]) - _NOTICED_CHANGE * bool(listener)))

    def plan(level: float, length: int) -> list[Song]:
        songs = list(unplayed)
        return [songs[place] for place in rise(list(unplayed.values()), level, length)]

    coming, planned_for = plan(mood(negativity, length), length), negativity
    for left in reversed(range(length)):
        song = coming.pop(0)
        yield Entry(song, unplayed.pop(song), negativity)
        if not (left and unplayed):
            return
        if listener and (reading := listener(len(coming) or 1)) is not None:
            negativity = reading
        darkening = negativity - planned_for
        # A listener who brightens is met at once. One who darkens takes the songs back by as much, even from the top.
        if darkening >= _NOTICED_CHANGE or (coming and -darkening >= _NOTICED_CHANGE):
            level = max(mood(negativity, left), sentiments[coming[0] if coming else song] - max(0, darkening))
            coming, planned_for = plan(level, left), negativity
        if not coming:
            return


def explain_length(num_chosen: int, num_songs: int, length: int) -> str:
    """Why some songs are not in the playlist, and how to get more."""
    count = f"The playlist has {num_chosen:,} of {num_songs:,} songs"
    if num_chosen == length:
        return f"{count}, which is the limit that --length sets."
    return f"{count}: it only rises, and the rest lie below the listener's mood. A higher --negativity starts lower."
