"""What Slurm granted to this job, and the steps that give one task on each host all of that host's share."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# srun takes its defaults from the job's variables, which describe the job's tasks and would shrink or multiply ours.
# Those for GPUs describe this host only.
_MISLEADING = re.compile(
    r"SLURM_(?!CONF|JOB_ID$|JWT$|NETWORK$|SPANK_|WORKING_CLUSTER$)|SRUN_|\w+_VISIBLE_DEVICES$|GPU_DEVICE_ORDINAL$"
)
_STEP_FLAGS = (
    *("--job-name=skate", "--quiet", "--export=ALL", "--input=all", "--mpi=none", "--ntasks-per-node=1"),
    *("--whole", "--mem=0", "--cpu-bind=none", "--overlap"),  # all of the host's share, without keeping others from it
    *("--no-kill", "--kill-on-bad-exit=0", "--wait=0"),  # one host's failure is not the others'
)


class Host(NamedTuple):
    name: str
    gpus: int
    memory_bytes: int
    """Zero where Slurm does not allocate memory."""


class Allocation(NamedTuple):
    hosts: list[Host]
    asked_for_gpus: bool
    """Steps cannot ask for those that the job has only because it is exclusive."""

    def steps(self) -> list[list[str]]:
        """The srun commands, to which the task's own is to be added."""
        counts = {host.gpus for host in self.hosts}
        if not self.asked_for_gpus:
            return [self._step(self.hosts)]
        # Left to itself, a step takes as many GPUs as one of the job's tasks would.
        if len(counts) == 1:
            return [self._step(self.hosts, f"--gres=gpu:{counts.pop()}")]
        return [self._step([host], f"--gpus={host.gpus}" if host.gpus else "--gres=none") for host in self.hosts]

    def _step(self, hosts: Sequence[Host], *flags: str) -> list[str]:
        # With --nodelist, Slurm 22.05 refuses more GPUs than the job has on its first host.
        wanted = set(hosts)
        others = ",".join(host.name for host in self.hosts if host not in wanted)
        where = [f"--exclude={others}"] if others else []
        return ["srun", *_STEP_FLAGS, f"--nodes={len(hosts)}", f"--ntasks={len(hosts)}", *where, *flags]


def current() -> Allocation:
    environ = os.environ
    if not (job := environ.get("SLURM_JOB_ID")):
        raise ValueError(
            "This is not a Slurm job: SLURM_JOB_ID is not set. Run it in an sbatch script or under salloc."
        )
    if "SLURM_HET_SIZE" in environ:
        raise ValueError("Heterogeneous jobs are not supported. Ask for one allocation, whose hosts may differ.")
    if environ.get("SLURM_STEP_NUM_TASKS", "1") != "1" and "SLURM_PTY_PORT" not in environ:
        raise ValueError("Each of srun's tasks would start a whole cluster. Run `skate slurm` once, without srun.")
    return parse(_scontrol("--details", "show", "job", job), job)


def parse(report: str, job: str) -> Allocation:
    # One task of an array has the array's own id, for which Slurm reports them all.
    own = next((part for part in re.split(r"(?m)^(?=JobId=)", report) if part.startswith(f"JobId={job} ")), "")
    hosts = []
    for names, megabytes, gres in re.findall(r"(?m)^ +Nodes=(\S+) CPU_IDs=\S* Mem=(\d+) GRES=(.*)$", own):
        gpus = sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:(,]+)?:(\d+)(?=[(,]|$)", gres)))
        expanded = _scontrol("show", "hostnames", names).split() if re.search(r"[,[]", names) else [names]
        hosts += [Host(name, gpus, int(megabytes) * 2**20) for name in expanded]
    if not hosts or "JobState=RUNNING" not in own:
        raise ValueError(f"Slurm job {job} is not running. Its allocation may have expired; ask for a new one.")
    return Allocation(hosts, bool(re.search(r"\bTresPer(Job|Node|Socket|Task)=\S*\bgpu\b", own)))


def for_srun(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if not _MISLEADING.match(name)}


def _scontrol(*arguments: str) -> str:
    try:
        result = subprocess.run(
            ["scontrol", *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except FileNotFoundError:
        raise FileNotFoundError("Slurm's scontrol is not on PATH. Add the folder that has it and srun.") from None
    if result.returncode:
        raise ConnectionError(f"`scontrol {' '.join(arguments)}` failed: {result.stderr.strip()}")
    return result.stdout
