"""Objects outgrow memory safely, on machines with little of anything."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import skate
from probes import MiB, call, echo, stored_bytes
from skate.exceptions import ObjectStoreFullError
from support import run_script, until


def block(number, size=2 * MiB):
    return np.arange(size // 8) + number


def is_block(array, number):
    return np.array_equal(array, block(number, array.nbytes))


def python_with_tmpfs(folder, options):
    """A command that runs Python with a tmpfs over `folder`, in a mount namespace that only it sees."""
    mount = 'mount -t tmpfs -o "$1" tmpfs "$2" && shift 2 && exec "$@"'
    for flags in ([], ["--map-root-user"]) if shutil.which("unshare") else ():
        prefix = ["unshare", "--mount", "--propagation=private", *flags, "sh", "-c", mount, "sh", options, str(folder)]
        if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return (*prefix, sys.executable)
    pytest.skip("needs unshare, and the right to mount in a new namespace")


@pytest.mark.parametrize("store", [skate.put, echo.remote], ids=["put", "returned"])
def test_four_times_the_stores_size_is_read_back(start, store):
    start(object_store_memory=32 * MiB)
    refs = [store(block(number)) for number in range(64)]
    assert all(skate.get([call.remote(is_block, ref, number) for number, ref in enumerate(refs)]))
    assert all(is_block(array, number) for number, array in enumerate(skate.get(refs)))
    del refs
    until(lambda: stored_bytes() == 0)


def test_one_object_may_be_larger_than_the_store(start):
    start(object_store_memory=8 * MiB)
    ref = skate.put(block(1, 40 * MiB))
    skate.get(ref)[:] = 0
    assert is_block(skate.get(echo.remote(ref)), 1)


def test_spilled_space_is_used_again(start):
    start(object_store_memory=8 * MiB, object_spilling_quota=32 * MiB)
    for _ in range(10):
        refs = [skate.put(block(number)) for number in range(12)]
        assert all(is_block(skate.get(ref), number) for number, ref in enumerate(refs))
        del refs


def test_full_quota_is_a_clear_error_that_loses_nothing(start):
    start(object_store_memory=16 * MiB, object_spilling_quota=32 * MiB)
    refs = []
    with pytest.raises(ObjectStoreFullError, match="object_store_memory") as caught:
        for number in range(100):
            refs.append(skate.put(block(number)))
    assert "object_spilling_quota" in str(caught.value)
    assert 20 <= len(refs) <= 24
    with pytest.raises(ObjectStoreFullError):
        skate.get(call.remote(block, 0, 8 * MiB))
    assert all(skate.get([call.remote(is_block, ref, number) for number, ref in enumerate(refs)]))
    refs.clear()
    assert is_block(skate.get(call.remote(block, 5, 8 * MiB)), 5)


def test_full_disk_is_a_clear_error_that_loses_nothing(tmp_path):
    source = """
        import numpy as np, skate
        skate.init(num_cpus=1, object_store_memory=2**24, object_spilling_directory="disk", _temp_dir="disk")
        refs = []
        try:
            for number in range(100):
                refs.append(skate.put(np.full(2**18, number)))
        except skate.exceptions.OutOfDiskError as error:
            print(error)
        assert 10 < len(refs) < 24, len(refs)

        @skate.remote
        def check(array, number):
            print("the log cannot be written either", "x" * 100_000)
            return (array == number).all()

        assert all(skate.get([check.remote(ref, number) for number, ref in enumerate(refs)]))
        assert all((skate.get(ref) == number).all() for number, ref in enumerate(refs))
        refs.clear()
        assert skate.get(skate.put(np.ones(2**20))).all()
    """
    (tmp_path / "disk").mkdir()
    result = run_script(tmp_path, source, command=python_with_tmpfs(tmp_path / "disk", "size=32m"))
    assert str(tmp_path / "disk") in result.stdout


def test_a_gigabyte_passes_with_a_64_mb_dev_shm(tmp_path):
    source = """
        import shutil, numpy as np, skate
        assert shutil.disk_usage("/dev/shm").total == 64 * 2**20
        skate.init(num_cpus=2, object_store_memory=400 * 2**20, object_spilling_quota=0)
        increment = skate.remote(lambda array: array + 1)
        print(sum(int(skate.get(increment.remote(np.zeros(2**27, "u1"))).sum()) for _ in range(8)))
    """
    assert run_script(tmp_path, source, command=python_with_tmpfs("/dev/shm", "size=64m")).stdout == f"{2**30}\n"


SPILLS_AND_SHIPS_CODE = """
    import skate
    session = skate.init(num_cpus=1, object_store_memory=2**21, runtime_env={"py_modules": [__file__]})
    size = skate.remote(lambda data: print(len(data)))
    skate.get(size.remote(bytes(2**23)))
    print(session["session_dir"])
"""


def test_200_character_temp_path_works(tmp_path):
    temp = tmp_path / ("long" * 50)
    temp.mkdir()
    output = run_script(tmp_path, SPILLS_AND_SHIPS_CODE, env={"TMPDIR": str(temp)}).stdout
    assert str(2**23) in output
    assert str(temp) in output


def test_read_only_home_works(tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    env = {"HOME": str(home), "XDG_CACHE_HOME": str(home / ".cache")}
    result = run_script(tmp_path, SPILLS_AND_SHIPS_CODE, env=env, command=python_with_tmpfs(home, "ro"))
    assert str(2**23) in result.stdout
    assert result.stderr == ""
