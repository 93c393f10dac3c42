"""What a user subclasses to say how one worker trains."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from skate._common.checks import check_type, listed
from skate._common.packages import require
from skate.train._metrics import plain
from skate.train._session import get_context
from skate.train._sgd.meters import NUM_SAMPLES, AverageMeterCollection, Timers
from skate.train.torch._prepare import get_device, prepare_data_loader, prepare_model


@dataclass(frozen=True, kw_only=True)
class Options:
    wrap_ddp: bool = True
    add_dist_sampler: bool = True
    scheduler_step_freq: str | None = None
    use_fp16: bool = False
    use_tqdm: bool = False


@dataclass
class Registered:
    """All that an operator has registered."""

    models: list[Any] = field(default_factory=list)
    replicas: list[Any] = field(default_factory=list)
    """The models as they are trained, which may be inside DDP."""
    optimizers: list[Any] = field(default_factory=list)
    schedulers: list[Any] = field(default_factory=list)
    criterion: Any = None
    train_loader: Iterable[Any] | None = None
    validation_loader: Iterable[Any] | None = None


class TrainingOperator:
    """Override `setup`, and there call `register` and `register_data`. The other methods have defaults."""

    def __init__(self, config: dict[str, Any], options: Options | None = None) -> None:
        self._config, self._options, self._registered = config, options or Options(), Registered()
        self.global_step = 0
        self.timers = Timers()
        self._scaler = require("torch", "train").amp.GradScaler(self.device.type, enabled=self.use_fp16)
        self.setup(config)

    @property
    def config(self) -> dict[str, Any]:
        return self._config

    @property
    def device(self) -> Any:
        return get_device()

    @property
    def world_rank(self) -> int:
        return get_context().world_rank

    @property
    def local_rank(self) -> int:
        return get_context().local_rank

    @property
    def use_gpu(self) -> bool:
        return bool(self.device.type == "cuda")

    @property
    def use_fp16(self) -> bool:
        return self._options.use_fp16

    @property
    def use_tqdm(self) -> bool:
        return self._options.use_tqdm

    @property
    def scheduler_step_freq(self) -> str | None:
        return self._options.scheduler_step_freq

    def setup(self, config: dict[str, Any]) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define setup(self, config), and call register() in it.")

    def register(
        self,
        *,
        models: Any,
        optimizers: Any,
        criterion: Any = None,
        schedulers: Any = None,
        ddp_args: Mapping[str, Any] | None = None,
    ) -> tuple[Any, ...]:
        """Each may be one or a list. Return those given, in this order, with the models ready for this worker."""
        registered = self._registered
        registered.models, registered.optimizers, registered.schedulers = map(listed, (models, optimizers, schedulers))
        if registered.schedulers and self.scheduler_step_freq is None:
            raise ValueError('With a scheduler, give TorchTrainer scheduler_step_freq="batch", "epoch" or "manual".')
        strategy = "ddp" if self._options.wrap_ddp else None
        registered.replicas = [prepare_model(model, True, strategy, ddp_args) for model in registered.models]
        registered.criterion = criterion.to(self.device) if hasattr(criterion, "to") else criterion
        replicas = registered.replicas if isinstance(models, list | tuple) else registered.replicas[0]
        return (replicas, optimizers, *(each for each in (registered.criterion, schedulers) if each is not None))

    def register_data(
        self, *, train_loader: Iterable[Any] | None = None, validation_loader: Iterable[Any] | None = None
    ) -> None:
        """Torch's loaders are divided among the workers. Any other iterable of batches is used whole."""
        self._registered.train_loader = self._own_share("train_loader", train_loader)
        self._registered.validation_loader = self._own_share("validation_loader", validation_loader)

    def _own_share(self, name: str, loader: Any) -> Any:
        check_type(name, loader, (Iterable, type(None)), "a DataLoader or another iterable of batches")
        if not isinstance(loader, require("torch", "train").utils.data.DataLoader):
            return loader
        return prepare_data_loader(loader, self._options.add_dist_sampler, move_to_device=False)

    def train_epoch(self, iterator: Iterator[Any], info: dict[str, Any] | None = None) -> dict[str, Any]:
        """Train on each batch, and return the metrics' means."""
        meters = AverageMeterCollection()
        if self.use_tqdm and self.world_rank == 0:
            iterator = require("tqdm").tqdm(iterator, total=(info or {}).get("num_steps"), unit="batch")
        for replica in self._registered.replicas:
            replica.train()
        for index, batch in enumerate(iterator):
            batch_info = {"batch_idx": index, "global_step": self.global_step, **(info or {})}
            _measure(meters, self.train_batch(batch, batch_info))
            self.global_step += 1
            self._step_schedulers("batch")
        self._step_schedulers("epoch")
        return meters.summary()

    def train_batch(self, batch: Any, batch_info: dict[str, Any]) -> dict[str, Any]:
        """Take one step. The batch's last item is the target, and the others are the model's inputs."""
        optimizer = self._sole("optimizer", self._registered.optimizers)
        with self.timers.record("fwd"):
            _, target, loss = self._forward(batch)
        with self.timers.record("grad"):
            optimizer.zero_grad()
            self._scaler.scale(loss).backward()
        with self.timers.record("apply"):
            self._scaler.step(optimizer)
            self._scaler.update()
        return {"train_loss": loss.item(), NUM_SAMPLES: len(target)}

    def validate(self, val_iterator: Iterator[Any], info: dict[str, Any] | None = None) -> dict[str, Any]:
        meters = AverageMeterCollection()
        for replica in self._registered.replicas:
            replica.eval()
        with require("torch", "train").no_grad():
            for index, batch in enumerate(val_iterator):
                _measure(meters, self.validate_batch(batch, {"batch_idx": index, **(info or {})}))
        return meters.summary()

    def validate_batch(self, batch: Any, batch_info: dict[str, Any]) -> dict[str, Any]:
        """The accuracy is NaN unless the output has a score for each class, and the target is a class."""
        with self.timers.record("eval_fwd"):
            output, target, loss = self._forward(batch)
        shape = tuple(getattr(output, "shape", ()))
        classifies = len(shape) > 1 and (shape[0], *shape[2:]) == tuple(target.shape) and not target.is_floating_point()
        accuracy = math.nan
        if classifies:
            criterion = self._sole("criterion", listed(self._registered.criterion))
            is_labelled = target != getattr(criterion, "ignore_index", -100)
            accuracy = (output.argmax(1) == target)[is_labelled].float().mean().item()
        return {"val_loss": loss.item(), "val_accuracy": accuracy, NUM_SAMPLES: len(target)}

    def state_dict(self) -> Any:
        """Anything of the operator's own to save beside what it has registered."""
        return None

    def load_state_dict(self, state_dict: Any) -> None:
        """Take back what `state_dict` gave."""

    @classmethod
    def from_creators(
        cls,
        model_creator: Callable[..., Any],
        optimizer_creator: Callable[..., Any],
        data_creator: Callable[..., Any] | None = None,
        loss_creator: Callable[..., Any] | None = None,
        scheduler_creator: Callable[..., Any] | None = None,
    ) -> type[TrainingOperator]:
        """An operator whose `setup` calls these. `loss_creator` may also be the class of one of torch's losses."""
        for name, creator in (("model_creator", model_creator), ("optimizer_creator", optimizer_creator)):
            if not callable(creator):
                raise TypeError(f"{name} must be a function, not {creator!r}.")

        def setup(self: Any, config: dict[str, Any]) -> None:
            models = model_creator(config)
            optimizers = optimizer_creator(models, config)
            criterion = loss_creator and (loss_creator() if isinstance(loss_creator, type) else loss_creator(config))
            schedulers = scheduler_creator and scheduler_creator(optimizers, config)
            models, *_ = self.register(models=models, optimizers=optimizers, criterion=criterion, schedulers=schedulers)
            self.criterion = self._registered.criterion
            for name, made in (("model", models), ("optimizer", optimizers), ("scheduler", schedulers)):
                vars(self).update({f"{name}s": listed(made), name: next(iter(listed(made)), None)})
            if data_creator is not None:
                self.register_data(**_loaders(data_creator(config)))

        return type(cls.__name__, (cls,), {"setup": setup})

    def _forward(self, batch: Any) -> tuple[Any, Any, Any]:
        from skate.train.torch._moving import to_device

        torch, registered = require("torch", "train"), self._registered
        model = self._sole("model", registered.replicas)
        criterion = self._sole("criterion", listed(registered.criterion))
        check_type("A batch", batch, (list, tuple), "inputs followed by a target, unless the operator handles batches")
        *inputs, target = to_device(batch, self.device, non_blocking=True) if self.use_gpu else batch
        with torch.autocast(self.device.type, torch.float16, enabled=self.use_fp16):
            output = model(*inputs)
            return output, target, criterion(output, target)

    def _sole(self, name: str, registered: list[Any]) -> Any:
        """The operator's own attribute of this name comes first, since it may wrap what was registered."""
        if (own := getattr(self, name, None)) is not None:
            return own
        if len(registered) != 1:
            raise ValueError(
                f"The default train_batch() and validate_batch() need one {name}, and {len(registered)} are "
                f"registered. Set self.{name} in setup(), or override those methods."
            )
        return registered[0]

    def _step_schedulers(self, moment: str) -> None:
        for scheduler in self._registered.schedulers if self.scheduler_step_freq == moment else ():
            scheduler.step()


def _loaders(made: Any) -> dict[str, Any]:
    loaders = made if isinstance(made, list | tuple) else [made]
    if len(loaders) not in (1, 2):
        raise ValueError(f"data_creator must return a loader, or a second too for validation, but gave {len(loaders)}.")
    return dict(zip(("train_loader", "validation_loader"), loaders, strict=False))


def _measure(meters: AverageMeterCollection, metrics: Any) -> None:
    check_type("What a batch's method returns", metrics, Mapping, 'a dict such as {"train_loss": 0.1}')
    metrics = plain(dict(metrics))
    meters.update(metrics, metrics.pop(NUM_SAMPLES, 1))
