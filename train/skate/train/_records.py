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
from skate.train._manifest import Entry, Manifest
from skate.train._metrics import flatten, to_json
from skate.train._result import CONFIG_FILE, ERROR_FILE, HISTORY_FILE, Result
from skate.train._retention import surplus
from skate.train._settings import differences
from skate.train._storage import Folder

logger = logging.getLogger("skate.train")


@contextlib.contextmanager
def open_records(folder: Folder, fresh: Manifest, keeping: CheckpointConfig) -> Iterator[Records]:
    """Begin a run in `folder`, or take up the one that is there."""
    folder.make()
    taken = RuntimeError(f"A run is going on in {folder}. Stop it, or give RunConfig another name.")
    with sole_writer((folder / ".lock").path, taken, is_optional=True) if folder.is_local else contextlib.nullcontext():
        records = Records(folder, _adopt(folder, fresh), keeping)
        try:
            yield records
        finally:
            records.inbox.close()


def _adopt(folder: Folder, fresh: Manifest) -> Manifest:
    manifest = Manifest.read(folder)
    if manifest is None:
        if any(name == HISTORY_FILE or name.startswith("checkpoint_") for name in folder.names()):
            raise ValueError(f"{folder} holds results that are not a Skate trainer's. Give RunConfig another name.")
        return fresh
    if not manifest.checkpoints and not (folder.exists(HISTORY_FILE) and folder.read(HISTORY_FILE)):
        return fresh  # it never got as far as a report
    if changes := differences(manifest.settings, fresh.settings):
        raise ValueError(
            f"The run in {folder} has other settings: {'; '.join(changes[:10])}. Give RunConfig another name, or "
            "delete that folder. To start from its weights, also pass "
            f"resume_from_checkpoint=Result.from_path({folder.path!r}).checkpoint."
        )
    manifest.options = fresh.options
    for entry in manifest.checkpoints:
        recover(folder / entry.name)
    if lost := [entry.name for entry in manifest.checkpoints if not folder.exists(entry.name)]:
        logger.warning("The run in %s has lost %s, and goes on without.", folder, ", ".join(lost))
        manifest.checkpoints = [entry for entry in manifest.checkpoints if entry.name not in lost]
    if manifest.checkpoints:
        logger.warning("Resuming the run in %s from %s.", folder, manifest.checkpoints[-1].name)
    else:
        logger.warning("The run in %s has no checkpoint, so it starts again from the beginning.", folder)
    return manifest


class Records:
    def __init__(self, folder: Folder, manifest: Manifest, keeping: CheckpointConfig) -> None:
        self.folder, self._manifest, self._keeping = folder, manifest, keeping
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
    def next_name(self) -> str:
        return checkpoint_name(self._manifest.checkpoints_made)

    def rewind(self) -> None:
        """Go back to the latest checkpoint, and drop what came after it. No worker may be running."""
        manifest = self._manifest
        latest = manifest.checkpoints[-1] if manifest.checkpoints else None
        self.history.rewind(latest.report if latest else 0)
        manifest.metrics = latest.metrics if latest else None
        (self.folder / self.next_name).delete()
        self._delete_discarded()

    def claim(self, name: str) -> bool:
        """Whether workers may write straight to the folder `name`. If they never finish, `rewind` deletes it."""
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
        if not parcels:
            manifest.metrics = metrics
            self.history.add(metrics, None)
            return None
        self._check_score(metrics)
        name = name or self.next_name
        checkpoint = self.inbox.deliver(parcels, self.folder / name)
        self.history.add(metrics, name)
        self.history.save()
        entries = [entry for entry in manifest.checkpoints if entry.name != name]
        entries.append(Entry(name, metrics, len(self.history.rows)))
        unwanted = surplus([entry.metrics for entry in entries], self._keeping)
        manifest.checkpoints = [entry for position, entry in enumerate(entries) if position not in unwanted]
        manifest.discarded = [entries[position].name for position in unwanted]
        manifest.metrics = metrics
        manifest.checkpoints_made += 1
        while self.folder.exists(self.next_name):  # the training function has given one such a name itself
            manifest.checkpoints_made += 1
        manifest.write(self.folder)
        self._delete_discarded()
        return checkpoint

    def end(self, status: str, error: BaseException | None = None, return_value: Any = None) -> Result:
        manifest = self._manifest
        manifest.status = status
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

    def _check_score(self, metrics: dict[str, Any]) -> None:
        wanted = self._keeping.checkpoint_score_attribute
        if wanted is not None and not self._has_warned_of_score and wanted not in (names := flatten(metrics)):
            self._has_warned_of_score = True
            logger.warning(
                "checkpoint_score_attribute is %r, but a checkpoint came with only %s. It counts as the worst.",
                wanted,
                sorted(names),
            )
