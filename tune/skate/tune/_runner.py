"""The actor that runs one trial at a time. Every trial's process imports this, so it must stay light."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from skate._common.scratch import scratch_dir
from skate.train import Checkpoint, _session
from skate.tune import _subprocesses, registry
from skate.tune._artifacts import Shipment, WorkingFolder
from skate.tune._function import FunctionSession
from skate.tune._messages import Assignment, Greeting, Saved, Step
from skate.tune._workspace import Surroundings, Workspace, this_process
from skate.tune._wrappers import is_class
from skate.tune.trainable import Trainable

if TYPE_CHECKING:
    import psutil


class TrialRunner:
    def __init__(self) -> None:
        self._workspace: Workspace | None = None
        self._session: FunctionSession | _ClassSession | None = None
        self._instance: Trainable | None = None
        """Of the last class trainable, which the next trial may take over."""
        self._instance_processes: set[psutil.Process] = set()
        """Those that it started before its first step, which go with it to that trial."""

    def greet(self, surroundings: Surroundings, dirname: str) -> Greeting:
        self._surroundings = surroundings
        registry._environments.update(surroundings.environments)
        stored = surroundings.reachable_folder(dirname)
        self._working = None if stored is not None and stored.is_local else WorkingFolder(dirname, stored)
        return Greeting(surroundings.inbox.is_shared(), self._working)

    def begin(self, trainable: Any, assignment: Assignment) -> Step:
        workspace = self._workspace = Workspace(self._surroundings, assignment, self._working)
        with self._explaining():
            if is_class(trainable):
                self._session = session = _ClassSession(workspace, self._surroundings.checkpoints.checkpoint_frequency)
                with _session.activate(session):
                    session.begin(self._instance_for(trainable, assignment.config))
                self._instance_processes = self._running_subprocesses()
            else:
                self._session = FunctionSession(trainable, assignment, workspace)
        return self.advance()

    def _instance_for(self, cls: type[Trainable], config: dict[str, Any]) -> Trainable:
        if self._instance is not None and self._instance.reset_config(config):
            self._instance._begin_trial(config)
        else:
            self._stop_instance()
            self._instance = cls(config)
        return self._instance

    def _stop_instance(self) -> None:
        instance, self._instance = self._instance, None
        if instance is not None:
            instance.stop()
            _subprocesses.kill(self._instance_processes)

    def _running_subprocesses(self) -> set[psutil.Process]:
        is_driver = this_process() == self._surroundings.driver  # in local mode, where they may be anyone's
        return set() if is_driver else _subprocesses.running_subprocesses()

    def advance(self) -> Step:
        assert self._session is not None and self._workspace is not None
        with self._explaining():
            return self._workspace.with_files(self._session.advance())

    def save(self) -> Step:
        assert isinstance(self._session, _ClassSession) and self._workspace is not None
        return self._workspace.with_files(Step(saved=self._session.save()))

    def end(self, is_wanted: bool) -> bool:
        """Let the trial's code finish. Return whether this process, if it `is_wanted` for another trial, can run one.

        It cannot if the trial has left subprocesses, which end with it. To kill only those could break a pool that
        some library keeps for its next call.
        """
        session, workspace, self._session, self._workspace = self._session, self._workspace, None, None
        try:
            if isinstance(session, FunctionSession):
                session.close()
            if not (is_wanted and self._can_pass_on_instance()):
                self._stop_instance()
        finally:
            if workspace is not None:
                workspace.close()
        return is_wanted and self._running_subprocesses() <= self._instance_processes

    def _can_pass_on_instance(self) -> bool:
        can_reset = self._instance is not None and type(self._instance).reset_config is not Trainable.reset_config
        return can_reset and self._running_subprocesses() <= self._instance_processes

    def store_files(self) -> Shipment:
        """After `end`, for a trial that had a temporary working folder."""
        assert self._working is not None
        return self._working.send_and_delete()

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

    def begin(self, instance: Trainable) -> None:
        self._instance = instance
        if self._workspace.latest is not None:
            instance.restore(self._workspace.latest)

    def advance(self) -> Step:
        with _session.activate(self):
            result = self._instance.train()
        result.pop("config", None)
        is_due = result.get("should_checkpoint") or (
            self._frequency and self._instance.iteration % self._frequency == 0
        )
        self._workspace.check_scores(result, has_checkpoint=bool(is_due))
        return Step(result, self.save() if is_due else None)

    def save(self) -> Saved:
        with _session.activate(self), tempfile.TemporaryDirectory(prefix="checkpoint-", dir=scratch_dir()) as folder:
            self._instance.save(folder)
            return self._workspace.send(Checkpoint(folder))

    def report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None, checkpoint_dir_name: str | None) -> None:
        raise RuntimeError("A Trainable class does not call report(). Return the metrics from step().")
