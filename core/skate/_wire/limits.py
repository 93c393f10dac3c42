"""The limits that docs/limits.md states."""

INLINE_BYTES = 32 * 1024
"""A pickle up to this size travels inside its message. A larger one goes through the store."""

FRAME_BYTES = 256 * 1024 * 1024
ARGUMENTS = 1_000_000
RETURNS = 100_000
NESTING_DEPTH = 1_000
UNFINISHED_TASKS = 10_000_000

KV_KEY_CHARS = 1024
KV_VALUE_BYTES = 4 * 1024 * 1024
KV_TOTAL_BYTES = 256 * 1024 * 1024

PACKAGE_BYTES = 500 * 1024 * 1024
CACHED_PACKAGE_BYTES = 2 * 1024**3
LINEAGE_BYTES = 256 * 1024 * 1024
