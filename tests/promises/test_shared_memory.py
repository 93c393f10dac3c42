"""A worker's semaphores and shared memory leave `/dev/shm` with it, and nobody else's do."""

import multiprocessing
import os
from multiprocessing.shared_memory import SharedMemory

import pytest

import skate
from probes import node_process
from support import until


@skate.remote
class Holder:
    def create(self):
        self.lock, self.block = multiprocessing.get_context("spawn").Lock(), SharedMemory(create=True, size=4096)
        return [f"/dev/shm/sem.{self.lock._semlock.name[1:]}", f"/dev/shm/{self.block.name}"]

    def attach(self, name):
        self.attached = SharedMemory(name)

    def crash(self):
        os._exit(1)


ENDINGS = {
    "kill": lambda actors: skate.kill(actors[0]),
    "dropped handle": list.clear,
    "crash": lambda actors: actors[0].crash.options(num_returns=0).remote(),
    "shutdown": lambda actors: skate.shutdown(),
    "node killed": lambda actors: node_process().kill(),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_what_a_worker_created_goes_and_what_it_attached_to_stays(start, ending):
    start()
    programs = SharedMemory(create=True, size=4096)
    actors = [Holder.remote()]
    try:
        _, files = skate.get([actors[0].attach.remote(programs.name), actors[0].create.remote()])
        assert all(map(os.path.exists, files))
        ENDINGS[ending](actors)
        until(lambda: not any(map(os.path.exists, files)))
        skate.shutdown()
        assert os.path.exists(f"/dev/shm/{programs.name}")
    finally:
        programs.unlink()
