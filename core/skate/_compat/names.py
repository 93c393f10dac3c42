"""Ray's name for each of Skate's modules, and the reverse. They differ in the first part, and for `rl`."""

from __future__ import annotations

import re


def skate_name(ray_name: str) -> str:
    return re.sub(r"^skate\.rllib\b", "skate.rl", "skate" + ray_name.removeprefix("ray"))


def ray_name(skate_name: str) -> str:
    return re.sub(r"^ray\.rl\b", "ray.rllib", "ray" + skate_name.removeprefix("skate"))
