"""Iterates over a dataset, or over one shard of it, in rows or batches."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import sys
import typing
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import numpy as np
import pyarrow as pa

import skate
from skate._common.checks import check_count, check_optional_count
from skate._common.packages import require
from skate.data import _batches as batches
from skate.data import _tables as tables
from skate.data._extensions import TENSOR_KINDS
from skate.data._tables import Chunk

if TYPE_CHECKING:
    from skate.data.dataset import MaterializedDataset

__all__ = ["DataIterator", "Schema"]

_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Schema:
    """The names and Arrow types of a dataset's columns."""

    base_schema: pa.Schema

    @property
    def names(self) -> list[str]:
        return list(self.base_schema.names)

    @property
    def types(self) -> list[pa.DataType]:
        return list(self.base_schema.types)

    def __repr__(self) -> str:
        rows = [("Column", "Type"), ("------", "----"), *zip(self.names, map(str, self.types), strict=True)]
        width = max(len(name) for name, _ in rows)
        return "\n".join(f"{name:{width}}  {kind}" for name, kind in rows)


class _Stream(Protocol):
    def tables(self, prefetches: bool = True) -> Generator[pa.Table]: ...

    def schema(self) -> pa.Schema | None: ...

    def stats(self) -> str: ...


@dataclass(frozen=True)
class _Passes:
    """An iterable that starts afresh each time, and so serves every epoch."""

    start: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.start()


class _Iterating:
    """What datasets and their shards have in common."""

    _stream: _Stream

    def iter_rows(self) -> Iterable[dict[str, Any]]:
        def rows() -> Iterator[dict[str, Any]]:
            with contextlib.closing(self._stream.tables()) as stream:
                for table in stream:
                    for start in range(0, len(table), _ROWS_AT_ONCE):
                        yield from batches.to_rows(table.slice(start, _ROWS_AT_ONCE))

        return _Passes(rows)

    def iter_batches(
        self,
        *,
        batch_size: int | None = 256,
        batch_format: str | None = "default",
        drop_last: bool = False,
        local_shuffle_buffer_size: int | None = None,
        local_shuffle_seed: int | None = None,
        prefetch_batches: int = 1,
    ) -> Iterable[Any]:
        """Batches of `batch_size` rows, or of a block each if that is None. Leaving the loop stops the work."""
        check_optional_count("batch_size", batch_size)
        check_optional_count("local_shuffle_buffer_size", local_shuffle_buffer_size)
        check_optional_count("local_shuffle_seed", local_shuffle_seed, 0)
        check_count("prefetch_batches", prefetch_batches, 0)
        batches.check_format(batch_format)
        if local_shuffle_buffer_size and not batch_size:
            raise ValueError("local_shuffle_buffer_size needs a batch_size.")

        def formatted() -> Iterator[Any]:
            with contextlib.closing(self._stream.tables(prefetch_batches > 0)) as stream:
                chunks: Iterator[Chunk] = (Chunk(table) for table in stream if len(table))
                if local_shuffle_buffer_size:
                    chunks = _shuffled(chunks, max(local_shuffle_buffer_size, batch_size or 1), local_shuffle_seed)
                for table, _ in tables.rebatch(chunks, batch_size) if batch_size else chunks:
                    if not (drop_last and batch_size and len(table) < batch_size):
                        yield batches.to_batch(table, batch_format)

        return _Passes(formatted)

    def iter_torch_batches(
        self,
        *,
        dtypes: Any = None,
        device: Any = "auto",
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        **options: Any,
    ) -> Iterable[Any]:
        """Dicts of tensors, or what `collate_fn` makes of dicts of arrays. It takes the options of `iter_batches`.

        The device "auto" is that of the training worker, and otherwise the CPU.
        """
        torch = require("torch")
        if collate_fn is not None and dtypes is not None:
            raise ValueError("dtypes would have no effect with a collate_fn. Convert the arrays in that function.")
        given = self.iter_batches(batch_format=_format_for(collate_fn), **options)

        def tensors() -> Iterator[Any]:
            target = _worker_device() if isinstance(device, str) and device == "auto" else device

            def placed(value: Any) -> Any:
                if isinstance(value, torch.Tensor):
                    value = value.pin_memory() if pin_memory and value.is_cpu and torch.cuda.is_available() else value
                    return value if target is None else value.to(target, non_blocking=pin_memory)
                if type(value) is dict:
                    return {name: placed(one) for name, one in value.items()}
                return type(value)(map(placed, value)) if type(value) in (list, tuple) else value

            with contextlib.closing(typing.cast(Generator[Any, None, None], iter(given))) as arrays:
                for batch in arrays:
                    made = collate_fn(batch) if collate_fn else _to_tensors(torch, batch, dtypes)
                    yield made if target is None and not pin_memory else placed(made)

        return _Passes(tensors)

    def stats(self) -> str:
        """The time, rows and tasks of each stage of the latest run."""
        return self._stream.stats()

    def __iter__(self) -> NoReturn:
        raise TypeError(f"A {type(self).__name__} is not iterable. Use iter_rows(), iter_batches() or take().")

    def to_tf(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("Skate does not support TensorFlow. Use iter_batches() or iter_torch_batches().")

    iter_tf_batches = to_tf


class DataIterator(_Iterating):
    """Made by `Dataset.iterator` and `Dataset.streaming_split`. It may be sent to a task or an actor."""

    def __init__(self, stream: _Stream) -> None:
        self._stream = stream

    def schema(self) -> Schema | None:
        return None if (schema := self._stream.schema()) is None else Schema(schema)

    def materialize(self) -> MaterializedDataset:
        """One pass, kept as a dataset."""
        from skate.data._execution.blocks import Block
        from skate.data.dataset import _of_blocks

        return _of_blocks(list(map(Block.put, self._stream.tables())))

    def __repr__(self) -> str:
        return "DataIterator()"


def _shuffled(chunks: Iterator[Chunk], rows: int, seed: int | None) -> Iterator[Chunk]:
    """Each row is drawn from among at least this many. Block boundaries change nothing."""
    generator, held = np.random.default_rng(seed), tables.EMPTY
    for table, _ in itertools.chain(tables.rebatch(chunks, rows), [Chunk(tables.EMPTY)]):
        if len(mixed := tables.concat([held, table])):
            mixed = mixed.take(generator.permutation(len(mixed)))
            held = mixed.slice(0, rows if len(table) else 0)
            yield Chunk(mixed.slice(len(held)))


def _format_for(collate: Callable[[Any], Any] | None) -> str:
    """A function gets a frame or a table if its argument is annotated as one."""
    with contextlib.suppress(TypeError, ValueError, StopIteration):
        hint = str(next(iter(inspect.signature(collate).parameters.values())).annotation)  # type: ignore[arg-type]
        return "pandas" if "DataFrame" in hint else "pyarrow" if hint.rstrip("'>").endswith(".Table") else "numpy"
    return "numpy"


def _worker_device() -> Any:
    """Data does not depend on Train, which is loaded in any of its workers."""
    train = sys.modules.get("skate.train.torch")
    is_worker = train is not None and skate.get_runtime_context().get_actor_id()
    return train.get_device() if train and is_worker else None


def _to_tensors(torch: Any, batch: Mapping[str, np.ndarray], dtypes: Any) -> dict[str, Any]:
    made = {}
    for name, array in batch.items():
        if array.dtype == object and all(isinstance(one, np.ndarray) for one in array):
            array = np.stack(array) if len({one.shape for one in array}) == 1 else array
        if array.dtype.kind not in TENSOR_KINDS:
            raise TypeError(
                f"The column {name!r} cannot become a tensor, because it has values such as {array[0]!r:.60} or arrays "
                "of differing shapes. Drop it, or pass a collate_fn."
            )
        made[name] = torch.as_tensor(array, dtype=dtypes.get(name) if isinstance(dtypes, Mapping) else dtypes)
    return made
