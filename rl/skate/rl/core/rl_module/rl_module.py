"""A policy: its networks, with all that turns observations into their inputs and their outputs into actions."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from skate.rl import _files, _registry
from skate.rl._actions import Actions
from skate.rl._blueprint import Blueprint
from skate.rl._networks import Builder
from skate.rl._observations import Features, Layout
from skate.rl._quick_policy import Act
from skate.rl._spaces import rebuild
from skate.rl.core import DEFAULT_MODULE_ID, Columns

__all__ = ["RLModule", "RLModuleSpec"]

_WEIGHTS_FILE = "weights.pt"


@dataclass
class RLModuleSpec:
    """RLlib's other way to give a `model_config`."""

    module_class: Any = None
    model_config: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.module_class is not None:
            raise ValueError(
                "Skate does not support an RLModule class of your own. Pass a torch.nn.Module that makes features to "
                "rl_module(network=...), and the algorithm adds its heads."
            )


class RLModule(nn.Module):  # type: ignore[misc]
    """An algorithm's subclass makes the networks in `_build`. Its `forward` maps features to the policy's outputs."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.blueprint, self.model_config = blueprint, blueprint.model
        self.observation_space, self.action_space = rebuild(blueprint.observations), rebuild(blueprint.actions)
        self.layout = Layout(self.observation_space)
        self.features = Features(self.layout, blueprint.normalizes_observations)
        self.actions = Actions(self.action_space, blueprint.normalizes_actions, blueprint.clips_actions)
        self.register_buffer("_anchor", torch.empty(0), persistent=False)
        self._build(Builder(self.layout, blueprint.model, blueprint.network))
        self.eval()

    def _build(self, builder: Builder) -> None:
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return self._anchor.device

    def distribution(self, outputs: torch.Tensor) -> Any:
        return self.actions.distribution(outputs)

    def choose(self, outputs: torch.Tensor, explore: bool, generator: torch.Generator | None = None) -> torch.Tensor:
        """The actions, as the policy has them."""
        distribution = self.distribution(outputs)
        return distribution.sample(generator) if explore else distribution.mode()

    def outputs_for(self, packed: torch.Tensor) -> torch.Tensor:
        return self(self.features(packed.to(self.device)))

    def _quick_explorer(self, steps: int, rows: int, generator: torch.Generator) -> Act | None:
        """What draws actions for so many steps more quickly than `choose` does, if anything can."""
        return None

    def forward_inference(self, batch: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """The inputs of the action distribution, for the observations in `batch["obs"]`."""
        return self._results(batch, explore=False)

    def forward_exploration(self, batch: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        return self._results(batch, explore=True)

    def _results(self, batch: Mapping[str, Any], explore: bool) -> dict[str, torch.Tensor]:
        with torch.no_grad():
            return {Columns.ACTION_DIST_INPUTS: self.outputs_for(self.layout.pack_batch(batch[Columns.OBS]))}

    def get_inference_action_dist_cls(self) -> Any:
        """Its `from_logits` makes a distribution from `action_dist_inputs`."""
        return SimpleNamespace(from_logits=self.distribution)

    get_exploration_action_dist_cls = get_inference_action_dist_cls

    def compute_actions(self, observations: Any, explore: bool = False) -> np.ndarray:
        """An action that the environment can take, for each of a sequence of observations."""
        return np.asarray(self._act_on(observations, explore), self.action_space.dtype)

    def compute_single_action(self, observation: Any, explore: bool = False) -> Any:
        return self._act_on([observation], explore)[0]

    def _act_on(self, observations: Any, explore: bool) -> list[Any]:
        rows = np.empty((len(observations), self.layout.width), self.layout.dtype)
        for row, observation in zip(rows, observations, strict=True):
            try:
                self.layout.pack(observation, row)
                if fault := self.layout.check(row[None]):
                    raise ValueError(fault[1])
            except ValueError as error:
                raise ValueError(f"Cannot act on {reprlib.repr(observation)}: {error}.") from None
        with torch.no_grad():
            return self.actions.each(self.choose(self.outputs_for(torch.from_numpy(rows)), explore))

    def get_state(self) -> dict[str, np.ndarray]:
        """A copy of the weights, and of the statistics that normalise observations."""
        return {name: tensor.cpu().numpy().copy() for name, tensor in self.state_dict().items()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """It changes nothing unless all of it fits."""
        own = self.state_dict()
        for name in [*own, *state]:
            here, given = (tuple(each[name].shape) if name in each else "absent" for each in (own, state))
            if here != given:
                raise ValueError(
                    f"These weights are for another network: {name} is {given} in them, and {here} here. "
                    "Use the same algorithm, spaces, model_config and observation_filter."
                )
        for name, tensor in own.items():
            value = state[name]
            tensor.copy_(value if isinstance(value, torch.Tensor) else torch.tensor(value))

    def save_to_path(self, path: str | os.PathLike[str]) -> str:
        folder = Path(path).expanduser().absolute()
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(self.state_dict(), folder / _WEIGHTS_FILE)
        self.blueprint.write(folder)
        return str(folder)

    def restore_from_path(self, path: _files.Source) -> None:
        with _files.opened(path) as folder:
            folder = _module_folder(folder)
            self.blueprint.check_fits(folder)
            self.set_state(_files.read_tensors(folder / _WEIGHTS_FILE))

    @staticmethod
    def from_checkpoint(path: _files.Source) -> Any:
        """Load a policy, with no cluster or environment. The folder `rl_module` gives it in a dict, by its id."""
        with _files.opened(path) as folder:
            blueprint = Blueprint.read(_module_folder(folder))
            module = make_module(blueprint)
            module.restore_from_path(folder)
            return {DEFAULT_MODULE_ID: module} if (folder / DEFAULT_MODULE_ID).is_dir() else module

    def export(self, path: str | os.PathLike[str]) -> str:
        """Write a file for `torch.export.load`, which maps a batch of observations to the best actions."""
        on_cpu = make_module(self.blueprint)
        on_cpu.set_state(self.state_dict())
        example = self.layout.nest(lambda part: torch.from_numpy(np.zeros((2, *part.space.shape), part.space.dtype)))
        batch = torch.export.Dim("batch")
        shapes = self.layout.nest(lambda part: {0: batch})
        program = torch.export.export(
            _Greedy(on_cpu.requires_grad_(False)), (example,), dynamic_shapes=(shapes,), strict=False
        )
        torch.export.save(program, path)
        return os.fspath(path)


class _Greedy(nn.Module):  # type: ignore[misc]
    def __init__(self, module: RLModule) -> None:
        super().__init__()
        self.policy = module

    def forward(self, observations: Any) -> torch.Tensor:
        policy = self.policy
        return policy.actions(policy.choose(policy.outputs_for(policy.layout.pack_batch(observations)), explore=False))


def make_module(blueprint: Blueprint) -> RLModule:
    module: RLModule = _registry.algorithm_class(blueprint.algorithm)._module_class(blueprint)
    return module


def _module_folder(folder: Path) -> Path:
    inner = (folder / _files.MODULE_FOLDER, folder / DEFAULT_MODULE_ID)
    return next((each for each in inner if each.is_dir()), folder)
