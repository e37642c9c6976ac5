"""The names of the expressions, and the kind of crop that a set of them holds."""

from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel, ConfigDict

EXPRESSIONS = ("angry", "disgust", "fear", "happy", "sad", "surprise", "neutral")  # in FER2013's order
NEGATIVE = ("angry", "disgust", "fear", "sad")
FER2013_SIDE = 48
_SPELLINGS = {
    **{name: name for name in EXPRESSIONS},
    **{"anger": "angry", "disgusted": "disgust", "fearful": "fear", "afraid": "fear", "scared": "fear"},
    **{"happiness": "happy", "joy": "happy", "sadness": "sad", "surprised": "surprise", "neutrality": "neutral"},
}


class Framing(BaseModel):
    """How a set's crops came to be, so that a new photo can be cut in the same way.

    With both `fer2013_box` and `aligned`, a crop is such a box warped to the template, with black beyond the box.
    """

    model_config = ConfigDict(frozen=True)

    fer2013_box: bool = False  # the source's images were FER2013's: tight, and 48 pixels wide
    aligned: bool = False  # to the five-point template
    grey: bool = False
    equalised: bool = False  # each image's histogram was flat

    @property
    def is_known(self) -> bool:
        """Whether it says where in a crop the face lies."""
        return self.fer2013_box or self.aligned

    def after(self, own: "Framing") -> Self:
        """What is left to do to an image of the kind `own`. Equalising twice turns a JPEG's ripples into speckles."""
        return self.model_copy(update={"equalised": self.equalised and not own.equalised})

    def __str__(self) -> str:
        words = {"FER2013's boxes": self.fer2013_box, "aligned": self.aligned, "of unknown framing": not self.is_known}
        words |= {"grey": self.grey, "colour": not self.grey, "equalised": self.equalised}
        return ", ".join(word for word, holds in words.items() if holds)


def expression_name(value: object) -> str:
    """One of EXPRESSIONS for any spelling of it, even `0_Anger`. Another class, such as contempt, keeps its name."""
    text = str(value).strip().lower()
    return _SPELLINGS.get(text.lstrip("0123456789 ._-"), text)


def are_expressions(values: Sequence[object]) -> bool:
    return 2 * sum(expression_name(value) in EXPRESSIONS for value in values) > max(len(values), 2)


def expression_attribute(values: dict[str, Sequence[object]]) -> str | None:
    """Of attributes and their values, the one that holds expressions, whatever it is called."""
    names = [name for name in values if are_expressions(values[name])]
    return "expression" if "expression" in names else min(names, default=None)
