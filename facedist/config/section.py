"""What all settings files have in common."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from facedist.locations import local_path

Count = Annotated[int, Field(ge=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
UserPath = Annotated[Path, AfterValidator(lambda path: local_path(path).absolute())]
Scalar = bool | int | float | str | None


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_lookalikes(cls, value: Any, info: ValidationInfo) -> Any:
        """pydantic would read `true` as the number 1, and an empty path as the current folder."""
        if isinstance(value, bool) and "bool" not in repr(cls.model_fields[str(info.field_name)].annotation):
            raise ValueError("this setting is not a switch")
        if value == "":
            raise ValueError("it is empty")
        return value

    def _fill_for_choice(self, key: str, defaults: dict[str, dict[str, float]]) -> None:
        """Give defaults to the settings that the choice at `key` uses, and refuse those that it would ignore."""
        choice = getattr(self, key)
        for name in sorted({name for settings in defaults.values() for name in settings}):
            if getattr(self, name) is None:
                setattr(self, name, defaults[choice].get(name))
            elif name not in defaults[choice]:
                raise ValueError(f"{name} has no effect with {key} {choice}; remove it or set it to null")
