"""The processes of a run on this machine, and the signals that reach them."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import IO

from facedist.errors import FaultError, Stopped
from facedist.terminal import restore_cursor, say
from facedist.training.preemption import TOO_EARLY, stop_signals
from facedist.variables import LAUNCHER, RENDEZVOUS

FACEDIST = [sys.executable, "-P", "-m", "facedist"]
POLL_SECONDS, _GRACE_SECONDS = 0.05, 10


class Ranks(ExitStack):
    """`command`, once for each rank. They meet through a private file, talk over loopback only, and die on exit."""

    def __init__(
        self,
        command: Sequence[str],
        count: int,
        variables: Mapping[str, str] = {},
        output: IO[bytes] | int | None = None,
    ) -> None:
        super().__init__()
        self._ranks: list[subprocess.Popen[bytes]] = []
        self._deadline, self._failure = float("inf"), 0
        folder = self.enter_context(tempfile.TemporaryDirectory(prefix="facedist-"))
        self.callback(self._kill)
        shared = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **os.environ, **variables}
        shared |= {
            RENDEZVOUS: f"file://{folder}/store",
            LAUNCHER: str(os.getpid()),
            "WORLD_SIZE": str(count),
            "LOCAL_WORLD_SIZE": str(count),
        }
        for rank in map(str, range(count)):  # if one cannot start, the others stop when this process has gone
            env = {**shared, "RANK": rank, "LOCAL_RANK": rank}
            self._ranks.append(subprocess.Popen(command, env=env, stdout=output, stderr=output))

    def send_signal(self, number: int) -> None:
        for rank in self._ranks:
            rank.send_signal(number)

    def poll(self) -> int | None:
        """The exit status, once there is one. Ranks leave together, so one that lingers after a failure is stuck."""
        statuses = [rank.poll() for rank in self._ranks]
        for rank, status in enumerate(statuses):
            if status is not None and status < 0:
                if -status in stop_signals():  # it had yet to set its handlers
                    raise Stopped(-status, TOO_EARLY)
                hint = " If memory ran out, lower micro_batch_size." if status == -signal.SIGKILL else ""
                raise FaultError(f"rank {rank} was ended by {signal.Signals(-status).name}.{hint}")
            if status and not self._failure:
                self._deadline, self._failure = time.monotonic() + _GRACE_SECONDS, status
        return self._failure if None not in statuses or time.monotonic() > self._deadline else None

    def _kill(self) -> None:
        for rank in self._ranks:
            rank.kill()
            rank.wait()
        restore_cursor()


@contextmanager
def passing_on_signals(live: Collection[Ranks]) -> Iterator[list[int]]:
    """To whichever ranks are in `live` at the time. It gives the list of the signals so far."""
    received: list[int] = []

    def pass_on(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            if number in received:
                raise Stopped(number, "a second time, without waiting for the ranks.")
            say("Stopping. Press Ctrl-C again to leave at once, saving nothing.")
        received.append(number)
        for ranks in live:
            ranks.send_signal(number)

    previous = {number: signal.signal(number, pass_on) for number in stop_signals()}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
