"""Importing this raises if the packages of the `rl` extra are missing. It loads none of them."""

from importlib.util import find_spec

if _missing := [package for package in ("gymnasium", "numpy", "torch") if find_spec(package) is None]:
    raise ModuleNotFoundError(
        f"skate.rl needs {', '.join(_missing)}. Run `pip install {' '.join(_missing)}`, "
        'or `pip install ".[rl]"` in a clone of Skate.',
        name=_missing[0],
    )
