import numpy as np
import pytest
import torch
from torch import nn

import skate
from skate.train import average_weights


def filled(value, dtype=torch.float32):
    net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).to(dtype)
    for tensor in net.state_dict().values():
        tensor.fill_(value)
    return net


def test_parameters_and_buffers_are_averaged_and_counters_are_the_first_models():
    first = filled(1)
    merged = average_weights([first, filled(5).state_dict()], weights=[3, 1])
    torch.testing.assert_close(merged, {**filled(2).state_dict(), "1.num_batches_tracked": torch.tensor(1)})
    for tensor in merged.values():
        tensor.zero_()
    torch.testing.assert_close(first.state_dict(), filled(1).state_dict())


def test_half_precision_neither_overflows_nor_changes_type():
    merged = average_weights([filled(60_000, torch.float16)] * 7)["0.weight"]
    assert (merged.dtype, merged[0, 0].item()) == (torch.float16, 60_000)


def test_a_model_that_counts_for_nothing_may_have_diverged():
    assert average_weights([{"w": np.float32([np.nan])}, {"w": np.float32([2])}], [0, 1])["w"].tolist() == [2]


@pytest.mark.conformance
def test_models_may_be_refs(cluster):
    train_apart = skate.remote(lambda value: {"w": np.full(100_000, value, np.float32)})
    merged = average_weights(train_apart.remote(value) for value in (1, 2, 6))["w"]
    assert (merged.dtype, set(merged)) == (np.float32, {3})


@pytest.mark.parametrize(
    ("models", "weights", "complaint"),
    [
        ([], None, "at least one model"),
        (filled(1).state_dict(), None, "needs a list"),
        ([nn.Linear(1, 1), nn.Linear(1, 1, bias=False)], None, r"only one of them has \['bias'\]"),
        ([nn.Linear(1, 1), nn.Linear(2, 1)], None, r"'weight' has the shape \(1, 1\) in model 0, but \(1, 2\)"),
        ([{"model": {}}], None, "Pass the model's own state dict"),
        ([{"w": np.int8([1, 2])}, {"w": np.int8([1, 4])}], None, "'w' holds int8, which cannot be averaged"),
        ([{}, {}], [1], "2 models but 1 weights"),
        ([{}, {}], [0, 0], "above 0"),
        ([{}, {}], [2, -1], "at least 0"),
    ],
)
def test_bad_input_is_explained(models, weights, complaint):
    with pytest.raises(ValueError, match=complaint):
        average_weights(models, weights)
