"""An image's attributes in words: "a photo of a man with black hair, wearing a hat"."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from facedist.config.supervision import Text
from facedist.data.attributes import NONE, AttributeTable, Codes, kind_of
from facedist.errors import ConfigError, suggest
from facedist.shards.manifest import Value
from facedist.shards.record import UNLABELLED
from facedist.terminal import printable

Tokens = tuple[int, ...]

_SUBJECTS, _SOMEONE = ("gender", "male"), "a person"  # the first of these that an image has says who is shown
_WITH_A = "receding_hairline mustache goatee square_face round_face double_chin fully_visible_forehead"
_WITH_A += " big_nose pointy_nose"
# As text.phrases has them, for the names of VGGFace2, MAAD-Face, CACD and FER2013 that `_plainly` would get wrong.
_PHRASES: dict[str, str | dict[str, str | None]] = {
    **{name: f"with a {name.replace('_', ' ')}" for name in _WITH_A.split()},
    **{name: f"with an {name.replace('_', ' ')}" for name in ("oval_face", "obstructed_forehead")},
    **{name: f"who is {name}" for name in ("young", "asian", "white", "black", "bald", "chubby", "attractive")},
    "gender": {"m": "a man", "f": "a woman", "male": "a man", "female": "a woman"},
    "male": {"true": "a man", "false": "a woman"},
    "middle_aged": "who is middle-aged",
    "senior": "who is elderly",
    "age": "aged {}",
    "long_hair": {"true": "with long hair", "false": "with short hair"},
    "mustache_or_beard": "with facial hair",
    "no_beard": {"false": "with a beard"},
    "5_o_clock_shadow": "with stubble",
    "bags_under_eyes": "with bags under the eyes",
    "mouth_open": {"true": "with an open mouth", "false": "with a closed mouth"},
    "mouth_closed": {"true": "with a closed mouth", "false": "with an open mouth"},
    "smiling": "smiling",
    "wearing_hat": "wearing a hat",
    "wearing_necktie": "wearing a necktie",
    "eyeglasses": "wearing glasses",
    "no_eyewear": {"false": "wearing glasses"},
    "sunglasses": "wearing sunglasses",
    "expression": {
        **{name: f"looking {name}" for name in ("angry", "happy", "sad")},
        **{"disgust": "looking disgusted", "fear": "looking afraid", "surprise": "looking surprised"},
        "neutral": "with a neutral expression",
    },
}


class Captions:
    """The wording for the columns of `table`."""

    def __init__(self, table: AttributeTable, settings: Text) -> None:
        self._opening, self._own = settings.opening, settings.phrases
        _check_phrases(table, settings)
        self.columns = [list(table.values).index(name) for name in table.described]
        self._names_subject = [name in _SUBJECTS for name in table.described]
        # UNLABELLED finds the last.
        self._phrases = [
            [*(self._phrase(table, name, value) for value in table.values[name]), None] for name in table.described
        ]
        if not any(map(any, self._phrases)):
            raise ConfigError("text.phrases leaves no words for any caption. Give some, or set text.share=0.")
        self.most = math.prod(len(set(phrases)) for phrases in self._phrases)  # different captions

    def parts(self, codes: list[int]) -> list[str]:
        """What joins into the caption of an image with `codes` in `columns`. Nothing, if there is nothing to say."""
        subject, phrases = None, dict[str, None]()
        for names_subject, known, code in zip(self._names_subject, self._phrases, codes, strict=True):
            if (phrase := known[code]) and names_subject:
                subject = subject or phrase
            elif phrase:
                phrases[phrase] = None
        if not subject and not phrases:
            return []
        rest = [f", {phrase}" if number else f" {phrase}" for number, phrase in enumerate(phrases)]
        return [f"{self._opening} {subject or _SOMEONE}", *rest]

    def longest(self, length: Callable[[str], int]) -> tuple[int, int]:
        """Bounds on the `length` of a caption with one phrase, and of any."""
        own = [max(length(f", {phrase}") if phrase else 0 for phrase in phrases) for phrases in self._phrases]
        start = length(f"{self._opening} {_SOMEONE}")
        return start + max(own), start + sum(own)

    def _phrase(self, table: AttributeTable, name: str, value: Value) -> str | None:
        for wording in (self._own.get(name), _PHRASES.get(name)):
            if isinstance(wording, str):
                return None if value is False or value == NONE else wording.replace("{}", _words(value))
            if wording and _key(value) in wording:
                return wording[_key(value)]
        if name in table.combined:
            return None if value == NONE else self._phrase(table, str(value), True)
        return None if name in _PHRASES and isinstance(value, bool) else _plainly(name, value)


class CaptionTokens:
    """Captions as at most `room` tokens. One that is too long loses whole phrases from its end."""

    def __init__(self, captions: Captions, encode: Callable[[str], list[int]], room: int) -> None:
        self._captions, self._encode, self._room = captions, cache(encode), room
        single, longest = captions.longest(lambda text: len(self._encode(text)))
        if single > room:
            raise ConfigError(
                f"text.opening and one of text.phrases make {single} tokens, and the text tower has room for {room}. "
                "Shorten them."
            )
        self.may_shorten = longest > room

    def distinct(self, codes: Codes) -> tuple[list[Tokens], NDArray[np.int64]]:
        """The different captions of images with `codes`, and each image's place among them, or UNLABELLED.

        Captions are compared as the tower sees them, so two that were shortened to the same words are one.
        """
        places: dict[Tokens, int] = {}

        @cache
        def place(row: tuple[int, ...]) -> int:
            tokens = self._tokens(list(row))
            return places.setdefault(tokens, len(places)) if tokens else UNLABELLED

        targets = np.array([place(tuple(row)) for row in codes[:, self._captions.columns].tolist()])
        return list(places), targets

    def _tokens(self, codes: list[int]) -> Tokens:
        tokens: list[int] = []
        for part in map(self._encode, self._captions.parts(codes)):
            if len(tokens) + len(part) > self._room:
                break
            tokens += part
        return tuple(tokens)


def _check_phrases(table: AttributeTable, settings: Text) -> None:
    values = {name: table.values[name] for name in table.described}
    values |= {part: [False, True] for name in table.described for part in table.combined.get(name, ())}
    for name, wording in settings.phrases.items():
        if name not in values:
            hint = suggest(name, values) or " Add it to text.attributes."
            raise ConfigError(printable(f"text.phrases.{name}: the captions use no such attribute.{hint}"))
        known = list(map(_key, values[name]))
        if isinstance(wording, dict) and (unknown := wording.keys() - known):
            raise ConfigError(
                printable(f"text.phrases.{name}: it has no value {min(unknown)}, only {', '.join(known[:20])}.")
            )
        if isinstance(wording, str) and "{}" not in wording and kind_of(values[name]) != "yes or no":
            raise ConfigError(printable(f"text.phrases.{name}: put {{}} where the value goes, or give each its words."))


def _plainly(name: str, value: Value) -> str | None:
    if value is False:
        return None
    words = _words(name) if value is True else f"{_words(name)} {_words(value)}"
    return f"{_SOMEONE} of {words}" if name in _SUBJECTS else words if name.startswith("wearing_") else f"with {words}"


def _key(value: Value) -> str:
    return str(value).lower()


def _words(value: Value) -> str:
    return str(value).replace("_", " ")
