"""`facedist models`."""

import json

import click


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print a list of objects, which also have backbone_parameters.")
def models(as_json: bool) -> None:
    """List the backbones that model.backbone can name.

    Parameters include the neck, at 512 values. GFLOPs are for one image, and a multiply-add is two. Any model of timm
    or open_clip also works, as timm:NAME or open_clip:NAME.
    """
    from facedist.backbones.costs import COSTS
    from facedist.backbones.presets import PRESETS

    rows = [{"name": name, **COSTS[name]._asdict(), "input_size": PRESETS[name].input_size} for name in PRESETS]
    if as_json:
        click.echo(json.dumps(rows))
        return
    click.echo(f"{'Name':<16}{'Parameters':>12}{'GFLOPs':>9}{'Input size':>12}")
    for row in rows:
        click.echo("{name:<16}{parameters:>12,}{gflops:>9.2f}{input_size:>12}".format(**row))
