"""A worker's temporary checkpoints go with it, however it ends."""

import os

import pytest

import skate
from skate.train import Checkpoint
from support import until


@skate.remote
class Holder:
    def hold(self):
        self.checkpoint = Checkpoint.from_dict({"step": 1})
        return self.checkpoint.path


@pytest.fixture
def holders():
    with skate.init(num_cpus=2, num_gpus=0):
        yield Holder.remote(), Holder.remote()


def test_a_killed_workers_are_removed_and_anothers_last_until_shutdown(holders):
    first, second = skate.get([holder.hold.remote() for holder in holders])
    skate.kill(holders[0])
    until(lambda: not os.path.exists(first))
    assert Checkpoint(second).to_dict() == {"step": 1}
    own = Checkpoint.from_dict({"step": 2})
    skate.shutdown()
    assert not os.path.exists(second)
    assert own.to_dict() == {"step": 2}


def test_they_are_where_the_workers_own_tmpdir_says(holders, tmp_path):
    holder = Holder.options(runtime_env={"env_vars": {"TMPDIR": str(tmp_path)}}).remote()
    assert skate.get(holder.hold.remote()).startswith(str(tmp_path))
    skate.kill(holder)
    until(lambda: not os.listdir(tmp_path))
