"""Every Python process that a test starts runs this. It makes torch and its like cheaper to import and to exit with.

A third or more of that cost is the collector, going through their many objects. It still runs as usual at all other
times, and a process that uses none of these packages is left as it is.
"""

import atexit
import gc
import sys
from importlib.machinery import PathFinder

HEAVY = {"lightning", "pandas", "scipy", "sklearn", "statsforecast", "torch", "transformers"}


class Uncollected:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name.partition(".")[0] not in HEAVY or not gc.isenabled():
            return None
        if (spec := PathFinder.find_spec(name, path, target)) is None or spec.loader is None:
            return None

        def exec_module(module):
            del spec.loader.exec_module
            gc.disable()
            try:
                spec.loader.exec_module(module)
            finally:
                if gc.get_count()[0] > 20_000 and not gc.get_freeze_count():
                    gc.freeze()
                    gc.unfreeze()  # which puts them in the oldest generation, without a look at each
                gc.enable()

        spec.loader.exec_module = exec_module
        return spec


@atexit.register
def skip_the_last_collections():
    if HEAVY & sys.modules.keys():
        gc.freeze()


sys.meta_path.insert(sys.meta_path.index(PathFinder), Uncollected)
