"""Trouble with the data. Every rank learns of it in the same step, so that all can save that step and stop."""

from collections.abc import Sequence

from facedist.data.mixture import Mixture
from facedist.distributed import World
from facedist.errors import DataError, ExitStatus, FacedistError, FaultError, describe, exit_status


class Damage:
    """The damaged samples that a run has met, as (set, sample)."""

    def __init__(self, world: World, data: Mixture, inherited: Sequence[tuple[int, int]]) -> None:
        self._world, self._data, self._inherited, self.seen = world, data, set(inherited), set(inherited)
        self.failure: DataError | None = None

    def note(self, step: int, own: Sequence[Sequence[int]]) -> int:
        """Every rank calls this if any has met one. Returns how many the global batch held."""
        named = [(number, sample, self._data.subsets[number].shards.describe(sample)) for number, sample in own]
        found = [each for some in self._world.exchange(named) for each in some]
        new = {(number, sample): name for number, sample, name in found if (number, sample) not in self.seen}
        self.seen.update(new)
        for name in new.values():
            self._world.say(f"Step {step:,}: {name} is damaged, and is replaced.")
        if len(self.seen) > self._data.max_damaged:
            self._forget_mended()
        if len(self.seen) > self._data.max_damaged:
            self.failure = DataError(
                f"{len(self.seen):,} damaged sample(s) are more than data.max_damaged ({self._data.max_damaged:,}). "
                f"The latest is {found[-1][2]}. `facedist verify` lists them all: copy those shards again."
            )
        return len(found)

    def _forget_mended(self) -> None:
        """Those from before this start. Machines may have their own copies, so all ranks look."""
        own = []
        for number, sample in self._inherited:
            self._world.watchdog.pulse()
            if not self._data.subsets[number].shards.jpeg(sample):
                own.append((number, sample))
        self.seen -= self._inherited - {tuple(each) for some in self._world.exchange(own) for each in some}
        self._inherited = set()


def shared_failure(world: World, own: Exception | None, outcome: str) -> FacedistError:
    """On every rank, the failure of the first that has one."""
    message, status = next(filter(None, world.exchange(own and (describe(own), exit_status(own)))))
    return (FaultError if status == ExitStatus.FAULT else DataError)(f"{message.removeprefix('error: ')}\n{outcome}")
