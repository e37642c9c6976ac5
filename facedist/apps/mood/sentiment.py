"""The sentiment of songs, from 0 to 1. Only lyrics that are not in the cache need torch."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from facedist.apps.mood.score_cache import ScoreCache
from facedist.apps.mood.songs import Song, name_some
from facedist.errors import ConfigError, need_extra
from facedist.terminal import Meter, printable, say

# No pickles, no code, and no copies for other runtimes.
_HUB_FILES = ["*.json", "*.txt", "*.model", "*.safetensors"]
_LETTERS_AT_ONCE = 50_000  # enough to fill a GPU's batch, and little to lose to Ctrl-C
_FOREIGN_SHARE = 0.15
_ANOTHER_MODEL = "nlptown/bert-base-multilingual-uncased-sentiment"


def score_songs(songs: Sequence[Song], model: str) -> dict[Song, float]:
    """`model` is a folder or a hub page's name. The hub is asked only for files that are not on disk."""
    need_extra("mood", "scoring lyrics", "transformers")
    texts = list(dict.fromkeys(song.lyrics for song in songs))
    folder = _on_disk(model)
    cache = ScoreCache(folder) if folder else None
    if not cache or not all(map(cache.get, texts)):
        folder = Path(model) if os.path.isdir(model) else _download(model)  # noqa: PTH112 - Path("") is a folder
        cache = ScoreCache(folder)
        _score([text for text in texts if not cache.get(text)], folder, model, cache)
    scores = {song: score for song in songs if (score := cache.get(song.lyrics))}
    if foreign := [song for song, score in scores.items() if score.unknown_share > _FOREIGN_SHARE]:
        say(
            f"{printable(model)} does not know many of the words in {name_some(foreign)}, so the scores mean little. "
            "Name a model for that language with --sentiment-model."
        )
    return {song: score.sentiment for song, score in scores.items()}


def _score(texts: list[str], folder: Path, name: str, cache: ScoreCache) -> None:
    from facedist.apps.mood.classifier import Classifier

    classifier = Classifier(folder, printable(name))
    texts.sort(key=lambda text: (len(text), text))
    with Meter("Scoring lyrics", len(texts), images_per_unit=0) as meter:
        start = letters = 0
        for end, text in enumerate(texts, 1):
            letters += len(text)
            if letters >= _LETTERS_AT_ONCE or end == len(texts):
                cache.add(dict(zip(texts[start:end], classifier.score(texts[start:end]), strict=True)))
                meter.update(end)
                start, letters = end, 0


def _on_disk(model: str) -> Path | None:
    if os.path.isdir(model):  # noqa: PTH112
        return Path(model)
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        config = try_to_load_from_cache(model, "config.json")
    except HFValidationError:
        raise ConfigError(
            f"--sentiment-model {printable(model)} is neither a folder nor a hub page's name, which is OWNER/MODEL."
        ) from None
    return Path(config).parent if isinstance(config, str) else None


def _download(model: str) -> Path:
    from huggingface_hub import snapshot_download

    fetch = partial(snapshot_download, model, allow_patterns=_HUB_FILES, ignore_patterns="*/*")
    with suppress(OSError):  # it is absent, or its download was cut short
        folder = Path(fetch(local_files_only=True))
        if any(folder.glob("*.safetensors")) and any(folder.glob("tokenizer*.json")):  # others may fetch only a part
            return folder
    try:
        return Path(fetch())
    except Exception as error:  # the hub's client has many kinds
        raise ConfigError(
            f"the sentiment model {model} could not be downloaded ({type(error).__name__}). "
            "Check the name and the network, or give --sentiment-model a folder that holds its files, or another "
            f"name, such as {_ANOTHER_MODEL}."
        ) from None
