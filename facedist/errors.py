"""Failures that a user can cause. Each message names the cause and the way out, and needs no traceback."""

import difflib
import errno
import signal
import traceback
from collections.abc import Iterable
from enum import IntEnum
from importlib.util import find_spec

# What a shared file system answers while a server is away.
_PASSING_ERRNOS = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.ESHUTDOWN, errno.EHOSTDOWN}


class ExitStatus(IntEnum):
    """How a run ended. A scheduler reads from it whether to start the run again."""

    FINISHED = 0
    FAULT = 70  # a rank, a link or a disk failed, or facedist has a bug
    STOPPED = 75  # by a signal
    REFUSED = 78  # it would fail in the same way again. Not 1, which srun and Python give for anything
    INTERRUPTED = 130  # by Ctrl-C


class FacedistError(Exception):
    """The base of every error that facedist raises on purpose."""


class ConfigError(FacedistError):
    """A recipe, setting or argument is wrong."""


class DataError(FacedistError):
    """A data set, shard, image or pair list cannot be used."""


class NoFaceError(DataError):
    """A photo shows no face that the detector can find."""


class FormatTooNewError(DataError):
    """A later facedist wrote this. It is not damaged, and must not be treated so."""


class CheckpointError(FacedistError):
    """A checkpoint is missing or damaged, or cannot be written."""


class TrainingError(FacedistError):
    """A run cannot go on."""


class FaultError(TrainingError):
    """A rank, a link or a disk failed. Another try may succeed."""


class ClusterError(FacedistError):
    """The scheduler is absent, or refuses a job."""


class Stopped(BaseException):
    """A signal ended the run. Like KeyboardInterrupt, it passes through `except Exception`."""

    def __init__(self, number: int, outcome: str) -> None:
        self.number = number
        super().__init__(f"Stopped by {'Ctrl-C' if number == signal.SIGINT else signal.Signals(number).name} {outcome}")


def describe(error: BaseException) -> str:
    """What to show for `error`: a sentence if the user can act on it, a traceback if it is a bug."""
    if isinstance(error, FacedistError):
        return f"error: {error}"
    if isinstance(error, OSError) and error.strerror:
        return f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error.strerror}"
    if isinstance(error, Stopped):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted."
    return "".join(traceback.format_exception(error)).rstrip()


def exit_status(error: BaseException) -> ExitStatus:
    if isinstance(error, Stopped):
        return ExitStatus.INTERRUPTED if error.number == signal.SIGINT else ExitStatus.STOPPED
    if isinstance(error, KeyboardInterrupt):
        return ExitStatus.INTERRUPTED
    if isinstance(error, OSError):
        return ExitStatus.FAULT if error.errno in _PASSING_ERRNOS else ExitStatus.REFUSED
    repeats = isinstance(error, FacedistError) and not isinstance(error, FaultError)
    return ExitStatus.REFUSED if repeats else ExitStatus.FAULT


def need_extra(extra: str, purpose: str, *modules: str) -> None:
    """Refuse `purpose` unless these modules of an optional extra are installed. None of them is imported."""
    if missing := [name for name in modules if not find_spec(name)]:
        raise ConfigError(f"{purpose} needs {', '.join(missing)}. Run: pip install 'facedist[{extra}]'")


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the known name nearest to `name`; empty if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
