"""The engine that hands Skate's calls to a Ray cluster. No other part imports Ray, and this one only once it is chosen.

What runs in Ray's workers needs only the standard library, Ray and what `shipping` sends.
"""

from __future__ import annotations

import importlib.util
import os
from typing import Any

from skate._engine import Engine


def connect(options: dict[str, Any]) -> Engine:
    if os.environ.get("SKATE_ALIAS_RAY") == "1":
        raise RuntimeError(
            "The Ray engine needs the real Ray, but `ray` stands for Skate here, because of `skate run`, `skate slurm` "
            "or skate.alias_ray(). Import skate and run the program with plain `python`, or leave the engine out."
        )
    if importlib.util.find_spec("ray") is None:
        raise ModuleNotFoundError(
            "The Ray engine needs Ray, in the version that the cluster runs: pip install ray==VERSION",
            name="ray",
        )
    from skate._ray.private import check_names

    check_names()

    from skate._ray.joining import join

    return join(options)
