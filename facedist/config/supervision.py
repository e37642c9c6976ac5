"""The settings of what a run learns besides identities. docs/multitask.md describes them."""

import math
from abc import abstractmethod
from collections.abc import Collection
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from facedist.config.section import Fraction, Scalar, Section


def _weighted(tasks: Any) -> Any:
    """One name or a list of them, as names with equal weights."""
    if tasks == "all":
        return tasks
    names = tasks if isinstance(tasks, list | dict) else [] if tasks is None else [tasks]
    if not all(isinstance(name, str) for name in names):
        raise ValueError("it should be all, a list of attributes' names, or names with their weights")
    weights = tasks if isinstance(tasks, dict) else dict.fromkeys(names, 1.0)
    if not all(type(weight) in (int, float) and 0 < weight < math.inf for weight in weights.values()):
        raise ValueError("each weight should be a number above 0")
    return weights


def _rising(edges: list[float]) -> list[float]:
    if not edges or any(low >= high for low, high in pairwise(edges)):
        raise ValueError("it should be one number or more, each above the last")
    return edges


def _distinct(names: list[str]) -> list[str]:
    if not names or len(set(names)) < len(names):
        raise ValueError("it should be one name or more, and none twice")
    return names


def _by_value(phrases: Any) -> Any:
    """YAML reads the values `true` and `3` as what they look like."""
    if isinstance(phrases, str):
        return phrases
    if not isinstance(phrases, dict) or not all(isinstance(words, str | None) for words in phrases.values()):
        raise ValueError("it should be words, or the attribute's values with words or null for each")
    return {str(value).lower(): words for value, words in phrases.items()}


Names = Annotated[
    list[str], BeforeValidator(lambda names: [names] if isinstance(names, str) else names), AfterValidator(_distinct)
]
Rate = Annotated[float, Field(ge=0)]


class _Optional(Section):
    @abstractmethod
    def idle(self) -> Collection[str]:
        """The settings that have no effect as things stand."""

    @model_serializer(mode="wrap")
    def _leave_out_idle(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Or a stored run would be refused once one of their defaults had changed."""
        return {name: value for name, value in dump(self).items() if name not in self.idle()}


class Attributes(_Optional):
    tasks: Annotated[dict[str, float] | Literal["all"], BeforeValidator(_weighted)] = Field(default_factory=dict)
    mode: Literal["roulette", "all"] = "all"
    share: Annotated[float, Field(gt=0, le=1)] = 0.15
    lr: Rate = 1e-3
    combine: dict[str, Names] = Field(default_factory=dict)
    bins: dict[str, Annotated[list[float], AfterValidator(_rising)]] = Field(default_factory=dict)
    labelled_share: Fraction = 0

    def idle(self) -> Collection[str]:
        return () if self.tasks else ("mode", "share", "lr")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if idle := _changed(self, *self.idle()):
            raise ValueError(f"{idle} has no effect without tasks; set attributes.tasks too")
        return self


class Text(_Optional):
    share: Fraction = 0
    model: str | None = None
    pretrained: Annotated[bool | str | None, Field(union_mode="left_to_right")] = None
    args: dict[str, Scalar] = Field(default_factory=dict)
    train: bool = True
    lr: Rate = 1e-3
    attributes: Names | None = None
    opening: str = "a photo of"
    phrases: dict[str, Annotated[str | dict[str, str | None], BeforeValidator(_by_value)]] = Field(default_factory=dict)

    def idle(self) -> Collection[str]:
        return () if self.share else [name for name in Text.model_fields if name != "share"]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if idle := _changed(self, *self.idle()):
            raise ValueError(f"{idle} has no effect without a share of the loss; set text.share too, such as to 0.2")
        return self


def margin_share(attributes: Attributes, text: Text) -> float:
    """What the other losses leave. Rounded, so that shares of 0.7 and 0.3 leave nothing."""
    return round(1 - (attributes.share if attributes.tasks else 0) - text.share, 12)


def check_together(attributes: Attributes, text: Text) -> None:
    if margin_share(attributes, text) < 0:
        raise ValueError(
            f"attributes.share ({attributes.share:g}) and text.share ({text.share:g}) add up to more than 1; lower one"
        )
    if not (attributes.tasks or text.share) and (idle := _changed(attributes, *Attributes.model_fields)):
        raise ValueError(f"attributes.{idle} has no effect without attributes.tasks or text.share")


def _changed(section: Section, *names: str) -> str | None:
    fields = type(section).model_fields
    return next((n for n in names if getattr(section, n) != fields[n].get_default(call_default_factory=True)), None)
