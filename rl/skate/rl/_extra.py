"""Importing this raises if the packages of the `rl` extra are missing. It loads none of them."""

from importlib.util import find_spec

for _package in ("gymnasium", "numpy", "tensorboardX", "torch"):
    if find_spec(_package) is None:
        raise ModuleNotFoundError(
            f'skate.rl needs {_package}, which is not installed. Run `pip install ".[rl]"` in a clone of Skate.',
            name=_package,
        )
