"""Lightning and Transformers, each with a tiny model."""

import os

import accelerate
import lightning.pytorch as pl
import pytest
import torch
import transformers
from torch.utils.data import DataLoader, TensorDataset

from skate import train
from skate._common.scratch import scratch_dir
from skate.train.huggingface import transformers as huggingface
from skate.train.lightning import (
    RayDDPStrategy,
    RayFSDPStrategy,
    RayLightningEnvironment,
    RayTrainReportCallback,
    prepare_trainer,
)
from skate.train.torch._averaging import averager_of
from train.training import column, die, first_time, gather, rank

pytestmark = [
    pytest.mark.usefixtures("shared"),
    # To show one of Lightning's own warnings, xdist's main process would import all of Lightning.
    pytest.mark.filterwarnings("ignore:The `srun` command is available"),
]

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Line(pl.LightningModule):
    def __init__(self, on_step=lambda module: None):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.on_step = torch.nn.Linear(2, 1), on_step

    def training_step(self, batch, index):
        self.on_step(self)
        loss = (self.net(batch[0]) - batch[1]).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def line_batches(size):
    x = torch.randn(16, 2, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, x.sum(1, keepdim=True)), size


def test_lightning_survives_a_death_and_matches_one_process(fit, tmp_path):
    def on_step(module):
        assert averager_of(module.trainer.model)
        if (rank(), module.global_step) == (1, 2) and first_time(tmp_path / "failed"):
            die()

    def loop():
        options = {"strategy": RayDDPStrategy(), "plugins": [RayLightningEnvironment()], **QUIET}
        trainer = prepare_trainer(pl.Trainer(max_epochs=3, callbacks=[RayTrainReportCallback()], **options))
        checkpoint = train.get_checkpoint()
        path = checkpoint and os.path.join(checkpoint.path, RayTrainReportCallback.CHECKPOINT_NAME)
        trainer.fit(Line(on_step), DataLoader(*line_batches(8)), ckpt_path=path)

    result = fit(loop, max_failures=1)
    assert (tmp_path / "failed").exists()
    assert (column(result, "epoch"), column(result, "step")) == ([0, 1, 2], [1, 2, 3])
    assert isinstance(result.metrics["loss"], float)
    pl.Trainer(max_epochs=3, accelerator="cpu", **QUIET).fit(alone := Line(), DataLoader(*line_batches(16)))
    stored = Line.load_from_checkpoint(os.path.join(result.checkpoint.path, "checkpoint.ckpt"))
    torch.testing.assert_close(stored.state_dict(), alone.state_dict())


def test_lightning_stores_its_last_weights_in_a_folder_that_goes_with_the_rank(fit):
    class Stopping(Line):
        def on_train_epoch_start(self):
            self.trainer.should_stop = self.current_epoch == 2

    def loop():
        options = {"strategy": RayDDPStrategy(), "plugins": [RayLightningEnvironment()], **QUIET}
        trainer = pl.Trainer(max_epochs=9, callbacks=[RayTrainReportCallback(checkpoint_frequency=2)], **options)
        save, paths = trainer.save_checkpoint, []
        trainer.save_checkpoint = lambda path, **options: paths.append(path) or save(path, **options)
        trainer.fit(line := Stopping(), train.torch.prepare_data_loader(DataLoader(*line_batches(8))))
        assert all(path.startswith(scratch_dir()) and RayFSDPStrategy().broadcast(path) == path for path in paths)
        return len(paths), len(trainer.train_dataloader.sampler), line.state_dict()

    result = fit(loop)
    stored = torch.load(os.path.join(result.checkpoint.path, "checkpoint.ckpt"), weights_only=False)
    assert result.return_value[:2] == (2, 8)
    torch.testing.assert_close(stored["state_dict"], result.return_value[2])


def test_lightning_without_the_strategy_is_an_error(fit):
    def loop():
        x = torch.full((8, 2), float(rank()))
        pl.Trainer(max_epochs=1, **QUIET).fit(Line(), DataLoader(TensorDataset(x, x[:, :1]), 2))

    with pytest.raises(train.TrainingFailedError, match=r"(?s)drifted apart.*RayDDPStrategy"):
        fit(loop)


def test_a_bare_accelerator_averages(fit):
    def loop():
        accelerator = accelerate.Accelerator()
        model = accelerator.prepare(torch.nn.Linear(1, 1))
        accelerator.backward(model(torch.tensor([float(rank())])))
        return accelerator.num_processes, str(accelerator.device), model.module.weight.grad.item()

    assert fit(loop).return_value == (2, "cpu", 0.5)


def test_a_lightning_trainer_that_would_ignore_the_group_is_refused():
    with pytest.raises(RuntimeError, match=r"Pass strategy=RayDDPStrategy\(\)"):
        prepare_trainer(pl.Trainer(accelerator="cpu", **QUIET))
    with pytest.raises(RuntimeError, match=r"Pass plugins=\[RayLightningEnvironment\(\)\]"):
        prepare_trainer(pl.Trainer(accelerator="cpu", strategy=RayDDPStrategy(), **QUIET))
    assert RayFSDPStrategy().distributed_sampler_kwargs == {"num_replicas": 1, "rank": 0}


def tiny_bert():
    torch.manual_seed(0)
    sizes = {"vocab_size": 8, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(intermediate_size=8, **sizes, **no_dropout)
    return transformers.BertForSequenceClassification(config)


def sentences():
    return [{"input_ids": torch.tensor([n, 7 - n, 1]), "labels": torch.tensor(n % 2)} for n in range(8)]


def bert_trainer(folder, dataset, batch_size, **options):
    schedule = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2}
    arguments = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=batch_size,
        optim="sgd",
        learning_rate=0.5,
        report_to="none",
        disable_tqdm=True,
        **schedule,
    )
    # Or newer versions multiply this model's loss by the number of ranks.
    arguments.average_tokens_across_devices = False
    return transformers.Trainer(tiny_bert(), arguments, train_dataset=dataset, eval_dataset=dataset, **options)


class Batches:
    """What a shard's `iter_torch_batches()` is: an iterable of this rank's batches."""

    def __iter__(self):
        yield torch.utils.data.default_collate(sentences()[rank() :: 2])


@pytest.mark.parametrize("make_dataset", [sentences, Batches])
def test_transformers_survives_a_death_and_matches_one_process(fit, tmp_path, make_dataset):
    class Mishap(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if (rank(), state.global_step) == (1, 3) and first_time(tmp_path / "failed"):
                die()

    def loop():
        callbacks = [huggingface.RayTrainReportCallback(), Mishap()]
        trainer = huggingface.prepare_trainer(bert_trainer(tmp_path / "out", make_dataset(), 4, callbacks=callbacks))
        checkpoint = train.get_checkpoint()
        trainer.train(resume_from_checkpoint=checkpoint and os.path.join(checkpoint.path, "checkpoint"))
        return gather(averager_of(trainer.model_wrapped) is not None)

    result = fit(loop, max_failures=1)
    assert (result.return_value, column(result, "step")) == ([True, True], [2, 4])
    assert (tmp_path / "failed").exists()
    (alone := bert_trainer(tmp_path / "alone", sentences(), 8)).train()
    assert result.metrics["eval_loss"] == pytest.approx(alone.evaluate()["eval_loss"], abs=1e-5)
    stored = type(alone.model).from_pretrained(os.path.join(result.checkpoint.path, "checkpoint"))
    torch.testing.assert_close(stored.state_dict(), alone.model.state_dict())
