"""What facedist asks of Slurm. Every use of submitit, its private methods included, is in this file.

submitit writes and submits the script. The job runs a plain command and not submitit's pickled function: loading a
pickle runs code, and its signal handler acts on rank 0 alone, where a save needs every rank.
"""

import io
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import redirect_stderr
from functools import cache
from typing import Any, NamedTuple

from submitit import SlurmExecutor
from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.helpers import clean_env
from submitit.slurm.slurm import _parse_node_list

from facedist.errors import ClusterError

_ANSWER_SECONDS = 60
_VARIABLE_NAMES = {"time": "timelimit", "mem": "mem_per_"}
# They would contradict the script, as the same options in a cluster file would.
_RULED_OUT = ("array", "cpus-per-gpu", "error", "gpus", "no-requeue")
_UNFINISHED = (
    *("PENDING", "RUNNING", "SUSPENDED", "CONFIGURING", "COMPLETING", "REQUEUE", "RESIZING", "SIGNALING"),
    *("RESV_DEL_HOLD", "SPECIAL_EXIT", "STAGE_OUT", "STOPPED"),
)


class _Executor(SlurmExecutor):
    @classmethod
    def affinity(cls) -> int:
        return 1  # a script can be written on a machine without Slurm


class BatchJob(NamedTuple):
    options: dict[str, Any]  # of sbatch, by their long names
    setup: list[str]
    command: str

    def script(self) -> str:
        return self._executor(".")._make_submission_file_text(self.command, "")

    def submit(self) -> str:
        """Queue the job, and return its id."""
        # An enclosing job's variables would leak into this one. Keep those that say how to reach Slurm, and the
        # user's defaults, except where the script states the option: sbatch would prefer the variable.
        stated = tuple(
            f"SBATCH_{_VARIABLE_NAMES.get(name, name).upper().replace('-', '_')}"
            for name in (*self.options, *_RULED_OUT)
        )
        kept = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SBATCH_")) and not name.startswith(stated)
        }
        with tempfile.TemporaryDirectory() as folder, clean_env(), redirect_stderr(io.StringIO()):
            os.environ |= kept
            os.environ.pop("SBATCH_WAIT", None)  # the job's record is written when sbatch returns
            try:
                return self._executor(folder)._submit_command(self.command).job_id
            except (FailedJobError, FailedSubmissionError) as error:
                reasons = str(error).replace("sbatch: error: ", "  ").rstrip()
                raise ClusterError(f"Slurm refused the job:\n{reasons}") from None

    def _executor(self, folder: str) -> _Executor:
        executor = _Executor(folder)
        executor.update_parameters(
            # Clear submitit's defaults, among them 5 minutes and a key that a site may refuse.
            **dict.fromkeys(("job_name", "time", "wckey")),
            stderr_to_stdout=True,
            use_srun=False,
            setup=self.setup,
            additional_parameters=self.options,
        )
        return executor


def require_slurm() -> None:
    if not shutil.which("sbatch"):
        raise ClusterError("sbatch is not on the PATH. Submit from a cluster's login node, or use --dry-run.")


class Queue:
    """Slurm's jobs at one moment. It asks once for all the tasks of an array."""

    def __init__(self) -> None:
        self._ask = cache(_states)

    def state(self, job_id: str, name: str) -> str | None:
        """Such as `RUNNING` or `PENDING (Priority)`. None if Slurm has forgotten the job, or this machine has none."""
        # With the name, because another cluster, to which the run was moved, uses the same ids.
        return self._ask(job_id.partition("_")[0]).get((job_id, name))


def is_unfinished(state: str | None) -> bool:
    return bool(state and state.startswith(_UNFINISHED))


def _states(job_id: str) -> dict[tuple[str, str], str]:
    lines = _query("squeue", "--states=all", "--array", f"--jobs={job_id}", "--format=%i|%T|%r|%j")
    rows = (line.split("|", 3) for line in lines)
    return {
        (task, name): f"{state} ({reason})" if state == "PENDING" and reason != "None" else state
        for task, state, reason, name in rows
    }


def first_address(node_list: str) -> str:
    """A node's name need not be a host's. Slurm is asked only then, because every task would ask at once."""
    name = _parse_node_list(node_list)[0]
    try:
        socket.getaddrinfo(name, None)
    except socket.gaierror:
        return next(iter(_query("sinfo", "--all", "--Node", f"--nodes={name}", "--format=%o")), name)
    return name


def _query(program: str, *arguments: str) -> list[str]:
    """The rows of squeue or sinfo. There are none on a machine without Slurm."""
    if not shutil.which(program):
        return []
    # A user's default filter, such as SQUEUE_PARTITION, hides even a job that is asked for by its id.
    env = {name: value for name, value in os.environ.items() if not name.startswith(f"{program.upper()}_")}
    try:
        answer = subprocess.run(
            [program, "--noheader", *arguments], env=env, capture_output=True, text=True, timeout=_ANSWER_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise ClusterError(f"{program} did not answer in {_ANSWER_SECONDS} seconds.") from None
    if answer.returncode and "Invalid job id" not in answer.stderr:
        raise ClusterError(f"{program} failed: {answer.stderr.strip()}")
    return answer.stdout.splitlines()
