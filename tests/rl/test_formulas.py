"""Returns, distributions and statistics, against their definitions."""

import copy
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributions, nn

from rl import toys
from skate.rl._adam import Adam
from skate.rl._distributions import Categorical, Gaussian, MultiCategorical, SquashedGaussian
from skate.rl._observations import Normalizer
from skate.rl._options import value_at
from skate.rl._quick_layers import through
from skate.rl._replay import ReplayBuffer, SumTree
from skate.rl.algorithms.impala.impala import vtrace
from skate.rl.algorithms.ppo.ppo import generalized_advantages

STEPS, ENVS, GAMMA = 9, 2, 0.9
seeded = lambda test: settings(max_examples=15)(given(st.integers(0, 2**32))(test))  # noqa: E731


def rollout(seed):
    """A batch, with values for its observations and next observations that are consistent with it."""
    rng = np.random.default_rng(seed)
    kind = rng.choice(3, (STEPS, ENVS), p=[0.7, 0.15, 0.15])
    batch = {"rewards": rng.normal(size=kind.shape), "terminated": kind == 1, "truncated": kind == 2}
    values = rng.normal(size=(STEPS + 1, ENVS))
    next_values = np.choose(kind, [values[1:], 0, rng.normal(size=kind.shape)])
    tensors = {name: torch.tensor(each) for name, each in batch.items()}
    return tensors, torch.tensor(values[:-1]), torch.tensor(next_values), rng


def rest_of_episode(batch, t, env):
    ends = [k for k in range(t, STEPS) if batch["terminated"][k, env] or batch["truncated"][k, env]]
    return range(t, min(ends, default=STEPS - 1) + 1)


def test_advantages_by_hand():
    flags = {
        "terminated": torch.tensor([[False], [False], [True]]),
        "truncated": torch.tensor([[False], [True], [False]]),
    }
    batch = flags | {"rewards": torch.tensor([[1.0], [2.0], [3.0]])}
    values, next_values = torch.tensor([[1.0], [4.0], [1.0]]), torch.tensor([[4.0], [10.0], [0.0]])
    # The errors are 1 + 2 - 1, 2 + 5 - 4 and 3 - 1, and the truncation keeps the third from the first two.
    assert generalized_advantages(batch, values, next_values, 0.5, 0.5).flatten().tolist() == [2.75, 3, 2]


@seeded
def test_advantages_are_discounted_sums_of_errors(seed):
    batch, values, next_values, rng = rollout(seed)
    lambda_, errors = rng.random(), batch["rewards"] + GAMMA * next_values - values
    found = generalized_advantages(batch, values, next_values, GAMMA, lambda_)
    for t, env in np.ndindex(STEPS, ENVS):
        expected = sum((GAMMA * lambda_) ** (k - t) * errors[k, env] for k in rest_of_episode(batch, t, env))
        assert found[t, env].item() == pytest.approx(expected.item(), abs=1e-5)


@seeded
def test_vtrace_follows_equation_1(seed):
    batch, values, next_values, rng = rollout(seed)
    ratios, errors = rng.lognormal(size=(STEPS, ENVS)), batch["rewards"] + GAMMA * next_values - values
    targets, advantages = vtrace(batch, values, next_values, torch.tensor(ratios), GAMMA, 1.5, 2.5)

    def target(s, env):
        return values[s, env] + sum(
            GAMMA ** (t - s) * np.minimum(ratios[s:t, env], 1).prod() * min(ratios[t, env], 1.5) * errors[t, env]
            for t in rest_of_episode(batch, s, env)
        )

    for s, env in np.ndindex(STEPS, ENVS):
        following = target(s + 1, env) if len(rest_of_episode(batch, s, env)) > 1 else next_values[s, env]
        advantage = min(ratios[s, env], 2.5) * (batch["rewards"][s, env] + GAMMA * following - values[s, env])
        assert targets[s, env].item() == pytest.approx(target(s, env).item(), abs=1e-5)
        assert advantages[s, env].item() == pytest.approx(advantage.item(), abs=1e-5)


def transitions(seed):
    """Each observation is its own (t, env), and an episode's last is (t + 0.5, env)."""
    batch = {name: each.numpy() for name, each in rollout(seed)[0].items()}
    obs = np.moveaxis(np.indices((STEPS, ENVS)), 0, -1).astype(np.float32)
    ahead = np.where(batch["terminated"] | batch["truncated"], 0.5, 1)
    return batch | {"obs": obs, "next_obs": obs + ahead[..., None] * [1, 0], "actions": np.zeros((STEPS, ENVS), int)}


def fill(buffer, batch, length):
    for start in range(0, STEPS, length):
        buffer.add({name: each[start : start + length] for name, each in batch.items()})
    return buffer


def check_n_step(buffer, batch, n, kept):
    drawn = buffer.sample(300, n, GAMMA, np.random.default_rng(0))[1]
    assert len({tuple(obs) for obs in drawn["obs"]}) == kept
    for row, (t, env) in enumerate(drawn["obs"].astype(int)):
        assert t * ENVS + env >= STEPS * ENVS - kept
        steps = rest_of_episode(batch, t, env)[:n]
        expected = sum(GAMMA ** (k - t) * batch["rewards"][k, env] for k in steps)
        assert drawn["rewards"][row] == pytest.approx(expected, abs=1e-6)  # the buffer keeps single precision
        assert drawn["discounts"][row] == pytest.approx(
            0 if batch["terminated"][steps[-1], env] else GAMMA ** len(steps)
        )
        assert (drawn["next_obs"][row] == batch["next_obs"][steps[-1], env]).all()


@settings(max_examples=25)
@given(seed=st.integers(0, 2**32), n=st.integers(1, 4), length=st.integers(1, 3), capacity=st.integers(6, 20))
def test_n_step_returns_span_samples_and_the_ring_but_not_episodes(seed, n, length, capacity):
    batch = transitions(seed)
    check_n_step(fill(ReplayBuffer(capacity, alpha=seed % 2), batch, length), batch, n, min(capacity, STEPS * ENVS))


@pytest.mark.parametrize(("saved", "loaded"), [(13, 13), (13, 7), (13, 40), (40, 11)])
def test_a_saved_buffer_fits_another_capacity(tmp_path, saved, loaded):
    fill(ReplayBuffer(saved, alpha=0.6), batch := transitions(1), 2).save(tmp_path / "replay.npz")
    (buffer := ReplayBuffer(loaded, alpha=0.6)).load(tmp_path / "replay.npz")
    check_n_step(buffer, batch, 3, min(saved, loaded, STEPS * ENVS))


def test_a_return_does_not_run_on_into_a_replaced_runners_steps():
    batch, buffer = (
        transitions(0) | dict.fromkeys(("terminated", "truncated"), np.zeros((STEPS, ENVS), bool)),
        ReplayBuffer(9),
    )
    for t in 0, 5:
        buffer.add({name: each[t : t + 1] for name, each in batch.items()})
    assert buffer.sample(50, 3, GAMMA, np.random.default_rng(0))[1]["discounts"] == pytest.approx(GAMMA)


def test_priorities_set_the_chances_and_the_weights(tmp_path):
    errors = np.arange(1.0, STEPS * ENVS + 1)
    buffer = fill(ReplayBuffer(100, alpha=0.5, beta=0.4), transitions(0), 3)
    buffer.prioritize(np.arange(len(errors)), -errors)
    buffer.save(tmp_path / "replay.npz")
    buffer.load(tmp_path / "replay.npz")
    places, drawn = buffer.sample(100_000, 1, GAMMA, np.random.default_rng(0))
    chances = errors**0.5 / (errors**0.5).sum()
    assert np.bincount(places) / len(places) == pytest.approx(chances, rel=0.1)
    assert drawn["weights"] == pytest.approx((chances[places] / chances.min()) ** -0.4, rel=1e-4)

    fill(buffer, transitions(1), STEPS)  # new transitions are as likely as the likeliest
    is_new = buffer.sample(100_000, 1, GAMMA, np.random.default_rng(0))[0] >= len(errors)
    assert is_new.mean() == pytest.approx(1 / (1 + chances.mean() / chances.max()), rel=0.02)


@pytest.mark.parametrize("size", [1, 32, 33, 1025, 40_000])
def test_the_tree_draws_only_what_has_weight(size):
    (tree := SumTree(size)).set(np.arange(size), 5.0)
    tree.set(np.arange(1, size - 1), 0.0)
    assert set(tree.draw(200, np.random.default_rng(0))) == {0, size - 1}


def test_distributions_agree_with_torchs():
    torch.manual_seed(0)
    first, second = torch.randn(2, 5, 4).clamp(max=2)

    def normal(outputs):
        return distributions.Independent(distributions.Normal(outputs[:, :2], outputs[:, 2:].exp()), 1)

    def pair(outputs):
        return distributions.Independent(distributions.Categorical(logits=outputs.view(5, 2, 2)), 1)

    for ours, theirs in [
        (Categorical, lambda outputs: distributions.Categorical(logits=outputs)),
        (Gaussian, normal),
        (lambda outputs: MultiCategorical(outputs, [2, 2]), pair),
    ]:
        actions = ours(first).sample()
        torch.testing.assert_close(ours(first).logp(actions), theirs(first).log_prob(actions))
        torch.testing.assert_close(ours(first).entropy(), theirs(first).entropy())
        torch.testing.assert_close(ours(first).mode(), theirs(first).mode)
        torch.testing.assert_close(
            ours(first).kl(ours(second)), distributions.kl_divergence(theirs(first), theirs(second))
        )

    actions, logp = SquashedGaussian(first / 3).sample_with_logp(torch.Generator().manual_seed(0))
    squashed = distributions.TransformedDistribution(normal(first / 3), distributions.TanhTransform())
    torch.testing.assert_close(logp, squashed.log_prob(actions), atol=1e-3, rtol=0)
    torch.testing.assert_close(logp, SquashedGaussian(first / 3).logp(actions), atol=1e-3, rtol=0)


def test_choices_are_drawn_with_their_probabilities():
    logits = torch.tensor([0.1, 0.6, 0.3]).log().expand(50_000, 3)
    drawn = Categorical(logits).sample(torch.Generator().manual_seed(0))
    assert (drawn.bincount() / len(drawn)).tolist() == pytest.approx([0.1, 0.6, 0.3], abs=0.01)


def test_merged_moments_are_those_of_all_the_rows():
    rows = torch.randn(100, 3, generator=torch.Generator().manual_seed(0)) * 7 + torch.arange(100.0)[:, None] + 1e4
    normalizer = Normalizer([0, 2])
    for piece in rows.tensor_split([1, 40, 43]):
        normalizer.observe(piece)
    normalized = normalizer(rows)
    assert normalized[:, [0, 2]].mean(0).tolist() == pytest.approx([0, 0], abs=1e-5)
    assert normalized[:, [0, 2]].std(0, correction=0).tolist() == pytest.approx([1, 1], abs=1e-5)
    assert normalized[:, 1].equal(rows[:, 1])
    assert normalizer(torch.full((1, 3), math.inf))[0, 0] == 10


def test_a_schedule_joins_its_points_with_lines():
    points = [(10, 1.0), (20, 0.0), (40, 0.5)]
    assert [value_at(points, step) for step in (0, 10, 15, 20, 30, 40, 99)] == [1, 1, 0.5, 0, 0.25, 0.5, 0.5]


@pytest.mark.parametrize("activation", ["tanh", "relu", "elu"])
def test_acting_in_numpy_draws_what_torch_would(build, activation):
    problem = toys.quiz(toys.unit_box(3), [np.ones(3, np.float32)], spaces.Discrete(4, start=-1), [0])
    module = build("PPO", **problem, model={"fcnet_hiddens": [8, 8], "fcnet_activation": activation}).get_module()
    torch.nn.init.normal_(module.policy_head[-1].weight)
    act, obs = module._quick_explorer(1, 500, torch.Generator().manual_seed(1)), torch.randn(500, 3)
    assert (act is None) == (activation == "elu")
    if act is not None:
        outputs, _, actions = act(obs.numpy())
        expected = module.outputs_for(obs).detach()
        assert outputs == pytest.approx(expected.numpy(), abs=1e-5)
        assert actions == module.actions.each(module.choose(expected, True, torch.Generator().manual_seed(1)))


@pytest.mark.parametrize(
    ("hidden", "activation", "is_quick"),
    [(0, nn.Tanh, True), (1, nn.Tanh, True), (3, nn.Tanh, True), (2, nn.ELU, False)],
)
def test_layers_run_as_one_step_have_the_outputs_and_gradients_of_torch(hidden, activation, is_quick):
    torch.manual_seed(0)
    encoder = nn.Sequential(*(layer for at in range(hidden) for layer in (nn.Linear(3 + at, 4 + at), activation())))
    head, rows, slopes = nn.Sequential(nn.Linear(3 + hidden, 2)), 3 * torch.randn(50, 3), torch.randn(50, 2)
    parameters = [*encoder.parameters(), *head.parameters()]
    outputs, expected = through(encoder, head, rows), head(encoder(rows))
    assert (type(outputs.grad_fn) is not type(expected.grad_fn)) == is_quick
    torch.testing.assert_close(outputs, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, parameters, slopes) for each in (outputs, expected)))


def test_adam_steps_as_the_class_of_torch_does_and_goes_on_from_its_state():
    torch.manual_seed(0)
    ours = [nn.Parameter(torch.randn(size)) for size in (2, 3, 4, 5)]
    theirs, rates = copy.deepcopy(ours), [0.1, 0.01]
    adam = Adam([ours[:2], ours[2:]], 1e-3)
    groups = [{"params": theirs[:2], "lr": rates[0]}, {"params": theirs[2:], "lr": rates[1]}]
    reference = torch.optim.Adam(groups, eps=1e-3)
    for step in range(6):
        for at, (mine, other) in enumerate(zip(ours, theirs, strict=True)):
            mine.grad = other.grad = None if at == 1 or at == step else torch.randn_like(mine)
        adam.step(rates)
        reference.step()
        state = reference.state_dict()["state"]
        torch.testing.assert_close((ours, adam.get_state()), (theirs, state))
        if step == 2:
            adam = Adam([ours[:2], ours[2:]], 1e-3)
            adam.set_state(state)
