"""All that it takes to build a policy's networks again, in a runner or from a checkpoint."""

from __future__ import annotations

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from skate.rl import _files

MODULE_FILE = "module.json"
_CODE_FILE = "network.pkl"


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

    @classmethod
    def read(cls, folder: Path) -> Blueprint:
        data = _files.read_json(folder / MODULE_FILE)
        names = [field.name for field in fields(cls)]
        return cls(
            **{name: data[name] if name in data else _files.read_code(folder / _CODE_FILE, name) for name in names}
        )
