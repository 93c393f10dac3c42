"""Stand-ins for the parts of Ray that Skate leaves out.

Libraries import several of these without using them. So any name can be imported from one, subclassed, or used in an
annotation or `isinstance`. Only calling it fails.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from skate._compat.names import ray_name

_GRAPHS = "ray.dag graphs. Call .remote() and pass the refs on"
_COLLECTIVES = "Ray's collective operations. Use torch.distributed between the actors"
_OFFLINE = "offline reinforcement learning. Train PPO, DQN, SAC or IMPALA in an environment"
_EXTERNAL = "environments that call a policy server. Wrap yours as a gymnasium.Env"
_NETWORKS = "RLlib's classes for custom models. Pass a torch.nn.Module to rl_module(network=...)"
_RULES = "RLlib's classes for custom update rules. Use PPO, DQN, SAC or IMPALA"

REFUSED = {
    "air.integrations": "Ray's integrations with experiment trackers. Call the tracker's own client",
    "autoscaler": "the autoscaler or the cluster launcher. Start the machines yourself",
    "cross_language": "calls to Java or C++. Wrap the other program in a Python task",
    "dag": _GRAPHS,
    "data.dataset_pipeline": "DatasetPipeline, which Ray has removed too. Iterate the dataset for each epoch",
    "data.llm": "Ray Data's LLM wrappers. Call the model's own engine in map_batches",
    "experimental.channel": _GRAPHS,
    "experimental.collective": _COLLECTIVES,
    "experimental.compiled_dag_ref": _GRAPHS,
    **{f"rl.algorithms.{name}": _OFFLINE for name in ("bc", "cql", "iql", "marwil")},
    "rl.algorithms.dreamerv3": "DreamerV3. Use PPO, DQN, SAC or IMPALA",
    "rl.connectors.connector_v2": "custom connectors. Wrap the environment",
    "rl.core.learner": _RULES,
    "rl.core.rl_module.apis": _NETWORKS,
    "rl.core.rl_module.multi_rl_module": "multi-agent training. Train one agent, with the others in its environment",
    "rl.core.rl_module.torch": _NETWORKS,
    "rl.env.policy_client": _EXTERNAL,
    "rl.env.policy_server_input": _EXTERNAL,
    "rl.evaluation": "RLlib's rollout workers. Use the algorithm's env_runner_group",
    "rl.models": _NETWORKS,
    "rl.offline": _OFFLINE,
    "rl.policy": "RLlib's Policy classes. Use the algorithm's get_policy(), or RLModule.from_checkpoint()",
    "serve.air_integrations": "PredictorDeployment, which Ray has removed too. Load the checkpoint in a deployment",
    "serve.drivers": "DAGDriver, which Ray has removed too. Compose deployments through handles",
    "serve.llm": "Serve's LLM wrappers. Deploy the model's own engine as a class",
    "train.batch_predictor": "BatchPredictor, which Ray has removed too. Load the checkpoint in a task or actor",
    "train.horovod": "Horovod. Use TorchTrainer",
    "train.lightgbm": "Ray's LightGBM trainer. Call LightGBM inside a task",
    "train.tensorflow": "TensorFlow. Use TorchTrainer",
    "train.v2.jax": "JAX. Use TorchTrainer",
    "train.xgboost": "Ray's XGBoost trainer. Call XGBoost inside a task",
    "util.collective": _COLLECTIVES,
    "util.dask": "Dask on Ray. Use one of Dask's own schedulers",
    "util.horovod": "Horovod. Use torch.distributed between the actors",
    "util.lightgbm": "Ray's LightGBM trainer. Call LightGBM inside a task",
    "util.sgd.tf": "TensorFlow. Use util.sgd.TorchTrainer",
    "util.spark": "Ray on Spark. Call skate.init() on one machine",
    "util.tpu": "TPUs. Schedule them as a custom resource",
    "util.xgboost": "Ray's XGBoost trainer. Call XGBoost inside a task",
    "workflow": "workflows, which Ray has removed too. Call .remote() and pass the refs on",
}
"""By module, with all that is below it: what it offers, and what to do instead."""

_CROSS_LANGUAGE = ("cpp_function", "java_actor_class", "java_function")
_PARENTS = {name.rpartition(".")[0] for name in REFUSED} - {""}


def top_level(name: str) -> object | None:
    """The stand-in for `ray.<name>`, if it is refused."""
    if name in _CROSS_LANGUAGE:
        function: object = getattr(importlib.import_module("skate.cross_language"), name)
        return function
    return importlib.import_module(f"skate.{name}") if name in REFUSED else None


class RefusalFinder:
    """Supplies the stand-ins, and an empty parent where Skate has none.

    It answers to `skate.*`, because that is the name that Python looks for in `from ray.util import collective`.
    """

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, below = name.partition(".")
        if package == "skate" and (below in _PARENTS or _reason(name)):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return _RefusedModule(spec.name) if _reason(spec.name) else None

    def exec_module(self, module: ModuleType) -> None:
        """Names are made as they are asked for."""


class _RefusedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, stand_in := _Refused.named(self.__name__, name))
        return stand_in

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self.__name__,)


class _Refused(type):
    """The type of each stand-in, since nothing says whether the name was a class, a function or a module."""

    _ray_name: str
    _why: str

    @classmethod
    def named(cls, module: str, qualname: str) -> _Refused:
        name = f"{ray_name(module)}.{qualname}"
        fields = {"__module__": module, "__qualname__": qualname, "_ray_name": name, "_why": _reason(module)}
        return cls(qualname.rpartition(".")[2], (), fields)

    def __getattr__(cls, name: str) -> Any:
        # A user's subclass has the attributes that it defines, and no others.
        if name.startswith("_") or "_ray_name" not in vars(cls):
            raise AttributeError(name)
        setattr(cls, name, stand_in := _Refused.named(cls.__module__, f"{cls.__qualname__}.{name}"))
        return stand_in

    def __getitem__(cls, parameters: object) -> _Refused:
        return cls

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"Cannot use {cls._ray_name}: Skate does not support {cls._why}.")


def _reason(module: str) -> str | None:
    return next((why for name, why in REFUSED.items() if f"{module}.".startswith(f"skate.{name}.")), None)
