"""A Slurm cluster of real daemons, on machines made of namespaces, from a configuration that lasts as long as they do.

The machines share one folder, for scripts and output. Each has its own home and temp folders.
"""

import contextlib
import os
import re
import shlex
import shutil
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil

from network import machines
from support import until

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
HOSTS = {"n1": (4, 2), "n2": (4, 4), "n3": (8, 0)}
"""The CPUs and GPUs that each is said to have."""
KILL_WAIT_S = 10

_CONFIGURATION = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={private}/munge.socket
StateSaveLocation={private}/state
SlurmctldPidFile={private}/slurmctld.pid
SlurmctldLogFile={private}/slurmctld.log
SlurmdSpoolDir={private}/%n
SlurmdPidFile={private}/%n.pid
SlurmdLogFile={private}/%n.log
MailProg=/bin/true
MpiDefault=none
# The cgroup plugins would change the real machine's cgroups.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,bf_interval=1
SlurmdParameters=config_overrides
DefMemPerCPU=500
GresTypes=gpu
KillWait={kill_wait}
ReturnToService=2
# Sites do set these two, and each would end every node when one ends.
KillOnBadExit=1
WaitTime=1
PartitionName=all Nodes=ALL Default=YES
"""


def obstacle():
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        return f"{missing[0]} is not installed (the packages are munge, slurmctld, slurmd and slurm-client)"
    return machines.obstacle()


class Job:
    def __init__(self, site, id, folder):
        self._site, self.id, self.folder = site, id, folder

    @property
    def output(self):
        path = self.folder / f"{self.id}.out"
        return path.read_text() if path.exists() else ""

    def await_output(self, text):
        until(lambda: text in self.output or self._ending(), 60)
        assert text in self.output, self.output

    def release(self):
        """Let a script go on that waits for the file `go`."""
        (self.folder / "go").touch()

    def wait(self, state="COMPLETED", code="0:0"):
        """Return its output. Slurm gives an exit code and then a signal."""
        found = until(self._ending, 90)
        assert found == (state, code or found[1]), self.output
        return self.output

    def _ending(self):
        time.sleep(0.1)  # each question costs three processes
        report = self._site.login.run("scontrol", "--oneliner", "show", "job", self.id)
        state, code = re.search(rf"(?m)^JobId={self.id} .* JobState=(\w+) .* ExitCode=(\S+)", report).groups()
        return None if state in ("PENDING", "RUNNING", "COMPLETING") else (state, code)


class Site:
    def __init__(self, folder):
        self.shared, self._private, disk = (folder / name for name in ("shared", "slurm", "disk"))
        for each in (self.shared, self._private, disk):
            each.mkdir()
        self.network = machines.Network(disk)
        self.hosts = {}

    def start(self):
        self.login = self.network.add("login")
        self.hosts = {name: self.network.add(name) for name in HOSTS}
        self._configure()
        key, socket = self._private / "munge.key", self._private / "munge.socket"
        key.touch(0o600)
        key.write_bytes(os.urandom(128))
        files = [f"--{kind}-file={self._private}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        self.login.run("munged", "--force", f"--socket={socket}", *files)
        self.login.run("slurmctld")
        for host in self.hosts.values():
            host.run("slurmd")
        self.await_idle()

    def await_idle(self):
        until(lambda: self.login.run("sinfo", "--noheader", "--format=%T").split() == ["idle"], 60)

    def folder(self, script):
        """A new one that every machine sees, with `script` as its main.py."""
        folder = Path(tempfile.mkdtemp(dir=self.shared))
        (folder / "main.py").write_text(textwrap.dedent(script))
        return folder

    def submit(self, script, flags="", command="skate slurm main.py"):
        folder = self.folder(script)
        (folder / "job.sh").write_text(command if command.startswith("#!") else f"#!/bin/bash\n{command}\n")
        places = [f"--chdir={folder}", "--output=%j.out", folder / "job.sh"]
        return Job(self, self.login.run("sbatch", "--parsable", *flags.split(), *places).split()[-1], folder)

    def salloc(self, script, flags="", command="skate slurm main.py", code=0):
        """Run `command` on the login machine, and return its output."""
        line = f"cd {self.folder(script)} && salloc --quiet {flags} bash -c {shlex.quote(command)}"
        return self.login.run("sh", "-c", line, code=code)

    def processes(self, host=None):
        """What runs there, or anywhere, apart from Slurm's daemons and what keeps a machine on. Each has `info`."""
        machines = self.network.machines if host is None else [self.hosts[host]]
        found = []
        for machine in machines:
            with contextlib.suppress(psutil.NoSuchProcess):  # it is powered off
                for process in machine.init.children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.info = process.as_dict(["name", "status", "ppid", "cmdline", "environ"])
                        found.append(process)
        ignored = (*PROGRAMS, "slurmscriptd", "cat")
        return [one for one in found if one.info["name"] not in ignored and one.info["status"] != psutil.STATUS_ZOMBIE]

    def nodes(self, host=None):
        """A node's fork server and workers have its command line."""
        alike = {one.pid: one for one in self.processes(host) if "cluster.main" in str(one.info["cmdline"])}
        return [one for one in alike.values() if one.info["ppid"] not in alike]

    def cancel_all(self):
        self.login.run("scancel", "--user=root", "--quiet")
        self.await_idle()

    def _configure(self):
        private = self._private
        lines = [_CONFIGURATION.format(private=private, kill_wait=KILL_WAIT_S)]
        devices = []
        for name, (cpus, gpus) in HOSTS.items():
            lines.append(f"NodeName={name} CPUs={cpus} RealMemory=8000" + f" Gres=gpu:{name}x:{gpus}" * bool(gpus))
            devices += [f"NodeName={name} Name=gpu Type={name}x File={private}/gpu[0-{gpus - 1}]"] * bool(gpus)
        for index in range(max(gpus for _, gpus in HOSTS.values())):
            (private / f"gpu{index}").symlink_to("/dev/null")
        (private / "slurm.conf").write_text("\n".join([*lines, ""]))
        (private / "gres.conf").write_text("\n".join([*devices, ""]))
        (private / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        for machine in self.network.machines:
            del machine.env["SKATE_AUTH_TOKEN"]
            machine.env["SLURM_CONF"] = str(private / "slurm.conf")
            machine.env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), machine.env["PATH"]])
            # As on Debian, a machine's own name leads to its loopback.
            names = [f"{'127.0.1.1' if one is machine else one.ip} {one.name}" for one in self.network.machines]
            (table := private / f"{machine.name}.hosts").write_text("\n".join(["127.0.0.1 localhost", *names, ""]))
            machine.run("mount", "--bind", table, "/etc/hosts")

    def close(self):
        self.network.close()
