"""`facedist sweep`: its file, its runs on this machine, and its summary. test_slurm.py has the job array."""

import csv
import json
import os
import re
import shutil
import signal
import statistics
import sys
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner
from support import FACEDIST, ONE_THREAD, ROOT, Job, metrics, run, wandb_logs, wandb_records

from facedist.cli.main import facedist
from facedist.cluster import sweep_local
from facedist.config.loader import load_config, save_config
from facedist.config.sweep import load_sweep
from facedist.config.sweep_record import read_stamp
from facedist.errors import ConfigError, DataError, ExitStatus, TrainingError
from facedist.packing.pack import pack
from facedist.training.history import as_line
from facedist.training.lease import Lease, last_start

RATES = """\
recipe: tiny
seeds: 2
set: {max_steps: 4, global_batch_size: 10, model: {input_size: 32}}
grid:
  optimizer.lr: [1e-3, 2e-3]
  head: {margin: [arcface, cosface]}
"""


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FACEDIST_CLUSTER", raising=False)


def load(text, *overrides):
    Path("rates.yaml").write_text(text)
    return load_sweep("rates.yaml", ["data.shards=faces", *overrides])


def command(*arguments):
    return CliRunner().invoke(facedist, list(map(str, arguments)), catch_exceptions=False)


def test_margins_can_be_compared_on_a_recipe_that_tunes_one():
    points = load(RATES, "recipe=lfw-dev").points[:2]
    assert [point.config.head.cosine_margin for point in points] == [None, 0.3]
    with pytest.raises(ConfigError, match="cosine_margin has no effect"):
        load("recipe: lfw-dev\nvariants: {a: {head.cosine_margin: 0.1, head.margin: arcface}}")
    with pytest.raises(ConfigError, match=r"optimizer\.beta2 has no effect with optimizer\.name sgd"):
        load("recipe: tiny\ngrid: {optimizer.beta2: [0.9, 0.99]}", "optimizer.name=sgd")
    with pytest.raises(ConfigError, match="cosine_margin has no effect"):
        load("recipe: tiny\nvariants: {a: {head.cosine_margin: 0.1}}", "head.margin=arcface")


def test_points_are_the_product_of_the_axes_over_the_recipe():
    sweep = load(RATES, "log_every=1")
    assert (sweep.folder, sweep.seeds) == (Path.cwd() / "runs/rates", [0, 1])
    assert [point.name for point in sweep.points] == [
        f"optimizer.lr={lr},head.margin={margin}" for lr in (0.001, 0.002) for margin in ("arcface", "cosface")
    ]
    same = "max_steps=4 global_batch_size=10 model.input_size=32 optimizer.lr=2e-3 head.margin=arcface log_every=1"
    own = ["seed=1", "run_dir=runs/rates/optimizer.lr=0.002,head.margin=arcface,seed=1", "wandb.group=rates"]
    assert sweep.points[2].run(1) == load_config("tiny", ["data.shards=faces", *same.split(), *own])


def test_a_variant_outranks_set_and_may_have_its_own_recipe(tmp_path):
    (folder := tmp_path / "mine").mkdir()
    (folder / "wide.yaml").write_text("base: tiny\nmodel: {embedding_size: 64}\nhead: {scale: 8}")
    (folder / "s.yaml").write_text(
        "recipe: tiny\nset: {max_steps: 4}\nvariants:\n  plain:\n  112: {max_steps: 9}\n"
        "  wide: {recipe: wide.yaml, head.scale: null}"
    )
    configs = {point.name: point.config for point in load_sweep("mine/s.yaml", ["data.shards=faces"]).points}
    found = {name: (own.max_steps, own.model.embedding_size, own.head.scale) for name, own in configs.items()}
    assert found == {"plain": (4, 128, 24), "112": (9, 128, 24), "wide": (4, 64, 64)}
    assert [point.name for point in load_sweep("mine/s.yaml", ["data.shards=x", "variants=[wide]"]).points] == ["wide"]


def test_the_command_line_reshapes_the_sweep():
    sweep = load(RATES, "grid.optimizer.lr=[0.5]", "grid.max_steps=[1, 2]", "seeds=[7]", "sweep_dir=007")
    assert (sweep.folder.name, sweep.seeds) == ("007", [7])
    assert [(point.config.optimizer.lr, point.config.max_steps) for point in sweep.points] == [(0.5, 1), (0.5, 2)] * 2


def test_names_are_safe_short_and_distinct():
    texts = ["../up", "..", "-rf", "a b", "a/b", "$(id)", "模型", "x" * 400, "x" * 401]
    variants = {text: {"max_steps": number} for number, text in enumerate(texts, 1)}
    grid = {key: ["y" * 99] for key in ("wandb.project", "wandb.entity", "model.backbone", "model.args.a/b")}
    sweep = load(json.dumps({"recipe": "tiny", "variants": variants, "grid": grid}, ensure_ascii=False))
    names = {point.run(0).run_dir.name for point in sweep.points}
    assert len(names) == len(texts)
    assert all(re.fullmatch(r"\w[\w.,=+-]{,220}", name, re.ASCII) for name in names)


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        (RATES, "optimizer.lr=1", r"optimizer.lr is on an axis.*'grid.optimizer.lr=\[...\]'"),
        (RATES, "head={scale: 2}", "head.margin is on an axis"),
        (RATES, "seed=1", "Set seeds instead"),
        (RATES, "run_dir=x", "Set sweep_dir instead"),
        (RATES, "seeds=[1, 1]", "only once"),
        (RATES, "seeds=10000000000", "a count from 1 to 1,000"),
        (RATES, "seeds=251", "1,004 runs, and the limit is 1,000"),
        (RATES, "grid.optimizer.lr=[1e-3, 0.001]", "have the same settings"),
        (RATES, "grid.optimizer.lr=[1, -1]", "optimizer.lr -1, head.margin 'arcface': optimizer.lr is -1"),
        (RATES, "grid.epochs=3", "should be a list"),
        (RATES, "grid.optimiser.lr=[1]", "Did you mean optimizer"),
        (RATES, "head.cosine_margin=0.3", "'arcface': head: cosine_margin has no effect"),
        (RATES, "variants=[a]", "has no variant a"),
        (RATES + "  max_steps: [1]", "epochs=1", "max_steps is both in set and on the axis"),
        (RATES + "  head.margin: [cosface]", "epochs=1", "head.margin is written twice"),
        (RATES + "variants: {a: {optimizer.lr: 1}}", "epochs=1", "both in variant a and on the axis"),
        (RATES + "variants: {a: {epochs: 2}}", "epochs=1", "variant a sets epochs"),
        (RATES + "variants: {a: {epochs: 2}, A: {}}", "log_every=1", "differ only in case"),
        (RATES + "gird: {}", "epochs=1", "Did you mean grid"),
        (RATES + "epochs: 2", "log_every=1", "goes under `set`"),
        ("seeds: 2", "epochs=1", "needs a recipe"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_wrong_sweep_is_named(text, override, message):
    with pytest.raises(ConfigError, match=message):
        load(text, override)


def test_tasks_on_an_axis_replace_the_recipes_and_any_value_can_be_recorded(sweep, maad_shards):
    text = (
        "recipe: thesis-multitask-text\nset: {attributes.combine: {}}\n"
        "variants: {a: {attributes.tasks: {male: 1}}, b: {attributes: {tasks: {male: 2}}}}\n"
        "grid: {text.phrases.male: [{true: a man}], head: [{optimizer.lr: 1}]}"
    )
    assert [point.config.attributes.tasks for point in load(text).points] == [{"male": 1}, {"male": 2}]
    assert len(sweep(f"data.shards={maad_shards}", "--dry-run", text=text).stdout.splitlines()) == 2


def made_up_auc(config, step):
    return 0.9 if step == 0 else 100 * config.optimizer.lr + config.seed / 50 + 0.3 * (step == 2)


@pytest.fixture
def sweep(shards, monkeypatch):
    """The command, with runs that write chosen figures in place of training. `sweep.started` lists them."""

    def finish(configs, nproc, jobs):
        for config in configs:
            sweep.started.append(config.run_dir.name)
            lease, rows = Lease(config.run_dir), [{"step": 0, "eval/auc": made_up_auc(config, 0)}]
            for step in range(1, config.max_steps + 1):
                speed = 10 / step / (1 + config.seed)
                rows.append({"step": step, "epoch": step / 20, "loss": 10 - step, "images_per_second": speed})
                rows += [{"step": step, "eval/auc": made_up_auc(config, step)}] * (step % 2 == 0)
            (config.run_dir / "metrics.jsonl").write_text("".join(map(as_line, rows)))
            save_config(config, config.run_dir / "config.yaml")
            lease.update(step=config.max_steps)
            lease.end("", ExitStatus.REFUSED if config.run_dir.name in sweep.diverging else ExitStatus.FINISHED)
        return []

    def sweep(*arguments, text=RATES, page=False):
        sweep.started = []
        Path("rates.yaml").write_text(text)
        with monkeypatch.context() as patch:
            patch.setattr("facedist.cluster.sweep.run_locally", finish)
            if not page:
                patch.setattr("facedist.report.page.write_sweep_report", lambda *_: None)
            return command("sweep", "rates.yaml", f"data.shards={shards}", *arguments)

    sweep.diverging = []
    return sweep


def test_every_point_is_checked_before_anything_is_written(sweep):
    with pytest.raises(ConfigError, match=r"global_batch_size=3: .*2 ranks cannot share"):
        sweep("grid.global_batch_size=[4, 3]", "--nproc", 2)
    with pytest.raises(DataError, match="absent does not exist"):
        sweep("data.shards=absent")
    with pytest.raises(ConfigError, match=r"model.backbone=swin-t: .*Did you mean swin_t\?"):
        sweep("grid.model.backbone=[swin_t, swin-t]")
    with pytest.raises(ConfigError, match=r"dat_t cannot take model\.input_size 56"):
        command("submit", "tiny", "data.shards=x", "model.backbone=dat_t", "--dry-run")
    assert len(sweep("--dry-run").stdout.splitlines()) == 8
    script = sweep("--dry-run", "cluster.nodes=2", "--jobs", 3).stdout
    assert "#SBATCH --array=0-7%3\n" in script
    run("bash", "-n", "-c", script)
    assert not Path("runs").exists()


@pytest.mark.parametrize("name", ["summary.csv", "config.yaml", "optimizer.lr=0.001,head.margin=arcface,seed=0/notes"])
def test_files_of_the_users_own_are_left_alone(sweep, name):
    (path := Path("runs/rates", name)).parent.mkdir(parents=True)
    path.write_text("mine")
    with pytest.raises(ConfigError, match=r"is not a sweep|no sweep made it"):
        sweep()
    assert path.read_text() == "mine"


def test_seeds_come_last_and_a_grown_sweep_reuses_its_runs(sweep, shards):
    sweep()
    assert [name[-1] for name in sweep.started] == list("00001111")
    sweep("checkpoint.keep=1", "data.workers=2", f"data.shards={shutil.copytree(shards, 'moved')}")
    assert sweep.started == []
    sweep("seeds=3", "grid.optimizer.lr=[1e-3, 2e-3, 3e-3]")
    assert len(sweep.started) == 3 * 3 * 2 - 8
    summary = json.loads(sweep("grid.head.scale=[24, 32]", "--json").stdout)  # the recipe has 24
    assert [name.count("head.scale=32") for name in sweep.started] == [1] * 8
    assert [point["finished_seeds"] for point in summary["points"]] == [[0, 1]] * 8


def test_a_variant_that_differs_only_in_speed_gets_its_own_runs_but_a_renamed_one_does_not(sweep):
    text = "recipe: tiny\nset: {max_steps: 2}\nseeds: 1\nvariants: {a: {data.workers: 1}, b: {data.workers: 2}}"
    sweep("variants=a", text=text)
    sweep("variants=b", text=text)
    assert len(sweep.started) == 1
    sweep("variants=c", text=text.replace("{a:", "{c:"))
    assert sweep.started == []


def test_a_run_with_other_settings_or_data_is_never_counted(sweep, faces, tmp_path):
    sweep()
    with pytest.raises(ConfigError, match=r"seed=0: optimizer.weight_decay: 0.\d+ -> 0.7(?s:.*)and 3 more"):
        sweep("optimizer.weight_decay=0.7")
    pack(faces / "test", tmp_path / "others")
    with pytest.raises(ConfigError, match="the training images: "):
        sweep("data.shards=others")
    by_hand = next(Path("runs/rates").glob("*/config.yaml"))
    save_config(load_config(str(by_hand), ["optimizer.lr=0.5"]), by_hand)
    with pytest.raises(ConfigError, match=r"-> 0\.5 outside the sweep"):
        sweep()
    status = command("status", "runs/rates").stdout
    assert f"{by_hand.parent.name} is left out" in status
    assert status.count("1/2") == 1


def test_what_is_running_is_not_started_again(sweep):
    sweep("seeds=1")
    busy = Lease(next(Path("runs/rates").glob("*seed=0")))
    assert "1 starting" in (result := sweep()).stdout
    assert result.exit_code == ExitStatus.STOPPED
    assert len(sweep.started) == 4
    busy.end("", ExitStatus.STOPPED)
    other = Lease(Path("runs/rates"))
    with pytest.raises(TrainingError, match=f"already at work in .*process {os.getpid()}"):
        sweep()
    other.end("", ExitStatus.FINISHED)
    sweep()
    assert len(sweep.started) == 1


def test_the_summary_has_each_points_mean_and_spread(sweep):
    summary = json.loads(sweep("--json").stdout)
    assert summary == json.loads(command("status", "runs/rates", "--json").stdout)
    point, spread = summary["points"][2], statistics.stdev([0, 0.02])
    assert point["values"] == {"optimizer.lr": 0.002, "head.margin": "arcface"}
    assert point["final_auc"] == pytest.approx({"mean": 0.21, "spread": spread})
    assert point["best_auc"]["mean"] == pytest.approx(0.51)  # and not that of step 0
    assert point["seconds"] == pytest.approx({"mean": 15, "spread": statistics.stdev([10, 20])})
    curve = {"step": [0, 2, 4], "epoch": [0, 0.1, 0.2], "seconds": [0, 4.5, 15], "mean": [0.9, 0.51, 0.21]}
    assert point["curves"]["auc"] == {k: pytest.approx(v) for k, v in (curve | {"spread": [0, spread, spread]}).items()}
    best = command("status", "runs/rates").stdout.splitlines()[1]
    assert best.split()[:6] == ["0.002", "arcface", "2/2", "0.2100", "+-", "0.0141"]


def test_a_point_cannot_win_by_losing_its_worst_run(sweep):
    sweep.diverging = ["optimizer.lr=0.002,head.margin=arcface,seed=0"]
    lines = sweep(page=True).stdout.splitlines()
    assert lines[4].split()[:5] == ["0.002", "arcface", "1/2", "1", "0.2200"]  # the highest mean
    page = Path("runs/rates/report.html").read_text()
    assert all("head.margin=arcface: 1 of 2 runs failed" in text for text in (lines[-1], page))
    assert "<b>0.2100</b>" in page
    assert "<b>0.2200</b>" not in page
    rows = list(csv.DictReader(Path("runs/rates/summary.csv").read_text("utf-8-sig").splitlines()))
    assert [row["Runs Failed"] for row in rows] == list("0001")


def test_a_moved_sweep_of_another_version_stays_readable(sweep):
    before = sweep().stdout
    folder = Path("runs/rates").rename("moved")

    def rewrite(change):
        for stamp in folder.glob("*/point.json"):
            change((record := json.loads(stamp.read_text()))["config"])
            stamp.write_text(json.dumps(record))
            stamp.with_name("config.yaml").write_text(json.dumps(record["config"]))

    rewrite(lambda config: config["optimizer"].pop("layer_decay"))  # which came later
    assert (sweep("sweep_dir=moved").stdout, sweep.started) == (before, [])
    rewrite(lambda config: config["optimizer"].update(since_removed=1))
    assert command("status", folder).stdout == before
    with pytest.raises(ConfigError, match="since_removed: 1 -> null"):
        sweep("sweep_dir=moved")


def test_the_page_groups_by_each_axis_and_names_stay_text(sweep):
    text = (
        "recipe: tiny\nvariants: {'=1+1': {max_steps: 2}, <script>$x$: {max_steps: 4}}\ngrid: {optimizer.lr: [0, 1e-3]}"
    )
    sweep(text=text, page=True)
    page = Path("runs/rates/report.html").read_text()
    assert re.findall(r'<figure id="(.*)-auc-seconds"', page) == ["points", "by-variant", "by-optimizer-lr"]
    assert "<script" not in page
    assert "&lt;script&gt;$x$" in page
    rows = list(csv.DictReader(Path("runs/rates/summary.csv").read_text("utf-8-sig").splitlines()))
    assert {row["variant"] for row in rows} == {"'=1+1", "<script>$x$"}
    assert [float(row["Final AUC Mean"]) for row in rows] == pytest.approx([0.4, 0.3, 0.1, 0])
    command("report", "runs/rates")
    assert Path("report.html").read_text() == page


@pytest.mark.parametrize(
    ("jobs", "nproc", "shares"), [(2, 2, ["4,5", "6,7"]), (3, 1, ["4", "5", "6"]), (3, 2, ["4,5", "6,7", "4,5"])]
)
def test_runs_share_the_gpus_and_the_cores(monkeypatch, jobs, nproc, shares):
    monkeypatch.setattr(sweep_local, "_gpus", lambda: list("4567"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12))
    cores = str(12 // jobs // nproc)
    expected = [{"CUDA_VISIBLE_DEVICES": share, "FACEDIST_CORES": cores} for share in shares]
    assert sweep_local.share_hardware(jobs, nproc) == expected


@pytest.mark.gpu
def test_each_run_is_given_a_gpu():
    assert all(share["CUDA_VISIBLE_DEVICES"] for share in sweep_local.share_hardware(2, 1))


def test_a_real_sweep_stops_continues_and_outlives_a_failed_run(shards, tmp_path):
    Path("real.yaml").write_text(
        "recipe: tiny\nset: {max_steps: 40, global_batch_size: 12, model.input_size: 32, wandb.mode: offline}\n"
        "variants: {sound: , broken: {model.backbone: 'timm:absent'}}\ngrid: {optimizer.lr: [1e-3]}"
    )
    arguments = ["real.yaml", f"data.shards={shards}", "--json"]
    sound, broken = (tmp_path / f"runs/real/{name},optimizer.lr=0.001,seed=0" for name in ("sound", "broken"))
    env = ONE_THREAD | {"WANDB_RUN_ID": "shared"}
    as_in_a_terminal = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), "env": env}
    with Job(tmp_path / "log", sys.executable, ROOT / "launch/sweep.py", *arguments, **as_in_a_terminal) as job:
        job.until(lambda: (start := last_start(sound)[1]) and start.state == "training")
        (rank := psutil.Process(last_start(sound)[1].pid)).suspend()
        os.killpg(job.pid, signal.SIGINT)
        rank.resume()
        assert job.finish() == ExitStatus.INTERRUPTED
    saved = re.search(r"Stopped by Ctrl-C at step (\d+), which is saved", job.output)[1]
    assert last_start(broken)[0] == 0

    result = run(*FACEDIST, "sweep", *arguments, "--jobs", 2, env=env, check=False)
    assert result.returncode == ExitStatus.REFUSED
    assert f"{broken.name} failed" in result.stderr
    assert f"Resuming from step {saved}" in (sound / "train.log").read_text()
    done, failed = json.loads(result.stdout)["points"]
    assert (done["final_loss"]["mean"], done["final_auc"]["mean"]) == (metrics(sound)[-1]["loss"], None)
    assert (failed["finished_seeds"], failed["runs"][0]["state"]) == ([], "failed")
    assert "absent" in failed["runs"][0]["message"]
    assert 'id="points-loss-seconds"' in Path("runs/real/report.html").read_text()

    started = next(record.run for record in wandb_records(wandb_logs(sound)[-1]) if record.HasField("run"))
    config = {item.key: json.loads(item.value_json) for item in started.config.update}
    assert (started.run_group, started.display_name) == ("real", sound.name)
    assert started.run_id != "shared"
    assert config["sweep"] == {"point": read_stamp(sound).point, "variant": "sound", "optimizer.lr": 0.001}

    shutil.rmtree(sound / "checkpoints")
    again = run(sys.executable, "-X", "importtime", "-m", "facedist", "sweep", *arguments, "variants=sound", env=env)
    assert "1 finished, 0 queued or running, 0 to do" in again.stderr
    assert not re.search(r"(?m)\| +torch$", again.stderr)
