"""Records what happens to trials: in the database, in their files and in their `Trial` objects."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Iterator
from typing import Any

from skate.train import CheckpointConfig
from skate.train._checkpoint import checkpoint_name
from skate.train._delivery import Inbox, Parcel, recover
from skate.train._metrics import flatten, to_json
from skate.train._retention import surplus
from skate.train._storage import Folder
from skate.tune import _artifacts
from skate.tune import _database as events
from skate.tune._configs import described, with_objects_of
from skate.tune._database import Database
from skate.tune._edits import edits_between, is_plain, snapshot
from skate.tune._home import Home
from skate.tune._memory import Memory
from skate.tune._messages import Saved
from skate.tune._progress import reported_names
from skate.tune._trial_files import TrialFiles
from skate.tune.experiment.trial import Row, StoredCheckpoint, Trial
from skate.tune.search._space import merged

logger = logging.getLogger("skate.tune")


class Records:
    """Nothing counts until `commit`. Files are written before it, and deleted after it."""

    def __init__(self, home: Home, database: Database, memory: Memory) -> None:
        self.home, self.memory, self.folder = home, memory, home.folder
        self.inbox = Inbox.open(home.folder)
        self._database = database
        self._keeping: CheckpointConfig = memory.plan.options.checkpoints
        self._files = TrialFiles(home.trial_files)
        self._doomed: list[Folder] = []
        self._replaced: list[Folder] = []
        self._has_warned_of_score = False

    def load_trials(self) -> list[Trial]:
        trials, pickles = self._database.trials(self.folder), self._database.config_pickles()
        for trial in trials:
            if trial.trial_id in pickles:
                trial.config = self.memory.pickler.loads(pickles[trial.trial_id])
            if trial._rows and trial._rows[-1].config == trial._reported_config_text:
                edits = edits_between(snapshot(json.loads(trial._config_text)), snapshot(trial.last_result["config"]))
                trial.last_result["config"] = merged(trial.config, edits)
            elif trial._rows:
                trial.last_result["config"] = with_objects_of(trial.config, trial.last_result["config"])
        return trials

    def repair(self, trial: Trial) -> None:
        """Make the folder of a trial that is to go on agree with the database, whenever the last driver died."""
        for checkpoint in list(trial._checkpoints):
            recover(trial._folder / checkpoint.name, str(checkpoint.event))
            if not trial._folder.exists(checkpoint.name):
                logger.warning("%s has lost %s, and goes on without it.", trial, checkpoint.name)
                self._drop(trial, checkpoint)
        for name in trial._folder.names():
            if (found := re.fullmatch(r"checkpoint_(\d{6})", name)) and int(found[1]) >= trial._checkpoints_made:
                (trial._folder / name).delete()
        self._files.write_config(trial)
        self._files.rewrite(trial)

    def start_over(self, trial: Trial) -> None:
        for checkpoint in list(trial._checkpoints):
            self._drop(trial, checkpoint)

    def add_trial(self, trial: Trial) -> None:
        self._database.add_trial(trial, json.dumps(described(trial.evaluated_params)))
        self._put_config(trial, events.SUGGESTED)

    def _put_config(self, trial: Trial, kind: str) -> None:
        trial._config_text = trial._reported_config_text = json.dumps(described(trial.config))
        event = self._database.add_event(trial, kind, trial._config_text)
        trial._cloned_at += (event,) if kind == events.CLONED else ()
        try:
            data = None if is_plain(trial.config) else self.memory.pickler.dumps(trial.config)
        except Exception as error:
            raise TypeError(f"The config of {trial} cannot be pickled: {error}.") from error
        self._database.put_config_pickle(trial, data)
        self._files.write_config(trial)

    def update(self, trial: Trial) -> None:
        self._database.update_trial(trial)
        if trial.status != Trial.RUNNING:
            self._files.tidy(trial)
        if trial.is_finished():
            kind = events.FAILED if trial.status == Trial.ERROR else events.TERMINATED
            self._database.add_event(trial, kind, trial.end_reason)
        if trial.status == Trial.TERMINATED and trial.num_failures:
            self.clear_error(trial)
        if trial.status == Trial.TERMINATED and trial._has_untried_config:
            _, cloned_at = trial._last_model_span()
            for copy in [each for each in trial._checkpoints if each.event >= cloned_at and trial._is_borrowed(each)]:
                self._drop(trial, copy)
            trial._forget_untried_config()

    def update_interruption(self, trial: Trial) -> None:
        """For a trial that has not finished, and whose `end_reason` has changed."""
        self._database.add_event(trial, events.INTERRUPTED, trial.end_reason)

    def clear_error(self, trial: Trial) -> None:
        self._files.clear_error(trial)

    def add_failure(self, trial: Trial, error: BaseException) -> None:
        self._files.write_error(trial, error)

    def add_files(self, trial: Trial, files: _artifacts.Shipment) -> None:
        for problem in files.problems:
            logger.warning("A file in the folder of %s could not be stored: %s", trial, problem)
        checkpoints = [each.name for each in trial._checkpoints]
        _artifacts.receive(files, trial._folder, self._files.folder_to_change(trial), checkpoints)

    def earlier_files(self, trial: Trial, *, is_reachable: bool) -> Parcel | list[str]:
        checkpoints = [each.name for each in trial._checkpoints]
        return _artifacts.earlier_files(trial._folder, checkpoints, is_reachable=is_reachable)

    def rewind(self, trial: Trial) -> None:
        """Set aside the reports since the latest checkpoint, which the trial is making again."""
        since = trial._checkpoints[-1].event if trial._checkpoints else 0
        if trial._rows and trial._rows[-1].event > since:
            self._database.supersede(row for row in trial._rows if row.event > since)
            trial._rows = [row for row in trial._rows if row.event <= since]
            self._files.forget(trial)

    def add_result(
        self, trial: Trial, metrics: dict[str, Any], saved: Saved | None, edits: dict[str, Any] | None
    ) -> dict[str, Any]:
        config = merged(trial.config, edits) if edits else trial.config
        config_text = json.dumps(described(config)) if edits else trial._config_text
        if config_text != trial._reported_config_text:
            trial._reported_config_text = config_text
            self._database.add_event(trial, events.EDITED, config_text)
        metrics.pop("config", None)
        metrics |= {
            "trial_id": trial.trial_id,
            "experiment_tag": trial.experiment_tag,
            "checkpoint_dir_name": saved and saved.name,
        }
        text = to_json(metrics)
        event, has_new_config = self._database.add_event(trial, events.REPORTED, text), trial._has_untried_config
        trial._rows.append(Row(event, text, trial._reported_config_text))
        if has_new_config:
            self._files.write_config(trial)
        trial.last_result = metrics | {"config": config}
        self._files.add_last_row(trial)
        if saved is not None:
            self._store(trial, saved, dict(trial.last_result))
        return trial.last_result

    def add_checkpoint(self, trial: Trial, saved: Saved) -> None:
        """One that was made after the trial's last report."""
        if trial._rows:
            self.amend_last_result(trial, checkpoint_dir_name=saved.name)
        self._store(trial, saved, dict(trial.last_result))

    def amend_last_result(self, trial: Trial, **changes: Any) -> None:
        trial.last_result.update(changes)
        row = trial._rows[-1] = trial._rows[-1]._replace(
            metrics=json.dumps(json.loads(trial._rows[-1].metrics) | changes)
        )
        self._database.amend(row)
        self._files.amended(trial)

    def clone(self, trial: Trial, source: Trial, config: dict[str, Any]) -> None:
        """The trial gets a copy of the checkpoint, so that neither's `num_to_keep` can take it from the other."""
        trial._set_config(config)
        self._put_config(trial, events.CLONED)
        name, original = checkpoint_name(trial._checkpoints_made), source._checkpoints[-1]
        (target := trial._folder / name).delete()
        (source._folder / original.name).copy_into(target)
        self._keep(trial, StoredCheckpoint(name, self._database.last_event, original.metrics))

    def _store(self, trial: Trial, saved: Saved, metrics: dict[str, Any]) -> None:
        if (target := trial._folder / saved.name) in self._doomed:
            self._doomed.remove(target)
        if saved.name != checkpoint_name(trial._checkpoints_made):  # a name of the program's own may come again
            self.home.spare(target)
        # Until the commit the records have the earlier one's metrics, so a crash must bring back its files.
        earlier = next((str(each.event) for each in trial._checkpoints if each.name == saved.name), "")
        self.inbox.deliver([saved.parcel], target, revision=earlier)
        self._replaced += [target] if earlier else []
        wanted = self._keeping.checkpoint_score_attribute
        if wanted and not self._has_warned_of_score and wanted not in flatten(metrics):
            self._has_warned_of_score = True
            message = "checkpoint_score_attribute is %r, but the metrics are %s. Checkpoints are kept until one has it."
            logger.warning(message, wanted, reported_names(metrics))
        self._keep(trial, StoredCheckpoint(saved.name, self._database.last_event, metrics))

    def _keep(self, trial: Trial, checkpoint: StoredCheckpoint) -> None:
        trial._checkpoints = [*(each for each in trial._checkpoints if each.name != checkpoint.name), checkpoint]
        trial._checkpoints_made += 1
        self._database.put_checkpoint(trial, checkpoint)
        self._database.update_trial(trial)
        if self._keeping.num_to_keep is not None:
            wanted = {checkpoint.name, *self._worth_keeping(trial)}
            for unwanted in [each for each in trial._checkpoints if each.name not in wanted]:
                self._drop(trial, unwanted)

    def _worth_keeping(self, trial: Trial) -> Iterator[str]:
        """The best that it has made and, if it has been cloned, the best of those that its result offers."""
        for group in (
            [each for each in trial._checkpoints if not trial._is_borrowed(each)],
            trial._matching_checkpoints(),
        ):
            unwanted = surplus([each.metrics for each in group], self._keeping)
            yield from (each.name for position, each in enumerate(group) if position not in unwanted)

    def _drop(self, trial: Trial, checkpoint: StoredCheckpoint) -> None:
        trial._checkpoints = [each for each in trial._checkpoints if each is not checkpoint]
        self._database.drop_checkpoint(trial, checkpoint.name)
        self._doomed.append(trial._folder / checkpoint.name)

    def commit(self, elapsed_s: float, *, is_last: bool = False) -> None:
        self.home.check()
        self.memory.store(self._database, is_last=is_last)
        if self._database.has_changes or self._files.changed:
            self._database.put_settings({"elapsed_s": elapsed_s})
            self.home.files_changed(self._files.changed)
            self._files.changed = set()
            self._database.commit()
            while self._replaced:
                recover(self._replaced.pop(), "committed")
            doomed, self._doomed = self._doomed, []
            self.home.committed(doomed)

    def commit_callbacks(self) -> None:
        """They hear of events after those are committed, so what they have learned needs a commit of its own."""
        self.memory.callbacks_changed(self._database)
        if self._database.has_changes:
            self._database.commit()
            self.home.committed([])
