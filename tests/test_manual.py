"""The README and the manual against the product: their examples run, and their tables match the schemas."""

import json
import re
import shutil
import sys
import tomllib
from functools import reduce

import pytest
from manual import PAGES, README, ROOT, examples, prose, rows
from pydantic import BaseModel
from ruamel.yaml import YAML
from servers import s3
from support import ONE_THREAD, run

from facedist import __version__
from facedist.checkpoint.store import CheckpointRecord
from facedist.cli.main import facedist
from facedist.config import sweep
from facedist.config.cluster import Cluster
from facedist.config.loader import SETTINGS, check_config
from facedist.config.schema import Config
from facedist.inference.export_format import ExportRecord
from facedist.results import ExpressionResult, Result
from facedist.shards.manifest import Manifest
from facedist.shards.record import INDEX_ROW

each_page = pytest.mark.parametrize("page", [*PAGES, ROOT / "shards" / "README.md"], ids=lambda page: page.name)


def test_the_examples_run_as_printed_one_after_another(request, shards, tmp_path):
    """manual_walk.py says how, and lists the few that cannot. With -s, this prints what each one cost."""
    try:
        yunet, lacking = [request.getfixturevalue("yunet")], None
    except pytest.skip.Exception as reason:
        yunet, lacking = [], reason
    (folder := tmp_path / "reader").mkdir()
    shutil.copytree(shards, tmp_path / "bucket" / "ms1mv3")
    with s3(tmp_path / "bucket", tmp_path) as port:
        env = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "SLURM_TMPDIR": str(tmp_path), "TMPDIR": str(tmp_path)}
        env |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1", "FACEDIST_CLUSTER": None}
        run(sys.executable, ROOT / "tests" / "manual_walk.py", *yunet, cwd=folder, env=ONE_THREAD | env)

    done = json.loads((tmp_path / "done.json").read_text())
    for text, end in done.items():
        print(f"{end['seconds']:4.1f} s  {end['page']}: {text.splitlines()[0]}")
    excused = [text for text, end in done.items() if lacking and "YuNet's weights could not" in end["output"]]
    failed = [
        f"{end['page']}: {text}\n{end['output']}" for text, end in done.items() if end["status"] and text not in excused
    ]
    assert not failed, "\n".join(failed)
    assert done.keys() == {example.text for example in examples()}
    assert all((folder / name).is_file() for name in ("report.html", "my-model/model.onnx", "runs/rates/summary.csv"))
    if lacking:
        pytest.skip(f"all ran but the {len(excused)} that find faces: {lacking}")


def settings_of(section, prefix=""):
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from settings_of(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def smallest_recipe(overrides):
    settings = {"run_dir": "run", "data": {"shards": "shards"}, "model": {"backbone": "iresnet18"}, "epochs": 1}
    return check_config(settings, overrides, "the manual")


@pytest.mark.parametrize(
    ("pages", "schema", "load"),
    [
        (["training.md", "multitask.md"], Config, smallest_recipe),
        (["clusters.md"], Cluster, lambda _: Cluster()),
        (["sweeps.md"], sweep._File, lambda _: sweep._File()),
    ],
    ids=["recipe", "cluster", "sweep"],
)
def test_the_reference_has_each_setting_once_with_its_default(pages, schema, load):
    """A default is `VALUE`, or `VALUE` with `key=value`, or several such. Words stand only where there is none."""
    fields, listed = dict(settings_of(schema)), [row for page in pages for row in rows(page, "Key | Default")]
    assert sorted(key for key, _ in listed) == sorted(fields)
    for key, default in listed:
        stated = re.findall(r"(?:^|; )`([^`]*)`(?: with `([^`]*)`)?", default)
        for value, condition in stated:
            config = load([condition] * bool(condition))
            assert reduce(getattr, key.split("."), config) == YAML(typ="safe").load(value), key
        if not any(condition == "" for _, condition in stated) and key != "epochs" and not fields[key].is_required():
            assert reduce(getattr, key.split("."), load([])) in (None, {}, []), key


@pytest.mark.parametrize(
    ("tables", "record"),
    [
        (["`manifest.json`"], Manifest),
        (["`checkpoint.json`"], CheckpointRecord),
        (["`model.json`"], ExportRecord),
        (["every result", "a result on pairs"], Result),
        (["every result", "a result on expressions"], ExpressionResult),
    ],
)
def test_a_stored_record_has_the_fields_and_the_version_that_the_manual_gives(tables, record):
    listed = [name for table in tables for name, _ in rows("formats.md", f"Field of {table}")]
    assert sorted(["format_version", *listed]) == sorted(record.model_fields)
    version = record.model_fields["format_version"].default
    assert f"All are at version {version}." in prose(ROOT / "docs" / "formats.md")


def test_the_index_has_the_columns_that_the_manual_gives():
    assert [(name, kind.strip("`")) for name, kind in rows("formats.md", "Field of `index.npy`")] == INDEX_ROW.descr


@each_page
def test_commands_options_and_settings_in_the_prose_exist(page):
    sections = "|".join({key.partition(".")[0] for key in SETTINGS if "." in key})
    files = (".json", ".pt", ".onnx", ".safetensors", ".npy", ".py", ".md")
    for span in re.findall(r"`([^`]+)`", prose(page)):
        if command := re.match(r"facedist ([a-z]+)\b", span):
            known = {name for option in facedist.commands[command[1]].params for name in option.opts}
            assert set(re.findall(r" (--[\w-]+)", span)) <= known, span
        for key in re.findall(rf"(?<![\w./-])(?:{sections})\.(?:optimizer\.)?\w+", span):
            assert key in SETTINGS or key.endswith(files), span


def test_the_ways_to_install_name_this_version_and_its_extras():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    text = "".join(page.read_text() for page in PAGES)
    named = re.findall(r"pip install .*?\[(.*?)\]", text) + re.findall(r"extra\s`(\w+)`", text)
    assert set(",".join(named).split(",")) - {"dev"} == extras.keys() - {"dev"}
    assert set(re.findall(r"facedist-([\d.]+)-py3", text)) == {__version__}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    assert sorted(PAGES) == sorted([README, *(ROOT / "docs").glob("*.md")])
