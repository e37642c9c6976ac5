"""Cluster files, batch scripts, and the decision to requeue. None of it needs Slurm."""

import os
import socket
import sys

import pytest
from support import FACEDIST, ON_CPUS, ROOT, on_ranks, only_message, run

from facedist import distributed
from facedist.cluster.record import JobRecord, last_job
from facedist.cluster.requeue import decide, main
from facedist.cluster.slurm import Queue, first_address, is_unfinished
from facedist.cluster.submit import prepare_submission
from facedist.cluster.task import adopt_slurm_task
from facedist.config.cluster import Cluster, load_cluster
from facedist.config.loader import load_config
from facedist.errors import ConfigError, FaultError

LAB = """\
nodes: 4
gpus_per_node: 8
gpu_type: h100
partition: gpu
account: faces
qos: long
constraint: ib&nvme
time: 12:00:00
memory: 480 GB
setup: |
  module load cuda
  export A='b c'
sbatch:
  exclusive: true
  contiguous: false
  --mail_type: FAIL
"""


def test_dry_run_prints_the_script_and_writes_nothing(shards, tmp_path):
    (tmp_path / "lab.yaml").write_bytes(LAB.replace("\n", "\r\n").encode("utf-8-sig"))
    command = [sys.executable, ROOT / "launch" / "submit.py", "tiny", f"data.shards={shards}", "cluster.nodes=2"]
    no_slurm = {"FACEDIST_CLUSTER": "lab.yaml", "PATH": str(tmp_path)}
    script = run(*command, "--dry-run", cwd=tmp_path, env=no_slurm).stdout
    assert [line.removeprefix("#SBATCH --") for line in script.splitlines() if line.startswith("#SBATCH")] == [
        "account=faces",
        "constraint='ib&nvme'",
        "cpus-per-task=8",
        "exclusive",
        "gpus-per-node=h100:8",
        "job-name=tiny",
        "mail-type=FAIL",
        "mem=480G",
        "nodes=2",
        "ntasks-per-node=8",
        "open-mode=append",
        f"output={tmp_path}/runs/tiny/slurm/%j.log",
        "partition=gpu",
        "qos=long",
        "requeue",
        "signal=USR2@300",
        "time=12:00:00",
    ]
    assert "\nmodule load cuda\nexport A='b c'\n" in script
    run("bash", "-n", "-c", script)
    assert "sbatch is not on the PATH" in only_message(run(*command, cwd=tmp_path, env=no_slurm, check=False))
    assert [path.name for path in tmp_path.iterdir()] == ["lab.yaml"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("node=2", "Did you mean cluster.nodes"),
        ("time=12:00", "HOURS:MM:SS"),
        ("time=0", "more than zero"),
        ("time=2h", "HOURS:MM:SS"),
        ("memory=64", "with a unit"),
        ("partition=a\nrm -rf x", "line break"),
        ('sbatch.comment="a\\nb"', "cluster.sbatch.comment is"),
        ("sbatch={'a b': 1}", "not the long name"),
        ("sbatch.ntasks=3", "set cluster.gpus_per_node"),
        ("sbatch.no_requeue=true", "relies on it to restart"),
        ("tasks_per_node=3", "one task for each GPU"),
    ],
)
def test_a_wrong_cluster_setting_is_named(override, message):
    with pytest.raises(ConfigError, match=message):
        load_cluster(None, [f"cluster.{override}"])


@pytest.mark.parametrize(
    ("time", "seconds"), [("2", 30), ("0:10:00", 150), ("3-0", 300), ("0-0:8", 120), ("null", 300)]
)
def test_the_warning_leaves_a_short_job_time_to_train(time, seconds):
    assert load_cluster(None, [f"cluster.time={time}"]).notice_seconds == seconds


def test_a_gpu_type_that_gres_would_drop_is_refused():
    assert load_cluster(None, ["cluster.gpu_type=h100", "cluster.sbatch.gres=gpu:h100:1"]).asks_by_gres
    with pytest.raises(ConfigError, match="gpu_type has no effect"):
        load_cluster(None, ["cluster.gpu_type=h100", "cluster.sbatch.gres=gpu:1"])


def test_an_account_that_looks_like_a_number_is_never_changed(tmp_path):
    assert load_cluster(None, ["cluster.account=007"]).account == "007"
    (tmp_path / "lab.yaml").write_text("account: 007")
    with pytest.raises(ConfigError, match="in quotes"):
        load_cluster(tmp_path / "lab.yaml", [])


def test_a_run_folder_cannot_add_a_line_to_the_script(shards, tmp_path):
    config = load_config("tiny", [f"data.shards={shards}", f"run_dir={tmp_path}/a\ntouch b"])
    with pytest.raises(ConfigError, match=r"run_dir is .* line break"):
        prepare_submission(config, Cluster())


def as_task(monkeypatch, as_rank=True, **variables):
    step = {"JOB_ID": 9, "STEP_NUM_TASKS": 4, "STEP_NODELIST": "g[08-09]", "STEP_TASKS_PER_NODE": "2(x2)"}
    place = {"PROCID": 0, "LOCALID": 0, "NODEID": 0}
    monkeypatch.setattr(
        os, "environ", {f"SLURM_{name}": str(value) for name, value in (step | place | variables).items()}
    )
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [])
    adopt_slurm_task(as_rank=as_rank)
    return os.environ


def test_tasks_of_srun_become_ranks(monkeypatch):
    tasks = [as_task(monkeypatch, PROCID=n, LOCALID=n % 2, NODEID=n // 2, CPUS_PER_TASK=6) for n in range(4)]
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "FACEDIST_CORES")
    assert [[task[name] for name in names] for task in tasks] == [
        [str(n), str(n % 2), "4", "2", "g08", "6"] for n in range(4)
    ]
    (port,) = {task["MASTER_PORT"] for task in tasks}
    assert port not in (
        as_task(monkeypatch, **other)["MASTER_PORT"] for other in ({"JOB_ID": 10}, {"RESTART_COUNT": 1})
    )
    assert as_task(monkeypatch, STEP_TASKS_PER_NODE="1(x2),2", NODEID=2)["LOCAL_WORLD_SIZE"] == "2"


@pytest.mark.parametrize(("on_node", "bound_to", "cores"), [(16, 16, "8"), (16, 1, "1"), (1, 16, "1")])
def test_tasks_share_cpus_that_were_not_asked_for_by_task(monkeypatch, on_node, bound_to, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(bound_to)))
    assert as_task(monkeypatch, CPUS_ON_NODE=on_node)["FACEDIST_CORES"] == cores


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a shell script on the PATH in place of one of Slurm's commands."""

    def install(name, script):
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return install


@pytest.fixture
def no_names(monkeypatch):
    def fail(*_):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", fail)


def test_slurm_gives_the_address_of_a_node_whose_name_is_no_hosts(install, no_names):
    install("sinfo", '[[ $* = *"--nodes=g08 "* ]] && echo 127.0.0.8')
    assert first_address("g[08-09]") == "127.0.0.8"


def test_a_meeting_place_that_cannot_be_found_is_named(no_names, monkeypatch):
    monkeypatch.setattr(os, "environ", {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "g08"})
    monkeypatch.setattr(distributed, "_NAME_TRIES", 1)
    with pytest.raises(FaultError, match=r"cannot find g08.*Set MASTER_ADDR"), distributed.join_world():
        pass


@pytest.mark.parametrize("state", ["RUNNING", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT", "STOPPED"])
def test_a_job_that_may_yet_run_is_seen_through_the_users_filters(install, monkeypatch, state):
    install("squeue", f'[ -n "$SQUEUE_PARTITION" ] || echo "7|{state}|None|run"')
    monkeypatch.setenv("SQUEUE_PARTITION", "other")
    assert is_unfinished(Queue().state("7", "run"))


@pytest.fixture
def job(shards, tmp_path):
    return prepare_submission(load_config("tiny", [f"data.shards={shards}", f"run_dir={tmp_path}/run"]), Cluster()).job


def test_the_users_filters_do_not_keep_a_job_from_requeueing(install, job):
    install("sinfo", '[ -n "$SINFO_PARTITION" ] || echo 127.0.0.8')
    install("squeue", f'[ -n "$SQUEUE_ACCOUNT" ] || echo {RUNNING}')
    install("srun", 'echo "$MASTER_ADDR"; exit 75')
    install("scontrol", 'echo "$@"')
    env = {"SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "run", "SQUEUE_ACCOUNT": "other", "SINFO_PARTITION": "other"}
    assert run("bash", "-c", job.script(), env=env, check=False).stdout == "127.0.0.8\nrequeue 7\n"


def test_submit_waits_for_a_cancelled_job_to_save(install, shards, tmp_path, capsys):
    install("sbatch", "echo Submitted batch job 7")
    install("squeue", f'[ -e {tmp_path}/asked ] || echo "7|COMPLETING|None|run"; touch {tmp_path}/asked')
    submission = prepare_submission(
        load_config("tiny", [f"data.shards={shards}", f"run_dir={tmp_path}/run"]), Cluster()
    )
    assert [submission.queue(), submission.queue()] == ["7", "7"]
    assert capsys.readouterr().err == "Waiting for job 7 to end.\n"


@pytest.mark.slow
def test_a_submitted_run_finds_its_weights_with_no_internet(install, shards, tmp_path):
    install("sbatch", "echo Submitted batch job 7")
    settings = ["lfw-dev", f"data.shards={shards}", f"run_dir={tmp_path / 'run'}", "global_batch_size=2", "max_steps=1"]
    online = ON_CPUS | {"HF_HUB_CACHE": str(tmp_path / "hub")}
    offline = online | {"HF_HUB_OFFLINE": "1"}
    result = run(*FACEDIST, "submit", *settings, f"run_dir={tmp_path / 'other'}", env=offline)
    assert "warning: timm cannot build" in result.stderr
    assert result.stdout == "7\n"
    assert "warning" not in run(*FACEDIST, "submit", *settings, env=online).stderr
    run(*FACEDIST, "train", *settings, "head.init_images=0", env=online | {"HF_ENDPOINT": "http://127.0.0.1:9"})


def test_sbatch_gets_only_the_defaults_that_agree_with_the_script(install, job, tmp_path, monkeypatch):
    install("sbatch", f"echo ${{!SBATCH_*}} > {tmp_path}/seen; echo Submitted batch job 7")
    for name in ("ACCOUNT", "ARRAY_INX", "CPUS_PER_GPU", "GPUS", "GPUS_PER_TASK", "WAIT", "WAIT_ALL_NODES"):
        monkeypatch.setenv(f"SBATCH_{name}", "1")
    assert job.submit() == "7"
    assert (tmp_path / "seen").read_text() == "SBATCH_ACCOUNT SBATCH_WAIT_ALL_NODES\n"


@pytest.mark.parametrize("variables", [{"STEP_NUM_TASKS": 1}, {"PTY_PORT": 1}, {"as_rank": False}])
def test_a_shell_or_a_lone_task_in_a_job_is_no_rank(monkeypatch, variables):
    assert "RANK" not in as_task(monkeypatch, **variables)


def test_tritons_cache_is_on_the_node_unless_the_user_chose(monkeypatch):
    assert "torchinductor_" in as_task(monkeypatch)["TRITON_CACHE_DIR"]
    os.environ["TRITON_CACHE_DIR"] = "/mine"
    adopt_slurm_task(as_rank=True)
    assert os.environ["TRITON_CACHE_DIR"] == "/mine"


RUNNING, CANCELLED = "RUNNING 0 N/A NONE None", "COMPLETING 0 N/A 9000 None"


@pytest.mark.parametrize(
    ("status", "squeue", "again"),
    [
        (0, RUNNING, False),
        (0, "COMPLETING 0 N/A 9000 TimeLimit", False),
        (75, RUNNING, True),
        (140, RUNNING, True),
        (70, RUNNING, True),
        (137, RUNNING, True),
        (1, RUNNING, True),  # srun's own failure
        (78, RUNNING, False),
        (130, RUNNING, False),
        (75, CANCELLED, False),
        (137, CANCELLED, False),
        (75, "COMPLETING 1 N/A N/A None", False),
        (75, "COMPLETING 0 N/A 9000 TimeLimit", True),
        (75, "RUNNING 0 9000 9600 None", True),  # in a grace time
        (1, "COMPLETING 0 9000 9000 None", True),  # preempted during the set-up
        (75, "COMPLETING 0 1000 9000 None", False),  # once suspended, now cancelled
    ],
)
def test_what_is_requeued(status, squeue, again):
    assert decide(status, squeue, 0, JobRecord(job_id="1", name="", saved_step=0))[0] == again


def test_requeues_have_no_limit_while_the_run_advances(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"SLURM_JOB_ID": "5", "SLURM_JOB_NAME": "run"})
    (tmp_path / "slurm").mkdir()
    for step in range(1, 60):
        (tmp_path / "checkpoints" / f"step-{step}").mkdir(parents=True)
        assert main(tmp_path, 75 if step % 2 else 70, RUNNING)
    assert [main(tmp_path, 70, RUNNING) for _ in range(3)] == [True, True, False]
    assert [main(tmp_path, 75, RUNNING) for _ in range(20)] == [True] * 19 + [False]
    assert last_job(tmp_path).saved_step == 59


def test_a_run_folder_that_does_not_answer_is_still_requeued(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"SLURM_JOB_ID": "5", "SLURM_JOB_NAME": "run"})
    assert main(tmp_path / "unmounted", 70, RUNNING)
    os.environ["SLURM_RESTART_COUNT"] = "200"
    assert not main(tmp_path / "unmounted", 70, RUNNING)


def test_a_node_whose_gpus_do_not_work_does_not_train_on_cpus():
    result = on_ranks(1, "fail", "user", env=ON_CPUS | {"FACEDIST_GPUS": "1"}, check=False)
    assert "was granted 1 GPU(s)" in only_message(result)
    assert result.returncode == 70
