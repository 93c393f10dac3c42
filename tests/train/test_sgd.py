"""Ray SGD's trainer and operators."""

import math
import os

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import skate
from skate.train import Checkpoint, _session
from skate.train._sgd.meters import combine
from skate.util.sgd import TorchTrainer
from skate.util.sgd.torch import TrainingOperator
from skate.util.sgd.utils import BATCH_SIZE, override
from support import is_gone, until
from train.training import die, first_time

pytestmark = pytest.mark.usefixtures("shared")


def points():
    x = torch.randn(32, 2, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, (x[:, 0] > 0).long())


def classifier():
    torch.manual_seed(0)
    return nn.Linear(2, 2)


class Operator(TrainingOperator):
    def setup(self, config):
        model = classifier()
        optimizer = torch.optim.SGD(model.parameters(), lr=config.get("lr", 0.5), momentum=0.5)
        self.model, self.optimizer, self.criterion = self.register(
            models=model, optimizers=optimizer, criterion=nn.CrossEntropyLoss()
        )
        loader = DataLoader(points(), config.get(BATCH_SIZE, 4), shuffle=config.get("shuffle", False))
        self.register_data(train_loader=loader, validation_loader=DataLoader(points(), 4))

    @override(TrainingOperator)
    def train_batch(self, batch, batch_info):
        if self.world_rank == 1 and batch_info["batch_idx"] == 1:
            batch_info.get("mishap", bool)()
        return super().train_batch(batch, batch_info) | {"rank": self.world_rank}


@pytest.fixture
def make():
    made = []

    def make(operator=Operator, num_workers=2, **options):
        made.append(TorchTrainer(training_operator_cls=operator, num_workers=num_workers, **options))
        return made[-1]

    yield make
    for trainer in made:
        trainer.shutdown()


def weights(trainer):
    return trainer.get_model().weight.tolist()


def test_training_matches_one_process_and_reports_rays_keys(make):
    trainer, net = make(config={BATCH_SIZE: 8}), classifier()
    optimizer, losses = torch.optim.SGD(net.parameters(), lr=0.5, momentum=0.5), []
    for x, y in DataLoader(points(), 8):
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(net(x), y))
        losses[-1].backward()
        optimizer.step()
    counts = {"epoch": 1, "batch_count": 4, "num_samples": 32, "rank": 0.5, "last_rank": 0.5}
    expected = {"train_loss": sum(losses).item() / 4, "last_train_loss": losses[-1].item(), **counts}
    assert trainer.train() == pytest.approx(expected)
    torch.testing.assert_close(trainer.get_model(to_cpu=True).state_dict(), net.state_dict())

    validation, (x, y) = trainer.validate(), points().tensors
    assert validation["val_accuracy"] == pytest.approx((net(x).argmax(1) == y).float().mean().item())
    assert validation["val_loss"] == pytest.approx(nn.functional.cross_entropy(net(x), y).item())
    assert {"last_val_loss", "last_val_accuracy"} <= set(validation)
    assert [(each["rank"], each["epoch"]) for each in trainer.train(reduce_results=False)] == [(0, 2), (1, 2)]
    assert {"mean_train_epoch_s", "mean_fwd_s"} <= set(trainer.train(profile=True)["profile"])


def test_steps_go_on_from_where_the_last_call_stopped_even_in_another_trainer(make, tmp_path):
    whole, parts = make(config={"shuffle": True}), make(config={"shuffle": True})
    for _ in range(3):
        whole.train()
    assert [parts.train(num_steps=3)["epoch"], parts.train(num_steps=2)["epoch"]] == [0, 1]
    assert parts.save(tmp_path / "new" / "state.pt") == tmp_path / "new" / "state.pt"
    parts.shutdown()
    loaded = make(config={"shuffle": True})
    loaded.load(tmp_path / "new" / "state.pt")
    assert loaded.train(num_steps=7)["batch_count"] == 7
    assert weights(loaded) == weights(whole)


def test_a_death_loses_no_earlier_call(make, tmp_path):
    steady, shaken = make(), make()
    for trainer in (steady, shaken):
        trainer.train()
    os.kill(shaken.apply_all_workers(os.getpid)[0], 9)
    mishap = {"mishap": lambda: first_time(tmp_path / "failed") and die()}
    assert shaken.train(info=mishap) == steady.train()
    assert (tmp_path / "failed").exists()
    assert weights(shaken) == weights(steady)
    with pytest.raises(RuntimeError, match="was lost"):
        shaken.train(info={"mishap": die}, max_retries=1)


def test_an_exception_is_raised_as_itself_and_undoes_the_call(make):
    trainer = make()
    before = weights(trainer)
    with pytest.raises(ZeroDivisionError):
        trainer.train(info={"mishap": lambda: 1 / 0})
    assert weights(trainer) == before
    assert trainer.train()["num_samples"] == 32


def test_without_retries_a_death_is_raised_and_loses_no_earlier_call(make):
    trainer = make()
    trainer.train(max_retries=0)
    with pytest.raises(RuntimeError, match="was lost"):
        trainer.train(info={"mishap": die}, max_retries=0)
    assert trainer.train()["epoch"] == 2


@pytest.mark.parametrize("wrap_ddp", [True, False])
def test_each_worker_gets_its_own_state_back(make, wrap_ddp):
    class Remembering(Operator):
        note = None

        def state_dict(self):
            return self.note

        def load_state_dict(self, state_dict):
            self.note = state_dict

    def state(operator):
        return operator.note, next(operator.model.parameters()).tolist()

    trainer = make(Remembering, wrap_ddp=wrap_ddp)
    trainer.apply_all_operators(lambda operator: operator.load_state_dict(operator.world_rank))
    trainer.train()
    before = trainer.apply_all_operators(state)
    os.kill(trainer.apply_all_workers(os.getpid)[1], 9)
    assert trainer.apply_all_operators(state) == before
    assert (before[0][1] == before[1][1]) == wrap_ddp


def test_a_pass_goes_on_from_the_same_sample_with_another_number_of_workers(make):
    two, one = make(), make(num_workers=1)
    two.train(num_steps=3)
    one.load_state_dict(two.state_dict())
    assert one.state_dict()["position"] == 6


def test_an_operator_that_trains_the_bare_model_is_refused(make):
    class Bare(Operator):
        def setup(self, config):
            super().setup(config)
            self.model = self.model.module

    with pytest.raises(RuntimeError, match=r"drifted apart.*what register\(\) returns"):
        make(Bare).train()


def test_validation_counts_each_sample_once(make):
    x, y = points()[:9]

    def validate_with(size):
        def use(operator):
            operator.register_data(validation_loader=DataLoader(TensorDataset(x, y), size, shuffle=True))

        return type("Sized", (Operator,), {"setup": lambda self, config: Operator.setup(self, config) or use(self)})

    loss = nn.functional.cross_entropy(classifier()(x), y).item()
    for size in (1, 4):
        metrics = (trainer := make(validate_with(size))).validate()
        assert (metrics["num_samples"], metrics["val_loss"]) == (9, pytest.approx(loss))
        trainer.shutdown()


def test_numbers_are_averaged_over_samples_and_a_nan_shows():
    first = {"num_samples": 3, "loss": 1.0, "by": {"a": 0}, "each": torch.zeros(2), "odd": 1.0, "name": "x"}
    second = {"num_samples": 1, "loss": 5.0, "by": {"a": 4}, "each": torch.ones(2), "odd": math.nan, "own": 7}
    combined = combine([first, second, {"num_samples": 0, "loss": math.nan}])
    assert math.isnan(combined.pop("odd"))
    assert combined.pop("each").tolist() == [0.25, 0.25]
    assert combined == {"num_samples": 4, "loss": 2, "by": {"a": 1}, "name": "x", "own": 7}
    assert combine([{"loss": 1}, {"loss": 2}]) == {"loss": 1.5}


def from_creators(scheduler=None):
    return TrainingOperator.from_creators(
        model_creator=lambda config: nn.Linear(1, 1),
        optimizer_creator=lambda model, config: torch.optim.SGD(model.parameters(), lr=0.25),
        data_creator=lambda config: [DataLoader(TensorDataset(x := torch.linspace(-1, 1, 8)[:, None], 2 * x), 2)] * 2,
        loss_creator=nn.MSELoss,
        scheduler_creator=scheduler,
    )


@pytest.mark.parametrize("use_fp16", [False, True])
def test_an_operator_made_from_creators_learns(make, use_fp16):
    trainer = make(from_creators(), use_fp16=use_fp16, use_tqdm=True)
    trainer.train(num_steps=80)
    assert trainer.get_model().weight.item() == pytest.approx(2, abs=0.01)
    assert math.isnan(trainer.validate()["val_accuracy"])


@pytest.mark.parametrize(("frequency", "halvings"), [("batch", 2), ("epoch", 1), ("manual", 0)])
def test_schedulers_step_as_often_as_asked(make, frequency, halvings):
    halving = from_creators(lambda optimizer, config: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))
    trainer = make(halving, scheduler_step_freq=frequency)
    trainer.train()
    assert trainer.apply_all_operators(lambda it: it.optimizer.param_groups[0]["lr"]) == [0.25 / 2**halvings] * 2


def test_a_scheduler_can_follow_a_metric(make):
    plateau = from_creators(lambda optimizer, _: torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0))
    trainer = make(plateau, 1, scheduler_step_freq="manual")
    trainer.update_scheduler(1.0)
    trainer.update_scheduler(2.0)
    assert trainer.state_dict()["optimizers"][0]["param_groups"][0]["lr"] == pytest.approx(0.025)
    with pytest.raises(ValueError, match="scheduler_step_freq"):
        make(plateau)


def test_an_operator_may_have_several_models_and_state_of_its_own(make):
    class Pair(TrainingOperator):
        def setup(self, config):
            models = [nn.Linear(1, 1), nn.Linear(2, 1)]
            self.models, _ = self.register(models=models, optimizers=[torch.optim.SGD(m.parameters()) for m in models])
            self.register_data(train_loader=range(3))
            self.seen = [os.environ["HOOKED"]]

        def train_epoch(self, iterator, info):
            self.seen += iterator
            return {"wrapped": [hasattr(model, "module") for model in self.models]}

        def state_dict(self):
            return self.seen

        def load_state_dict(self, state_dict):
            self.seen = state_dict

    trainer = make(Pair, wrap_ddp=False, initialization_hook=lambda: os.environ.update(HOOKED="yes"))
    assert trainer.train() == {"epoch": 1, "wrapped": [False, False]}
    assert [model.in_features for model in trainer.get_model()] == [1, 2]
    state = trainer.state_dict()
    trainer.train()
    trainer.load_state_dict(state)
    assert trainer.apply_all_operators(lambda operator: operator.seen) == [["yes", 0, 1, 2]] * 2
    with pytest.raises(ValueError, match="has no validation_loader"):
        trainer.validate()


def test_bad_use_is_explained(make, tmp_path):
    with pytest.raises(TypeError, match="must be a TrainingOperator's class"):
        make(nn.Linear)
    with pytest.raises(ValueError, match="does not support use_local"):
        make(use_local=True)
    with pytest.raises(NotImplementedError, match="must define setup"):
        make(TrainingOperator)
    trainer = make(num_workers=1)
    (tmp_path / "notes").write_text("not a state")
    with pytest.raises(ValueError, match="is not a file that save"):
        trainer.load(tmp_path / "notes")
    with pytest.raises(ValueError, match="not a trainer's state"):
        trainer.load_state_dict(classifier().state_dict())
    with pytest.raises(ValueError, match="format version 2"):
        trainer.load_state_dict(trainer.state_dict() | {"format_version": 2})
    trainer.shutdown()
    with pytest.raises(RuntimeError, match="shut down"):
        trainer.train()


def test_a_dropped_trainer_gives_back_its_workers():
    trainer = TorchTrainer(training_operator_cls=Operator, num_workers=2)
    pids = trainer.apply_all_workers(os.getpid)
    del trainer
    until(lambda: all(map(is_gone, pids)) and skate.available_resources().get("CPU") == 4)


def test_as_a_trainable_it_reports_until_it_is_stopped_and_resumes(tmp_path):
    class Trial(_session.Session):
        checkpoint, reports = None, ()

        def report(self, metrics, checkpoint, checkpoint_dir_name):
            self.reports += (metrics,)
            self.checkpoint = Checkpoint(checkpoint.to_directory(tmp_path))
            if len(self.reports) % 2 == 0:
                raise KeyboardInterrupt

        def get_checkpoint(self):
            return self.checkpoint

    trainable = TorchTrainer.as_trainable(training_operator_cls=Operator, num_workers=2, config={BATCH_SIZE: 2})
    with _session.activate(trial := Trial()):
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                trainable({BATCH_SIZE: 16})
    assert [(report["epoch"], report["batch_count"]) for report in trial.reports] == [(n, 2) for n in (1, 2, 3, 4)]
    assert trial.reports[-1]["val_loss"] < trial.reports[0]["val_loss"]
