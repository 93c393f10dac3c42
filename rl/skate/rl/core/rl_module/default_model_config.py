"""The shape of the built-in networks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from skate.rl._options import ANYTHING, FLAG, NONE, Option, Rule, list_of, one_of, only, option, settings, whole

__all__ = ["DefaultModelConfig"]

_WIDTHS = list_of("a list of layers' widths", whole(1))
_ACTIVATION = one_of("tanh", "relu", "silu", "swish", "elu", "linear", None)
_SIDES = whole(1) | list_of("a pair", whole(1), 2)
_FILTERS = list_of("a list of [channels, kernel, stride]", list_of("", _SIDES, 3))
_NO_MEMORY = "Stack observations with gymnasium.wrappers.FrameStackObservation."

_KEYS: dict[str, Option] = {
    "fcnet_hiddens": option((256, 256), _WIDTHS),
    "fcnet_activation": option("tanh", _ACTIVATION),
    "head_fcnet_hiddens": option((), _WIDTHS),
    "head_fcnet_activation": option("relu", _ACTIVATION),
    "conv_filters": option(None, _FILTERS | NONE),
    "conv_activation": option("relu", _ACTIVATION),
    "vf_share_layers": option(None, FLAG | NONE),
    "free_log_std": option(False, FLAG),
    "max_seq_len": option(None, ANYTHING),
    "use_lstm": only(False, _NO_MEMORY),
    "use_attention": only(False, _NO_MEMORY),
    "custom_model": only(None, "Pass a torch.nn.Module to rl_module(network=...)."),
}
_OLD_KEYS = {"post_fcnet_hiddens": "head_fcnet_hiddens", "post_fcnet_activation": "head_fcnet_activation"}


class DefaultModelConfig(dict[str, Any]):
    """A checked dict for `rl_module(model_config=...)`, whose keys are attributes too."""

    def __init__(self, **options: Any) -> None:
        complete(options)
        super().__init__(options)

    def __getattr__(self, name: str) -> Any:
        if name not in _KEYS:
            raise AttributeError(name)
        return complete(self)[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self.update(DefaultModelConfig(**{name: value}))


def complete(model: Mapping[str, Any], keeps_others: bool = False) -> dict[str, Any]:
    """Check the keys, and fill in the missing ones. Other keys are kept only for a user's own network."""
    named = {_OLD_KEYS.get(key, key): value for key, value in model.items()}
    others = {key: named.pop(key) for key in list(named) if keeps_others and key not in _KEYS}
    return settings("model_config", named, _KEYS) | others


MODEL = Rule("a dict", lambda value: isinstance(value, Mapping) and bool(complete(value, keeps_others=True)))
