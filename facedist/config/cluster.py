"""A cluster file: what a job asks of Slurm. docs/clusters.md describes each setting."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from facedist.config.reader import SettingsReader, read_settings
from facedist.config.section import Count, Section
from facedist.locations import local_path

_OWN_KEYS = {
    **{option: option for option in ("nodes", "partition", "account", "qos", "constraint", "time")},
    **dict.fromkeys(("gpus", "gpus-per-node", "gpus-per-task"), "gpus_per_node"),
    **dict.fromkeys(("ntasks", "ntasks-per-node", "ntasks-per-gpu"), "gpus_per_node or cluster.tasks_per_node"),
    **{"cpus-per-task": "cpus_per_task", "mem": "memory", "job-name": "name", "signal": "warning_seconds"},
}
_NEEDED_AS_THEY_ARE = {"output", "error", "open-mode", "requeue", "no-requeue", "array", "wrap"}
# With these sbatch does not answer "Submitted batch job N" at once, or squeue does not list the job.
_HIDING_THE_JOB = {"parsable", "quiet", "test-only", "wait", "clusters"}


def fit_for_directive(text: str) -> str:
    """A line break would end an #SBATCH line and begin a command. sbatch drops a backslash."""
    if re.search(r"[\x00-\x1f\x7f\\]", text):
        raise ValueError("Slurm cannot take a line break, a control character or a backslash")
    return text


class Cluster(Section):
    nodes: Annotated[int, Field(ge=1, le=4096)] = 1
    gpus_per_node: Annotated[int, Field(ge=0, le=64)] = 1
    gpu_type: str | None = None
    tasks_per_node: Count | None = None
    cpus_per_task: Count | None = None
    memory: str | None = None
    time: str | None = None
    warning_seconds: Annotated[int, Field(ge=1, le=65535)] = 300
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    name: str | None = None
    setup: list[str] = Field(default_factory=list)
    python: str | None = None
    sbatch: dict[str, bool | int | Annotated[str, AfterValidator(fit_for_directive)]] = Field(default_factory=dict)

    @field_validator("gpu_type", "partition", "account", "qos", "constraint", "name")
    @classmethod
    def _one_line(cls, value: str | None) -> str | None:
        return value and fit_for_directive(value)

    @field_validator("setup", mode="before")
    @classmethod
    def _block_as_lines(cls, value: Any) -> Any:
        return value.splitlines() if isinstance(value, str) else [] if value is None else value

    @field_validator("memory", mode="before")
    @classmethod
    def _need_unit(cls, value: Any) -> str | None:
        if value is None:
            return None
        if not (size := re.fullmatch(r"(\d+) ?([MGT])I?B?|0", str(value).strip().upper())):
            raise ValueError("it should be a whole number with a unit, such as 64G, or 0 for all of a node's")
        return "".join(size.groups("")) or "0"

    @field_validator("time", mode="before")
    @classmethod
    def _need_duration(cls, value: Any) -> str | None:
        if value is None:
            return None
        if not _seconds(str(value)):
            # Slurm reads 12:00 as twelve minutes, which is seldom what was meant.
            raise ValueError("it should be MINUTES, HOURS:MM:SS or DAYS-HOURS[:MM[:SS]], and more than zero")
        return str(value)

    @field_validator("sbatch")
    @classmethod
    def _free_options(cls, options: dict[str, bool | int | str]) -> dict[str, bool | int | str]:
        options = {name.lstrip("-").replace("_", "-"): value for name, value in options.items()}
        for name in options:
            if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
                raise ValueError(f"{name!r} is not the long name of an option of sbatch")
            if name in _OWN_KEYS:
                raise ValueError(f"in place of {name}, set cluster.{_OWN_KEYS[name]}")
            if name in _NEEDED_AS_THEY_ARE:
                raise ValueError(f"{name} cannot be changed, because the job relies on it to restart")
            if name in _HIDING_THE_JOB and options[name] is not False:
                raise ValueError(f"with {name}, facedist would lose track of the job. Remove it")
        return {name: value for name, value in options.items() if value is not False}

    @model_validator(mode="after")
    def _check_gpus(self) -> Self:
        if self.gpu_type and self.asks_by_gres and f"gpu:{self.gpu_type}" not in str(self.sbatch["gres"]):
            raise ValueError(f"gpu_type has no effect beside sbatch.gres; name it there, as in gpu:{self.gpu_type}:4")
        if self.gpus_per_node and self.tasks_per_node not in (None, self.gpus_per_node):
            raise ValueError("there is one task for each GPU; remove tasks_per_node, or set gpus_per_node to 0")
        return self

    @property
    def asks_by_gres(self) -> bool:
        return "gpu" in str(self.sbatch.get("gres", ""))

    @property
    def ranks_per_node(self) -> int:
        return self.gpus_per_node or self.tasks_per_node or 1

    @property
    def world_size(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def notice_seconds(self) -> int:
        """A short job would otherwise be told to stop as it starts."""
        return min(self.warning_seconds, max(1, _seconds(self.time) // 4)) if self.time else self.warning_seconds


def _seconds(time: str) -> int:
    """Of a time in one of Slurm's forms; 0 for anything else."""
    if re.fullmatch(r"[0-9]{1,9}", time):
        return 60 * int(time)
    parts = re.fullmatch(r"(\d{1,5})-(\d\d?)(?::(\d\d?)(?::(\d\d?))?)?", time, re.ASCII) or re.fullmatch(
        r"()(\d{1,6}):(\d\d?):(\d\d?)", time, re.ASCII
    )
    units = (86400, 3600, 60, 1)
    return sum(unit * int(part or 0) for unit, part in zip(units, parts.groups(), strict=True)) if parts else 0


class _Prefixed(Section):
    cluster: Cluster


_READER = SettingsReader(_Prefixed, "cluster file")


def split_overrides(overrides: Sequence[str]) -> tuple[list[str], list[str]]:
    """Those of the cluster, and the others."""
    own = [text for text in overrides if text.startswith("cluster.")]
    return own, [text for text in overrides if text not in own]


def load_cluster(path: Path | None, overrides: Sequence[str]) -> Cluster:
    """The file's keys have no prefix. Those of `overrides` begin with `cluster.`."""
    settings = read_settings(local_path(path), "cluster file") if path else {}
    settings = settings if settings.keys() == {"cluster"} else {"cluster": settings}
    return _READER.check(settings, overrides, str(path or "cluster settings")).cluster
