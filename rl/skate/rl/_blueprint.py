"""All that it takes to build a policy's networks again, in a runner or from a checkpoint."""

from __future__ import annotations

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from skate.rl import _files
from skate.rl._observations import Layout
from skate.rl._spaces import rebuild

MODULE_FILE = "module.json"
_CODE_FILE = "network.pkl"
_ACTIVATIONS = {"fcnet_activation": "fcnet_hiddens", "head_fcnet_activation": "head_fcnet_hiddens"}
_SYNONYMS = {"swish": "silu", None: "linear"}


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    algorithm: str
    observations: dict[str, Any]
    actions: dict[str, Any]
    """The two spaces, as `_spaces.describe` gives them."""
    normalizes_observations: bool
    normalizes_actions: bool
    clips_actions: bool
    model: dict[str, Any]
    network: Any = None
    """The user's own, if there is one."""

    def write(self, folder: Path) -> None:
        """A user's network is code, and its `model` may hold anything, so those are pickled."""
        code = {} if self.network is None else {"network": self.network, "model": self.model}
        _files.write_code(folder / _CODE_FILE, code)
        data = {name: _files.as_data(value) for name, value in vars(self).items() if name not in code}
        _files.write_json(folder / MODULE_FILE, data)

    def check_fits(self, folder: Path) -> None:
        """Refuse saved weights that would load, because their shapes fit, and then mean something else."""
        saved = _files.read_json(folder / MODULE_FILE)
        pairs: dict[str, tuple[Any, Any]] = {}
        if self.actions["kind"] == saved["actions"]["kind"] == "Box":
            pairs["normalize_actions"] = saved["normalizes_actions"], self.normalizes_actions
        if self.network is None and "model" in saved:
            for key, layers in _ACTIVATIONS.items():
                if saved["model"][layers] and self.model[layers]:
                    pairs[key] = saved["model"][key], self.model[key]
            if any(part.is_image for part in Layout(rebuild(self.observations)).parts):
                pairs["conv_activation"] = saved["model"]["conv_activation"], self.model["conv_activation"]
        for name, (theirs, ours) in pairs.items():
            if _SYNONYMS.get(theirs, theirs) != _SYNONYMS.get(ours, ours):
                raise ValueError(
                    f"The policy in {folder} was trained with {name}={theirs!r}, and this one has {ours!r}, so it "
                    "would act otherwise with the same weights. Use the same value, or Algorithm.from_checkpoint()."
                )

    @classmethod
    def read(cls, folder: Path) -> Blueprint:
        data = _files.read_json(folder / MODULE_FILE)
        names = [field.name for field in fields(cls)]
        return cls(
            **{name: data[name] if name in data else _files.read_code(folder / _CODE_FILE, name) for name in names}
        )
