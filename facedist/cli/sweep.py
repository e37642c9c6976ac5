"""`facedist sweep`."""

import json
import sys
from pathlib import Path

import click

from facedist.cli.cluster import cluster_option
from facedist.cli.options import nproc_option
from facedist.errors import ExitStatus, Stopped, exit_status


@click.command()
@click.argument("name", metavar="SWEEP")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@nproc_option
@click.option("--jobs", type=click.IntRange(1), help="Runs at once.  [default: 1; on Slurm, as many as it allows]")
@cluster_option
@click.option("--local", is_flag=True, help="Run on this machine, even if a cluster file is named.")
@click.option("--dry-run", is_flag=True, help="Check everything, and print the runs to do or the batch script.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with each point's mean curves.")
def sweep(
    name: str,
    overrides: tuple[str, ...],
    nproc: int | None,
    jobs: int | None,
    cluster_file: Path | None,
    local: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Train a grid of settings with several seeds, and summarise it.

    SWEEP is a YAML file or a built-in sweep. Each KEY=VALUE applies to every run; sweep_dir, seeds, variants and
    grid.KEY change the sweep itself. With a cluster file or a `cluster.` key, the runs are one Slurm job array. The
    same command again does only what is left. `facedist status SWEEP_DIR` summarises without running anything.

    \b
        facedist sweep rates.yaml data.shards=data/faces evaluation.pairs=pairs.txt seeds=3
    """
    from facedist.cluster.sweep import rehearse, sweep_locally, sweep_on_slurm, write_summary
    from facedist.cluster.sweep_status import SweepStatus
    from facedist.config.cluster import load_cluster, split_overrides
    from facedist.config.sweep import load_sweep
    from facedist.terminal import say

    for_cluster, for_sweep = split_overrides(overrides)
    cluster = load_cluster(cluster_file, for_cluster) if (cluster_file or for_cluster) and not local else None
    if cluster and nproc:
        raise click.UsageError("--nproc is for this machine. Add --local, or set cluster.gpus_per_node instead.")
    if dry_run and as_json:
        raise click.UsageError("--dry-run has no summary to print as JSON; use `facedist status SWEEP_DIR --json`.")
    loaded = load_sweep(name, for_sweep)
    if dry_run:
        click.echo(rehearse(loaded, cluster, nproc or 1, jobs), nl=False)
        return
    status = ExitStatus.FINISHED
    try:
        if cluster:
            sweep_on_slurm(loaded, cluster, jobs)
        else:
            status = sweep_locally(loaded, nproc or 1, jobs or 1)
    except Stopped as stopped:
        say(str(stopped))
        sys.exit(exit_status(stopped))
    found = SweepStatus(loaded.folder)
    click.echo(json.dumps(found.as_json()) if as_json else found)
    write_summary(found.summary)
    sys.exit(status)
