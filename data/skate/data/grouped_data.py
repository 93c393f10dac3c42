"""Where Ray's programs import `GroupedData` from."""

from skate.data.dataset import GroupedData

__all__ = ["GroupedData"]
