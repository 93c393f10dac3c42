"""A run of the first format may hold an order that nobody gave, and scores as lists of one number."""

import json
import shutil
from pathlib import Path

from formats import stored
from skate import train
from support import by_value


def test_restoring_a_run_whose_loss_was_ranked_upwards_deletes_nothing(shared, tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("1") / "run", tmp_path / "run")
    manifest = json.loads((folder / "run.json").read_text())
    manifest["options"]["checkpoint_config"] |= {"num_to_keep": 1, "checkpoint_score_attribute": "loss"}
    manifest["checkpoints"][0]["metrics"]["loss"] = [0.25]
    (folder / "run.json").write_text(json.dumps(manifest))

    def loop():
        train.report({"loss": 0.5}, train.Checkpoint.from_dict({"epoch": 2}))

    loop.__qualname__ = stored.loop.__qualname__
    with by_value(stored):
        result = train.torch.TorchTrainer.restore(folder, loop).fit()
    assert result.get_best_checkpoint("loss", "min").to_dict() == {"epoch": 1}
    assert result.checkpoint.to_dict() == {"epoch": 2}
