"""What a person sees of a run: the progress bar, and a row of figures every few steps."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import fmean
from typing import Literal

import torch

from facedist.distributed import World, all_gather
from facedist.terminal import Meter
from facedist.training.hardware import peak_memory
from facedist.training.plan import Plan
from facedist.training.resume import Resume, first_step
from facedist.training.schedule import Rates
from facedist.training.supervision import COUNT
from facedist.training.task import Task
from facedist.training.tracking import Tracker


class Monitor(ExitStack):
    """Every rank keeps one and calls it alike. Only rank 0's shows anything."""

    def __init__(self, plan: Plan, world: World, task: Task, tracker: Tracker, resume: Resume | None) -> None:
        super().__init__()
        self._plan, self._world, self._sampled_classes, self.tracker = plan, world, task.sampled_classes, tracker
        self._figures = task.figures
        first, batch = first_step(resume), plan.config.global_batch_size
        meter = Meter("step", plan.total_steps, done=first, images_per_unit=batch, visible=world.is_main)
        meter.forget_start()  # class means, an evaluation and compiling can take as long as thousands of steps
        self._meter = self.enter_context(meter)
        # Checkpoints carry the sums, so that a row is the same wherever the run was restarted.
        self.unlogged = defaultdict(float, resume.record.unlogged if resume else {})
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._timed_since = first

    @contextmanager
    def timing(self, part: Literal["data", "compute"]) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[part] += time.perf_counter() - start

    def record_step(
        self, step: int, figures: dict[str, float] | None, rates: Rates, damaged: int, *, stopping: bool
    ) -> None:
        """A row holds means over the steps since the row before. A skipped step has no `figures`."""
        config, last, sums = self._plan.config, self._plan.total_steps, self.unlogged
        if figures is None:
            self._world.say(f"Step {step:,} is skipped: its loss or a gradient is not finite.")
        for name, value in ({**figures, "steps": 1} if figures else {"skipped_steps": 1}).items():
            sums[name] += value
        sums["damaged_samples"] += damaged
        counts = {name: sums.get(COUNT + name, sums["steps"]) for name in self._figures}
        means = {name: sums[name] / count if count else None for name, count in counts.items()}
        due = step % config.log_every == 0 or step == last
        self._meter.update(step, self._headline(means), print_now=due)
        self.tracker.report_progress(step, self._meter.units_per_second, stopping=stopping)
        if due:
            self._log_row(step, means, rates)

    def _log_row(self, step: int, means: dict[str, float | None], rates: Rates) -> None:
        config, sums = self._plan.config, self.unlogged
        # One slow disk or one full card holds up all ranks, so report the worst.
        own = torch.tensor([[self._seconds["data"], peak_memory(self._world.device)]])
        waited, memory = all_gather(own.to(self._world.device, non_blocking=True)).amax(0).tolist()
        seconds = sum(self._seconds.values())
        self.tracker.log(
            {
                "step": step,
                "epoch": step * config.global_batch_size / self._plan.data.num_samples,
                **means,
                "skipped_steps": int(sums["skipped_steps"]),
                "damaged_samples": int(sums["damaged_samples"]),
                "lr_backbone": rates.backbone,
                "lr_centers": rates.centers if self._sampled_classes else None,
                "sampled_classes": self._sampled_classes,
                "images_per_second": (step - self._timed_since) * config.global_batch_size / seconds,
                "data_wait_fraction": min(1.0, waited / seconds),
                "peak_memory_gib": memory / 2**30,
            }
        )
        self._timed_since = step
        sums.clear()
        self._seconds.clear()

    def _headline(self, means: dict[str, float | None]) -> str:
        """The loss, and in a run that learns no identities its tasks' mean accuracy."""
        if means["loss"] is None:
            return ""
        scores = [mean for name, mean in means.items() if name.startswith("accuracy/") and mean is not None]
        accuracy = f"  accuracy {fmean(scores):.1%}" if scores and not self._sampled_classes else ""
        return f"loss {means['loss']:.3f}{accuracy}"
