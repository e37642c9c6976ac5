"""Songs grouped by what they are about, with guided LDA: a seed word has a high prior in its own topic."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from facedist.apps.mood.songs import Song, name_some
from facedist.apps.mood.words import content_words
from facedist.errors import ConfigError, DataError, need_extra, suggest
from facedist.tables import column_name
from facedist.terminal import printable, say

_SONGS_PER_TOPIC = 2  # at the least
_MAX_DEFAULT_TOPICS = 12
_TOP_WORDS = 8
_MAX_REPEATS = 3  # of a word in a song, or a chorus would be a topic
_ALPHA, _ETA = 0.1, 0.3
_SEED_SHARE = 0.5  # of a seed's count in all songs, which is its prior in its own topic
_SEED_WEIGHT, _MAX_SEED_WEIGHT = 0.25, 1.0  # of a song's length: for one use of a seed, and for all
_SWEEPS = 200
_WORDS_FOR_RESTARTS, _MAX_RESTARTS = 20_000, 16


@dataclass(frozen=True)
class Topic:
    number: int  # from 1
    name: str  # empty unless it was seeded
    words: list[str]
    songs: list[Song]


def find_topics(songs: Sequence[Song], seeds: Sequence[str] = (), count: int | None = None) -> list[Topic]:
    """Seeded topics come first, in the order of `seeds`. Each is `WORD,WORD` or `NAME=WORD,WORD`."""
    need_extra("mood", "finding topics", "tomotopy", "simplemma", "fugashi", "unidic_lite")
    counts = {song: Counter(content_words(song.lyrics)) for song in songs}
    spread = Counter(word for words in counts.values() for word in words)
    seeded = _read_seeds(seeds, spread)
    kept = {word for word, num_songs in spread.items() if num_songs > 1}.union(*seeded.values())
    bags = {
        song: [word for word, times in words.items() if word in kept for _ in range(min(times, _MAX_REPEATS))]
        for song, words in counts.items()
    }
    apart = [song for song in songs if not bags[song]]
    # In an order of their own, so that sorting the table changes nothing.
    members = sorted((song for song in songs if bags[song]), key=lambda song: song.lyrics)
    count = count or max(2, len(seeded), min(_MAX_DEFAULT_TOPICS, round((len(members) / 2) ** 0.5)))
    if count < len(seeded):
        raise ConfigError(f"--num-topics is {count}, but --seed-words gives {len(seeded)} topics. Raise it.")
    if len(members) < _SONGS_PER_TOPIC * count:
        raise DataError(
            f"too few songs for topics: {count} topics need {_SONGS_PER_TOPIC * count} songs that share some words, "
            f"and there are {len(members)}. Add songs, {'ask for fewer topics, ' * (count > 2)}or do without topics."
        )
    if apart:
        say(f"In no topic, since they share no word with another song: {name_some(apart)}.")
    model = _fit([bags[song] for song in members], list(seeded.values()), count)
    homes = {song: int(np.argmax(doc.get_topic_dist())) for song, doc in zip(members, model.docs, strict=True)}
    groups = [[song for song in songs if homes.get(song) == topic] for topic in range(count)]
    free = sorted(
        (topic for topic in range(len(seeded), count) if groups[topic]), key=lambda topic: -len(groups[topic])
    )
    names = [*seeded, *[""] * count]
    return [
        Topic(number, names[topic], _top_words(model, topic), groups[topic])
        for number, topic in enumerate([*range(len(seeded)), *free], 1)
    ]


def pick_topic(topics: Sequence[Topic], choice: str) -> Topic:
    """By its number, its name, or a top word that no other topic has."""
    numbered = [topic for topic in topics if column_name(choice) == str(topic.number) and choice.isdigit()]
    named = [topic for topic in topics if topic.name and column_name(choice) == column_name(topic.name)]
    worded = [topic for topic in topics if column_name(choice) in topic.words]
    if len(found := numbered or named or worded) != 1:
        known = "; ".join(f"{topic.number} ({topic.name or ', '.join(topic.words[:3])})" for topic in topics)
        problem = "several topics have the word" if found else "there is no topic"
        raise ConfigError(printable(f"{problem} {choice}. The topics are {known}. Give a number."))
    if not found[0].songs:
        raise DataError(f"no song is mainly about topic {printable(choice)}. Give it more seed words, or pick another.")
    return found[0]


def _read_seeds(seeds: Sequence[str], vocabulary: Counter[str]) -> dict[str, list[str]]:
    """Each topic's name, and those of its words that the lyrics have."""
    seeded: dict[str, list[str]] = {}
    for seed in seeds:
        name, _, listed = unicodedata.normalize("NFKC", seed).rpartition("=")
        typed = re.findall(r"[^\s,;、]+", listed)
        forms = {word: [form for form in content_words(word) if form in vocabulary] for word in typed}
        words = list(dict.fromkeys(form for word in typed for form in forms[word]))
        if not words:
            raise ConfigError(
                f"no seed word of {printable(seed)!r} is in the lyrics, or they are too common to tell a topic."
                f"{suggest(typed[0], vocabulary) if typed else ''} --list-topics alone shows words that are."
            )
        name = name.strip() or typed[0]
        if column_name(name) in map(column_name, seeded):
            raise ConfigError(f"two topics are called {printable(name)}. Name them apart, as NAME=WORD,WORD.")
        if twice := next((word for word in words if any(word in others for others in seeded.values())), None):
            raise ConfigError(f"the seed word {twice} is in two topics. Keep it in one.")
        if absent := [word for word in typed if not forms[word]]:
            say(f"Seed words that are not in the lyrics, or are too common to count: {printable(', '.join(absent))}.")
        seeded[name] = words
    return seeded


def _fit(bags: list[list[str]], seeds: list[list[str]], count: int) -> Any:
    """The likeliest of several chains, since one chain on a few songs often settles badly."""
    import tomotopy

    # A prior holds only the seed itself. Repeated, it also draws its song's other words to the topic.
    sown = {word for words in seeds for word in words}
    bags = [bag + _repeat([word for word in bag if word in sown], len(bag)) for bag in bags]
    frequency = Counter(word for bag in bags for word in bag)

    def chain(number: int) -> Any:
        model = tomotopy.LDAModel(k=count, alpha=_ALPHA, eta=_ETA, seed=number)
        model.optim_interval = 0
        for bag in bags:
            model.add_doc(bag)
        for topic, words in enumerate(seeds):
            for word in words:
                prior = np.full(count, _ETA / 1000)
                prior[topic] = _ETA + _SEED_SHARE * frequency[word]
                model.set_word_prior(word, prior.tolist())
        model.train(_SWEEPS, workers=1)  # more would give other topics on each run
        return model

    restarts = max(1, min(_MAX_RESTARTS, _WORDS_FOR_RESTARTS // frequency.total()))
    return max(map(chain, range(restarts)), key=lambda model: model.ll_per_word)


def _repeat(found: list[str], song_words: int) -> list[str]:
    return found * math.ceil(song_words * min(_SEED_WEIGHT, _MAX_SEED_WEIGHT / len(found))) if found else []


def _top_words(model: Any, topic: int) -> list[str]:
    """Words that are likelier here than in all songs, by relevance (Sievert and Shirley, 2014)."""
    within, frequency = np.asarray(model.get_topic_word_dist(topic)), np.asarray(model.used_vocab_freq, float)
    overall = frequency / frequency.sum()
    ranked = np.argsort(0.4 * np.log(overall) - np.log(within), kind="stable")
    return [model.used_vocabs[index] for index in ranked[(within > overall)[ranked]][:_TOP_WORDS].tolist()]
