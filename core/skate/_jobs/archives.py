"""The zip files in which a job's code travels."""

from __future__ import annotations

import lzma
import os
import shutil
import stat
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from skate._checks import is_text
from skate._wire.limits import PACKAGE_BYTES

ARCHIVE_BYTES = PACKAGE_BYTES
"""Both as it is sent, and once it is unpacked."""
ARCHIVE_MEMBERS = 100_000

_UNREADABLE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, UnicodeError)


class TooLargeError(ValueError):
    pass


def pack(folder: Path, target: Path, compression: int) -> None:
    """The same content always gives the same bytes, because no times are recorded."""
    with zipfile.ZipFile(target, "w") as archive:
        for path in sorted(folder.rglob("*")):
            is_text("The name of a file to upload", name := path.relative_to(folder).as_posix())
            member = zipfile.ZipInfo(name + ("/" if path.is_dir() else ""))
            member.external_attr, member.compress_type = path.stat().st_mode << 16, compression
            with archive.open(member, "w") as packed:
                if path.is_file():
                    with path.open("rb") as file:
                        shutil.copyfileobj(file, packed)


def check(path: str) -> None:
    """Raise `ValueError` unless the archive can be unpacked, inside its folder and within the limits."""
    try:
        with zipfile.ZipFile(path) as archive:
            _check_members(archive.infolist())
            if (damaged := archive.testzip()) is not None:
                raise zipfile.BadZipFile(f"{damaged!r} is damaged")
    except _UNREADABLE as error:
        raise ValueError(f"The upload is not a readable zip file: {error}.") from None


def _check_members(members: list[zipfile.ZipInfo]) -> None:
    size_bytes = sum(member.file_size for member in members)  # `zipfile` reads no more than a member declares
    if len(members) > ARCHIVE_MEMBERS or size_bytes > ARCHIVE_BYTES:
        raise TooLargeError(
            f"The archive holds {size_bytes:,} bytes in {len(members):,} entries, and the limits are "
            f"{ARCHIVE_BYTES:,} and {ARCHIVE_MEMBERS:,}. Leave files out with excludes or .rayignore."
        )
    for member in members:
        name = PurePosixPath(member.filename)
        if name.is_absolute() or ".." in name.parts:
            raise ValueError(f"The archive's {member.filename!r} leads outside its folder. Use paths within it.")
        if stat.S_ISLNK(member.external_attr >> 16):
            raise ValueError(f"The archive's {member.filename!r} is a symbolic link. Pack the file that it names.")


def unpack(path: str, folder: str) -> None:
    """Unpack an archive that has passed `check`. Programs in it stay executable."""
    os.mkdir(folder, 0o700)
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            extracted = archive.extract(member, folder)
            if member.external_attr >> 16 & stat.S_IXUSR:
                os.chmod(extracted, 0o700)
