"""An older name of `skate.tune.search.basic_variant`."""

from skate.tune.search.basic_variant import BasicVariantGenerator

__all__ = ["BasicVariantGenerator"]
