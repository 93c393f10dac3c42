import os

import pytest

from skate._node import machine


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))

    def make(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return tmp_path, tmp_path / "membership"

    return make


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("0::/pod/app", {"pod/cpu.max": "400000 100000", "pod/app/cpu.max": "max 100000"}, 4),
        ("3:cpu,cpuacct:/docker/unseen", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ("", {}, 64),
    ],
)
def test_cpus_follow_the_tightest_cgroup(cgroups, membership, files, cpus):
    assert machine.cpu_count(*cgroups(membership, files)) == cpus


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/app", {"pod/memory.max": "1000000", "pod/app/memory.max": "max"}),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": "1000000", "memory/memory.limit_in_bytes": str(2**63)}),
    ],
)
def test_memory_follows_the_tightest_cgroup(cgroups, membership, files):
    assert machine.memory_limit(*cgroups(membership, files))[0] == 1_000_000
