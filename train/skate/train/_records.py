"""A run's folder: its manifest, checkpoints and history. Only the process that called `fit` writes the records."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from skate._common.locks import sole_writer
from skate.train._checkpoint import Checkpoint, checkpoint_in, checkpoint_name
from skate.train._config import CheckpointConfig
from skate.train._delivery import Inbox, Parcel, recover
from skate.train._history import History
from skate.train._inputs import changed_inputs
from skate.train._lease import Lease
from skate.train._manifest import Entry, Manifest
from skate.train._metrics import flatten, to_json
from skate.train._result import CONFIG_FILE, ERROR_FILE, HISTORY_FILE, Result
from skate.train._retention import surplus
from skate.train._settings import differences
from skate.train._storage import Folder

logger = logging.getLogger("skate.train")

_COMPLETE = ("finished", "stopped")


@contextlib.contextmanager
def open_records(folder: Folder, fresh: Manifest, keeping: CheckpointConfig) -> Iterator[Records]:
    """Begin a run in `folder`, or take up the one that is there."""
    folder.make()
    taken = RuntimeError(f"A run is going on in {folder}. Stop it, or give RunConfig another name.")
    with contextlib.ExitStack() as held:
        is_locked = folder.is_local and held.enter_context(
            sole_writer((folder / ".lock").path, taken, is_optional=True)
        )
        lease = None if is_locked else held.enter_context(Lease(folder))
        records = Records(folder, _adopt(folder, fresh), keeping, lease)
        try:
            yield records
        finally:
            records.inbox.close()


def _adopt(folder: Folder, fresh: Manifest) -> Manifest:
    manifest = Manifest.read(folder)
    if manifest is None:
        if any(name in (HISTORY_FILE, "experiment.db") or name.startswith("checkpoint_") for name in folder.names()):
            raise ValueError(f"{folder} holds results that are not a Skate trainer's. Give RunConfig another name.")
        return fresh
    if not manifest.checkpoints and not (folder.exists(HISTORY_FILE) and folder.read(HISTORY_FILE)):
        return fresh  # it never got as far as a report
    if changes := differences(manifest.settings, fresh.settings):
        raise _refusal(folder, "has other settings", changes)
    is_complete = manifest.status in _COMPLETE or manifest.options.get("is_complete", False)
    inputs = fresh.options["inputs"]
    if changes := changed_inputs(manifest.options.get("inputs", inputs), inputs):
        if is_complete:
            raise _refusal(folder, "has finished, with other inputs", changes)
        # The bug that ended it may have been in the data, and data that is split at random differs each time.
        logger.warning("The run in %s did not finish, and goes on with other inputs: %s.", folder, "; ".join(changes))
    manifest.options = fresh.options | {"is_complete": is_complete}
    _recover(folder, manifest, manifest.checkpoints)
    if lost := [entry.name for entry in manifest.checkpoints if not folder.exists(entry.name)]:
        logger.warning("The run in %s has lost %s, and goes on without.", folder, ", ".join(lost))
        manifest.checkpoints = [entry for entry in manifest.checkpoints if entry.name not in lost]
    if manifest.checkpoints:
        logger.warning("Resuming the run in %s from %s.", folder, manifest.checkpoints[-1].name)
    else:
        logger.warning("The run in %s has no checkpoint, so it starts again from the beginning.", folder)
    return manifest


def _refusal(folder: Folder, reason: str, changes: Sequence[str]) -> ValueError:
    return ValueError(
        f"The run in {folder} {reason}: {'; '.join(changes[:10])}. Give RunConfig another name, or delete that "
        "folder. To start from its weights, also pass "
        f"resume_from_checkpoint=Result.from_path({folder.path!r}).checkpoint."
    )


def _recover(folder: Folder, manifest: Manifest, entries: Sequence[Entry]) -> None:
    """Of two checkpoints under one name, leave the one that the manifest describes."""
    for entry in entries:
        recover(folder / entry.name, str(manifest.checkpoints_made))


def _reports_of(entries: Sequence[Entry]) -> list[dict[str, Any]]:
    return [{"training_iteration": entry.report} | entry.metrics for entry in entries]


class Records:
    def __init__(self, folder: Folder, manifest: Manifest, keeping: CheckpointConfig, lease: Lease | None) -> None:
        self.folder, self._manifest, self._keeping, self._lease = folder, manifest, keeping, lease
        self._has_warned_of_score = False
        manifest.status = "running"
        manifest.write(folder)
        folder.write(CONFIG_FILE, to_json(manifest.settings["train_loop_config"], indent=2).encode())
        if folder.exists(ERROR_FILE):
            folder.delete_file(ERROR_FILE)
        self.inbox = Inbox.open(folder)
        self.history = History(folder)

    @property
    def latest(self) -> Checkpoint | None:
        entries = self._manifest.checkpoints
        return checkpoint_in(self.folder / entries[-1].name) if entries else None

    @property
    def reports_until_latest(self) -> int:
        return self._manifest.checkpoints[-1].report if self._manifest.checkpoints else 0

    @property
    def next_name(self) -> str:
        return checkpoint_name(self._manifest.checkpoints_made)

    def rewind(self) -> None:
        """Go back to the latest checkpoint, and drop what came after it. No worker may be running."""
        self._verify_lease()
        if not self._manifest.options.get("is_complete"):  # a finished loop may not make its last reports again
            self._rewind_history()
        self.history.restart_clock()
        (self.folder / self.next_name).delete()
        self._delete_discarded()

    def _rewind_history(self) -> None:
        manifest = self._manifest
        self.history.rewind(self.reports_until_latest)
        manifest.metrics = manifest.checkpoints[-1].metrics if manifest.checkpoints else None

    def claim(self, name: str) -> bool:
        """Whether workers may write straight to the folder `name`. If they never finish, `rewind` deletes it."""
        self._verify_lease()
        if name == self.next_name:
            return True
        if self.folder.is_local or self.folder.exists(name):
            return False
        self._manifest.discarded = [name]
        self._manifest.write(self.folder)
        return True

    def add(self, metrics: dict[str, Any], parcels: Sequence[Parcel], name: str | None) -> Checkpoint | None:
        """Record one report. When this returns, its checkpoint will survive a crash."""
        manifest = self._manifest
        if self._lease is not None:
            (self._lease.verify if parcels else self._lease.check)()
        if manifest.options.pop("is_complete", False):
            self._rewind_history()
            manifest.write(self.folder)
        if not parcels:
            manifest.metrics = metrics
            self.history.add(metrics, None)
            return None
        name = name or self.next_name
        checkpoint = self.inbox.deliver(parcels, self.folder / name, revision=str(manifest.checkpoints_made))
        self.history.add(metrics, name)
        self.history.save()
        entries = [entry for entry in manifest.checkpoints if entry.name != name]
        entries.append(Entry(name, metrics, len(self.history.rows)))
        reports = _reports_of(entries)
        if not self._has_warned_of_score:
            self._warn_without_score(reports)
        unwanted = surplus(reports, self._keeping)
        manifest.checkpoints = [entry for position, entry in enumerate(entries) if position not in unwanted]
        manifest.discarded = [entries[position].name for position in unwanted]
        manifest.metrics = metrics
        manifest.checkpoints_made += 1
        while self.folder.exists(self.next_name):  # the training function has given one such a name itself
            manifest.checkpoints_made += 1
        manifest.write(self.folder)
        _recover(self.folder, manifest, entries[-1:])
        self._delete_discarded()
        return checkpoint

    def end(self, status: str, error: BaseException | None = None, return_value: Any = None) -> Result:
        manifest = self._manifest
        self._verify_lease()
        manifest.status = status
        if len(manifest.checkpoints) > 1:  # the first warning has scrolled away, and may have seemed premature
            self._warn_without_score(_reports_of(manifest.checkpoints))
        self.history.save()
        if error is not None:
            self.folder.write(ERROR_FILE, f"{type(error).__name__}: {error}\n".encode(errors="replace"))
        manifest.write(self.folder)
        return Result(
            manifest.metrics,
            self.latest,
            error,
            self.folder.path,
            best_checkpoints=[(checkpoint_in(self.folder / each.name), each.metrics) for each in manifest.checkpoints],
            _storage_filesystem=self.folder.filesystem,
            return_value=return_value,
            history=self.history.rows,
        )

    def _delete_discarded(self) -> None:
        while self._manifest.discarded:
            (self.folder / self._manifest.discarded.pop()).delete()

    def _verify_lease(self) -> None:
        if self._lease is not None:
            self._lease.verify()

    def _warn_without_score(self, reports: Sequence[dict[str, Any]]) -> None:
        wanted = self._keeping.checkpoint_score_attribute
        if wanted is None or self._keeping.num_to_keep is None:
            return
        if wanted not in (names := {name for report in reports for name in flatten(report)}):
            self._has_warned_of_score = True
            logger.warning(
                "checkpoint_score_attribute is %r, but checkpoints came with only %s. All are kept until one has it.",
                wanted,
                sorted(names),
            )
