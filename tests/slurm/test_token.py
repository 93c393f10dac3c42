import subprocess

from network.machines import TOKEN

SCRIPT = """
import os, subprocess, time
import skate

skate.get(skate.remote(lambda: print(os.environ)).remote())
print(os.environ)
with open("token", "wb") as file:
    subprocess.run(["skate", "get-auth-token"], stdout=file, check=True)
print("address", os.environ["SKATE_ADDRESS"], "ready", flush=True)
while not os.path.exists("go"):
    time.sleep(0.05)
"""


def test_each_run_has_a_token_of_its_own_that_shows_nowhere(site):
    job = site.submit(SCRIPT, "--nodes=2", f"SKATE_AUTH_TOKEN={TOKEN} skate slurm main.py")
    job.await_output(" ready")
    token = (job.folder / "token").read_text().strip()
    (job.folder / "token").unlink()
    assert len(token) == 64

    assert len(site.nodes()) == 2
    assert token not in str([process.info for process in site.processes()])
    for machine in site.network.machines:  # Slurm's logs and state, the job's output, and each home and temp folder
        search = ["grep", "-rlF", "--devices=skip", "--file=-", site.shared.parent]
        search = machine.spawn(*search, stdin=subprocess.PIPE, text=True)
        assert search.communicate(token)[0] == ""
        assert search.returncode == 1

    address = job.output.split()[-2]
    status = ["skate", "status", f"--address={address}"]
    assert "refused this machine's token" in site.login.run("env", f"SKATE_AUTH_TOKEN={TOKEN}", *status, code=1)
    assert "2 alive" in site.login.run("env", f"SKATE_AUTH_TOKEN={token}", *status)
    assert "2 alive" in site.hosts["n2"].run(*status)
    job.release()
    assert TOKEN not in job.wait()
