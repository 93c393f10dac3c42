"""Every kind of observation, action and network is learned from, saved and exported."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from rl import toys
from skate.rl import DefaultModelConfig, RLModule


def pictures(*shape):
    """Two that differ in which half is lit."""
    images = np.zeros((2, *shape), np.uint8)
    images[0].reshape(-1)[: images[0].size // 2] = images[1].reshape(-1)[images[0].size // 2 :] = 255
    return spaces.Box(0, 255, shape, np.uint8), list(images)


def floats(*values):
    return np.array(values, np.float32)


IMAGE, IMAGES = pictures(6, 6, 3)
NESTED = spaces.Dict(camera=IMAGE, gauges=spaces.Tuple([spaces.Discrete(2, start=4), toys.unit_box(2)]))
OBSERVATIONS = {
    "discrete": (spaces.Discrete(3, start=-1), [-1, 1]),
    "multi-discrete": (spaces.MultiDiscrete([[2, 3]], start=[[0, 5]]), [np.array([[1, 5]]), np.array([[1, 7]])]),
    "multi-binary": (spaces.MultiBinary(2), [np.array([0, 1]), np.array([1, 1])]),
    "scalar": (spaces.Box(-1, 1, (), np.float64), [-1.0, 1.0]),
    "matrix": (toys.unit_box(2, 2), [np.eye(2), -np.eye(2)]),
    "image": (IMAGE, IMAGES),
    "gray": pictures(6, 6),
    "stack": pictures(2, 6, 6),
    "stack in colour": pictures(2, 4, 4, 3),
    "nested": (NESTED, [{"camera": IMAGES[0], "gauges": (gear, floats(0, 0))} for gear in (4, 5)]),
}


def batched(questions):
    first = questions[0]
    if isinstance(first, dict):
        return {key: batched([each[key] for each in questions]) for key in first}
    return (
        tuple(map(batched, zip(*questions, strict=True)))
        if isinstance(first, tuple)
        else torch.tensor(np.array(questions))
    )


@pytest.mark.parametrize("kind", OBSERVATIONS)
def test_it_learns_from_each_kind_of_observation(build, tmp_path, kind):
    space, questions = OBSERVATIONS[kind]
    algorithm = build("PPO", **toys.quiz(space, questions), lr=3e-3, model={"vf_share_layers": False})
    toys.train(algorithm, 8)
    module = RLModule.from_checkpoint(algorithm.save(tmp_path))
    assert module.observation_space == space
    assert [module.compute_single_action(question) for question in questions] == [0, 1]
    logits = module.forward_inference({"obs": batched(questions)})["action_dist_inputs"]
    assert logits.softmax(1).diagonal().min() > 0.6
    assert any(isinstance(layer, nn.Conv2d) for layer in module.modules()) == (kind in list(OBSERVATIONS)[5:])

    flat = np.array([spaces.flatten(space, np.array(each) if kind == "scalar" else each) for each in questions])
    torch.testing.assert_close(module.forward_inference({"obs": flat})["action_dist_inputs"], logits)


@pytest.mark.parametrize("name", toys.ALGORITHMS)
def test_every_algorithm_takes_nested_observations_and_exports_them(build, tmp_path, name):
    space, questions = OBSERVATIONS["nested"]
    actions = (spaces.Box(0, 4, (2,)), [1, 3]) if name == "SAC" else (spaces.Discrete(2, start=7), [7, 8])
    algorithm = build(name, **toys.quiz(space, questions, *actions), observation_filter="MeanStdFilter")
    algorithm.train()
    exported = torch.export.load(algorithm.export_policy_model(tmp_path)).module()
    for some in questions[:1], questions * 2:
        assert exported(batched(some)).numpy() == pytest.approx(algorithm.get_module().compute_actions(some), abs=1e-5)


def test_an_atari_sized_image_stays_bytes_in_the_replay_buffer(build):
    algorithm = build(
        "DQN", **toys.quiz(*pictures(84, 84, 4)), train_batch_size=2, min_sample_timesteps_per_iteration=32
    )
    assert algorithm.train()["num_env_steps_trained_lifetime"] == 2
    assert algorithm.local_replay_buffer.sample(1, 1, 1, np.random.default_rng())[1]["obs"].nbytes == 84 * 84 * 4


@pytest.mark.parametrize(
    ("name", "space", "answers", "options"),
    [
        ("PPO", spaces.MultiDiscrete([3, 2], start=[10, 0]), [[12, 0], [10, 1]], {}),
        ("IMPALA", spaces.MultiDiscrete([3, 2]), [[2, 0], [0, 1]], {}),
        ("PPO", spaces.MultiBinary(2), [[1, 0], [0, 1]], {}),
        ("DQN", spaces.Discrete(3, start=-1), [1, -1], {}),
        ("PPO", spaces.Box(floats(10, -3), floats(12, -1)), [[11.5, -2.5], [10.5, -1.5]], {}),
        ("PPO", spaces.Box(-np.inf, np.inf, (1, 1)), [[[1.5]], [[-1.5]]], {"model": {"free_log_std": True}}),
        ("PPO", spaces.Box(0, 3, (1,)), [[1.5], [0.5]], {"normalize_actions": False, "clip_actions": True}),
        ("SAC", spaces.Box(10, 12, (1,), np.float64), [[11.5], [10.5]], {"initial_alpha": 0.05, "twin_q": False}),
    ],
)
def test_it_learns_each_kind_of_action(build, name, space, answers, options):
    """The quiz also checks that every action is in its space."""
    algorithm = build(name, **toys.quiz(spaces.Discrete(2), [0, 1], space, answers), **options)
    toys.train(algorithm, 25 if name == "PPO" else 10)
    assert algorithm.get_module().compute_actions([0, 1]) == pytest.approx(np.array(answers), abs=0.25)


@pytest.mark.parametrize(
    ("name", "observations", "actions", "message"),
    [
        ("DQN", toys.unit_box(1), toys.unit_box(1), "DQN needs a Discrete action space, not Box"),
        ("SAC", toys.unit_box(1), spaces.Discrete(2), r"SAC needs a Box .* not Discrete\(2\)"),
        ("SAC", toys.unit_box(1), spaces.Box(0, np.inf, (1,)), "finite bounds"),
        ("PPO", toys.unit_box(1), spaces.Tuple([spaces.Discrete(2)]), "the action space Tuple"),
        ("PPO", spaces.Text(3), spaces.Discrete(2), "the space Text"),
        ("PPO", spaces.Dict(), spaces.Discrete(2), "is empty"),
    ],
)
def test_other_spaces_are_refused(build, name, observations, actions, message):
    with pytest.raises(ValueError, match=message):
        build(name, **toys.quiz(observations, [], actions))


class Gears(nn.Module):
    def __init__(self, observation_space, model_config):
        super().__init__()
        width = model_config["width"]
        self.layers = nn.Sequential(
            nn.Linear(observation_space["gauges"][0].n, width), nn.BatchNorm1d(width), nn.Dropout(0.1)
        )

    def forward(self, observations):
        assert observations["camera"].shape[1:] == (6, 6, 3)
        return self.layers(observations["gauges"][0])


@pytest.mark.parametrize("name", toys.ALGORITHMS)
def test_a_users_own_network_is_trained_and_saved(build, tmp_path, name):
    space, questions = OBSERVATIONS["nested"]
    actions = (toys.unit_box(1), [[-1], [1]]) if name == "SAC" else (spaces.Discrete(2), [0, 1])
    options = {"initial_alpha": 0.02} if name == "SAC" else {}
    algorithm = build(
        name, **toys.quiz(space, questions, *actions), network=Gears, model_config={"width": 8}, **options
    )
    toys.train(algorithm, 6)
    module = RLModule.from_checkpoint(algorithm.save(tmp_path))
    assert module.compute_actions(questions) == pytest.approx(np.array(actions[1]), abs=0.3)
    assert module.compute_single_action(questions[0]) == pytest.approx(module.compute_actions(questions)[0], abs=1e-5)


def test_a_network_may_be_an_instance_which_is_copied_as_it_is(build):
    network = nn.Sequential(nn.Linear(4, 3).requires_grad_(False), nn.Linear(3, 5))
    before = [each.clone() for each in network.parameters()]
    (algorithm := build("PPO", network=network)).train()
    frozen, _, trained, _ = algorithm.get_module().encoder.parameters()
    assert frozen.equal(before[0]) and not trained.equal(before[2])
    assert all(map(torch.equal, network.parameters(), before))


def test_a_network_must_give_features(build):
    with pytest.raises(ValueError, match=r"Given 2, it gave the shape \(8,\)"):
        build("PPO", network=nn.Flatten(0))


def test_the_model_config_shapes_the_network(build):
    model = DefaultModelConfig(fcnet_hiddens=[7], fcnet_activation="elu", conv_filters=[[5, [3, 3], 2]])
    model.head_fcnet_hiddens = [3]
    module = build("PPO", **toys.quiz(IMAGE, IMAGES), model_config=model).get_module()
    shapes = [tuple(each.shape) for name, each in module.named_parameters() if name.endswith("weight")]
    assert shapes == [(5, 3, 3, 3), (7, 45), (3, 7), (2, 3), (3, 7), (1, 3)]
    assert isinstance(module.encoder[-1], nn.ELU)


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ([1, 2], r"shape \(2,\), but its space has \(4,\)"),
        ([0, 0, np.nan, 0], "holds nan"),
        (None, "must hold numbers"),
    ],
)
def test_a_bad_observation_gets_no_action(build, observation, message):
    with pytest.raises(ValueError, match=message):
        build("PPO").compute_single_action(observation)


def test_inference_in_rllibs_way(build):
    obs = torch.zeros(500, 4)
    module = build("PPO").get_module()
    logits = module.forward_inference({"obs": obs})["action_dist_inputs"]
    distribution = module.get_inference_action_dist_cls().from_logits(logits)
    assert distribution.to_deterministic().sample().tolist() == logits.numpy().argmax(1).tolist()
    assert set(distribution.sample().tolist()) == {0, 1}
    with pytest.raises(ValueError, match="use compute_single_action"):
        module.forward_inference({"obs": obs[0]})

    module = build("DQN").get_module()
    assert len(module.forward_inference({"obs": obs})["actions"].unique()) == 1
    assert len(module.forward_exploration({"obs": obs})["actions"].unique()) == 2


def test_inference_in_the_older_way(build):
    algorithm, obs = build("PPO"), np.zeros(4)
    assert {algorithm.compute_single_action(obs) for _ in range(50)} == {0, 1}
    [best] = {algorithm.compute_single_action(obs, explore=False) for _ in range(50)}
    assert algorithm.get_policy().compute_single_action(obs, explore=False) == (best, [], {})
    assert algorithm.get_policy().compute_actions([obs] * 2, explore=False)[0].tolist() == [best] * 2
