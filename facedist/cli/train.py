"""`facedist train` and `facedist bench`."""

import sys

import click

from facedist.cli.options import local_rank_option, nproc_option

_recipe = click.argument("recipe")
_overrides = click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")


@click.command()
@_recipe
@_overrides
@nproc_option
@local_rank_option
def train(recipe: str, overrides: tuple[str, ...], nproc: int | None) -> None:
    """Train a model, or continue the run in run_dir.

    RECIPE is a YAML file or a built-in recipe, such as tiny, lfw-dev or clip-b16-ms1mv3. Each KEY=VALUE overrides one
    of its settings:

    \b
        facedist train lfw-dev data.shards=data/faces run_dir=runs/first
    """
    from facedist.cluster.task import adopt_slurm_task
    from facedist.training.launch import launch

    adopt_slurm_task(as_rank=not nproc)
    sys.exit(launch(recipe, overrides, nproc))


@click.command()
@_recipe
@_overrides
@nproc_option
@local_rank_option
@click.option("--seconds", type=click.IntRange(0, 3600), default=20, help="How long to time steps, after the warm-up.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def bench(recipe: str, overrides: tuple[str, ...], nproc: int | None, seconds: int, as_json: bool) -> None:
    """Time a recipe, and say what limits it.

    It takes the arguments of `facedist train` and real steps on your shards, with fresh weights. No run is written or
    changed. The limit is one of data, backbone, head and communication.

    \b
        facedist bench clip-b16-ms1mv3 data.shards=data/ms1mv3 --nproc 8
    """
    from facedist.cluster.task import adopt_slurm_task
    from facedist.training.launch import launch_bench

    adopt_slurm_task(as_rank=not nproc)
    sys.exit(launch_bench(recipe, overrides, nproc, seconds, as_json))
