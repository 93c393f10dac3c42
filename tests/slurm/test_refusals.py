"""A cluster that cannot start says why at once, runs no program, and leaves nothing."""

import sys

import pytest

RUN = "print('it ran')"


def check(output, *texts):
    assert all(text in output for text in texts), output
    assert "it ran" not in output
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("command", "code", "text"),
    [
        ("skate slurm other.py", 2, "There is no script 'other.py'"),
        ("skate slurm --num-cpus=many main.py", 2, "--num-cpus takes a plain number"),
        ("SKATE_ENGINE=ray skate slurm main.py", 2, "SKATE_ENGINE is ray"),
        ("env -u SLURM_JOB_ID skate slurm main.py", 1, "Run it in an sbatch script or under salloc"),
        ("SLURM_JOB_ID=99999 skate slurm main.py", 1, "Invalid job id"),
        (f"PATH= {sys.executable} -m skate slurm main.py", 1, "scontrol is not on PATH"),
        ("srun --kill-on-bad-exit=0 --wait=0 skate slurm main.py", 1, "Run `skate slurm` once, without srun"),
        ("skate slurm --interface=ib0 main.py", 1, "on n1: No interface named 'ib0' has an IPv4 address"),
        ("skate slurm --object-store-memory=1e9 main.py", 1, "raise Slurm's --mem"),
    ],
)
def test_a_mistake_is_named(site, command, code, text):
    check(site.salloc(RUN, "--nodes=2", command, code=code), text)


def test_a_job_that_is_over_is_refused(site):
    job = site.submit("", command="true")
    job.wait()
    command = ["env", f"SLURM_JOB_ID={job.id}", "skate", "slurm", site.folder(RUN) / "main.py"]
    check(site.login.run(*command, code=1), f"Slurm job {job.id} is not running")


def test_a_heterogeneous_job_is_refused(site):
    check(site.salloc(RUN, "--ntasks=1 : --ntasks=1", code=1), "Heterogeneous jobs are not supported")


def test_a_host_without_this_python_is_named(site):
    folder = site.folder(RUN)
    (folder / "venv").symlink_to(sys.prefix)
    site.hosts["n2"].run("mount", "-t", "tmpfs", "empty", folder)
    output = site.salloc(RUN, "--nodes=2", f"{folder}/venv/bin/python -m skate slurm main.py", code=1)
    check(output, "No node could start on n2", f"Every host needs {folder}/venv/bin/python")


def test_hosts_that_cannot_reach_the_head_are_named(site):
    check(
        site.salloc(RUN, "--nodes=3", "skate slurm --interface=lo --join-timeout=10 main.py", code=1),
        "there is no node on n2, n3",
        "--interface",
    )
