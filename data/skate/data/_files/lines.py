"""What the formats with a record to a line share: cutting files between records, and sampling them for a schema."""

from __future__ import annotations

import codecs
import itertools
import lzma
import math
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from skate.data import _tables as tables
from skate.data._files.listing import BadFileError, File
from skate.data._files.reading import Format, Part
from skate.data._plan import Need

_WINDOW_BYTES = 2**16
_MOST_PIECE_BYTES = 2**23
_SAMPLE_BYTES, _LEAST_SAMPLE_BYTES, _SAMPLED_FILES = 2**23, 2**17, 64


@dataclass
class LineFormat(Format):
    encoding: str

    def __post_init__(self) -> None:
        try:
            self.encoding = codecs.lookup(self.encoding).name.removesuffix("-sig")
        except LookupError:
            raise ValueError(f'There is no encoding {self.encoding!r}. Some are "cp1252" and "utf-16".') from None

    def can_divide(self, file: File) -> bool:
        return not file.compression and self.encoding == "utf-8"

    def divide(self, parts: Sequence[Part], size_bytes: int) -> list[Part]:
        divided = []
        for part in parts:
            count = math.ceil(part.size_bytes / size_bytes)
            if count <= 1 or not self.can_divide(part.file):
                divided.append(part)
                continue
            for start, stop in itertools.pairwise(tables.even_bounds(part.file.size_bytes, count)):
                divided.append(replace(part, size_bytes=stop - start, start=start, stop=stop))
        return divided

    def next_record(self, file: File, data: bytes) -> int | None:
        """Where the first record begins in data that starts anywhere, if that can be told from so much."""
        return data.find(b"\n") + 1 or None

    def pieces(self, part: Part, size_bytes: int) -> Iterator[bytes]:
        """Whole records, in UTF-8. The tasks on either side of a cut both work out where it falls, and so agree."""
        file = part.file
        with self._open(part) as stream:
            if part.stop is not None:
                start, stop = (self._border(file, stream, offset) for offset in (part.start, part.stop))
                stream = stream.get_stream(start, stop - start)
            held, is_first = b"", not part.start
            while True:
                data = held + (more := self._read(file, stream, max(size_bytes, len(held))))
                cut = max(0, len(data) - min(_WINDOW_BYTES, size_bytes // 2))
                is_last = len(more) < size_bytes and not (extra := self._read(file, stream, 1))
                if len(more) < size_bytes and not is_last:
                    data += extra
                if is_last or (found := self.next_record(file, data[cut:])):
                    cut = len(data) if is_last else cut + (found or 0)
                    yield _checked(file, data[:cut].removeprefix(codecs.BOM_UTF8 * is_first), self.encoding)
                    data, is_first = data[cut:], False
                if is_last:
                    return
                held = data

    def _open(self, part: Part) -> Any:
        if part.stop is not None:
            return part.file.seekable()
        return pa.transcoding_input_stream(part.file.stream(), self.encoding, "utf-8")

    def _read(self, file: File, stream: Any, size_bytes: int) -> bytes:
        try:
            data: bytes = stream.read(size_bytes)
        except UnicodeError as error:
            raise BadFileError(
                file.path, f"it is not {self.encoding} text ({error}). Pass its own encoding=."
            ) from None
        except (OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile) as error:
            raise BadFileError(file.path, str(error)) from None
        return data

    def _border(self, file: File, source: Any, offset: int) -> int:
        size_bytes = _WINDOW_BYTES
        while 0 < offset < file.size_bytes:
            if found := self.next_record(file, source.read_at(size_bytes, offset)):
                return offset + found
            if offset + size_bytes >= file.size_bytes:
                return file.size_bytes
            size_bytes *= 4
        return offset

    @staticmethod
    def piece_bytes(need: Need, block_bytes: int) -> int:
        return _LEAST_SAMPLE_BYTES if need.most_rows else max(_LEAST_SAMPLE_BYTES, min(block_bytes, _MOST_PIECE_BYTES))

    @staticmethod
    def sampled(files: Sequence[File]) -> tuple[list[File], int]:
        """Some files from all over the list, and how much to read of each."""
        filled = [file for file in files if file.size_bytes]
        chosen = filled[:: math.ceil(len(filled) / _SAMPLED_FILES) or 1]
        return chosen, max(_LEAST_SAMPLE_BYTES, _SAMPLE_BYTES // max(1, len(chosen)))


def as_text(data: bytes) -> pa.Array:
    """An array of one string, made without a copy or a check."""
    offsets = pa.array([0, len(data)], pa.int64()).buffers()[1]
    return pa.Array.from_buffers(pa.large_string(), 1, [None, offsets, pa.py_buffer(data)])


def _checked(file: File, data: bytes, encoding: str) -> bytes:
    try:
        as_text(data).validate(full=True)
        is_text = data[:200].count(0) * 4 <= len(data[:200])  # ASCII in UTF-16 is valid UTF-8, with a NUL after each
    except pa.ArrowInvalid:
        is_text = False
    if not is_text:
        raise BadFileError(
            file.path,
            f'it is not {encoding} text. Pass its encoding, as in encoding="cp1252" or encoding="utf-16". If it is '
            "compressed, its name must say so, as .gz does. A workbook is read with read_excel().",
        )
    return data


@dataclass
class Text(LineFormat):
    drops_empty: bool
    schema = pa.schema([("text", pa.string())])

    def read(self, part: Part, need: Need, block_bytes: int) -> Iterator[pa.Table]:
        for data in self.pieces(part, self.piece_bytes(need, block_bytes)):
            if b"\r" in data:
                data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            lines = pc.split_pattern(as_text(data), "\n").flatten().cast(pa.string())
            lines = lines[:-1] if data[-1:] in (b"", b"\n") else lines
            if self.drops_empty:
                lines = lines.filter(pc.and_not(pc.not_equal(lines, ""), pc.utf8_is_space(lines)))
            yield pa.table({"text": lines})
