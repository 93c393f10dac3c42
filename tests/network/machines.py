"""Machines made of namespaces, cabled to a switch that has one too. The real machine's network is never touched.

Each has its own addresses, name and process table, and its own empty disk for its home and temp folders.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import textwrap

import cloudpickle
import psutil

from support import until

PROGRAMS = ("unshare", "nsenter", "ip", "ss", "tc", "mount")
TOKEN = "the-token-of-this-test-network"
HEAD_PORT = 6379

# The shell stays as process 1, to reap orphans, until the test closes its input.
_BOOT = """
set -e
ip link set lo up
echo "$1" >/proc/sys/kernel/hostname
mount -t tmpfs shm /dev/shm
mount -t tmpfs disk "$2"
mkdir "$2/home" "$2/tmp"
echo ready
cat
"""

_STEPPER = """
import os, pickle, sys
replies, sys.stdout = os.fdopen(os.dup(1), "wb"), sys.stderr
os.dup2(2, 1)
function, arguments = pickle.load(sys.stdin.buffer)
for value in function(*arguments):
    pickle.dump(value, replies)
    replies.flush()
    if not sys.stdin.buffer.read(1):
        break
"""


def obstacle():
    """Why no network can be made here, if none can."""
    if os.geteuid():
        return "network namespaces need root"
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        return f"{missing[0]} is not installed (the packages are util-linux, iproute2 and mount)"
    devices = "ip link add name switch type bridge && ip link add name near type veth peer name far"
    command = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "sh", "-c", devices]
    trial = subprocess.run(command, capture_output=True, text=True)
    return f"this machine refuses namespaces, bridges or veth ({trial.stderr.strip()})" if trial.returncode else None


class Machine:
    def __init__(self, name, ip, disk):
        self.name, self.ip, self.home = name, ip, disk / "home"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("SKATE_", "RAY_"))}
        self.env = inherited | {"HOME": str(self.home), "TMPDIR": str(disk / "tmp"), "SKATE_AUTH_TOKEN": TOKEN}
        self._spawned = []
        namespaces = ["--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        boot = ["unshare", *namespaces, "sh", "-c", _BOOT, "boot", name, disk]
        self._power = subprocess.Popen(boot, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._power.stdout.readline() == b"ready\n"
        (self.init,) = psutil.Process(self._power.pid).children()

    def spawn(self, *command, **options):
        enter = ["nsenter", f"--target={self.init.pid}", "--net", "--uts", "--pid", "--mount"]
        line = [*enter, "sh", "-c", 'cd && exec "$@"', "sh", *map(str, command)]
        self._spawned.append(subprocess.Popen(line, env=self.env, stdout=subprocess.PIPE, **options))
        return self._spawned[-1]

    def run(self, *command, code=0):
        process = self.spawn(*command, stderr=subprocess.STDOUT, text=True)
        output = process.communicate(timeout=60)[0]
        assert process.returncode == code, output
        return output

    def skate(self, *arguments, code=0):
        return self.run(sys.executable, "-m", "skate", *arguments, code=code)

    def start_node(self, *flags):
        """Run `skate start --block` as `self.node`, with two CPUs and a resource that bears the machine's name."""
        resources = ["--num-cpus=2", "--num-gpus=0", f'--resources={{"{self.name}": 100}}']
        command = [sys.executable, "-m", "skate", "start", "--block", *resources, *flags]
        self.node, output = self.spawn(*command, stderr=subprocess.STDOUT, text=True), ""
        while "Logs are in" not in output:
            line = self.node.stdout.readline()
            assert line, output
            output += line
        return output

    def drive(self, program, *arguments):
        """Run a generator function here, in a process of its own. Each `next` takes it to its next `yield`."""
        process = self.spawn(sys.executable, "-c", _STEPPER, stdin=subprocess.PIPE)
        request = cloudpickle.dumps((program, arguments))
        while True:
            process.stdin.write(request)
            process.stdin.flush()
            if not process.stdout.peek(1):
                assert process.wait() == 0, f"the program on {self.name} failed, and its traceback is in stderr"
                return
            yield cloudpickle.load(process.stdout)
            request = b"."

    def write(self, name, text):
        self.run("sh", "-c", 'mkdir -p "$(dirname "$1")" && printf %s "$2" >"$1"', "sh", name, textwrap.dedent(text))

    def listening(self):
        return [line.split()[3] for line in self.run("ss", "-Hltn").splitlines()]

    def peers(self):
        """The addresses that it has a connection with."""
        return {
            line.split()[3].rpartition(":")[0] for line in self.run("ss", "-Htn", "state", "established").splitlines()
        }

    def pythons(self):
        return [line for line in self.run("sh", "-c", "cat /proc/[0-9]*/comm || true").split() if "python" in line]

    def logs(self):
        return self.run("sh", "-c", 'tail -v -n 50 "$TMPDIR"/*/*/logs/node.log 2>/dev/null || true')

    def power_off(self):
        """Every process ends at once."""
        if self._power.returncode is None:
            self._power.stdin.close()
            for process in (*self._spawned, self._power):
                process.wait(30)

    def close(self):
        self.power_off()
        for process in (*self._spawned, self._power):
            with contextlib.suppress(BrokenPipeError), process:
                pass


class Network:
    def __init__(self, disk):
        self._disk = disk
        self._switch = Machine("switch", None, disk)
        self._configure("link add name switch up type bridge")
        self.machines = []

    def add(self, name):
        machine = Machine(name, f"10.77.0.{len(self.machines) + 1}", self._disk)
        self.machines.append(machine)
        # The switch cannot see the machine's process, so this command keeps to the test's process table.
        cable = f"ip link add name to-{name} up master switch type veth peer name eth0 netns {machine.init.pid}"
        subprocess.run(["nsenter", f"--target={self._switch.init.pid}", "--net", *cable.split()], check=True)
        machine.run("sh", "-c", f"ip address add {machine.ip}/24 dev eth0 && ip link set eth0 up")
        until(lambda: "state UP" in machine.run("ip", "link", "show", "eth0"))
        return machine

    @contextlib.contextmanager
    def cut_off(self, machine):
        """Packets to and from it vanish, and nobody is told."""
        self._configure(f"link set to-{machine.name} nomaster")
        yield
        self._configure(f"link set to-{machine.name} master switch")

    @contextlib.contextmanager
    def mute(self, machine):
        """It still hears the others, but what it sends vanishes."""
        machine.run("tc", "qdisc", "add", "dev", "eth0", "root", "pfifo", "limit", "0")
        yield
        machine.run("tc", "qdisc", "delete", "dev", "eth0", "root")

    def slow_down(self, machine, rate):
        """What is sent to it queues, for up to half a second."""
        self._switch.run("tc", *f"qdisc add dev to-{machine.name} root tbf rate {rate} burst 64k latency 500ms".split())

    def keep_apart(self, *machines):
        """They reach all others, but not each other."""
        for machine in machines:
            self._configure(f"link set to-{machine.name} type bridge_slave isolated on")

    def close(self):
        for machine in (*self.machines, self._switch):
            machine.close()

    def _configure(self, command):
        self._switch.run("ip", *command.split())
