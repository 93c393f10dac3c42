"""Skate, under Ray's name.

Each `ray.*` module is its Skate twin itself. This one is a proxy, because libraries compare its `__version__` with
Ray's numbers.
"""

try:
    import skate as _skate
    from skate._compat import finder as _finder
    from skate._compat import refusals as _refusals
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError(
        "`ray` stands for Skate in this process, as in the one that started it, but this Python cannot import Skate. "
        f"Install Skate for it, or take the folder above {__path__[0]} off PYTHONPATH.",
        name="ray",
    ) from _error

_finder.install()  # a subprocess arrives here through PYTHONPATH, without the finder

__version__ = _finder.RAY_VERSION
__all__ = [name for name in _skate.__all__ if name != "map"]  # a Ray program expects to keep the built-in


def __getattr__(name: str) -> object:
    try:
        value = _refusals.top_level(name) or getattr(_skate, "rl" if name == "rllib" else name)
    except AttributeError:
        raise AttributeError(
            f"module 'ray' has no attribute {name!r}: it stands for Skate {_skate.__version__}, which has none."
        ) from None
    globals()[name] = value  # `ray.get` in a loop should cost no more than `skate.get`
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *dir(_skate), *_skate.__all__})
