"""Every valid Gymnasium space, in and out."""

import numpy as np
import pytest
from gymnasium import spaces
from helpers import new_policy
from hypothesis import given
from hypothesis import strategies as st
from tasks import UNIT

import canter
from canter.agent.file import Provenance
from canter.core.observations import as_stored
from canter.envs.describe import describe
from canter.envs.settings import EnvSettings

LARGEST = np.finfo(np.float32).max
SPACES = {
    "box": spaces.Box(np.float32([0, -3]), np.float32([5, -1])),
    "scalar": spaces.Box(-2, 7, ()),
    "matrix": spaces.Box(-0.1, 0.3, (2, 3), np.float64),
    "half precision": spaces.Box(-1, 2, (2,), np.float16),
    "integers": spaces.Box(-3, 4, (2,), np.int64),
    "image": spaces.Box(0, 255, (3, 3, 2), np.uint8),
    "booleans": spaces.Box(0, 1, (3,), bool),
    "unbounded": spaces.Box(np.float32([-np.inf, 2, -np.inf]), np.float32([np.inf, np.inf, -4])),
    "largest": spaces.Box(-LARGEST, LARGEST, (2,)),
    "pinned": spaces.Box(np.float32([1, 0]), np.float32([1, 2])),
    "discrete": spaces.Discrete(3, start=-1),
    "one choice": spaces.Discrete(1, start=2),
    "multi-discrete": spaces.MultiDiscrete([[2, 3], [300, 1]], start=[[5, -2], [0, 1]]),
    "multi-binary": spaces.MultiBinary([2, 2]),
    "nested": spaces.Dict(
        arm=spaces.Dict(angle=spaces.Box(-1, 1, ()), grip=spaces.Discrete(2)),
        legs=spaces.Tuple([spaces.MultiBinary(2), spaces.Tuple([spaces.Box(0, 3, (2,))])]),
    ),
}


def behaviour_of(observation, action, **settings):
    return describe(observation, action, EnvSettings(**settings), masked=False)


@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_a_saved_agent_reads_and_writes_the_space(space, tmp_path):
    policy = new_policy(behaviour_of(space, space), log_std=1.0)
    canter.Agent(policy, Provenance(learner="ppo", step=0)).save(tmp_path / "agent.safetensors")
    agent = canter.load(tmp_path / "agent.safetensors")
    assert agent.behaviour == policy.behaviour
    space.seed(0)
    for _ in range(20):
        observation = np.zeros(2) if space is SPACES["largest"] else space.sample()
        action, _ = agent.act(observation, deterministic=False)
        assert space.contains(action), action
        assert all(np.isfinite(x).all() for x in agent.behaviour.action.split(action).values())


def test_each_dimension_is_rescaled_once_and_never_leaves_its_range():
    codec = behaviour_of(UNIT, SPACES["box"]).codec
    columns = np.float32([[-1, -1], [0, 0.5], [1, 1], [-9, 9]])
    decoded = codec.decode(columns, np.zeros((4, 0)))["action"]
    assert decoded.tolist() == [[0, -3], [2.5, -1.5], [5, -1], [0, -1]]


def test_each_value_of_an_integer_box_gets_an_equal_share():
    codec = behaviour_of(UNIT, spaces.Box(1, 4, (1,), np.int32)).codec
    decoded = codec.decode(np.linspace(-1, 1, 400)[:, None], np.zeros((400, 0)))["action"]
    assert np.bincount(decoded.ravel()).tolist() == [0, 100, 100, 100, 100]


@given(seed=st.integers(0, 1000), name=st.sampled_from(sorted(SPACES.keys() - {"largest"})))
def test_encoding_inverts_decoding(seed, name):
    behaviour = behaviour_of(UNIT, SPACES[name])
    SPACES[name].seed(seed)
    parts = behaviour.action.split(SPACES[name].sample())
    decoded = behaviour.codec.decode(*behaviour.codec.encode(parts, batch=1))
    for leaf, value in parts.items():
        np.testing.assert_allclose(decoded[leaf][0].astype(float), value, atol=1e-3)


def test_discrete_observations_are_one_hot_from_their_start():
    space = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3], start=[5, 0])])
    preprocessor = new_policy(behaviour_of(space, UNIT)).preprocessor
    seen = {"observation.0": np.int32([[-1]]), "observation.1": np.uint8([[[6, 2]]])}
    inputs = preprocessor(seen, None, None).leaves
    assert [inputs[name].ravel().tolist() for name in seen] == [[1, 0, 0], [0, 1, 0, 0, 1]]


@pytest.mark.parametrize("name", ["unbounded", "largest"])
def test_squashing_refuses_an_unbounded_dimension_by_name(name):
    with pytest.raises(canter.UsageError, match=r"action\[0\], action\[1\]"):
        new_policy(behaviour_of(UNIT, SPACES[name]), squash=True)


@pytest.mark.parametrize(
    "leaf", [spaces.Text(5), spaces.Graph(UNIT, None), spaces.Sequence(spaces.Discrete(2))]
)
def test_an_unsupported_leaf_is_refused_by_its_path_and_can_be_dropped(leaf):
    space = spaces.Dict(task=spaces.Tuple([leaf, UNIT]))
    with pytest.raises(canter.UsageError, match=r"observation\.task\.0 .*env\.drop=\[task\.0\]"):
        behaviour_of(space, UNIT)
    kept = behaviour_of(space, UNIT, drop=["task.0"]).observation
    assert kept.split({"task": ("text", 5)}) == {"observation.task.1": 5}
    with pytest.raises(canter.UsageError, match=r"Did you mean 'task\.0'"):
        behaviour_of(space, UNIT, drop=["tusk.0"])
    with pytest.raises(canter.UsageError, match=r"action\.task\.0"):
        behaviour_of(UNIT, space)


@pytest.mark.parametrize(
    ("space", "value", "problem"),
    [
        ("box", 1.0, r"shape \(\), but its space has \(2,\)"),
        ("box", [1.0], r"shape \(1,\)"),
        ("box", [[1.0], [1.0, 2.0]], "ragged"),
        ("box", None, "holds None"),
        ("box", "ab", "holds 'ab'"),
        ("discrete", 2, "holds 2"),
        ("discrete", 0.5, "holds 0.5"),
        ("image", np.full((3, 3, 2), 256), "holds 256"),
        ("image", np.full((3, 3, 2), 0.5), "holds 0.5"),
    ],
)
def test_a_value_that_does_not_fit_is_described(space, value, problem):
    with pytest.raises(ValueError, match=problem):
        as_stored("observation", behaviour_of(SPACES[space], UNIT).observation.root, [value])


def test_a_tuples_entry_is_dropped_by_its_number():
    space = spaces.Tuple([UNIT, spaces.Text(3)])
    assert list(behaviour_of(space, UNIT, drop=[1]).observation.leaves) == ["observation.0"]


def test_a_bare_number_fits_a_one_value_box():
    leaf = behaviour_of(UNIT, UNIT).observation.root
    assert as_stored("observation", leaf, [0.5, 1]).tolist() == [[0.5], [1.0]]
