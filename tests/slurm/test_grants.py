"""Each node offers what Slurm granted on its host, however the job asked for it."""

import ast
import os
import re

import pytest

OFFERS = """
import skate
skate.init()
amounts = lambda node, *names: tuple(int(node["Resources"].get(name, 0)) for name in names)
print("found", {node["NodeManagerHostname"]: amounts(node, %s) for node in skate.nodes()})
"""
CPUS_AND_GPUS = OFFERS % "'CPU', 'GPU'"

ON_EACH_HOST = """
import os, socket, subprocess, sys
import skate
from skate.util.scheduling_strategies import NodeAffinitySchedulingStrategy as On
skate.init()
look = skate.remote(lambda: %s)
on = {node["NodeManagerHostname"]: On(node["NodeID"], False) for node in skate.nodes()}
print("found", {host: skate.get(look.options(scheduling_strategy=there).remote()) for host, there in on.items()})
"""


def found(output):
    return ast.literal_eval(re.search(r"(?m)^found (.*)", output)[1])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--nodes=2 --ntasks=6", {"n1": (4, 0), "n2": (2, 0)}),
        ("--nodes=2 --cpus-per-task=2 --gres=gpu:1 --mem=700", {"n1": (2, 1), "n2": (2, 1)}),
        ("--nodes=2 --ntasks-per-node=2 --cpus-per-task=2 --gpus-per-task=1", {"n1": (4, 2), "n2": (4, 2)}),
        ("--nodes=2 --gpus-per-node=2 --cpus-per-gpu=2 --mem-per-gpu=300", {"n1": (4, 2), "n2": (4, 2)}),
        ("--nodes=2 --ntasks=3 --gpus=5", {"n1": (1, 2), "n2": (2, 3)}),
        ("--nodes=2 --exclusive --gres=gpu:1", {"n1": (4, 2), "n2": (4, 4)}),
        ("--ntasks=3 --gpus-per-task=n2x:1", {"n2": (3, 3)}),
        ("--gpus=2 --ntasks-per-gpu=2", {"n1": (4, 2)}),
    ],
)
def test_nodes_offer_the_cpus_and_gpus_that_were_granted(site, flags, expected):
    output = site.submit(CPUS_AND_GPUS, flags).wait()
    assert found(output) == expected
    cpus, gpus = map(sum, zip(*expected.values(), strict=True))
    assert re.fullmatch(
        rf"skate slurm: the head .* Hosts: {len(expected)}, CPUs: {cpus}, GPUs: {gpus}.\nfound .*\n", output
    )


def test_gpus_that_the_job_holds_but_never_asked_for_get_a_warning(site):
    output = site.submit(CPUS_AND_GPUS, "--nodes=3 --exclusive").wait()
    assert found(output) == {"n1": (4, 0), "n2": (4, 0), "n3": (8, 0)}
    assert "the job holds 6 GPUs, but Slurm lets it use 0. Ask for them with --gpus-per-node" in output


def test_the_store_and_the_memory_resource_share_what_was_granted(site):
    job = site.submit(OFFERS % "'memory', 'object_store_memory'", "--nodes=2 --ntasks=6 --mem-per-cpu=250")
    assert found(job.wait()) == {"n1": (700 * 2**20, 300 * 2**20), "n2": (350 * 2**20, 150 * 2**20)}


def test_flags_apply_to_every_node(site):
    flags = """--num-cpus=7 --num-gpus=1 --resources='{"disk": 2}' --object-store-memory=100e6 --interface=eth0"""
    script = OFFERS % "'CPU', 'GPU', 'disk', 'object_store_memory'"
    output = site.submit(script, "--nodes=2", f"skate slurm {flags} main.py").wait()
    assert found(output) == dict.fromkeys(["n1", "n2"], (7, 1, 2, 10**8))


def test_workers_may_run_on_all_of_the_granted_cpus(site):
    command = "SLURM_CPU_BIND=map_cpu:0 skate slurm main.py"
    output = site.submit(ON_EACH_HOST % "len(os.sched_getaffinity(0))", "--nodes=2 --ntasks=8", command).wait()
    assert min(found(output).values()) >= min(4, len(os.sched_getaffinity(0)))


def test_workers_have_the_jobs_variables_but_are_not_ranks(site):
    names = ["SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "SLURM_PROCID", "SLURM_NTASKS", "MINE"]
    script = ON_EACH_HOST % f"[os.environ.get(name) for name in {names}]"
    command = f"PATH={site.login.env['PATH']} MINE=kept SLURM_LABELIO=1 skate slurm main.py"
    output = site.submit(script, "--nodes=2 --ntasks=3 --cpus-per-task=2 --export=SLURM_CONF", command).wait()
    assert found(output) == {"n1": ["2", "4", None, None, "kept"], "n2": ["2", "2", None, None, "kept"]}


def test_a_process_that_a_task_starts_joins_the_same_cluster(site):
    count = "import skate; skate.init('auto'); print(len(skate.nodes()))"
    script = ON_EACH_HOST % f"int(subprocess.check_output([sys.executable, '-c', {count!r}]))"
    assert found(site.submit(script, "--nodes=2").wait()) == {"n1": 2, "n2": 2}


def test_each_task_of_an_array_has_its_own_cluster(site):
    job = site.submit(ON_EACH_HOST % "os.environ['SLURM_ARRAY_TASK_ID']", "--array=1-2 --nodelist=n3")
    job.wait()
    site.await_idle()
    assert sorted(found(path.read_text())["n3"] for path in job.folder.glob("*.out")) == ["1", "2"]
    assert "Hosts: 1," in job.output


def test_two_jobs_share_hosts_and_nothing_else(site):
    script = """
    import os, time
    import ray

    ray.init(address="auto", namespace="same")

    @ray.remote(num_gpus=1)
    class Holder:
        def look(self):
            return os.environ["SLURM_JOB_ID"], os.environ["SLURMD_NODENAME"], os.environ["CUDA_VISIBLE_DEVICES"]

    holders = [Holder.options(name=f"holder-{n}").remote() for n in range(2)]
    print("found", ray.get([holder.look.remote() for holder in holders]), flush=True)
    while not os.path.exists("go"):
        time.sleep(0.05)
    print("still", len(ray.get([holder.look.remote() for holder in holders])), len(ray.nodes()))
    """
    jobs = [site.submit(script, "--nodes=2 --cpus-per-task=2 --gpus-per-node=1") for _ in range(2)]
    for job in jobs:
        job.await_output("found")
        assert {id for id, _, _ in found(job.output)} == {job.id}
    held = sorted((host, gpu) for job in jobs for _, host, gpu in found(job.output))
    assert held == [("n1", "0"), ("n1", "1"), ("n2", "0"), ("n2", "1")]
    assert "Nothing" in site.hosts["n1"].skate("stop")
    site.login.run("scancel", jobs[0].id)
    jobs[0].wait("CANCELLED", None)
    jobs[1].release()
    assert "still 2 2" in jobs[1].wait()
