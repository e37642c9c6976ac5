import json
import shutil
import signal
import subprocess
import sys
import time
import zipfile

import pytest
from support import FACEDIST, ROOT, V1_RUN, jpeg, only_message, run, write_recordio

from facedist.config.loader import RECIPES, list_names


def test_pack_and_info_report_on_standard_output(faces, tmp_path):
    packed = run(sys.executable, ROOT / "shards" / "pack.py", faces / "train", tmp_path, "--samples-per-shard", 100)
    assert packed.stdout == run(*FACEDIST, "info", tmp_path).stdout
    assert "205 (112x112)" in packed.stdout
    info = json.loads(run(*FACEDIST, "info", tmp_path, "--json").stdout)
    assert (info["num_samples"], info["num_identities"], info["num_shards"]) == (205, 41, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["pack", "absent", "out"], "absent does not exist"),
        (["info", "."], "has no manifest.json"),
        (["train", "lfw_dev"], "Did you mean lfw-dev?"),
        (["train", "tiny"], "data.shards is not set"),
        (["train", "tiny", "data.shards=absent"], "absent does not exist"),
        (["train", "tiny", "data.shards=absent", "--nproc", "5"], "5 ranks cannot share"),
        (["bench", "tiny"], "data.shards is not set"),
        (["bench", "tiny", "data.shards=absent", "--nproc", "5"], "5 ranks cannot share"),
        (["submit", "tiny", "data.shards=absent"], "absent does not exist"),
        (["submit", "tiny", "data.shards=absent", "cluster.nodes=5"], "5 ranks cannot share"),
        (["submit", "tiny", "data.shards=absent", "--cluster", "lab.yaml"], "lab.yaml: No such file"),
        (["sweep", "absent.yaml"], "neither a file nor a built-in sweep"),
        (["status", "absent"], "absent does not exist"),
        (["status", "."], "is not a run folder"),
        (["evaluate", "run", "absent.txt"], "absent.txt: No such file"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(tmp_path, arguments, message):
    result = run(*FACEDIST, *arguments, cwd=tmp_path, check=False)
    assert message in only_message(result)
    assert result.stdout == ""
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_pack_that_is_ended_leaves_no_worker_and_nothing_that_looks_complete(tmp_path, number):
    image, out = jpeg(0), tmp_path / "out"
    source = write_recordio(tmp_path / "source", [(key, key, image) for key in range(20_000)])
    with subprocess.Popen(
        [*FACEDIST, "pack", source, out, "--samples-per-shard", "10"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as process:
        while not any(out.glob(".partial-*/shard-000005.tar")):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(number)
        _, errors = process.communicate(timeout=30)  # the pipe closes only when every worker has gone
    assert b"Traceback" not in errors
    assert not list(out.glob("[!.]*"))
    assert [path.name for path in out.iterdir()] == [".partial-facedist"]  # to continue from


def test_a_command_that_loads_torch_ends_in_silence(faces):
    """Triton lists its objects at the exit if the garbage collector has been kept from them."""
    face = next(faces.glob("test/*/*"))
    assert run(*FACEDIST, "compare", V1_RUN, face, face, "--aligned", fresh=True).stderr == ""


def imported_by(*arguments):
    report = run(sys.executable, "-X", "importtime", "-m", "facedist", *arguments, check=False).stderr
    return {line.rpartition("|")[2].strip() for line in report.splitlines()}


def test_commands_import_only_what_they_need(faces, shards, tmp_path):
    submit = ["submit", "tiny", f"data.shards={shards}", f"run_dir={tmp_path / 'run'}", "--dry-run"]
    assert "submitit" in imported_by(*submit)
    assert "click" in imported_by("--help")
    for arguments in (
        ["--help"],
        ["models"],
        ["info", shards],
        ["pack", faces / "train", tmp_path],
        submit,
        ["status", tmp_path],
    ):
        assert "torch" not in imported_by(*arguments)
    for mistake in ([V1_RUN, "absent.txt"], ["absent", faces / "pairs.txt", "--nproc", 2]):
        assert "torch" not in imported_by("evaluate", *mistake)
    evaluating = imported_by("evaluate", V1_RUN, faces / "pairs.txt")
    assert "torch" in evaluating
    # Not `wandb`: timm's attempt to import it is listed even though it fails.
    assert not {"deepspeed", "wandb.sdk", "submitit", "facedist.training"} & evaluating


def test_the_wheel_holds_the_recipes(tmp_path):
    project = tmp_path / "project"
    for name in ("facedist", "configs"):
        shutil.copytree(ROOT / name, project / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, project)
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    assert {f"facedist/config/recipes/{name}.yaml" for name in ("tiny", *list_names(RECIPES))} <= set(names)
