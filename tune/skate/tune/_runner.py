"""The actor that runs one trial at a time. Every trial's process imports this, so it must stay light."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any

from skate._common.scratch import scratch_dir
from skate.train import Checkpoint, _session
from skate.tune import registry
from skate.tune._function import FunctionSession
from skate.tune._messages import Assignment, Saved, Step
from skate.tune._workspace import Surroundings, Workspace
from skate.tune._wrappers import is_class
from skate.tune.trainable import Trainable


class TrialRunner:
    def __init__(self) -> None:
        self._workspace: Workspace | None = None
        self._session: FunctionSession | _ClassSession | None = None
        self._instance: Trainable | None = None
        """Of the last class trainable, which the next trial may take over."""

    def greet(self, surroundings: Surroundings) -> bool:
        """Return whether this process sees the experiment's storage."""
        self._surroundings = surroundings
        registry._environments.update(surroundings.environments)
        return surroundings.inbox.is_shared()

    def begin(self, trainable: Any, assignment: Assignment) -> Step:
        workspace = self._workspace = Workspace(self._surroundings, assignment)
        with self._explaining():
            if is_class(trainable):
                self._session = session = _ClassSession(workspace, self._surroundings.checkpoint_frequency)
                previous, self._instance = self._instance, None
                self._instance = session.begin(trainable, assignment.config, previous)
            else:
                self._session = FunctionSession(trainable, assignment, workspace)
        return self.advance()

    def advance(self) -> Step:
        assert self._session is not None
        with self._explaining():
            return self._session.advance()

    def save(self) -> Step:
        assert isinstance(self._session, _ClassSession)
        return Step(saved=self._session.save())

    def end(self, is_reused: bool) -> dict[str, bytes]:
        """Let the trial's code finish, and return any logs that are not in the storage yet."""
        session, workspace, self._session, self._workspace = self._session, self._workspace, None, None
        try:
            if isinstance(session, FunctionSession):
                session.close()
            elif self._instance is not None and not is_reused:
                self._instance.stop()
        finally:
            logs = {} if workspace is None else workspace.close()
        return logs

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._workspace is not None:
                self._workspace.explain(error)
            raise


class _ClassSession(_session.Session):
    def __init__(self, workspace: Workspace, checkpoint_frequency: int) -> None:
        self.context = workspace.context
        self._workspace, self._frequency = workspace, checkpoint_frequency

    def begin(self, cls: type[Trainable], config: dict[str, Any], previous: Trainable | None) -> Trainable:
        with _session.activate(self):
            if previous is not None and previous.reset_config(config):
                previous._begin_trial(config)
                self._instance = previous
            else:
                if previous is not None:
                    previous.stop()
                self._instance = cls(config)
            if self._workspace.latest is not None:
                self._instance.restore(self._workspace.latest)
        return self._instance

    def advance(self) -> Step:
        with _session.activate(self):
            result = self._instance.train()
        result.pop("config", None)
        is_due = self._frequency and self._instance.iteration % self._frequency == 0
        return Step(result, self.save() if is_due or result.get("should_checkpoint") else None)

    def save(self) -> Saved:
        with _session.activate(self), tempfile.TemporaryDirectory(prefix="checkpoint-", dir=scratch_dir()) as folder:
            self._instance.save(folder)
            return self._workspace.send(Checkpoint(folder))

    def report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None, checkpoint_dir_name: str | None) -> None:
        raise RuntimeError("A Trainable class does not call report(). Return the metrics from step().")
