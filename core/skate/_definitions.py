"""What is worked out once about a remote function or class, so that each call can skip it."""

from __future__ import annotations

import functools
import inspect
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from skate._engine import Args, Kwargs
from skate._options import Options

if TYPE_CHECKING:
    from skate._captured import Captured

METHOD_OPTIONS = "__skate_method_options__"


class _Cached:
    cache: Any = None
    """The engine's own. It is never pickled, since it is only good in this process."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("cache", "captured")}


class Code(_Cached):
    """A user's function or class."""

    captured: Captured | None = None
    """The variables that went into the pickle in `cache`, if it has any."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self.name: str = getattr(target, "__name__", None) or getattr(target, "func", type(target)).__name__

    def remember(self, cache: object, is_watched: bool) -> None:
        """Keep what an engine made of the pickle. A worker's variables are its own state, and are not watched."""
        from skate._captured import Captured

        self.cache, self.captured = cache, (Captured(self.target) or None) if is_watched else None

    def refresh(self) -> None:
        """Drop the pickle if one of its variables has changed."""
        if (captured := self.captured) is not None and captured.has_changed():
            self.cache = self.captured = None


class Parameters:
    """A signature without its defaults and annotations, which might not pickle."""

    def __init__(self, name: str, function: Callable[..., Any], skip_first: bool = False) -> None:
        self.name = name
        self.is_generator = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
        try:
            # A decorator may supply arguments itself, so it is the wrapper's signature that counts.
            found = list(inspect.signature(function, follow_wrapped=False).parameters.values())
        except ValueError:  # some built-ins have none
            found = list(inspect.signature(lambda *args, **kwargs: None).parameters.values())
        if skip_first and found and found[0].kind is not inspect.Parameter.VAR_POSITIONAL:
            del found[0]
        self._parameters = [(item.name, item.kind, item.default is not item.empty) for item in found]
        self._accepted: set[object] = set()

    def check(self, args: Args, kwargs: Kwargs) -> None:
        shape = (len(args), *kwargs) if kwargs else len(args)
        if shape in self._accepted:
            return
        signature = self._signature()
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}(): {self._explain(error, signature, kwargs)}") from None
        if len(self._accepted) < 100:
            self._accepted.add(shape)

    def label(self, args: Args, kwargs: Kwargs) -> dict[str, object]:
        """Name each argument of a call that passed `check`."""
        return dict(self._signature().bind(*args, **kwargs).arguments)

    def _signature(self) -> inspect.Signature:
        empty = inspect.Parameter.empty
        return inspect.Signature(
            [inspect.Parameter(name, kind, default=None if has else empty) for name, kind, has in self._parameters]
        )

    @staticmethod
    def _explain(error: TypeError, signature: inspect.Signature, kwargs: Kwargs) -> str:
        from skate._checks import suggest

        parameters = signature.parameters
        unknown = [name for name in kwargs if name not in parameters]
        if unknown and parameters and not any(item.kind is item.VAR_KEYWORD for item in parameters.values()):
            return f"got an unexpected keyword argument {unknown[0]!r}. {suggest(unknown[0], parameters)}"
        return str(error)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_accepted": set()}


class Routine(_Cached):
    """A function, or an actor's method, with the options that it is called with."""

    def __init__(self, target: Code | str, parameters: Parameters, options: Options) -> None:
        self.target = target
        self.parameters = parameters
        self.options = options
        self.name = options.name or parameters.name
        default = "streaming" if parameters.is_generator else 1
        self.returns = default if options.num_returns is None else options.num_returns
        if self.returns != "streaming" and options._generator_backpressure_num_objects != -1:
            raise ValueError(f"_generator_backpressure_num_objects is for streaming generators, unlike {self.name}().")


@dataclass
class Interface:
    """What a handle knows of its actor's class."""

    class_name: str
    constructor: Parameters
    methods: dict[str, tuple[Parameters, dict[str, Any]]]
    """Each method's parameters, and its options from `skate.method`."""
    is_async: bool
    max_task_retries: int = 0
    concurrency_groups: tuple[str, ...] = ()
    enable_task_events: bool = True
    routines: dict[str, Routine] = field(default_factory=dict, init=False)
    _pickled: bytes | None = field(default=None, init=False)

    @classmethod
    def of(cls, target: Any) -> Interface:
        def describe(name: str, member: Any) -> Parameters:
            is_bound = inspect.ismethod(member) or isinstance(inspect.getattr_static(target, name), staticmethod)
            return Parameters(f"{target.__name__}.{name}", member, skip_first=not is_bound)

        def is_method(member: object) -> bool:
            # Decorators such as `functools.cache` leave a callable that is not a function.
            return inspect.isfunction(inspect.unwrap(member)) or inspect.ismethod(member)  # type: ignore[arg-type]

        members = {name: member for name, member in inspect.getmembers(target, callable) if is_method(member)}
        members.pop("__init__", None)
        methods = {name: (describe(name, item), getattr(item, METHOD_OPTIONS, {})) for name, item in members.items()}
        for name, method in BUILT_IN_METHODS.items():
            methods.setdefault(name, (Parameters(f"{target.__name__}.{name}", method, skip_first=True), {}))
        is_async = any(inspect.iscoroutinefunction(m) or inspect.isasyncgenfunction(m) for m in members.values())
        return cls(target.__name__, describe("__init__", target.__init__), methods, is_async)

    def dumps(self) -> bytes:
        if self._pickled is None:
            import cloudpickle

            fields = self.class_name, self.constructor, self.methods, self.is_async
            options = self.max_task_retries, self.concurrency_groups, self.enable_task_events
            self._pickled = cloudpickle.dumps((*fields, *options))
        return self._pickled

    def __reduce__(self) -> tuple[Any, ...]:
        return load_interface, (self.dumps(),)


@functools.lru_cache(maxsize=256)
def load_interface(pickled: bytes) -> Interface:
    interface = Interface(*pickle.loads(pickled))
    interface._pickled = pickled
    return interface


def _terminate(self: object) -> None:
    from skate.actor import exit_actor

    exit_actor()


BUILT_IN_METHODS: dict[str, Callable[..., Any]] = {
    "__ray_ready__": lambda self: True,
    "__ray_call__": lambda self, fn, *args, **kwargs: fn(self, *args, **kwargs),
    "__ray_terminate__": _terminate,
}
"""Methods that every actor has."""


def bind_method(instance: object, name: str) -> Callable[..., Any]:
    """The class's method, as the handle offered it, even where the instance has an attribute of that name."""
    cls = type(instance)
    if name in BUILT_IN_METHODS and not hasattr(cls, name):
        return functools.partial(BUILT_IN_METHODS[name], instance)
    if name in getattr(instance, "__dict__", ()):
        member = inspect.getattr_static(cls, name)
        found = member.__get__(instance, cls) if hasattr(member, "__get__") else member
    else:
        found = getattr(instance, name)
    method: Callable[..., Any] = found
    return method
