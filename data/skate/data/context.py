"""Settings for the datasets of this process."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

__all__ = ["DataContext", "ExecutionOptions"]


@dataclass(slots=True)
class ExecutionOptions:
    """Neither can change a result: rows always keep their order, and each stage always has its own bar."""

    preserve_order: bool = True
    verbose_progress: bool = True


@dataclass(slots=True)
class DataContext:
    """A dataset reads these each time that it runs. A setting that is not listed here raises `AttributeError`."""

    target_max_block_size: int = 64 * 2**20
    """Bytes. Blocks are smaller where the object store would not hold several for each CPU."""
    enable_progress_bars: bool = True
    execution_options: ExecutionOptions = field(default_factory=ExecutionOptions)
    enable_operator_progress_bars: bool = True
    """This and the following are accepted and ignored."""
    verbose_stats_logs: bool = False
    enable_auto_log_stats: bool = False
    print_on_execution_start: bool = False

    _current: ClassVar[DataContext | None] = None

    @staticmethod
    def get_current() -> DataContext:
        if DataContext._current is None:
            DataContext._current = DataContext()
        return DataContext._current
