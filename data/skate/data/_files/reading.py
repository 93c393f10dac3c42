"""Shares the parts of files among tasks. What is in a file is a format's business."""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import pyarrow as pa
from pyarrow import types

from skate._common.checks import check_choice, check_optional_count
from skate.data import _columns as columns
from skate.data import _tables as tables
from skate.data._columns import ARROW_ERRORS
from skate.data._execution.blocks import Call
from skate.data._execution.run import Downstream, Run
from skate.data._extensions import OBJECT
from skate.data._files.listing import BadFileError, File, list_files
from skate.data._files.partitions import partition_values
from skate.data._files.storage import locate
from skate.data._options import make_demand
from skate.data._plan import Need, Plan, Source
from skate.data._tables import Chunk
from skate.data.datasource import Partitioning

_LEAST_PART_BYTES = 2**20
_USUAL_COMPRESSION = 5


@dataclass(frozen=True)
class Part:
    """A file, or a range of it in the format's own units."""

    file: File
    size_bytes: int
    """About what it takes once it is read."""
    rows: int | None = None
    start: int = 0
    stop: int | None = None


class Format:
    """One travels with every task, so it keeps nothing that grows with the number of files."""

    extensions: ClassVar[tuple[str, ...] | None] = None
    expansion: ClassVar[int] = 1
    rows_each: ClassVar[int | None] = None
    schema: pa.Schema | None = None

    def survey(self, files: Sequence[File]) -> list[Part]:
        """Called once, in the driver. It settles the schema, if that can be known."""
        sizes = (file.size_bytes * self.expansion * (_USUAL_COMPRESSION if file.compression else 1) for file in files)
        return [Part(file, size, self.rows_each) for file, size in zip(files, sizes, strict=True)]

    def divide(self, parts: Sequence[Part], size_bytes: int) -> Sequence[Part]:
        """Cut or merge the parts to about this size, as far as the format allows."""
        return parts

    def read(self, part: Part, need: Need, block_bytes: int) -> Iterator[pa.Table]:
        raise NotImplementedError


def chosen_columns(schema: pa.Schema, need: Need) -> list[str]:
    """At least one, since a table without any has no rows."""
    return [name for name in schema.names if need.columns is None or name in need.columns] or schema.names[:1]


def unified(schemas: Mapping[str, pa.Schema], option: str) -> pa.Schema:
    """The schema that holds those of all these files. `option` is how a user would give another."""
    kinds: dict[str, tuple[pa.DataType, str]] = {}
    for schema, paths in itertools.groupby(schemas, schemas.__getitem__):
        path = next(paths)
        for name, kind in zip(schema.names, schema.types, strict=True):
            before, other = kinds.setdefault(name, (kind, path))
            both = before, kind
            is_widened = all(types.is_struct(one) or columns.is_list(one) for one in both)
            common = (is_widened and tables.promoted(*both)) or tables.common_type(*both)
            if common == OBJECT:
                raise BadFileError(
                    path,
                    f"its column {name!r} is {kind}, but in {other} it is {before}. Pass {option}= with the type that "
                    "both should have.",
                )
            kinds[name] = common, other if common == before else path
    return pa.schema((name, kind) for name, (kind, _) in kinds.items())


def check_named(file: File, column_types: Collection[str], present: Collection[str]) -> None:
    if present and (unknown := {*column_types} - {*present}):
        raise BadFileError(file.path, f"column_types names {sorted(unknown)}, but the columns are {list(present)}.")


def read_plan(function: str, paths: Any, format: Format, options: Mapping[str, Any], condition: Any = None) -> Plan:
    """`options` are those that all readers take. `condition` is an expression of Arrow's that rows must meet."""
    rest = dict(options)
    filesystem, extensions = rest.pop("filesystem", None), rest.pop("file_extensions", None)
    ignores_missing, has_paths = rest.pop("ignore_missing_paths", False), rest.pop("include_paths", False)
    opening = dict(rest.pop("arrow_open_stream_args", None) or {})
    compression = opening.pop("compression", "detect")
    partitioning, shuffle = rest.pop("partitioning", Partitioning("hive")), rest.pop("shuffle", None)
    check_choice("shuffle", shuffle, (None, "files"))
    if partitioning is not None and not isinstance(partitioning, Partitioning):
        raise TypeError(f"partitioning must be a skate.data.datasource.Partitioning or None, not {partitioning!r}.")
    count = block_count(rest)
    make_demand(function, rest | opening)  # which refuses a bad option before any file is opened
    extensions = [extensions] if isinstance(extensions, str) else extensions
    files = list_files(paths, filesystem, format.extensions, extensions, ignores_missing, compression)
    extras: dict[str, dict[str, pa.Scalar]] = {}
    if partitioning:
        base = locate(partitioning.base_dir, filesystem)[1] if partitioning.base_dir else ""
        extras = partition_values(partitioning, files, base)
    read = Read(format, format.survey(files), extras, has_paths, count, shuffle is not None, condition)
    if has_paths and format.schema is not None and "path" in format.schema.names:
        raise ValueError("include_paths would replace the files' own column 'path'.")
    return Plan(read, (), make_demand(function, files[0].storage.placement() | rest))


def block_count(options: dict[str, Any]) -> int | None:
    """Remove the two spellings of the option, and return its value."""
    count, older = options.pop("override_num_blocks", None), options.pop("parallelism", None)
    count = older if count is None and older != -1 else count
    check_optional_count("override_num_blocks", count)
    return count  # type: ignore[no-any-return]


@dataclass(eq=False)
class Read(Source):
    format: Format
    parts: Sequence[Part]
    extras: Mapping[str, Mapping[str, pa.Scalar]] = field(default_factory=dict)
    """The columns that each file's folders give."""
    has_paths: bool = False
    count: int | None = None
    shuffles: bool = False
    condition: Any = None

    @property
    def name(self) -> str:
        return f"Read{type(self.format).__name__}"

    @functools.cached_property
    def _added(self) -> pa.Schema:
        kinds = {name: value.type for values in self.extras.values() for name, value in values.items()}
        return pa.schema((kinds | ({"path": pa.string()} if self.has_paths else {})).items())

    def known_rows(self) -> int | None:
        rows = [part.rows for part in self.parts]
        return None if None in rows or self.condition is not None else sum(filter(None, rows))

    def known_schema(self) -> pa.Schema | None:
        if (own := self.format.schema) is None:
            return None
        return pa.schema([*own, *(one for one in self._added if one.name not in own.names)])

    def known_files(self) -> list[str]:
        return [part.file.path for part in self.parts]

    def describe(self, need: Need) -> str:
        files = len(set(self.known_files()))
        facts = [f"{files:,} file{'s' * (files != 1)}"]
        if need.columns is not None and (schema := self.known_schema()) is not None:
            facts.append(f"columns={[name for name in schema.names if name in need.columns]}")
        return f"{self.name}({', '.join(facts)})"

    def calls(self, run: Run, after: Downstream, need: Need) -> list[Call]:
        schema = self.known_schema()
        if need.columns is not None and not (schema is not None and need.columns <= set(schema.names)):
            need = Need(None, need.least_rows, need.most_rows)  # so that an error can list the columns that exist
        if self.condition is not None:
            need = replace(need, columns=None)
        total = sum(part.size_bytes for part in self.parts)
        count, rows = run.sizing.count(total), self.known_rows()
        count = self.count or (count if rows is None else max(1, min(count, rows // need.least_rows)))
        size_bytes = min(run.sizing.block_bytes, max(_LEAST_PART_BYTES, math.ceil(total / count)))
        parts = list(self.format.divide(self.parts, size_bytes))
        if self.shuffles:
            random.Random(run.draw_seed()).shuffle(parts)
        shares = _shared(parts, count)
        if len(shares) >= run.sizing.cpus and not self.count:
            count = len(shares)
        cuts = itertools.pairwise(tables.even_bounds(count, len(shares)))
        return [
            Call((), self._reader(share, need, run.sizing.block_bytes), stop - start)
            for share, (start, stop) in zip(shares, cuts, strict=True)
        ]

    def _reader(self, parts: list[Part], need: Need, block_bytes: int) -> _Reader:
        extras = [self.extras.get(part.file.path, {}) for part in parts]
        return _Reader(self.format, parts, extras, self._added, self.has_paths, need, block_bytes, self.condition)


def _shared(parts: list[Part], count: int) -> list[list[Part]]:
    """Runs of about equal size: `count` of them, or one for each part if those are fewer."""
    ends = list(itertools.accumulate(part.size_bytes + 1 for part in parts))
    count, shares = min(count, len(parts)), [[parts[0]]]
    for at in range(1, len(parts)):
        is_due = (ends[at - 1] + ends[at]) / 2 >= ends[-1] * len(shares) / count
        if len(shares) < count and (is_due or len(parts) - at <= count - len(shares)):
            shares.append([])
        shares[-1].append(parts[at])
    return shares


@dataclass
class _Reader:
    format: Format
    parts: list[Part]
    extras: list[Mapping[str, pa.Scalar]]
    added: pa.Schema
    has_paths: bool
    need: Need
    block_bytes: int
    condition: Any

    @property
    def sources(self) -> list[str]:
        return [part.file.path for part in self.parts]

    def __call__(self) -> Iterable[Chunk]:
        for part, extras in zip(self.parts, self.extras, strict=True):
            path = part.file.path
            values = {**extras, "path": pa.scalar(path)} if self.has_paths else extras
            own = set(() if self.format.schema is None else self.format.schema.names)
            for table in self._read(part):
                for one in self.added:
                    if one.name not in own and one.name not in table.column_names and table.num_columns:
                        table = table.append_column(
                            one, pa.repeat(values.get(one.name, pa.scalar(None, one.type)), len(table))
                        )
                yield Chunk(table if self.condition is None else table.filter(self.condition), (path,))

    def _read(self, part: Part) -> Iterator[pa.Table]:
        try:
            yield from self.format.read(part, self.need, self.block_bytes)
        except (BadFileError, FileNotFoundError):
            raise
        except (*ARROW_ERRORS, OSError, ValueError, EOFError) as error:
            raise BadFileError(part.file.path, str(error)) from error
