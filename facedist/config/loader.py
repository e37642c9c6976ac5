"""A recipe and `key=value` overrides in, a checked Config out."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from facedist.config.reader import SettingsReader, read_settings
from facedist.config.schema import Config
from facedist.errors import ConfigError, suggest
from facedist.files import replace_text
from facedist.locations import local_path
from facedist.paths import is_file

RECIPES = Path(__file__).parent / "recipes"
RECIPE_READER = SettingsReader(Config, "recipe")
SETTINGS = RECIPE_READER.types
_MAX_BASES = 8


def load_config(recipe: str, overrides: Sequence[str] = ()) -> Config:
    """`recipe` is the path of a YAML file, or the name of a recipe that ships with facedist."""
    path = find_file(recipe, RECIPES, "recipe")
    settings, bases = read_recipe(path)
    settings.setdefault("run_dir", str(Path("runs", path.stem)))
    built_on = f" (with the settings of {' and '.join(bases)})" if bases else ""
    return check_config(settings, overrides, f"recipe {recipe}{built_on}")


def read_recipe(path: Path, children: Sequence[Path] = ()) -> tuple[dict[str, Any], list[str]]:
    """Its settings over those of its bases, unchecked, and the names of the bases."""
    chain = " -> ".join(map(str, [*children, path]))
    if any(path.samefile(child) for child in children):
        raise ConfigError(f"a recipe cannot be its own base: {chain}.")
    if len(children) > _MAX_BASES:
        raise ConfigError(f"a recipe may build on {_MAX_BASES} others at most: {chain}.")
    settings = read_settings(path, "recipe")
    if (base := settings.pop("base", None)) is None:
        return settings, []
    if not isinstance(base, str) or not base:
        raise ConfigError(f"{path}: base should be the name or the path of one recipe.")
    try:
        found = find_file(base, RECIPES, "recipe", path.parent)
    except ConfigError as error:
        raise ConfigError(f"{path}: base {error}") from None
    inherited, bases = read_recipe(found, [*children, path])
    inherited.pop("run_dir", None)  # or this recipe would continue the base's run
    return RECIPE_READER.merge(inherited, settings), [base, *bases]


def check_config(settings: dict[str, Any], overrides: Sequence[str], source: str) -> Config:
    required = {section: settings.get(section) or {} for section in ("data", "model")}  # to name what is missing
    return RECIPE_READER.check(settings | required, overrides, source)


def save_config(config: Config, path: Path) -> None:
    """Write `config` as a recipe that states every setting."""
    text, yaml = io.StringIO(), YAML()
    yaml.width = 1 << 16  # a folded path loses its double spaces
    yaml.dump(config.model_dump(mode="json"), text)
    replace_text(path, text.getvalue())


def find_file(name: str, built_in: Path, kind: str, beside: Path = Path()) -> Path:
    """A path, which may be relative to `beside`, or else the name of a file in `built_in`."""
    if is_file(path := beside / local_path(name)):
        return path
    names = list_names(built_in)
    if (stem := name.removesuffix(".yaml")) in names:
        return built_in / f"{stem}.yaml"
    raise ConfigError(
        f"{name} is neither a file nor a built-in {kind} ({', '.join(names)}).{suggest(path.stem, names)}"
    )


def list_names(folder: Path) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.yaml"))
