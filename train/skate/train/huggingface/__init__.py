"""Integrations with Hugging Face's libraries."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__all__: list[str] = []  # or `import *` would hide the library of that name

if TYPE_CHECKING:
    from skate.train.huggingface import transformers as transformers
else:

    def __getattr__(name: str) -> Any:
        if name == "transformers":
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
