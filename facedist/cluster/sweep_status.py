"""How a sweep is doing: its summary, and the state of each run that does not count yet."""

from collections import Counter
from pathlib import Path
from typing import Any

from facedist.cluster.slurm import Queue, is_unfinished
from facedist.cluster.status import Status, run_status
from facedist.errors import ConfigError
from facedist.report.sweep_summary import Run, summarise

_UNEVENTFUL = ("finished", "not started", "queued")


class SweepStatus:
    def __init__(self, folder: Path) -> None:
        self.summary, queue = summarise(folder), Queue()
        self._runs = {str(run.folder): _status(run, queue) for run in self.summary.runs}

    def as_json(self) -> dict[str, Any]:
        found = self.summary.as_json()
        for run in (run for point in found["points"] for run in point["runs"]):
            status = self._runs[run["run_dir"]]
            run |= {"state": status.state, "message": status.message, "job_id": status.job_id}
        return found | {"notes": self.summary.notes}

    def __str__(self) -> str:
        counts = Counter(status.state for status in self._runs.values())
        lines = [str(self.summary), "", f"Runs: {', '.join(f'{count:,} {state}' for state, count in counts.items())}."]
        for run_dir, status in self._runs.items():
            if status.state not in _UNEVENTFUL:
                step = f" at step {status.step:,} of {status.total_steps:,}" if status.total_steps else ""
                job = f" Job {status.job_id}, log {status.log}" if status.job_id else ""
                why = f" {status.reason}" * (status.state in ("failed", "lost"))
                lines.append(f"  {Path(run_dir).name}: {status.state}{step}.{why}{job}")
        return "\n".join(lines + self.summary.notes)


def _status(run: Run, queue: Queue) -> Status:
    if run.figures or run.departures:
        return Status("finished" if run.figures else "left out")
    try:
        status = run_status(run.folder, queue)
    except ConfigError:
        return Status()
    if status.state == "finished":  # but short of its steps, or without its rows
        status.state = "left out"
    elif status.state not in ("starting", "training", "stopping") and is_unfinished(status.job_state):
        status.state = "starting" if status.job_state == "RUNNING" else "queued"
    elif status.state == "not started" and status.job_state:
        status.state, status.message = "failed", f"Its job is {status.job_state}."
    return status
