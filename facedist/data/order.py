"""Which sample comes at each position of a run. Ranks and workers only decide who reads it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from facedist.errors import ConfigError
from facedist.seeding import derive_seed, permute


def samples_at(positions: NDArray[np.int64], num_samples: int, run_length: int, seed: int) -> NDArray[np.int64]:
    """The samples at `positions` of an endless sequence of epochs, each of which holds every sample once.

    An epoch turns the set by a random amount, so that the cuts move, cuts it into runs of `run_length`
    adjacent samples, and permutes the runs. What is left over after the last whole run comes last.
    """
    epochs, samples = np.divmod(positions, num_samples)
    num_runs = num_samples // run_length
    for epoch in np.unique(epochs).tolist():
        chosen = epochs == epoch
        runs, within = np.divmod(samples[chosen], run_length)
        whole = runs < num_runs
        runs[whole] = permute(runs[whole], num_runs, derive_seed(seed, "order", epoch))
        turn = derive_seed(seed, "turn", epoch) % num_samples
        samples[chosen] = (runs * run_length + within + turn) % num_samples
    return samples


def interleave(positions: NDArray[np.int64], weights: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The set that each position goes to, and how many went to that set before it.

    Any `sum(weights)` positions in a row give each set exactly its weight, spread as evenly as a line across pixels.
    """
    sets, places, total = np.zeros_like(positions), positions.copy(), sum(weights)
    for number, weight in enumerate(weights[:-1]):
        pending = np.flatnonzero(sets == number)
        rounds, within = np.divmod(places[pending], total)  # so that the products stay within 63 bits
        before, remainder = np.divmod(within * weight, total)
        before += rounds * weight
        taken = remainder + weight >= total
        places[pending] = np.where(taken, before, places[pending] - before)
        sets[pending[~taken]] += 1
        total -= weight
    return sets, places


@dataclass(frozen=True)
class BatchLayout:
    """How a global batch divides: into passes through the network, and each pass among the ranks."""

    micro_steps: int
    world_size: int
    micro_batch_size: int

    @classmethod
    def derive(cls, global_batch_size: int, world_size: int, max_micro_batch_size: int) -> "BatchLayout":
        """The layout with the fewest passes."""
        if global_batch_size % world_size:
            counts = ", ".join(str(count) for count in range(1, 1025) if global_batch_size % count == 0)
            raise ConfigError(
                f"global_batch_size is {global_batch_size}, which {world_size} ranks cannot share equally. "
                f"Make it a multiple of {world_size}, or use one of these rank counts: {counts}."
            )
        share = global_batch_size // world_size
        size = next(size for size in range(min(share, max_micro_batch_size), 0, -1) if share % size == 0)
        return cls(share // size, world_size, size)

    @property
    def global_batch_size(self) -> int:
        return self.micro_steps * self.world_size * self.micro_batch_size

    def positions(self, step: int) -> NDArray[np.int64]:
        """The positions that follow `step` finished steps: [micro_steps, world_size, micro_batch_size]."""
        start = step * self.global_batch_size
        return np.arange(start, start + self.global_batch_size).reshape(self.micro_steps, self.world_size, -1)
