"""A sweep file and `key=value` overrides in, a checked Config for each point out. docs/sweeps.md has the format."""

import hashlib
import itertools
import json
import math
import re
import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from facedist.config.dotted import Settings, dotted, label
from facedist.config.loader import RECIPE_READER, RECIPES, SETTINGS, check_config, find_file, read_recipe
from facedist.config.reader import SettingsReader, idle_beside, read_settings
from facedist.config.schema import CHOICES, Config
from facedist.config.section import Section, UserPath
from facedist.errors import ConfigError, suggest
from facedist.locations import local_path
from facedist.paths import is_file

SWEEPS = RECIPES / "sweeps"
MAX_RUNS = 1000  # the largest array that Slurm takes by default
VARIANT = "variant"  # the axis of the variants
_MAX_VALUE_LETTERS, _MAX_NAME_LETTERS = 48, 180
_SET_BY_THE_SWEEP = {"seed": "seeds", "run_dir": "sweep_dir"}


class _File(Section):
    recipe: str | None = None
    sweep_dir: UserPath | None = None
    seeds: list[int] = Field(default_factory=lambda: [0])
    set: dict[str, Any] = Field(default_factory=dict)
    grid: dict[str, Any] = Field(default_factory=dict)
    variants: dict[str, dict[str, Any]] = Field(default_factory=dict)

    @field_validator("seeds", mode="before")
    @classmethod
    def _count_or_list(cls, value: Any) -> Any:
        seeds = list(range(value)) if type(value) is int and 0 < value <= MAX_RUNS else value
        if not (isinstance(seeds, list) and seeds and all(type(seed) is int and seed >= 0 for seed in seeds)):
            raise ValueError(f"it should be a count from 1 to {MAX_RUNS:,}, or a list of whole numbers from 0 up")
        if len(set(seeds)) < len(seeds):
            raise ValueError("a seed can be listed only once")
        return seeds

    @field_validator("set", "grid", "variants", mode="before")
    @classmethod
    def _may_be_blank(cls, value: Any) -> Any:
        return {} if value is None else value

    @field_validator("variants", mode="before")
    @classmethod
    def _names_as_text(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {str(name): {} if bundle is None else bundle for name, bundle in value.items()}


_READER = SettingsReader(_File, "sweep file")


@dataclass(frozen=True)
class Point:
    name: str  # safe in a path and in a shell
    values: Settings  # on each axis
    config: Config  # of any seed, with the sweep's folder as run_dir

    def run(self, seed: int, folder: str | None = None) -> Config:
        run_dir = self.config.run_dir / (folder or f"{self.name},seed={seed}")
        return self.config.model_copy(update={"seed": seed, "run_dir": run_dir})


@dataclass(frozen=True)
class Sweep:
    folder: Path
    seeds: list[int]
    points: list[Point]


def load_sweep(name: str, overrides: Sequence[str] = ()) -> Sweep:
    """`name` is the path of a YAML file, or the name of a sweep that ships with facedist. No data is read."""
    path, source = find_file(name, SWEEPS, "sweep"), f"sweep {name}"
    own = [text for text in overrides if re.match(r"(recipe|sweep_dir|seeds|variants)=|grid\.", text)]
    for_all = [text for text in overrides if text not in own]
    file = _read(path, own, source)
    _check_keys(file, [text.partition("=")[0] for text in for_all], source)
    axes = ({VARIANT: list(file.variants)} if file.variants else {}) | file.grid
    if (count := math.prod(map(len, axes.values())) * len(file.seeds)) > MAX_RUNS:
        raise ConfigError(f"{source} has {count:,} runs, and the limit is {MAX_RUNS:,}. Split it, or take fewer seeds.")
    folder = file.sweep_dir or Path("runs", path.stem).absolute()
    starts = {name: _start(file, name, path.parent, source) for name in file.variants or [""]}
    points: dict[str, Point] = {}
    for row in itertools.product(*axes.values()):
        values = dict(zip(axes, row, strict=True))
        on_grid = dotted({key: values[key] for key in file.grid})
        settings = RECIPE_READER.merge_dotted(starts[values.get(VARIANT, "")], on_grid)
        where = "".join(f", {key} {reprlib.repr(value)}" for key, value in values.items())
        config = check_config(settings | {"run_dir": folder, "seed": 0}, for_all, source + where)
        _refuse_idle(file.variants.get(values.get(VARIANT, ""), {}) | on_grid, config, source + where)
        config.wandb = config.wandb.model_copy(update={"group": config.wandb.group or folder.name})
        values = json.loads(json.dumps(values, default=str))  # as the sweep's records will hold them
        point = Point(_name(values), values, config)
        if (twin := points.setdefault(config.model_dump_json(), point)) is not point:
            raise ConfigError(f"{source}: {twin.name} and {point.name} have the same settings. Remove one.")
    if len({point.name.casefold() for point in points.values()}) < len(points):
        raise ConfigError(f"{source}: two points have names that differ only in case, if at all. Rename one.")
    return Sweep(folder, file.seeds, list(points.values()))


def _read(path: Path, overrides: Sequence[str], source: str) -> _File:
    """With dotted keys throughout."""
    given = dict(text.partition("=")[::2] for text in overrides)
    plain = [text for text in overrides if not text.startswith(("grid.", "variants="))]
    content = read_settings(path, "sweep file")
    if misplaced := [key for key in content if key in SETTINGS and key not in _SET_BY_THE_SWEEP]:
        raise ConfigError(f"{source}: {misplaced[0]} is a setting of the runs, so it goes under `set` or `grid`.")
    file = _READER.check(content, plain, source)
    if "recipe" in given and is_file(recipe := local_path(given["recipe"])):
        file.recipe = str(recipe.absolute())  # typed, so not beside the file
    file.set, file.grid = dotted(file.set), dotted(file.grid)
    file.variants = {name: dotted(bundle) for name, bundle in file.variants.items()}
    typed_axes = dotted(_READER.check({}, [text for text in overrides if text.startswith("grid.")], source).grid)
    file.set = {key: value for key, value in file.set.items() if key not in typed_axes}
    file.grid |= typed_axes
    if "variants" in given:
        chosen = [name.strip() for name in given["variants"].strip("[]").split(",")]
        if unknown := [name for name in chosen if name not in file.variants]:
            raise ConfigError(f"{source} has no variant {unknown[0]}.{suggest(unknown[0], file.variants)}")
        file.variants = {name: file.variants[name] for name in chosen}
    return file


def _check_keys(file: _File, typed: list[str], source: str) -> None:
    """Nothing may undo an axis, and no axis may undo something else."""
    bundles = {f"variant {name}": list(bundle) for name, bundle in file.variants.items()}
    earlier = {"set": list(file.set), **bundles}
    for key in itertools.chain(typed, file.grid, *earlier.values()):
        if key in _SET_BY_THE_SWEEP:
            raise ConfigError(f"{source}: each run gets its own {key}. Set {_SET_BY_THE_SWEEP[key]} instead.")
        if key != "recipe":
            RECIPE_READER.check_key(key, f"{source}: ")
    if "recipe" in file.grid | file.set:
        raise ConfigError(f"{source}: name the recipe at the top of the file, or compare several under `variants`.")
    for axis, values in file.grid.items():
        if not (isinstance(values, list) and values):
            raise ConfigError(f"{source}: the axis {axis} should be a list of values, as in [1, 2].")
        keys = {key for value in values for key in dotted({axis: value})}
        for place, others in earlier.items():
            if clash := _covered(others, keys):
                raise ConfigError(f"{source}: {clash} is both in {place} and on the axis {axis}. Remove one.")
        if clash := _covered(keys, typed):
            raise ConfigError(f"{source}: {clash} is on an axis. To change its values, write 'grid.{axis}=[...]'.")
        earlier[f"the axis {axis}"] = list(keys)
    for place, others in bundles.items():
        if clash := _covered(others, typed):
            raise ConfigError(f"{source}: {place} sets {clash}, so it cannot be set for all. Edit a copy of the file.")


def _refuse_idle(own: Settings, config: Config, source: str) -> None:
    """A later choice may leave the recipe's settings behind, but not those that make a point what it is."""
    final = dotted(config.model_dump())
    for key in CHOICES:
        for name in idle_beside(key, final[key]):
            if own.get(idle := f"{key.rpartition('.')[0]}.{name}") is not None:
                raise ConfigError(f"{source}: {idle} has no effect with {key} {final[key]}. Remove one.")


def _covered(keys: Iterable[str], by: Iterable[str]) -> str | None:
    prefixes = tuple(f"{key}." for key in by)
    return next((key for key in keys if f"{key}.".startswith(prefixes)), None)


def _start(file: _File, variant: str, beside: Path, source: str) -> dict[str, Any]:
    """A variant's nested settings, before the grid."""
    bundle = dict(file.variants.get(variant, {}))
    if not isinstance(recipe := bundle.pop("recipe", file.recipe), str):
        raise ConfigError(f"{source}{variant and f', variant {variant}'} needs a recipe, as in `recipe: lfw-dev`.")
    settings, _ = read_recipe(find_file(recipe, RECIPES, "recipe", beside))
    return RECIPE_READER.merge_dotted(RECIPE_READER.merge_dotted(settings, file.set), bundle)


def _name(values: Settings) -> str:
    words = {key: _safe(label(value), _MAX_VALUE_LETTERS) for key, value in values.items()}
    name = ",".join(
        word if key == VARIANT else f"{_safe(key, _MAX_NAME_LETTERS)}={word}" for key, word in words.items()
    )
    return _marked(name, name, _MAX_NAME_LETTERS) or "all"


def _safe(text: str, letters: int) -> str:
    return _marked(re.sub(r"[^A-Za-z0-9_.+-]+", "-", text).strip("-."), text, letters)


def _marked(word: str, text: str, letters: int) -> str:
    """`word` if it is all of `text` and short enough. Otherwise with a digest, so that no two texts share it."""
    if word == text and len(word) <= letters:
        return word
    return f"{word[:letters]}-{hashlib.sha256(text.encode()).hexdigest()[:6]}".lstrip("-")
