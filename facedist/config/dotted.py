"""A recipe's settings by their dotted keys, and how two such sets differ."""

import json
from typing import Any

from facedist.config.loader import RECIPE_READER
from facedist.errors import ConfigError
from facedist.terminal import printable

Settings = dict[str, Any]  # by dotted key


def dotted(settings: dict[str, Any], prefix: str = "") -> Settings:
    """Nested or dotted keys, as dotted ones."""
    flat: Settings = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        is_nested = RECIPE_READER.holds_keys(key) and value and isinstance(value, dict)
        found = dotted(value, f"{key}.") if is_nested else {key: value}
        if twice := found.keys() & flat.keys():
            raise ConfigError(f"{min(twice)} is written twice, with dots and nested. Remove one.")
        flat |= found
    return flat


def differences(old: Settings, new: Settings) -> dict[str, str]:
    """A line for each key whose value has changed. One that is absent or an empty mapping counts as null."""
    old, new = ({key: value for key, value in side.items() if value != {}} for side in (old, new))
    changed = (key for key in old | new if old.get(key) != new.get(key))
    return {key: f"{key}: {label(old.get(key))} -> {label(new.get(key))}" for key in changed}


def label(value: Any) -> str:
    """A value as it would be typed."""
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
