"""What runners and learners hold, and where they run.

Unless the config says otherwise they hold no CPU, so they fit any cluster and keep no other work out of it.
"""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

import torch

import skate
from skate.tune import PlacementGroupFactory
from skate.util import get_current_placement_group
from skate.util.scheduling_strategies import PlacementGroupSchedulingStrategy

if TYPE_CHECKING:
    from skate.rl.algorithms.algorithm_config import AlgorithmConfig

Bundle = dict[str, float]


def runner_bundle(config: AlgorithmConfig) -> Bundle:
    custom = config.custom_resources_per_env_runner
    return _held({"CPU": config.num_cpus_per_env_runner, "GPU": config.num_gpus_per_env_runner, **custom})


def learner_bundle(config: AlgorithmConfig) -> Bundle:
    return _held({"CPU": config.num_cpus_per_learner, "GPU": config.num_gpus_per_learner})


def runner_options(config: AlgorithmConfig, position: int) -> dict[str, Any]:
    """An actor's options. In a trial's placement group, the runners' bundles follow the trial's own."""
    bundle, strategy = runner_bundle(config), "SPREAD"
    custom = {name: amount for name, amount in bundle.items() if name not in ("CPU", "GPU")}
    # An actor that names nothing holds nothing either, but keeps off nodes that have no CPUs.
    options = {"num_cpus": bundle.get("CPU", 0), "num_gpus": bundle.get("GPU"), "resources": custom} if bundle else {}
    if (group := get_current_placement_group()) is None:
        return options | {"scheduling_strategy": strategy}
    first, *others = enumerate(group.bundle_specs)
    roomy = [index for index, spec in [*others, first] if not Counter(bundle) - Counter(spec)] or [-1]
    place = PlacementGroupSchedulingStrategy(group, roomy[position % len(roomy)])
    return {"num_cpus": 0} | options | {"scheduling_strategy": place}


def trial_request(config: AlgorithmConfig) -> PlacementGroupFactory:
    """A CPU for the trial and for each of its actors, as far as the cluster has them. Explicit requests are kept."""
    own_gpus = 0 if config.num_learners else config.num_gpus or config.num_gpus_per_learner
    bundles = [_held({"CPU": config.num_cpus_for_main_process, "GPU": own_gpus})]
    actors = _actors(config)
    asked = config.num_cpus_for_main_process + sum(bundle.get("CPU", 0) for bundle, _ in actors)
    spare = skate.cluster_resources().get("CPU", 0) - asked if skate.is_initialized() else len(actors)
    for bundle, cpus in actors:
        if cpus is None and spare >= 1 and not bundle:
            bundle, spare = {"CPU": 1}, spare - 1
        bundles += [bundle] * bool(bundle)
    return PlacementGroupFactory(bundles)


def check_room(config: AlgorithmConfig) -> None:
    """Each actor may fit by itself when they do not fit together, and then the last would wait for ever."""
    needed = sum((Counter(bundle) for bundle, _ in _actors(config)), Counter[str]())
    present = skate.cluster_resources()
    for name, amount in needed.items():
        if amount > present.get(name, 0) + 1e-6:
            raise ValueError(
                f"The env runners and learners ask for {amount:g} {name} in all, and the cluster has "
                f"{present.get(name, 0):g}. Use fewer of them, ask for less for each, or add nodes first."
            )


def device_for(option: str, config: AlgorithmConfig) -> torch.device:
    """The device of a process whose GPUs are set by this option."""
    if not getattr(config, option) or config._fake_gpus:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ValueError(
            f"{option} is {getattr(config, option)}, but torch {torch.__version__} finds no GPU. "
            "Install a build of torch for CUDA, or set it to 0."
        )
    return torch.device("cuda", torch.cuda.current_device())


def _actors(config: AlgorithmConfig) -> list[tuple[Bundle, float | None]]:
    """Each one's bundle, and the CPUs that it was given in so many words."""
    evaluation = config._for_evaluation()
    return [
        *[(runner_bundle(config), config.num_cpus_per_env_runner)] * config.num_env_runners,
        *[(runner_bundle(evaluation), evaluation.num_cpus_per_env_runner)] * evaluation.num_env_runners,
        *[(learner_bundle(config), config.num_cpus_per_learner)] * config.num_learners,
    ]


def _held(amounts: dict[str, Any]) -> Bundle:
    return {name: amount for name, amount in amounts.items() if amount}
