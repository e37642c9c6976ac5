"""`facedist expression`."""

import json
import math
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from facedist.cli.options import detector_option
from facedist.errors import ConfigError, ExitStatus, NoFaceError

if TYPE_CHECKING:
    from facedist.faces.inputs import Input
    from facedist.inference.expression import Moment, Reading

_BAR_WIDTH = 30


@click.command()
@click.argument("model")
@click.argument("text", metavar="INPUT")
@click.option("--aligned", is_flag=True, help="The photo is a crop like the training images, so no face is looked for.")
@click.option("--seconds", type=click.FloatRange(0, min_open=True), help="Stop a video or a camera after this long.")
@detector_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with probabilities and negativity.")
def expression(
    model: str, text: str, aligned: bool, seconds: float | None, detector: Path | None, as_json: bool
) -> None:
    """Read the facial expression in a photo, a video or a camera.

    MODEL is a run of the recipe fer2013 or its like, a checkpoint or an export. INPUT is a file on this machine, or a
    camera: its number, or /dev/videoN. A camera runs until Ctrl-C. A grey 48x48 image is taken for one of FER2013's.

    Negativity is the probability of angry, disgust, fear and sad together. This reads a face, and not what a person
    feels. No frame is stored or sent anywhere.
    """
    from facedist.faces.inputs import open_input
    from facedist.inference.expression import load_expression_model

    source = open_input(text)
    if source.kind == "photo" and seconds:
        raise ConfigError(f"--seconds is for a video or a camera, and {source.name} is a photo.")
    if source.kind != "photo" and aligned:
        raise ConfigError(f"--aligned is for a photo, and {source.name} is a {source.kind}.")
    # Starting a GPU takes longer than one image.
    reader = load_expression_model(model, "cpu" if source.kind == "photo" else None, detector)
    if source.kind != "photo":
        end = seconds or math.inf
        _show_moments(reader.watch(source, 0, end), source, end, as_json)
    elif as_json:
        click.echo(json.dumps({"input": source.name, "kind": "photo", **_fields(reader.read(source.path, aligned))}))
    else:
        click.echo(_bars(reader.read(source.path, aligned)))


def _show_moments(moments: "Iterable[Moment]", source: "Input", end: float, as_json: bool) -> None:
    """As they come, so that nothing grows with the video. Nothing is printed before the first face."""
    from facedist.inference.expression import Mean
    from facedist.terminal import say

    mean, count, with_face, crowded, shown, last, ended = Mean(), 0, 0, 0, -1, 0.0, False
    if source.kind == "camera":
        say(f"Watching {source.name}. Ctrl-C stops.")
    try:
        for moment in moments:
            count, last = count + 1, moment.second
            if as_json and (with_face or moment.reading):
                opening = json.dumps({"input": source.name, "kind": source.kind})[:-1] + ', "timeline": ['
                click.echo(f"{',' if with_face else opening}\n{json.dumps(_entry(moment))}", nl=False)
            elif (with_face or moment.reading) and int(moment.second) > shown:
                click.echo(_row(moment, with_header=not with_face))
                shown = int(moment.second)
            if moment.unsmoothed:
                mean.add(moment.unsmoothed, moment.second)
                with_face, crowded = with_face + 1, crowded + (moment.num_faces > 1)
        ended = True
    except KeyboardInterrupt:
        if not mean.reading:
            raise
    finally:  # what was read before a camera failed is still one whole object
        if mean.reading and as_json:
            complete = ended and not source.ends_early(last, end)
            totals = {"frames": count, "frames_with_face": with_face, "complete": complete, **_fields(mean.reading)}
            click.echo(f"\n], {json.dumps(totals)[1:]}")
        elif mean.reading:
            click.echo(f"\nMean of the {with_face:,} frames with a face, of {count:,} read:\n{_bars(mean.reading)}")
    if not mean.reading:
        raise NoFaceError(f"no face was found in {source.name}, in {count:,} frame(s).")
    if crowded:
        say(f"{crowded:,} frame(s) showed several faces. The large central one was followed.")
    if not ended and source.kind == "video":
        say("Interrupted.")
        sys.exit(ExitStatus.INTERRUPTED)


def _fields(reading: "Reading | None") -> dict[str, Any]:
    return {name: reading and getattr(reading, name) for name in ("expression", "negativity", "probabilities")}


def _entry(moment: "Moment") -> dict[str, Any]:
    return {"second": round(moment.second, 3), "faces": moment.num_faces, **_fields(moment.reading)}


def _shares(reading: "Reading") -> dict[str, float]:
    from facedist.terminal import printable

    return {printable(name): share for name, share in reading.probabilities.items()}


def _row(moment: "Moment", *, with_header: bool) -> str:
    if not moment.reading:
        return f"{moment.second:7.1f}  no face"
    shares = _shares(moment.reading) | {"negativity": moment.reading.negativity}
    header = " second" + "".join(f"  {name:>5}" for name in shares) + "\n"
    cells = "".join(f"  {share:{max(5, len(name))}.3f}" for name, share in shares.items())
    return f"{header * with_header}{moment.second:7.1f}{cells}"


def _bars(reading: "Reading") -> str:
    lines = [f"{name:<12}{share:.3f}  {'#' * round(share * _BAR_WIDTH)}" for name, share in _shares(reading).items()]
    return "\n".join([*map(str.rstrip, lines), f"{'negativity':<12}{reading.negativity:.3f}"])
