"""From Slurm's variables to those that every other launcher sets."""

import getpass
import os
import re
import tempfile
from pathlib import Path

from facedist.variables import CORES, RANK_VARIABLES

_PORTS = range(20_000, 32_000)  # below those that the kernel hands out


def adopt_slurm_task(*, as_rank: bool) -> None:
    """Under `srun` with several tasks, make this process one rank of them. Outside Slurm, do nothing."""
    env = os.environ
    if "SLURM_JOB_ID" not in env:
        return
    # Triton's default is the home folder, whose file locks hang on NFS. This is where torch keeps its own cache.
    env.setdefault("TRITON_CACHE_DIR", str(Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}", "triton")))
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    in_a_shell = "SLURM_PTY_PORT" in env  # `srun --pty` starts one task, however many it counts
    if not as_rank or tasks == 1 or in_a_shell or env.keys() >= RANK_VARIABLES:
        return
    env["RANK"], env["LOCAL_RANK"], env["WORLD_SIZE"] = env["SLURM_PROCID"], env["SLURM_LOCALID"], str(tasks)
    env["LOCAL_WORLD_SIZE"] = str(_tasks_on_each_node(env["SLURM_STEP_TASKS_PER_NODE"])[int(env["SLURM_NODEID"])])
    # Slurm states a task's CPUs only if they were asked for so, and not by --cpus-per-gpu or --exclusive.
    share = int(env.get("SLURM_CPUS_ON_NODE", 1)) // int(env["LOCAL_WORLD_SIZE"])
    env[CORES] = env.get("SLURM_CPUS_PER_TASK", str(max(1, min(share, len(os.sched_getaffinity(0))))))
    if not env.get("MASTER_ADDR"):
        from facedist.cluster.slurm import first_address

        env["MASTER_ADDR"] = first_address(env["SLURM_STEP_NODELIST"])
    # Jobs that share a node, a job's steps and its restarts all get different ports.
    job, step, restarts = (int(env.get(f"SLURM_{name}", 0)) for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT"))
    env.setdefault("MASTER_PORT", str(_PORTS[(job + 1009 * step + 3001 * restarts) % len(_PORTS)]))


def _tasks_on_each_node(counts: str) -> list[int]:
    """`4(x2),3` is 4, 4, 3."""
    return [int(count) for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts) for _ in range(int(times or 1))]
