"""A worker's main thread. It reads its own channel, so that a task starts without another thread having to wake it."""

from __future__ import annotations

import atexit
import gc
import os
import pickle
import pkgutil
import signal
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from skate._processes import libc
from skate._wire import messages as m
from skate._wire.framing import Decoder
from skate._wire.launch import TICKET_BYTES, WorkerDescriptors
from skate._wire.tracebacks import format_traceback
from skate._worker import output
from skate._worker.actors import ActorHost
from skate._worker.calls import Calls
from skate._worker.engine import WorkerEngine
from skate._worker.failures import SetupError
from skate._worker.running import Running

_INTERRUPT_AGAIN_S = 0.05


class Function:
    """Unpickled at its first task, so that whatever goes wrong is that task's error."""

    def __init__(self, load: Callable[[], Callable[..., Any]]) -> None:
        self._load = load
        self._loaded: Callable[..., Any] | None = None

    def find(self) -> Callable[..., Any]:
        if self._loaded is None:
            self._loaded = self._load()
        return self._loaded


class Runner:
    def __init__(self, engine: WorkerEngine, descriptors: WorkerDescriptors, setup_problem: str | None) -> None:
        self._engine, self._descriptors, self._setup_problem = engine, descriptors, setup_problem
        self._calls = Calls(engine)
        self._definitions: dict[bytes, tuple[m.Load, Function]] = {}
        self._functions: WeakValueDictionary[object, Function] = WeakValueDictionary()
        """By pickle. Definitions that differ only in options, or in who made them, share a function's globals."""
        self._actor: ActorHost | None = None
        self._ticket = 0
        self._setup_hook = engine.setup.env.setup_hook
        self._pid = os.getpid()

    def run(self) -> None:
        signal.signal(signal.SIGINT, self._on_signal)
        self._engine.link.send(m.Hello())
        for messages in Decoder[m.ToWorker](m.ToWorker).batches(self._descriptors.channel):
            for message in messages:
                if type(message) is m.Run:
                    if not self._calls.is_leaving and self._claim(message.ticket):
                        self._run(message)
                elif isinstance(message, m.Exit):
                    self._clean_up()
                    return
                else:
                    self._note(message)
            if self._actor is not None:
                self._actor.end_batch()

    def _claim(self, ticket: int) -> bool:
        """A ticket that is no longer in the pipe was taken back. The one that is there belongs to a later task."""
        if self._ticket < ticket:
            try:
                self._ticket = int.from_bytes(os.read(self._descriptors.tickets, TICKET_BYTES), "big")
            except BlockingIOError:
                return False
        return ticket in (self._ticket, 0)

    def _run(self, run: m.Run) -> None:
        if not isinstance(run.work, bytes):
            assert self._actor is not None
            self._actor.run(run, run.work)
            return
        load, function = self._definitions[run.work]
        output.set_label(load.work.name)
        task = self._engine.main_task = Running(run.id, load.work, load.needs, run.placement)
        task.interrupt = self._interrupt
        self._calls.run(task, run, function.find)
        self._engine.main_task = None

    def _note(self, message: m.ToWorker) -> None:
        if isinstance(message, m.Load):
            payload = message.function
            key = payload.data if isinstance(payload, m.Parcel) else payload if isinstance(payload, bytes) else None
            function = self._functions.setdefault(key, Function(partial(self._load, payload)))
            self._definitions[message.definition] = message, function
        elif isinstance(message, m.Forget):
            del self._definitions[message.definition]
        elif isinstance(message, m.Become):
            self._actor = ActorHost(message, self._calls, self._prepare)
        elif isinstance(message, m.LogLevels):
            output.set_levels(message.levels)

    def _load(self, payload: m.Payload) -> Any:
        self._prepare()
        was_collecting = gc.isenabled()
        gc.disable()  # it imports what the function uses, which makes little garbage, and looking for it is slow
        try:
            return self._engine.payloads.unpack(payload)
        finally:
            if was_collecting:
                gc.enable()

    def _prepare(self) -> None:
        if self._setup_hook is not None:
            pickled, self._setup_hook = self._setup_hook, None
            try:
                hook = pickle.loads(pickled)
                (pkgutil.resolve_name(hook) if isinstance(hook, str) else hook)()
            except BaseException as error:
                self._setup_problem = f"The worker_process_setup_hook failed:\n{format_traceback(error)}"
        if self._setup_problem is not None:
            raise SetupError(self._setup_problem)

    def _interrupt(self) -> None:
        """A signal can be missed just before a system call, so it is sent until it has had its effect."""
        task, main = self._engine.main_task, threading.main_thread().ident

        def insist() -> None:
            while task is not None and task.is_cancelled and task.is_interruptible and main is not None:
                signal.pthread_kill(main, signal.SIGINT)
                time.sleep(_INTERRUPT_AGAIN_S)

        threading.Thread(target=insist, name="skate-cancel", daemon=True).start()

    def _on_signal(self, *_: object) -> None:
        task = self._engine.main_task
        if os.getpid() != self._pid:  # a child that a task forked
            raise KeyboardInterrupt
        if task is not None and task.is_cancelled and task.is_interruptible:
            task.is_interruptible = False
            raise KeyboardInterrupt

    def _clean_up(self) -> None:
        try:
            if self._actor is not None:
                self._actor.close()
        except Exception:
            traceback.print_exc()
        self._definitions.clear()
        gc.collect()
        atexit._run_exitfuncs()
        output.flush()
        libc.fflush(None)
