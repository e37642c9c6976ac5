"""`facedist report`, and the curves that go to W&B."""

import base64
import csv
import json
import os
import re
import shutil
import sys
from xml.etree import ElementTree

import numpy as np
import psutil
import pytest
from made_up_runs import make_result, make_run
from PIL import Image
from support import FACEDIST, ROOT, contents, evaluated, metrics, need, run, wait_for, wandb_logs, wandb_records
from wandb_server import wandb_server

from facedist.cli.main import main
from facedist.config.loader import load_config
from facedist.report.entries import by_benchmark, read_entries
from facedist.report.figures import COLORS, Painter
from facedist.report.sections import make_sections
from facedist.report.style import style
from facedist.results import results_path, write_results
from facedist.training.wandb_feed import WandbFeed

HOSTILE = [
    "<script>document.title='ran'</script>",
    "\"><img src=x onerror=document.title='ran'>",
    "_$\\frac{1$ 模型 Žluťoučký",
    "=1+1;@SUM(1)",
    "../" + "long" * 300 + "a" + "long" * 300,
    "../" + "long" * 300 + "b" + "long" * 300,
    "nul\0 and\nline",
]


def report(*arguments):
    with pytest.raises(SystemExit) as ending:
        main(["report", *map(str, arguments)])
    return ending.value.code


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(*arguments):
    assert report(*arguments) == 0


def saved(path, *results):
    write_results(path, list(results))
    return path


def as_rows(data):
    return list(csv.DictReader(data.decode("utf-8-sig").splitlines()))


def parts_of(*inputs):
    """The rows of each table and the plots, by name, with nothing drawn."""
    entries = read_entries(inputs)
    groups = by_benchmark(entries)
    sections = make_sections(entries, groups, Painter(entries, list(groups.values())))
    parts = [part for section in sections for part in section.parts]
    tables = {part.table.name: as_rows(part.table.as_csv()) for part in parts if part.table}
    return tables, {plot.name: plot for part in parts for plot in part.plots}


def column(rows, title):
    return [row[title] for row in rows]


def numbers(rows, title):
    return pytest.approx(list(map(float, column(rows, title))))


def texts_in_figures(page):
    images = re.findall(r'<figure id="([^"]+)"><img [^>]*base64,([^"]+)"', page)
    return {name: list(ElementTree.fromstring(base64.b64decode(data)).itertext()) for name, data in images}


def test_a_real_run_and_its_result_are_one_model_with_the_logged_scores(unbroken, faces, tmp_path):
    result = run(*FACEDIST, "evaluate", unbroken, faces / "pairs.txt", "--json").stdout
    (tmp_path / "result.json").write_text(result, encoding="utf-16")  # as PowerShell's > saves it
    command = ["report", unbroken, "result.json", "--figures", "figures", "--format", "png", "--format", "pdf"]
    done = run(sys.executable, "-X", "importtime", *FACEDIST[1:], *command, env={"PYTHONPATH": str(ROOT)})
    assert done.stdout == "report.html\n"
    assert not re.search(r"\| +(torch|wandb)$", done.stderr, re.MULTILINE)

    files, logged, scores = contents(tmp_path / "figures"), metrics(unbroken, "eval/auc"), json.loads(result)
    (results,), (ranking,) = (
        [as_rows(data) for name, data in files.items() if name.endswith(f"-{kind}.csv")]
        for kind in ("results", "ranking")
    )
    assert (column(results, "Model"), column(results, "Step")) == ([unbroken.name], ["90"])
    assert numbers(results, "Accuracy (%)") == [100 * scores["accuracy"]]
    assert column(results, "TAR (%) at FAR 1e-3") == ["not measurable"]
    assert numbers(ranking, "F1 Best") == [max(row["eval/f1"] for row in logged[1:])]
    assert numbers(ranking, "AUC Mean") == [np.mean([row["eval/auc"] for row in logged[1:]])]
    assert numbers(ranking, "Parameters (M)") == [scores["parameters"] / 1e6]
    assert numbers(ranking, "GFLOPs") == [scores["gflops"]]
    figures = texts_in_figures((tmp_path / "report.html").read_text())
    assert len(figures) == 11
    assert {"loss", "lr-backbone", "lr-centers", "center-cosine"} < figures.keys()
    for name in figures:
        assert files[f"{name}.pdf"].startswith(b"%PDF")
        assert b"/Type3" not in files[f"{name}.pdf"]
        with Image.open(tmp_path / "figures" / f"{name}.png") as image:
            assert image.width >= 1379


def test_the_ranking_is_as_worked_out_by_hand(tmp_path):
    for name, scores in {"steady": [0.99, 0.8, 0.8], "peaked": [0.5, 0.9, 0.6]}.items():
        results = {step: [make_result(name, f1=f1, auc=f1, accuracy=f1)] for step, f1 in enumerate(scores)}
        make_run(tmp_path / name, [3.0, 2.0, 1.0], results)
    tables, _ = parts_of(tmp_path / "steady", tmp_path / "peaked")
    assert column(tables["lfw-results"], "Model") == ["steady", "peaked"]
    ranking = tables["lfw-ranking"]
    assert column(ranking, "Model") == ["peaked", "steady"]  # step 0 does not count
    assert (numbers(ranking, "F1 Best"), numbers(ranking, "AUC Mean")) == ([0.9, 0.8], [0.75, 0.8])
    assert numbers(ranking, "Time per epoch (s)") == [10, 10]  # nor does the slow first step
    assert numbers(ranking, "Peak memory (GiB)") == [1.5, 1.5]


def test_the_curves_are_those_of_the_result(tmp_path):
    result = make_result(gap=0.2)
    _, plots = parts_of(saved(tmp_path / "result.json", result))
    (axes,) = plots["lfw-roc"].draw().axes
    far, tar = axes.lines[0].get_data()
    assert (axes.get_xscale(), axes.get_xlim()) == ("log", pytest.approx((1 / 300, 1)))
    assert tar[far <= 0.1][-1] == pytest.approx(100 * result.tar_at_far["1e-1"])
    _, errors = plots["lfw-scores-model"].draw().axes
    far, frr, point = (line.get_xydata() for line in errors.lines[:3])
    assert point.tolist() == [[result.eer_threshold, 100 * result.eer]]
    assert (far[0, 1], far[-1, 1], frr[0, 1], frr[-1, 1]) == (100, 0, 0, 100)


def test_other_pairs_or_another_protocol_are_never_in_one_table(tmp_path):
    old, new = make_result("run"), make_result("run", 0.3, benchmark_digest="other pairs")
    folder = make_run(tmp_path / "run", [3.0, 2.0, 1.0], {1: [old], 2: [old], 3: [new]})
    unflipped = new.model_copy(update={"protocol": "ten folds"})
    tables, plots = parts_of(folder, saved(tmp_path / "other.json", make_result("other"), unflipped))
    found = [
        [(row["Model"], row.get("Step")) for row in tables[f"{name}-results"]] for name in ("lfw", "lfw-2", "lfw-3")
    ]
    assert found == [[("run", "2"), ("other", "")], [("run", "3")], [("run", "3")]]
    assert [len(plots[f"{name}-roc"].draw().axes[0].lines) for name in ("lfw", "lfw-2", "lfw-3")] == [2, 1, 1]
    assert column(tables["summary"], "Model") == ["run", "other"]


def test_a_list_is_known_by_its_pairs_and_not_by_its_name_or_place(faces, tmp_path):
    lines = (faces / "pairs.txt").read_text().splitlines()
    shutil.copytree(faces / "test", tmp_path / "test")
    digests = [evaluated(ROOT / "tests/fixtures/v1/run", faces / "pairs.txt").benchmark_digest]
    for last in lines[-1], lines[-2]:
        (tmp_path / "pairs.txt").write_text("\n".join([*lines[:-1], last]))
        digests.append(evaluated(ROOT / "tests/fixtures/v1/run", tmp_path / "pairs.txt").benchmark_digest)
    assert digests[0] == digests[1] != digests[2]


def test_unfinished_runs_are_reported_as_far_as_they_go(tmp_path, capsys):
    torn = make_run(tmp_path / "torn", [3.0, None, 1.0], {0: [make_result()], 2: [make_result(auc=0.7)]})
    results_path(torn, 0).unlink()
    write_results(results_path(torn, 4), [make_result(auc=0.9)])  # before a restart from an earlier step
    with (torn / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "epoch": 0.04, "loss": 1')
    (tmp_path / "starting" / "starts").mkdir(parents=True)
    inputs = [torn, make_run(tmp_path / "diverged", [None] * 3), tmp_path / "starting", ROOT / "tests/fixtures/v1/run"]
    write(*inputs)
    assert "torn: 1 of its evaluations are left out" in capsys.readouterr().err
    tables, _ = parts_of(*inputs)
    assert numbers(tables["lfw-results"], "AUC") == [0.7]
    assert numbers(tables["runs"][:3], "Steps Done") == [3, 3, 0]
    assert numbers(tables["runs"], "Steps Skipped") == [1, 3, 0, 0]
    write(tmp_path / "starting")
    assert "starting" in (tmp_path / "report.html").read_text()


def test_a_table_or_figure_of_ijb_names_its_switches(tmp_path):
    results = [make_result(benchmark="IJB-C", protocol=f"1:1 templates, N1D1F{flip}; TAR") for flip in (0, 1)]
    tables, plots = parts_of(saved(tmp_path / "ijb.json", *results))
    assert {"IJB-C-N1D1F0-results", "IJB-C-N1D1F1-results", "IJB-C-N1D1F1-roc"} <= {*tables, *plots}


def test_models_of_one_name_are_told_apart(tmp_path):
    runs = [make_run(tmp_path / name, [1.0]) for name in ("a/x/run", "b/x/run", "b/y/run", "b/y/own")]
    files = [saved(tmp_path / f"{gap}.json", make_result("/home/me/r50/checkpoints/best", gap)) for gap in (0.2, 0.3)]
    names = [entry.name for entry in read_entries([*runs, runs[0] / ".." / "run", *files])]
    assert names == ["a/x/run", "b/x/run", "y/run", "own", "r50/best (0.2.json)", "r50/best (0.3.json)"]


def test_a_model_in_the_home_folder_does_not_name_its_owner(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/alice")
    models = ["/home/alice/backbone.pt", "/scratch/alice/mine/", "/home/alice/r50/model.pt", "hf-hub:owner/repo"]
    entries = read_entries([saved(tmp_path / "all.json", *map(make_result, models))])
    assert [entry.name for entry in entries] == ["backbone.pt", "mine", "r50/model.pt", "hf-hub:owner/repo"]


def test_a_long_run_is_thinned_but_keeps_its_spike(tmp_path):
    losses = [5.0] * 30_000
    losses[12_345], losses[23_456] = 40.0, 0.5
    _, plots = parts_of(make_run(tmp_path / "run", losses))
    (axes,) = plots["loss"].draw().axes
    (band,) = axes.collections[0].get_paths()
    assert len(band.vertices) + len(axes.lines[0].get_xdata()) < 1000
    assert band.vertices[band.vertices[:, 1].argmax()] == pytest.approx([12_345, 40], rel=0.01)
    assert band.vertices[:, 1].min() == 0.5


def test_in_a_sweep_the_best_runs_keep_one_colour_each(tmp_path):
    runs = [
        make_run(tmp_path / f"run{n}", [2.0, 1.0], {2: [make_result(f"run{n}", accuracy=n / 30)]}) for n in range(30)
    ]
    tables, plots = parts_of(*runs)
    best = [f"run{n}" for n in range(29, 21, -1)]
    assert len(tables["lfw-ranking"]) == 30
    assert [name.removeprefix("lfw-scores-") for name in plots if "scores" in name] == best
    for name in ("lfw-roc", "lfw-auc", "loss"):
        with style("", for_files=False):
            (legend,) = plots[name].draw().legends
        assert [text.get_text() for text in legend.get_texts()] == [*best, "22 others"]
        assert [line.get_color() for line in legend.get_lines()[:8]] == list(COLORS)


def test_a_result_is_the_same_however_it_was_saved(tmp_path):
    results = [make_result("Šárka"), make_result("other", 0.2)]
    expected, _ = parts_of(saved(tmp_path / "clean.json", *results))
    text = "".join(result.model_dump_json(indent=2) + "\n" for result in results)
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "saved.json").write_text(text, encoding=encoding, newline="\r\n")
        assert parts_of(tmp_path / "saved.json")[0] == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "absent: No such file"),
        (["mine"], "mine is not a run folder"),
        (["uneven.json"], "uneven.json is damaged: curves"),
        (["empty.json"], "empty.json is empty"),
        (["run/metrics.jsonl"], "run/metrics.jsonl"),
        (["edited"], "edited/metrics.jsonl, line 2"),
        (["result.json", "--out", "result.json"], "result.json exists and is not a report"),
        (["run", "--out", "run/metrics.jsonl"], "exists and is not a report"),
        (["run", "--out", "mine"], "exists and is not a report"),
        (["run", "--figures", "mine"], "mine/loss.png is not from a report"),
        (["run", "--figures", "result.json"], "result.json"),
        (["run", "--format", "pdf"], "no effect without --figures"),
    ],
)
def test_a_mistake_gets_a_message_and_changes_no_file(tmp_path, capsys, arguments, message):
    make_run(tmp_path / "run", [1.0])
    make_run(tmp_path / "edited", [1.0]).joinpath("metrics.jsonl").write_text('\n{"step": 1, "loss": "high"}\n')
    uneven = json.loads(saved(tmp_path / "result.json", make_result()).read_text())
    uneven["curves"]["far"].pop()
    (tmp_path / "uneven.json").write_text(json.dumps(uneven))
    (tmp_path / "empty.json").touch()
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "loss.png").write_text("mine")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    assert report(*arguments) != 0
    assert message in capsys.readouterr().err
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_the_same_command_replaces_its_own_files_with_the_same_bytes(tmp_path):
    command = [saved(tmp_path / "result.json", make_result()), "--figures", ".", "--format", "pdf"]
    write(*command)
    first = contents(tmp_path)
    (tmp_path / "lfw-roc.pdf").write_text("stale")
    write(*command)
    assert contents(tmp_path) == first


def test_attributes_and_captions_have_their_curves(tmp_path):
    rows = [
        {"step": step, "loss": 3, "loss_margin": 2, "loss_text": 1, "accuracy/<hat>": share, "accuracy/unseen": None}
        for step, share in ((1, 0.5), (2, None), (3, 0.75))
    ]
    (make_run(tmp_path / "tasks", []) / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    entries = read_entries([tmp_path / "tasks", make_run(tmp_path / "plain", [3, 2])])
    *_, section = make_sections(entries, {}, Painter(entries, []))
    drawn = [plot.draw().axes[0] for plot in section.parts[0].plots]
    assert {axes.get_title(): [line.get_xydata().tolist() for line in axes.lines] for axes in drawn} == {
        "Margin loss": [[[1, 2], [2, 2], [3, 2]]],
        "Contrastive loss": [[[1, 1], [2, 1], [3, 1]]],
        "Accuracy of <hat>": [[[1, 50], [3, 75]]],
    }


@pytest.mark.filterwarnings("error::UserWarning")
def test_names_stay_text_and_the_page_works_alone_in_a_browser(tmp_path):
    from playwright.sync_api import sync_playwright

    need(chromium := shutil.which("chromium"), "chromium is not on PATH")
    results = [make_result(name, 0.5 - n / 50, benchmark="../$x$<i>") for n, name in enumerate(HOSTILE)]
    write(saved(tmp_path / "results.json", *results), "--figures", "out/figures", "--out", "out/report.html")

    assert {path.name for path in (tmp_path / "out").iterdir()} == {"figures", "report.html"}
    assert len(list((tmp_path / "out" / "figures").glob("x-i-scores-*.png"))) == len(HOSTILE)
    assert "'=1+1;'@SUM(1)" in column(as_rows((tmp_path / "out/figures/x-i-results.csv").read_bytes()), "Model")
    # Without its policy, which would hide a name that had become markup.
    html = re.sub("<meta http-equiv.*", "", (tmp_path / "out" / "report.html").read_text())
    labels = texts_in_figures(html)["x-i-roc"]
    assert {*HOSTILE[:4], "ROC on ../$x$<i>"} < set(labels)
    assert len({label for label in labels if "long" in label and len(label) < 100}) == 2

    (tmp_path / "alone.html").write_text(html)
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--no-first-run", *quiet])
        page, requests = browser.new_page(viewport={"width": 390, "height": 800}, offline=True), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address := (tmp_path / "alone.html").as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [address]
        assert page.title() == "7 models: facedist report"
        assert page.locator("script, i").count() == 0
        assert set(HOSTILE[:6]) < set(page.locator("tbody th").all_text_contents())
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 400)") == [True] * 8
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        browser.close()


@pytest.fixture
def feed_of(tmp_path):
    """Makes feeds to the real client, whose only server is the stand-in."""
    import wandb

    def make(mode, earlier=()):
        config = load_config("tiny", ["data.shards=faces", f"run_dir={tmp_path}", f"wandb.mode={mode}"])
        return WandbFeed(config, list(earlier), len(earlier))

    with wandb_server() as (env, runs), pytest.MonkeyPatch.context() as patch:
        for name, value in (env | {"WANDB_MODE": "offline", "WANDB_CACHE_DIR": os.fspath(tmp_path)}).items():
            patch.setenv(name, value)
        yield make, runs
        wandb.teardown()


def test_wandb_gets_the_curves_as_numbers_even_if_its_client_dies(feed_of, tmp_path):
    others, result = psutil.Process().children(), make_result("secret-model", benchmark="../my lfw")
    feed = feed_of[0]("offline")
    feed.log({"step": 1, "eval/auc": result.auc}, [result])
    wait_for(lambda: list(tmp_path.rglob("errors_*.table.json")))
    (service,) = [child for child in psutil.Process().children() if child not in others]
    service.kill()
    feed.log({"step": 2, "loss": 1.0})
    feed.finish("finished")

    log = wandb_logs(tmp_path)[-1]
    records = list(wandb_records(log))
    rows = [{(item.key, *item.nested_key): item.value_json for item in record.history.item} for record in records]
    first, _ = ({"/".join(filter(None, key)): json.loads(text) for key, text in row.items()} for row in rows if row)
    assert first["curves/-my-lfw/genuine/values"] == result.curves.genuine
    assert first["curves/-my-lfw/impostor/values"] == result.curves.impostor
    roc, errors = (
        json.loads((log.parent / "files" / first[f"curves/-my-lfw/{kind}_table/path"]).read_text())["data"]
        for kind in ("roc", "errors")
    )
    assert max(tar for far, tar in roc if far <= -1) == pytest.approx(result.tar_at_far["1e-1"])
    assert [rate for _, rate, kind in errors if kind == "FRR"] == result.curves.frr
    assert b"wandb/line/v0" in log.read_bytes()
    assert b"secret-model" not in log.read_bytes()
    assert not [record for record in records if record.HasField("artifact")]


def test_a_wandb_server_gets_the_curves_of_an_earlier_start(feed_of, tmp_path):
    make, runs = feed_of
    write_results(results_path(tmp_path, 2), [make_result()])
    feed = make("online", [{"step": 1, "eval/auc": 0.5}, {"step": 2, "loss": 1.0}, {"step": 2, "eval/auc": 0.6}])
    feed.log({"step": 3, "loss": 1.0})
    feed.finish("finished")
    (lines,) = runs.values()
    assert ["curves/lfw/roc_table" in json.loads(line) for line in lines] == [False, False, True, False]
