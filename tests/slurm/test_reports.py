"""Forms of `scontrol --details show job` that the test site does not produce."""

import pytest

from skate._slurm.allocation import Host, parse

REPORT = """JobId=7 JobName=a
   JobState=RUNNING Reason=None Dependency=(null)
     Nodes=a CPU_IDs=0-3,8 Mem=0 GRES={}
     Nodes=b CPU_IDs=0 Mem=2 GRES=
   TresPerJob=gres/gpu:3
"""


@pytest.mark.parametrize(
    ("gres", "gpus"),
    [
        ("gpu:3(IDX:0,2-3)", 3),
        ("gpu:2080:1(IDX:0)", 1),
        ("gpu:1g.5gb:2(IDX:0-1),gpu:a100:1(IDX:7)", 3),
        ("gpumem:no_consume:8,gpu:h100:4(IDX:0-3),nvme:10", 4),
        ("shard:2(2/4,0/4)", 0),
    ],
)
def test_gpus_of_every_type_are_counted(gres, gpus):
    assert parse(REPORT.format(gres), "7").hosts == [Host("a", gpus, 0), Host("b", 0, 2 * 2**20)]


def test_a_host_without_gpus_asks_for_none():
    first, second = parse(REPORT.format("gpu:3(IDX:0-2)"), "7").steps()
    assert first[-2:] == ["--exclude=b", "--gpus=3"]
    assert second[-2:] == ["--exclude=a", "--gres=none"]
