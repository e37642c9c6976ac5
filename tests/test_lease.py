"""Who may have a run folder."""

import os
import subprocess
import sys
import threading
import time

import pytest
from support import wait_for

from facedist.errors import ExitStatus, TrainingError
from facedist.training import lease as leasing
from facedist.training.lease import Lease, Start, last_start


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(leasing, "BEAT_SECONDS", 0.1)
    monkeypatch.setattr(leasing, "SILENCE_SECONDS", 1.5)


def leave_record(run_dir, text):
    (run_dir / "starts").mkdir()
    (run_dir / "starts" / "0007.json").write_text(text)


def take_and_end(run_dir):
    lease = Lease(run_dir)
    lease.end("", ExitStatus.FINISHED)
    return lease.number


@pytest.mark.parametrize(
    "record",
    [
        Start(birth="1").model_dump_json(),  # its process id has gone to another process
        Start(machine="elsewhere").model_dump_json(),
        Start(machine="elsewhere", beat=time.time() + 9999).model_dump_json(),
        Start(state="failed").model_dump_json(),
        "",
        "\0\0\0",
    ],
    ids=["reused id", "silent", "wrong clock", "ended", "unwritten", "torn"],
)
def test_a_dead_jobs_record_does_not_block(tmp_path, record):
    leave_record(tmp_path, record)
    assert take_and_end(tmp_path) == 8


def test_a_live_job_on_another_machine_keeps_its_folder(tmp_path):
    holder = Lease(tmp_path)
    holder.update(machine="elsewhere", state="training")
    wait_for(lambda: last_start(tmp_path)[1].state == "training")
    with pytest.raises(TrainingError, match=f"in use by process {os.getpid()}"):
        Lease(tmp_path)
    holder.end("", ExitStatus.FINISHED)


def test_a_requeued_job_takes_over_from_its_own_earlier_start(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    leave_record(tmp_path, Start().model_dump_json())
    with pytest.raises(TrainingError, match="Slurm job 8"):
        Lease(tmp_path)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert take_and_end(tmp_path) == 8


def test_a_job_that_is_saving_its_last_step_is_waited_for(tmp_path):
    holder = Lease(tmp_path)
    holder.update(state="stopping")
    wait_for(lambda: last_start(tmp_path)[1].state == "stopping")
    threading.Timer(0.5, holder.end, ["", ExitStatus.STOPPED]).start()
    assert take_and_end(tmp_path) == 2


def test_a_job_that_wakes_after_a_takeover_goes_no_further(tmp_path):
    holder = Lease(tmp_path)
    (tmp_path / "starts" / "0002.json").touch()
    for action in (holder.confirm, lambda: holder.update(step=5)):
        with pytest.raises(TrainingError, match="another job has taken over"):
            action()
    holder.end("", ExitStatus.REFUSED)


def test_of_jobs_that_start_together_one_wins(tmp_path):
    program = (
        "import sys, pathlib; from facedist.training.lease import Lease; print(flush=True); sys.stdin.readline();"
        "Lease(pathlib.Path(sys.argv[1])); print('won', flush=True); sys.stdin.read()"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    jobs = [subprocess.Popen([sys.executable, "-c", program, tmp_path], bufsize=0, **pipes) for _ in range(6)]
    for job in jobs:
        job.stdout.readline()
    for job in jobs:
        job.stdin.write(b"\n")
    assert sorted(job.stdout.readline() for job in jobs) == [b""] * 5 + [b"won\n"]
    assert sum(b"is in use by" in job.communicate()[1] for job in jobs) == 5
