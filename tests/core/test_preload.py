import sys

import skate


def test_the_very_next_worker_starts_with_a_preloaded_package(start):
    class Probe:
        def has(self, module):
            return module in sys.modules

    start()
    skate.util.preload("sklearn", "no_such_package")
    assert skate.get(skate.remote(Probe).remote().has.remote("sklearn"))
