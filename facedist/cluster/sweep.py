"""A sweep from its checks to its summary, on this machine or on Slurm."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from facedist.cluster.downloads import fetch_weights
from facedist.cluster.slurm import require_slurm
from facedist.cluster.submit import prepare_array
from facedist.cluster.sweep_local import run_locally
from facedist.cluster.sweep_plan import PAGE_NAME, TABLE_NAME, SweepPlan, check_sweep, plan_sweep
from facedist.config.cluster import Cluster
from facedist.config.sweep import Sweep
from facedist.errors import ExitStatus, TrainingError
from facedist.files import replacing
from facedist.report.sweep_summary import Summary, sweep_table
from facedist.terminal import say
from facedist.training.lease import Lease, last_start
from facedist.training.ranks import passing_on_signals


def sweep_locally(sweep: Sweep, nproc: int, jobs: int) -> ExitStatus:
    with _claim(sweep, nproc) as plan:
        failures = run_locally(plan.configs, nproc, jobs)
    if failures:
        return ExitStatus.REFUSED if set(failures) == {ExitStatus.REFUSED} else ExitStatus.FAULT
    return ExitStatus.STOPPED if plan.under_way else ExitStatus.FINISHED  # in another job, which this cannot wait for


def sweep_on_slurm(sweep: Sweep, cluster: Cluster, jobs: int | None) -> None:
    require_slurm()
    prepare_array(sweep.folder, [sweep.points[0].config], cluster, jobs)  # a folder that Slurm cannot take is not made
    with _claim(sweep, cluster.world_size) as plan:
        if configs := plan.configs:
            fetch_weights(configs)
            with passing_on_signals([]):  # between queueing and recording it, a stop would lead to a second array
                job_id = prepare_array(sweep.folder, configs, cluster, jobs).queue()
            say(f"Queued job array {job_id}. To follow it: facedist status {shlex.quote(str(sweep.folder))}")


def rehearse(sweep: Sweep, cluster: Cluster | None, nproc: int, jobs: int | None) -> str:
    """The batch script, or else the folders of the runs to do. Nothing is written."""
    plan = plan_sweep(sweep.folder, check_sweep(sweep, cluster.world_size if cluster else nproc))
    say(str(plan))
    if cluster and plan.to_do:
        return prepare_array(sweep.folder, plan.configs, cluster, jobs).job.script()
    return "".join(f"{run_dir}\n" for run_dir in plan.to_do)


def write_summary(summary: Summary) -> None:
    from facedist.report.page import write_sweep_report  # matplotlib takes a second to import

    with replacing(summary.folder / TABLE_NAME) as file:
        file.write(sweep_table("points", "Point", summary.ranked, summary.axes).as_csv())
    write_sweep_report(summary, summary.folder / PAGE_NAME)
    say(f"The table is in {summary.folder / TABLE_NAME}, and the curves in {summary.folder / PAGE_NAME}.")


@contextmanager
def _claim(sweep: Sweep, world_size: int) -> Iterator[SweepPlan]:
    """Hold the folder against another sweep command, and give the runs to do."""
    wanted = check_sweep(sweep, world_size)
    lease = _lease(sweep.folder)
    try:
        plan = plan_sweep(sweep.folder, wanted)
        say(str(plan))
        for run_dir, stamp in plan.to_do.items():
            stamp.save(run_dir)
        plan.record.save(sweep.folder)
        yield plan
    finally:
        lease.end("", ExitStatus.FINISHED)


def _lease(folder: Path) -> Lease:
    try:
        return Lease(folder)
    except TrainingError:
        start = last_start(folder)[1]
        where = f", as process {start.pid} on {start.host}" if start else ""
        raise TrainingError(f"a sweep is already at work in {folder}{where}. `facedist status` shows it.") from None
