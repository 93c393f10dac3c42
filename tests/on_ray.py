"""The Ray cluster that tests run on under `make test-ray`."""

import contextlib
import gc
import os
from pathlib import Path

import psutil

import skate
from skate._cluster.launch import NODE_OPTIONS
from support import until

_TESTS = Path(__file__).parent


class RayCluster:
    """Ray takes seconds to start and so do its workers, so both serve one test after another while they are clean."""

    def __init__(self):
        is_sandboxed = psutil.net_if_addrs().keys() == {"lo"} and os.environ.get("RAY_USAGE_STATS_ENABLED") == "0"
        assert is_sandboxed, "Ray is only ever started in the sandbox: use `make test-ray`"
        import ray.cluster_utils

        self.ray = ray
        self._cluster = self._nodes = None
        self._is_used = False
        # Ray's workers do not inherit the driver's import path.
        os.environ["PYTHONPATH"] += f":{_TESTS}:{_TESTS.parent / 'examples'}"
        os.environ["SKATE_ENGINE"] = "ray"

    @property
    def address(self):
        return self._cluster.address

    def provide(self, *nodes):
        """Have these nodes running, each given as options. The first is the head."""
        if nodes != self._nodes:
            self.stop()
            self._cluster, self._nodes = self.ray.cluster_utils.Cluster(), nodes
            try:
                for options in nodes:
                    self._cluster.add_node(**{"object_store_memory": 2**30, "include_dashboard": False} | options)
            except BaseException:
                self.stop()  # since Ray would try to join what is left for twenty minutes
                raise
            os.environ["RAY_ADDRESS"] = os.environ["SKATE_ADDRESS"] = self.address

    def start(self, **options):
        """Like `skate.init`, which on Ray takes no options for nodes."""
        self.provide({name.lstrip("_"): options.pop(name) for name in NODE_OPTIONS if name in options})
        if options or self._is_used:
            self.ray.shutdown()
        elif not self.ray.is_initialized():
            self.ray.init(self.address)
        self._is_used = True
        return skate.init(**options)

    def remove_last_node(self):
        self._cluster.remove_node(self._cluster.list_all_nodes()[-1], allow_graceful=False)
        self._nodes = None

    def clean(self):
        """Leave nothing of a test to the next one."""
        skate.shutdown()
        ray, self._is_used = self.ray, False
        if self._cluster is None:
            return
        gc.collect()
        if not (ray.is_initialized() and self._becomes_idle(1)):
            ray.shutdown()  # which ends all that the test started, unless it is detached
            ray.init(self.address)
            if not self._becomes_idle(5):
                return self.stop()
        ray.experimental.internal_kv._internal_kv_del(b":", del_by_prefix=True, namespace="skate")

    def _becomes_idle(self, seconds):
        ray = self.ray

        def is_idle():
            return (
                all(row["State"] == "DEAD" for row in ray._private.state.actors().values())
                and all(row["state"] == "REMOVED" for row in ray.util.placement_group_table().values())
                and ray.available_resources().get("CPU") == ray.cluster_resources().get("CPU")
            )

        with contextlib.suppress(AssertionError):
            return until(is_idle, seconds)

    def stop(self):
        skate.shutdown()
        self.ray.shutdown()
        if self._cluster is not None:
            self._cluster.shutdown()
        self._cluster = self._nodes = None
