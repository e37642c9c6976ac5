"""The end of a batch script: `python -m facedist.cluster.requeue RUN_DIR STATUS STATE` succeeds to ask for a requeue.

The script itself asks Slurm and requeues, because this may run in a container that has no Slurm commands.
"""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

from facedist.cluster.record import JobRecord, last_job, saved_step
from facedist.errors import DataError, ExitStatus
from facedist.terminal import say

SQUEUE_FIELDS = "State:32,RestartCnt:12,PreemptTime:32,EndTime:32,Reason:64"  # times in seconds
DO_NOT_REQUEUE = 10  # any other failure of this program is no answer
_MAX_IDLE_FAULTS, _MAX_IDLE_STOPS, _MAX_UNCOUNTED_RESTARTS = 2, 20, 200
_GRACE_SECONDS = 120  # given longer, the ranks stop while the job is still RUNNING
# A task that a signal reached before it had set its handlers.
_STOPS = {ExitStatus.STOPPED, *(128 + number for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2))}


def decide(status: int, squeue_line: str, restarts: int, job: JobRecord) -> tuple[bool, str]:
    """Whether to requeue, and why, given srun's exit status. An idle try is counted in `job`."""
    if status == ExitStatus.FINISHED:
        return False, "the run is finished"
    if status == ExitStatus.REFUSED:
        return False, "the error above would only repeat"
    state, restart_count, preempted_at, ends_at, reason, *_ = squeue_line.split()
    if int(restart_count) > restarts:
        return False, "Slurm has already requeued it"
    # A job that is being ended is COMPLETING whatever the cause, and `scontrol requeue` would revive a cancelled one.
    # The time of preemption may be that of a suspension long ago.
    preempted = preempted_at.isdecimal() and ends_at.isdecimal() and int(ends_at) - int(preempted_at) <= _GRACE_SECONDS
    evicted = "it was preempted" if preempted else "its time was up" if reason == "TimeLimit" else ""
    if not evicted and (state != "RUNNING" or status == ExitStatus.INTERRUPTED):
        return False, "it was cancelled"
    if evicted or status in _STOPS:
        job.idle_stops += 1
        if job.idle_stops > _MAX_IDLE_STOPS:
            return False, f"it was stopped {_MAX_IDLE_STOPS} times before its first step. Raise cluster.time"
        return True, evicted or "it was told to stop"
    job.idle_faults += 1
    if job.idle_faults > _MAX_IDLE_FAULTS:
        return False, f"it has failed {job.idle_faults} times with no new checkpoint between"
    return True, f"it failed with status {status}, which another try may mend"


def main(run_dir: Path, status: int, squeue_line: str) -> bool:
    env = os.environ
    in_array = "SLURM_ARRAY_TASK_ID" in env
    job_id = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}" if in_array else env["SLURM_JOB_ID"]
    restarts = int(env.get("SLURM_RESTART_COUNT", 0))
    job = JobRecord(job_id=job_id, name=env["SLURM_JOB_NAME"], saved_step=0)
    with suppress(OSError, DataError):  # a file server that is away may be the very cause
        job.saved_step = saved_step(run_dir)
        if (last := last_job(run_dir)) and (last.job_id, last.saved_step) == (job_id, job.saved_step):
            job = last
    again, why = decide(status, squeue_line, restarts, job)
    try:
        if again:
            job.save(run_dir)
    except OSError as error:
        if restarts >= _MAX_UNCOUNTED_RESTARTS:
            again, why = False, f"its tries cannot be counted: {error.strerror} in {run_dir}"
    say(f"{'Requeueing' if again else 'Not requeueing'} job {job_id}: {why}.")
    return again


if __name__ == "__main__":
    sys.exit(0 if main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]) else DO_NOT_REQUEUE)
