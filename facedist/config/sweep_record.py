"""What a sweep's folder remembers: its points and their runs, and in each run what that was asked to be."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, JsonValue, ValidationError

from facedist.config.dotted import differences, dotted
from facedist.config.schema import Config
from facedist.files import read_record, replace_text
from facedist.paths import is_file

SWEEP_NAME, STAMP_NAME = "sweep.json", "point.json"
_FORMAT_VERSION = 1
# These alter no score. Of the paths, a stamp has digests of what they hold.
_INCIDENTAL = (
    *("run_dir", "timeout_minutes", "checkpoint.", "wandb.", "data.workers", "data.cache", "data.max_damaged"),
    *("data.shards", "data.exclude", "evaluation.pairs"),
)
_FITTED_TO_HARDWARE = ("engine.precision", "engine.compile", "data.workers")


class PointRecord(BaseModel):
    name: str
    values: dict[str, JsonValue]
    folders: dict[int, Annotated[str, Field(pattern=r"^[^/.][^/]*$")]]  # by seed


class SweepRecord(BaseModel):
    """Of the last command that was run there. The folder may also hold the runs of earlier grids."""

    format_version: int = _FORMAT_VERSION
    points: Annotated[list[PointRecord], Field(min_length=1)]

    def save(self, folder: Path) -> None:
        replace_text(folder / SWEEP_NAME, self.model_dump_json(indent=1))


def _as_now(settings: dict[str, Any]) -> dict[str, Any]:
    """With the settings that facedist has gained since. What it would now refuse stays as it is, and can be read."""
    with suppress(ValidationError):
        return Config.model_validate(settings).model_dump(mode="json")
    return settings


class Stamp(BaseModel):
    format_version: int = _FORMAT_VERSION
    point: str
    values: dict[str, JsonValue]
    config: Annotated[dict[str, Any], AfterValidator(_as_now)]
    total_steps: int
    data_fingerprint: str
    benchmarks: list[str]

    def save(self, run_dir: Path) -> None:
        run_dir.mkdir(parents=True, exist_ok=True)
        replace_text(run_dir / STAMP_NAME, self.model_dump_json(indent=1))

    def identity(self, axes: Collection[str]) -> dict[str, Any]:
        """Two runs are the same experiment if this is equal."""
        digests = {"the training images": self.data_fingerprint[:12], "the benchmarks": self.benchmarks}
        settings = dotted(self.config)
        return {
            key: value for key, value in settings.items() if key in axes or not key.startswith(_INCIDENTAL)
        } | digests

    def departures(self, **actual: Any) -> list[str]:
        """How the `actual` values of some fields differ, apart from what was left to the hardware."""
        asked, found = self.identity(self.values), Stamp(**dict(self) | actual).identity(self.values)
        found |= {key: None for key in _FITTED_TO_HARDWARE if asked.get(key) is None}
        return list(differences(asked, found).values())


def is_sweep(folder: Path) -> bool:
    return is_file(folder / SWEEP_NAME)


def read_sweep(folder: Path) -> SweepRecord:
    return read_record(folder / SWEEP_NAME, SweepRecord, _FORMAT_VERSION)


def read_stamp(run_dir: Path) -> Stamp | None:
    path = run_dir / STAMP_NAME
    return read_record(path, Stamp, _FORMAT_VERSION) if is_file(path) else None
