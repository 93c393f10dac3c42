"""The formats whose files are read whole: bytes, NumPy arrays, images, audio and video."""

from __future__ import annotations

import io
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from skate._common.packages import require
from skate.data import _batches as batches
from skate.data._files.listing import BadFileError
from skate.data._files.reading import Format, Part
from skate.data._plan import Need


class Binary(Format):
    rows_each = 1
    schema = pa.schema([("bytes", pa.large_binary())])

    def read(self, part: Part, need: Need, block_bytes: int) -> Iterator[pa.Table]:
        # An archive may hold many files, so its bytes are the archive's own.
        file = replace(part.file, compression=None) if part.file.compression in ("zip", "snappy") else part.file
        yield pa.table([[file.content()]], schema=self.schema)


class NumPy(Format):
    extensions = ("npy",)

    def read(self, part: Part, need: Need, block_bytes: int) -> Iterator[pa.Table]:
        file = part.file
        if file.storage.is_local and not file.compression and file.size_bytes > block_bytes:
            array = np.load(file.path, mmap_mode="r")
        else:
            array = np.load(io.BytesIO(file.content()))
        if not isinstance(array, np.ndarray) or not array.ndim:
            raise BadFileError(file.path, "it must hold one array, whose first axis is the rows.")
        rows = max(1, len(array) * block_bytes // max(1, array.nbytes))
        for start in range(0, max(1, len(array)), rows):
            yield batches.from_batch({"data": np.asarray(array[start : start + rows])})


@dataclass
class Images(Format):
    size: tuple[int, int] | None
    mode: str | None
    extensions = ("png", "jpg", "jpeg", "tif", "tiff", "bmp", "gif", "webp")
    expansion, rows_each = 15, 1

    def read(self, part: Part, need: Need, block_bytes: int) -> Iterator[pa.Table]:
        pillow = require("PIL.Image")
        try:
            image = pillow.open(io.BytesIO(part.file.content()))
        except pillow.UnidentifiedImageError:
            raise BadFileError(part.file.path, "it is not an image in a format that Pillow knows.") from None
        require("PIL.ImageOps").exif_transpose(image, in_place=True)  # a phone stores its photos lying on their side
        if self.mode or image.mode == "P":  # a palette's indices are of no use without the palette
            image = image.convert(self.mode)
        if self.size:
            image = image.resize(self.size[::-1], pillow.Resampling.BILINEAR)
        yield batches.from_batch({"image": np.asarray(image)[np.newaxis]})


class Audio(Format):
    extensions = ("wav", "flac", "ogg", "opus", "mp3", "aiff", "aif", "au", "caf")
    expansion, rows_each = 10, 1

    def read(self, part: Part, need: Need, block_bytes: int) -> Iterator[pa.Table]:
        soundfile = require("soundfile")
        try:
            samples, rate = soundfile.read(io.BytesIO(part.file.content()), dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise BadFileError(part.file.path, error.error_string) from None
        yield batches.from_batch({"amplitude": samples.T[np.newaxis], "sample_rate": [rate]})


@dataclass
class Videos(Format):
    has_timestamps: bool
    extensions = ("mp4", "mkv", "mov", "avi", "webm", "m4v", "mpeg", "mpg", "wmv", "flv")
    expansion = 200

    def read(self, part: Part, need: Need, block_bytes: int) -> Iterator[pa.Table]:
        av = require("av")
        # A playlist could otherwise make the decoder open other files and addresses.
        with part.file.seekable() as source, av.open(source, "r", options={"protocol_whitelist": "none"}) as video:
            if not video.streams.video:
                raise BadFileError(part.file.path, "it has no video stream.")
            for index, frame in enumerate(video.decode(video=0)):
                row = {"frame": frame.to_ndarray(format="rgb24")[np.newaxis], "frame_index": [index]}
                yield batches.from_batch(row | ({"frame_timestamp": [frame.time]} if self.has_timestamps else {}))
