"""Memory, threads and descriptors stay flat, however long a program runs."""

import json

import pytest

from probes import MiB
from support import run_script

MEASURE = """
    import gc, json, psutil, skate

    def report():
        gc.collect()
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        print(json.dumps({p.pid: [p.memory_info().rss, p.num_threads(), p.num_fds()] for p in processes}))

    echo = skate.remote(lambda value: value)
"""


def assert_flat(output, slack_bytes):
    before, after = map(json.loads, output.splitlines())
    assert len(after) <= len(before)
    for pid in before.keys() & after.keys():
        memory, threads, descriptors = (late - early for early, late in zip(before[pid], after[pid], strict=True))
        assert memory < slack_bytes, (before, after)
        assert threads <= 0 and descriptors <= 0, (before, after)
    return before.keys() & after.keys()


@pytest.mark.timeout(600)
def test_a_million_tasks_leave_everything_flat(tmp_path):
    source = """
    skate.init(num_cpus=2)
    for batch in range(200):
        values = [bytes(50_000), skate.put(batch), *range(4998)]
        assert skate.get([echo.remote(value) for value in values])[1:] == [batch, *range(4998)]
        if batch in (19, 199):
            report()
    """
    # 900,000 tasks lie between the reports, so this is under ten bytes for each.
    survivors = assert_flat(run_script(tmp_path, MEASURE + source, timeout=590).stdout, 8 * MiB)
    assert len(survivors) >= 4


@pytest.mark.timeout(600)
def test_200_clusters_leave_the_driver_flat(tmp_path):
    source = """
    for cycle in range(200):
        with skate.init(num_cpus=1, _temp_dir="."):
            assert len(skate.get(echo.remote(bytes(2**20)))) == 2**20
        if cycle in (19, 199):
            report()
    """
    output = run_script(tmp_path, MEASURE + source, timeout=590).stdout
    assert_flat(output, 4 * MiB)
    assert len(json.loads(output.splitlines()[-1])) == 1
    assert len(list(tmp_path.glob("skate-*/session-*"))) <= 11
