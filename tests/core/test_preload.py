import gc
import sys

import pytest

import skate


def test_the_very_next_worker_starts_with_a_preloaded_package(start):
    class Probe:
        def has(self, module):
            return module in sys.modules

    start()
    skate.util.preload("sklearn", "no_such_package")
    assert skate.get(skate.remote(Probe).remote().has.remote("sklearn"))


@pytest.mark.parametrize("way", ["path", "working_dir"])
def test_a_jobs_own_copy_of_a_package_wins_over_the_preloaded_one(start, tmp_path, monkeypatch, way):
    def origin():
        import numpy

        return numpy.ORIGIN

    (tmp_path / "numpy.py").write_text("ORIGIN = 'mine'")
    if way == "path":
        monkeypatch.syspath_prepend(tmp_path)
    start(runtime_env={"working_dir": str(tmp_path)} if way == "working_dir" else None)
    skate.util.preload("numpy")
    assert skate.get(skate.remote(origin).options(runtime_env={"env_vars": {"NEW": "worker"}}).remote()) == "mine"


def test_a_worker_with_a_gpu_does_not_wait_for_a_preload(start, tmp_path, monkeypatch):
    (tmp_path / "sklearn").mkdir()
    (tmp_path / "sklearn" / "__init__.py").write_text("import signal; signal.pause()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    start(num_gpus=1)
    skate.util.preload("sklearn")
    held = skate.remote(lambda: 0).options(runtime_env={"env_vars": {"NEW": "worker"}}).remote()
    assert skate.get(skate.remote(num_gpus=1)(lambda: 1).remote(), timeout=20) == 1
    assert not skate.wait([held], timeout=0)[0]


def test_loading_a_function_leaves_the_collector_as_it_was(start):
    start(num_cpus=1)
    assert skate.get(skate.remote(lambda: (gc.isenabled(), gc.disable())).remote())[0]
    assert not skate.get(skate.remote(lambda: gc.isenabled()).remote())
