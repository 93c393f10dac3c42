"""A trial's surroundings in its own process: its working folder, its output and its checkpoints."""

from __future__ import annotations

import contextlib
import math
import os
import re
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from skate._common.scratch import adopt_temporary_directories, scratch_dir
from skate.train import Checkpoint, CheckpointConfig, SyncConfig
from skate.train._checkpoint import checkpoint_in, checkpoint_name
from skate.train._delivery import Inbox, Parcel
from skate.train._metrics import check_score, lookup
from skate.train._retention import check_rankable
from skate.train._storage import Folder
from skate.tune._artifacts import WorkingFolder
from skate.tune._messages import Assignment, Saved, Step
from skate.tune._progress import ADDED_KEYS


class Surroundings(NamedTuple):
    """What all trials of an experiment have in common."""

    inbox: Inbox
    folder: Folder | None
    """The experiment's, unless it is on a file system that exists only in the driver."""
    driver: tuple[str, int]
    changes_folder: bool
    log_files: tuple[str, str] | None
    checkpoints: CheckpointConfig
    sync: SyncConfig
    scores: dict[str, str]
    """The metrics that are compared, each with the option that names it."""
    environments: dict[str, bytes]

    def reachable_folder(self, dirname: str) -> Folder | None:
        """In a trial's process: its folder in the storage, if this process sees that."""
        return self.folder / dirname if self.folder and self.inbox.is_shared() else None


def this_process() -> tuple[str, int]:
    return os.uname().nodename, os.getpid()


class Workspace:
    def __init__(self, surroundings: Surroundings, assignment: Assignment, working: WorkingFolder | None) -> None:
        self._surroundings, self._working, self._sent_at = surroundings, working, -math.inf
        self._inbox, self._dirname = surroundings.inbox, assignment.dirname
        self._made = assignment.checkpoints_made
        self._undo = contextlib.ExitStack()
        self._stored = surroundings.reachable_folder(self._dirname)
        folder = working or self._stored
        assert folder is not None
        self.path = folder.path
        if working is not None:
            working.fill(assignment.earlier_files)
        self.context = replace(assignment.context, trial_dir=self.path)
        self._launch_folder: str | None = None
        given = assignment.checkpoint
        self.latest = given.unpack(Folder(self.temporary_folder())) if isinstance(given, Parcel) else given
        self._own_copy: str | None = None
        # In local mode the trials share the driver's process, and with it one folder and one pair of streams.
        if this_process() != surroundings.driver:
            adopt_temporary_directories()
            self._enter(surroundings.changes_folder)
            if surroundings.log_files:
                self._tee(*surroundings.log_files)

    def temporary_folder(self) -> str:
        return self._undo.enter_context(
            tempfile.TemporaryDirectory(prefix="trial-", dir=scratch_dir(), ignore_cleanup_errors=True)
        )

    def _enter(self, changes_folder: bool) -> None:
        here = os.environ["TUNE_ORIG_WORKING_DIR"] = os.getcwd()
        if changes_folder:
            sys.path[:] = map(os.path.abspath, sys.path)
            os.chdir(self.path)
            self._undo.callback(os.chdir, here)
            self._launch_folder = here

    def _tee(self, out_name: str, err_name: str) -> None:
        def opened(name: str) -> TextIO:
            return self._undo.enter_context(open(Path(self.path, name), "a", 1, "utf-8", "backslashreplace"))

        self._undo.enter_context(contextlib.redirect_stdout(_Tee(sys.stdout, opened(out_name))))
        self._undo.enter_context(contextlib.redirect_stderr(_Tee(sys.stderr, opened(err_name))))

    def check_scores(self, metrics: Mapping[str, Any], *, has_checkpoint: bool) -> None:
        """Fail at the report that cannot be ranked. The driver deals with a metric that is missing."""
        for name, option in self._surroundings.scores.items():
            if lookup(metrics, name) is not None:
                check_score(metrics, name, option)
        if has_checkpoint and self._surroundings.checkpoints.checkpoint_score_attribute not in ADDED_KEYS:
            check_rankable(metrics, self._surroundings.checkpoints)

    def with_files(self, step: Step) -> Step:
        """Add the changes to a temporary working folder, if it is time to store them."""
        sync = self._surroundings.sync
        is_due = step.is_last or (step.saved is not None and sync.sync_artifacts_on_checkpoint)
        if self._working is None or not (is_due or time.monotonic() - self._sent_at >= sync.sync_period):
            return step
        files, self._sent_at = self._working.send(), time.monotonic()
        return step._replace(files=files)

    def send(self, checkpoint: Checkpoint, name: str | None = None) -> Saved:
        """Copy a checkpoint on its way to the storage."""
        numbered = checkpoint_name(self._made)
        self._made += 1
        path = f"{self._dirname}/{name or numbered}"
        parcel = self._inbox.send(checkpoint, straight_to=path if not name or self._inbox.is_unused(path) else None)
        if self._stored is not None:
            self.latest = checkpoint_in(self._stored / (name or numbered))
        else:
            self._own_copy = self._own_copy or os.path.join(self.temporary_folder(), "latest")
            if checkpoint.path != self._own_copy:
                Folder(self._own_copy).delete()
                self.latest = Checkpoint(checkpoint.to_directory(self._own_copy))
        return Saved(name or numbered, parcel)

    def explain(self, error: BaseException) -> None:
        """If an error names a file that is in the launch folder and not here, say so in its message."""
        if self._launch_folder is None:
            return
        words = [getattr(error, "filename", None), *re.findall(r"[\w./-]*\w", str(error)[:2000])]
        is_about_a_file = isinstance(error, OSError) or re.search("not exist|not found|no such", str(error), re.I)
        for word in words if is_about_a_file else ():
            if not isinstance(word, str | os.PathLike):
                continue
            name = os.fspath(word).removeprefix(f"{self.path}/")
            meant = os.path.join(self._launch_folder, name)
            if not os.path.exists(name) and (os.path.exists(meant) or _has_only_there(name, meant)):
                _append(
                    error,
                    f" (each trial runs in a folder of its own, so {name!r} does not lead to {meant}. Give an absolute "
                    "path, or set RAY_CHDIR_TO_TRIAL_DIR=0 to run trials in the launch folder)",
                )
                return

    def close(self) -> None:
        """Undo everything. The working folder stays, for its files to be stored."""
        with self._undo:
            sys.stdout.flush()
            sys.stderr.flush()


def _has_only_there(name: str, meant: str) -> bool:
    """Whether a file that was to be written has its folder only in the launch folder."""
    return "/" in name and os.path.isdir(os.path.dirname(meant)) and not os.path.isdir(os.path.dirname(name))


def _append(error: BaseException, text: str) -> None:
    if isinstance(error, OSError) and error.strerror:
        error.strerror += text
        error.args = (error.errno, error.strerror)
    elif error.args and isinstance(error.args[0], str):
        error.args = (error.args[0] + text, *error.args[1:])


class _Tee:
    def __init__(self, stream: TextIO, file: TextIO) -> None:
        self._stream, self._file = stream, file

    def write(self, text: str) -> int:
        if not self._file.closed:  # a logging handler may outlive the trial that made it
            self._file.write(text)
        return self._stream.write(text)

    def flush(self) -> None:
        if not self._file.closed:
            self._file.flush()
        self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
