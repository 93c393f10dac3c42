"""However the program or its job ends, the cluster ends too. The `site` fixture checks that no process is left."""

import pytest

from slurm.site import KILL_WAIT_S
from support import until

BUSY = """
import os, signal, socket, subprocess, sys, time
import skate

@skate.remote(num_cpus=1, max_restarts=1, max_task_retries=1)
class Busy:
    def __init__(self):
        subprocess.Popen(["sleep", "1000"], start_new_session=True)

    def host(self):
        return socket.gethostname()

def hosts():
    return sorted(skate.get([actor.host.remote() for actor in actors]))

def await_release():
    print("ready", flush=True)
    while not os.path.exists("go"):
        time.sleep(0.05)

actors = [Busy.remote() for _ in range(2)]
assert hosts() == ["n1", "n2"]
"""
TWO = "--nodes=2"
# The job goes on, so it is not Slurm that cleans up.
THEN_WAIT = 'skate slurm main.py; echo "code $?"; while [ ! -e go ]; do read -rt 0.1 <> <(:); done; true'


def others(site):
    return [process for process in site.processes() if process.info["name"] not in ("slurmstepd", "slurm_script")]


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("pass", 0),
        ("sys.exit(7)", 7),
        ("raise EOFError('mine')", 1),
        ("os._exit(3)", 3),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137),
        ("os.kill(os.getpid(), signal.SIGINT); time.sleep(60)", 130),
    ],
)
def test_the_exit_code_is_the_programs_and_the_nodes_end_with_it(site, ending, code):
    job = site.submit(BUSY + ending, TWO, THEN_WAIT)
    job.await_output(f"code {code}\n")
    until(lambda: not others(site))
    job.release()
    output = job.wait()
    assert "srun" not in output
    assert output.count("skate slurm:") == 1
    assert ("EOFError: mine" in output) == (code == 1)


def test_the_command_returns_only_once_the_nodes_have_gone(site):
    command = "skate slurm main.py && skate slurm main.py && squeue --steps --noheader --format=step:%j"
    output = site.submit(BUSY, TWO, command).wait()
    assert output.count("Hosts: 2") == 2
    assert "step:skate" not in output


def test_a_forked_child_neither_ends_the_cluster_nor_keeps_it(site):
    script = f"""{BUSY}
if not (child := os.fork()):
    sys.exit()
os.waitpid(child, 0)
print("after", hosts(), flush=True)
if not os.fork():
    await_release()
    os._exit(0)
"""
    job = site.submit(script, TWO, THEN_WAIT)
    job.await_output("code 0")
    assert "after ['n1', 'n2']" in job.output
    until(lambda: len(others(site)) == 1)
    job.release()
    job.wait()


def files_besides_logs(host):
    return host.run("sh", "-c", 'find "$TMPDIR" /dev/shm -type f ! -path "*/logs/*" ! -path "*/running/*"')


def test_scancel_ends_everything_without_waiting_for_sigkill(site):
    script = BUSY.replace("actors = ", "skate.init(runtime_env={'working_dir': '.'})\nactors = ") + "await_release()"
    job = site.submit(script, TWO)
    job.await_output("ready")
    assert "main.py" in files_besides_logs(site.hosts["n2"])
    site.login.run("scancel", job.id)
    until(lambda: not site.processes(), KILL_WAIT_S / 2)
    assert "Traceback" not in job.wait("CANCELLED", None)
    assert not any(map(files_besides_logs, site.hosts.values()))


def test_scancel_with_sigkill_leaves_nothing(site):
    job = site.submit(BUSY + "await_release()", TWO)
    job.await_output("ready")
    site.login.run("scancel", "--signal=KILL", job.id)
    job.wait("CANCELLED", None)


def test_the_time_limit_lets_the_program_handle_sigterm(site):
    script = BUSY + "signal.signal(signal.SIGTERM, lambda *_: sys.exit('saved'))\nawait_release()"
    job = site.submit(script, f"{TWO} --time=10", "exec skate slurm main.py")
    job.await_output("ready")
    site.login.run("scontrol", "update", f"JobId={job.id}", "EndTime=now+2")  # Slurm looks every 30 s
    assert "saved" in job.wait("TIMEOUT", None)


@pytest.mark.parametrize("whom", [[], ["--batch"]], ids=["steps", "batch"])
def test_a_warning_signal_reaches_the_program_and_spares_the_cluster(site, whom):
    script = f"""{BUSY}
signal.signal(signal.SIGUSR1, lambda *_: open("go", "x").close())
await_release()
print("after", hosts(), [node["Alive"] for node in skate.nodes()])
"""
    job = site.submit(script.replace("max_restarts=1", "max_restarts=0"), TWO, "exec skate slurm main.py")
    job.await_output("ready")
    site.login.run("scancel", "--signal=USR1", *whom, job.id)
    assert "after ['n1', 'n2'] [True, True]" in job.wait()


def test_a_node_that_crashes_is_replaced(site):
    job = site.submit(BUSY + "await_release()\nprint('after', hosts())", TWO)
    job.await_output("ready")
    site.nodes("n2")[0].kill()
    job.release()
    output = job.wait()
    assert "the node on n2 was killed by SIGKILL" in output
    assert "after ['n1', 'n2']" in output


def test_the_heads_crash_fails_the_job(site):
    job = site.submit(BUSY + "await_release()\nhosts()", TWO)
    job.await_output("ready")
    site.nodes("n1")[0].kill()
    job.await_output("the node on n1 was killed by SIGKILL")
    job.release()
    job.wait("FAILED", "1:0")


def test_under_salloc_the_program_runs_where_the_shell_does_and_has_its_input(site):
    script = BUSY + "print(socket.gethostname(), input(), sys.argv[1:]); sys.exit(5)"
    output = site.salloc(script, TWO, "echo typed | skate slurm -m main --num-cpus 'a b' -h", code=5)
    assert "login typed ['--num-cpus', 'a b', '-h']" in output


def test_ctrl_c_is_the_programs_to_handle(site):
    script = f"""{BUSY}
try:
    os.killpg(0, signal.SIGINT)
    time.sleep(60)
except KeyboardInterrupt:
    print("after", hosts())
"""
    assert "after ['n1', 'n2']" in site.salloc(script, TWO, "setsid --wait skate slurm main.py")


def test_the_program_can_run_steps_of_its_own(site):
    script = BUSY + "subprocess.run(['srun', 'echo', 'a step'], check=True, timeout=30)"
    assert site.submit(script, TWO).wait().count("a step") == 2


def test_with_no_kill_the_program_outlives_a_host(own_site):
    script = f"""{BUSY}
await_release()
while all(node["Alive"] for node in skate.nodes()):
    time.sleep(0.1)
print("after", skate.get(skate.remote(num_cpus=0)(lambda: socket.gethostname()).remote()))
"""
    job = own_site.submit(script, f"{TWO} --no-kill")
    job.await_output("ready")
    own_site.hosts["n2"].power_off()
    own_site.login.run("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")  # Slurm would take minutes
    job.release()
    assert "after n1" in job.wait()
    until(lambda: not own_site.processes())
