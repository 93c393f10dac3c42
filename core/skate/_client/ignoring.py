"""Decides which of a folder's files are shipped."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec

from skate._cluster import copies
from skate._cluster.folders import root_path, state_dir
from skate._cluster.tokens import token_file

_USUALLY_SKIPPED = ".git,.venv,venv,__pycache__"

_Rules = list[tuple[Path, GitIgnoreSpec]]
"""Those of one kind of file, each with its folder, the outermost first."""


def wanted_files(top: Path, excludes: Sequence[str], temp_root: Path) -> Iterator[Path]:
    """Yield a folder and what is to be shipped of it, which is never Skate's own files or its token."""
    usual = os.environ.get("RAY_OVERRIDE_RUNTIME_ENV_DEFAULT_EXCLUDES", _USUALLY_SKIPPED).split(",")
    kinds = [".rayignore", *([] if os.environ.get("RAY_RUNTIME_ENV_IGNORE_GITIGNORE") == "1" else [".gitignore"])]
    own = {Path(path).resolve() for path in (temp_root, root_path(None), state_dir(), token_file())}
    selection = _Selection(top, [*map(str.strip, usual)], excludes, copies.shipped(top))
    return selection.walk(top, {kind: [] for kind in kinds}, own - {top.resolve()})


def wanted_of_archive(top: Path, excludes: Sequence[str]) -> Iterator[Path]:
    """Likewise for an unpacked zip file. That often holds on purpose what git ignores, such as a build."""
    return _Selection(top, [], excludes, ()).walk(top, {".rayignore": []}, set())


class _Selection:
    def __init__(self, top: Path, usual: Sequence[str], excludes: Sequence[str], chosen: Collection[str]) -> None:
        """`chosen` has passed its submitter's rules already, which this machine's might contradict."""
        self._top, self._chosen = top, chosen
        self._given = [(top, GitIgnoreSpec.from_lines(excludes))]
        self._usual = [(top, GitIgnoreSpec.from_lines([*usual, *excludes]))]

    def walk(self, folder: Path, rules: dict[str, _Rules], skipped: set[Path]) -> Iterator[Path]:
        """Links are followed, unless they lead back up."""
        yield folder
        skipped = skipped | {folder.resolve()}
        rules = {kind: [*outer, *_read(folder / kind)] for kind, outer in rules.items()}
        for child in sorted(folder.iterdir()):
            is_chosen = str(child.relative_to(self._top)) in self._chosen
            # Each kind decides alone, so a "!" in one cannot bring back what another leaves out.
            judges = [self._given] if is_chosen else [self._usual, *rules.values()]
            if any(_leaves_out(judge, child) for judge in judges) or Path(os.path.realpath(child)) in skipped:
                continue
            if child.is_dir():
                yield from self.walk(child, rules, skipped)
            elif child.is_file():
                yield child


def _read(file: Path) -> _Rules:
    if not file.is_file():
        return []
    content = file.read_bytes()
    # PowerShell's ">" writes UTF-16, in which no pattern would match.
    text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
    return [(file.parent, GitIgnoreSpec.from_lines(text.splitlines()))]


def _leaves_out(rules: _Rules, path: Path) -> bool:
    """As in git, the innermost file that has an opinion decides."""
    suffix = "/" if path.is_dir() else ""
    verdicts = (spec.check_file(path.relative_to(base).as_posix() + suffix).include for base, spec in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)
