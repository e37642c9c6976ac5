"""`facedist playlist` on a made-up library, with and without its cache, against a loop over transformers' pipeline.

Every side is a whole process on the cores that this one may use, with the model already downloaded. The loop cuts
lyrics at 512 tokens, where the command scores them whole.
"""

import argparse
import csv
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub.constants import HF_HOME

_LYRICS = Path(__file__).parent.parent / "tests" / "lyrics"
_PIPELINE_LOOP = """
import csv, json, sys
from transformers import pipeline
classify = pipeline("text-classification", sys.argv[2], top_k=None, truncation=True)
with open(sys.argv[1], encoding="utf-8", newline="") as file:
    print(json.dumps({row["title"]: classify([row["lyrics"]])[0] for row in csv.DictReader(file)}))
"""


def write_library(path: Path, num_songs: int) -> None:
    """Songs of 15 to 50 lines, about 250 words on average, drawn from the lyrics of the tests."""
    lines = []
    for name in ("moods.csv", "topics-en.csv"):
        with (_LYRICS / name).open(encoding="utf-8", newline="") as file:
            lines += sorted({line for row in csv.DictReader(file) for line in row["lyrics"].splitlines()})
    chance = random.Random(0)
    songs = [(f"Song {n}", "\n".join(chance.choices(lines, k=chance.randint(15, 50)))) for n in range(num_songs)]
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("title", "lyrics"), *songs])


def timed(label: str, cache: str, *arguments: object) -> str:
    environment = os.environ | {"HF_HOME": HF_HOME, "XDG_CACHE_HOME": cache}
    start, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    output = subprocess.check_output([sys.executable, *map(str, arguments)], env=environment, text=True)
    used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used
    print(f"{label:<24}{time.perf_counter() - start:8.2f} s{used:8.2f} s of CPU", flush=True)
    return output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--songs", type=int, default=20)
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    parser.add_argument("--no-loop", action="store_true", help="Leave out the pipeline, which is slow.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "songs.csv")
        write_library(table, options.songs)
        command = ("-m", "facedist", "playlist", table, "--sentiment-model", options.model, "--json")
        everything = ("--negativity", 1, "--length", options.songs)
        songs = json.loads(timed("first run", folder, *command, *everything))["songs"]
        timed("cached", folder, *command, "--negativity", 0.8)
        timed("cached, with --topic", folder, *command, "--negativity", 0.8, "--topic", 1)
        if not options.no_loop:
            from facedist.apps.mood.labels import label_values

            theirs = json.loads(timed("pipeline loop", folder, "-c", _PIPELINE_LOOP, table, options.model))
            gaps = []
            for song in songs:
                labels, chances = zip(*((one["label"], one["score"]) for one in theirs[song["title"]]), strict=True)
                mean = sum(value * chance for value, chance in zip(label_values(labels), chances, strict=True))
                gaps.append(abs(mean - song["sentiment"]))
            gaps.sort()
            print(f"scores differ by {gaps[len(gaps) // 2]:.4f} at the median, and {gaps[-1]:.4f} at most")


if __name__ == "__main__":
    main()
