"""The paths that need a real GPU. One is enough."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from skate import data, train
from skate.train._sgd.trainer import _has_gpus
from skate.util import sgd
from train.test_loaders import containers
from train.training import column, descend, die, first_time, gather, rank

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("one_gpu")]

HALVES = {"use_gpu": True, "resources_per_worker": {"GPU": 0.5}}


def test_one_rank_has_an_nccl_group_and_gets_its_model_and_batches_on_the_gpu(fit):
    def loop():
        model = train.torch.prepare_model(torch.nn.Linear(2, 1))
        (batch,) = train.torch.prepare_data_loader(DataLoader(torch.ones(3, 2), 3, num_workers=1, pin_memory=True))
        dist.all_reduce(total := batch.sum())
        train.report({"total": total, "backend": dist.get_backend(), "device": str(model(batch).device)})

    assert fit(loop, 1, use_gpu=True).metrics == {"total": 6, "backend": "nccl", "device": "cuda:0"}


def test_ranks_that_share_a_gpu_average_through_gloo(fit):
    def loop():
        model = train.torch.prepare_model(torch.nn.Linear(1, 1))
        model(torch.full((1,), float(rank()), device=train.torch.get_device())).backward()
        return gather((dist.get_backend(), model.module.weight.grad.item()))

    assert fit(loop, **HALVES).return_value == [("gloo", 0.5)] * 2


def test_training_on_a_gpu_matches_the_cpu(fit):
    on_gpu = fit(lambda: descend(2), **HALVES).return_value[0]
    torch.testing.assert_close(on_gpu, fit(lambda: descend(2), name="cpu").return_value[0], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("ranks", "options"), [(1, {"use_gpu": True}), (2, HALVES)])
def test_a_rank_that_dies_is_replaced_on_its_gpu(fit, tmp_path, ranks, options):
    def interrupt(epoch, step):
        if (epoch, rank()) == (1, ranks - 1) and first_time(tmp_path / "failed"):
            die()

    result = fit(lambda: descend(3, interrupt), ranks, max_failures=1, **options)
    assert (result.return_value[1], column(result, "epoch")) == (1, [0, 1, 2])


def test_a_shards_batches_arrive_on_the_gpu(fit):
    def loop():
        batches = train.get_dataset_shard("train").iter_torch_batches(batch_size=4, pin_memory=True)
        return gather([(batch["id"].device.type, batch["id"].sum().item()) for batch in batches])

    first, second = fit(loop, datasets={"train": data.range(16)}, **HALVES).return_value
    devices, sums = zip(*first, *second, strict=True)
    assert (devices, sum(sums)) == (("cuda",) * 4, 120)


@pytest.mark.parametrize("strategy", ["RayDDPStrategy", "RayFSDPStrategy"])
def test_lightning_trains_in_mixed_precision(fit, strategy):
    from skate.train import lightning

    class Line(lightning.pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(1, 1)

        def training_step(self, x):
            assert (x.device.type, self.net(x).dtype) == ("cuda", torch.bfloat16)
            self.log("loss", loss := (self.net(x) - 2 * x).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.3)

    def loop():
        trainer = lightning.pl.Trainer(
            max_epochs=3,
            precision="bf16-mixed",
            strategy=getattr(lightning, strategy)(),
            plugins=[lightning.RayLightningEnvironment()],
            callbacks=[lightning.RayTrainReportCallback()],
            logger=False,
            enable_checkpointing=False,
        )
        lightning.prepare_trainer(trainer).fit(Line(), DataLoader(torch.randn(128, 1), 8))

    with fit(loop, 1, use_gpu=True).checkpoint.as_directory() as folder:
        stored = torch.load(f"{folder}/checkpoint.ckpt", weights_only=False)
    assert stored["state_dict"]["net.weight"].item() == pytest.approx(2, abs=0.05)


@pytest.mark.parametrize(("ranks", "options"), [(1, {"use_gpu": True}), (2, HALVES)])
def test_transformers_trains_on_the_ranks_gpu(fit, tmp_path, ranks, options):
    import transformers

    from skate.train.huggingface.transformers import RayTrainReportCallback, prepare_trainer

    def loop():
        sizes = {"vocab_size": 8, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
        rows = [{"input_ids": torch.tensor([n, 1]), "labels": torch.tensor(n % 2)} for n in range(8)]
        arguments = transformers.TrainingArguments(str(tmp_path / "out"), max_steps=4, save_steps=2, report_to="none")
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[RayTrainReportCallback()])
        prepare_trainer(trainer).train()
        return gather(str(model.device))

    result = fit(loop, ranks, **options)
    assert (result.return_value, column(result, "step")) == (["cuda:0"] * ranks, [2, 4])


def test_the_sgd_trainer_finds_the_gpu_and_uses_half_precision(tmp_path):
    class Operator(sgd.TrainingOperator):
        def setup(self, config):
            net, x = torch.nn.Linear(1, 1), torch.randn(128, 1)
            net.register_forward_hook(lambda _, inputs, output: self.__dict__.update(dtype=output.dtype))
            self.register(models=net, optimizers=torch.optim.SGD(net.parameters(), 0.3), criterion=torch.nn.MSELoss())
            self.register_data(train_loader=DataLoader(torch.utils.data.TensorDataset(x, 2 * x), 4))

    trainer = sgd.TorchTrainer(training_operator_cls=Operator, use_fp16=True)
    try:
        trainer.train()
        trainer.load(trainer.save(tmp_path / "saved"))
        trainer.train()
        assert trainer.apply_all_operators(lambda each: (each.use_gpu, each.dtype)) == [(True, torch.float16)]
        assert trainer.state_dict()["models"][0]["weight"].item() == pytest.approx(2, abs=0.05)
    finally:
        trainer.shutdown()


def test_the_sgd_trainer_finds_a_gpu_that_the_driver_cannot_see(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert _has_gpus()


def test_accelerate_trains_on_the_gpu_that_ranks_share(fit):
    def loop():
        import accelerate

        accelerator = accelerate.Accelerator()
        model = accelerator.prepare(torch.nn.Linear(1, 1))
        accelerator.backward(model(torch.tensor([float(rank())], device=accelerator.device)))
        return gather((str(accelerator.device), model.module.weight.grad.item()))

    assert fit(loop, **HALVES).return_value == [("cuda:0", 0.5)] * 2


def test_every_kind_of_batch_arrives_on_the_gpu():
    batches, getters = zip(*containers(), strict=True)
    moved = train.torch.prepare_data_loader(DataLoader(batches, None, collate_fn=lambda batch: batch))
    assert {get(batch).device.type for get, batch in zip(getters, moved, strict=True)} == {"cuda"}


def test_ranks_that_drift_apart_on_a_gpu_are_an_error(fit):
    def loop():
        optimizer = torch.optim.SGD((net := torch.nn.Linear(1, 1).cuda()).parameters(), 0.1)
        for _ in range(4):
            net(torch.full((1,), float(rank()), device="cuda")).backward()
            optimizer.step()

    with pytest.raises(train.TrainingFailedError, match="drifted apart"):
        fit(loop, **HALVES)


def test_models_on_a_gpu_are_averaged_with_others():
    models = [{"weight": torch.ones(2, device="cuda")}, {"weight": torch.zeros(2)}]
    assert train.average_weights(models)["weight"].tolist() == [0.5, 0.5]
