"""`facedist report`."""

from pathlib import Path

import click

from facedist.cli.options import PATH


@click.command()
@click.argument("inputs", metavar="RUN_OR_RESULT...", nargs=-1, required=True, type=PATH)
@click.option("--out", type=PATH, default="report.html", help="The page to write.")
@click.option("--figures", type=PATH, help="A folder for each figure, and each table as CSV.")
@click.option(
    "--format",
    "kinds",
    type=click.Choice(["png", "pdf"], case_sensitive=False),
    multiple=True,
    help="Of the files in --figures. Give it twice for both.  [default: png]",
)
def report(inputs: tuple[Path, ...], out: Path, figures: Path | None, kinds: tuple[str, ...]) -> None:
    """Compare runs and results on one self-contained HTML page.

    A RUN is a run folder, finished or not. A RESULT is a file that holds what `facedist evaluate --json` prints, once
    or several times. A sweep's folder, given alone, gets a page of its points and axes.
    """
    if kinds and not figures:
        raise click.UsageError("--format has no effect without --figures; name a folder for the figures too.")
    from facedist.report.page import write_report

    write_report(inputs, out, figures, (kinds or ["png"]) if figures else [])
    click.echo(out)
