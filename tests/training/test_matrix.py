"""Every sound pair of features learns, resumes exactly, and is the same once loaded or exported."""

import itertools

import pytest
from helpers import RIDDLE, assert_resumes_exactly, tiny
from matrix import CASES, FEATURES, MEANINGLESS, REFUSED, Case
from riddle import Riddle

import canter
from canter.commands.record import record_replay
from canter.core.settings import merge

SOLVED = 0.95
"""The best that any riddle allows with one of its features missing is 5/6."""
NO_TRIALS = {"check_instances": False, "masks": "reset"}
"""Before each run and each score, Canter would otherwise search a riddle for late masks."""


def settings_for(case):
    is_on_policy = case.learner in ("ppo", "trpo", "pqn")
    delay = {"none": 0, "stack": 1, "lstm": 2}[case.memory]
    riddle = {"observation": case.observation, "actions": case.actions, "mask": case.mask}
    steps = (6144 if is_on_policy else 20_480 if case.learner == "iql" else 2560) * (1 + delay)
    settings = tiny(
        case.learner,
        steps=steps,
        checkpoint={"every": steps - 512},
        env={"count": 16, "kwargs": riddle | {"delay": delay}, "max_entities": 4} | NO_TRIALS,
        network={"attention": 16, "hypernetwork": 4},
        learner={"rollout": 16, "learning_rate": 0.003}
        if is_on_policy
        else {"rollout": 2, "batch": 32, "updates_per_step": 0.25, "learning_rate": 0.003},
    )
    if case.learner == "iql":
        settings["learner"] = {"kind": "iql", "rollout": 8, "batch": 64, "learning_rate": 0.005}
        settings["metrics"] = {"every": 4096}
    if case.memory == "stack":
        settings["env"]["frame_stack"] = 2
    if case.memory == "lstm":
        settings["network"] |= {"memory": 16, "sequence": 4, "burn_in": 2}
    if case.observation == "goal":
        settings["network"]["inputs"] = {"goal": {"goal": True}}
    if case.observation == "cameras":
        settings["network"]["normalize"] = False
    if case.actions == "continuous" and not is_on_policy:
        settings["network"]["hidden"] = [32, 32]  # Q has to multiply the action by what it sees.
    if (case.learner, case.actions, case.mask) == ("ppo", "branches", True):
        settings["learner"]["entropy"] = 0.2  # Or most runs give up the joker before they learn it.
    if case.learner in ("td3", "ddpg"):  # Or one run in ten sticks at a bound.
        settings["learner"]["action_penalty"] = 0.1
    if case.learner == "dqn" and case.observation in ("entities", "cameras"):
        # Or up to one run in three falls short.
        settings = merge(settings, {"learner": {"exploration": 0.6}, "replay": {"size": 2000}})
    if (case.learner, case.actions) == ("sac", "hybrid"):  # Or one run in fifteen falls short.
        settings["learner"]["initial_temperature"] = 0.5
    if (case.learner, case.actions, case.memory) == ("sac", "branches", "lstm"):
        # Or half of the runs settle on a wrong choice before the memory works.
        settings["learner"]["initial_temperature"] = 0.5
        settings["steps"] *= 2
        settings["checkpoint"]["every"] = settings["steps"] - 512
    if case.learner == "softq":
        settings["rewards"] = {"extrinsic": {"weight": 10}}
        # With equal rates, one run in six fails on the cameras.
        rates = {"learning_rate": 0.0003, "critic_learning_rate": 0.002}
        settings["learner"] |= rates | {"updates_per_step": 0.75}
    if case.priorities:
        settings["replay"] |= {"priority": "td", "n_step": 2}
    return settings


def random_play(settings, folder):
    """A dataset of uniformly random actions, from which cloning would learn nothing."""
    random = tiny("sac", env=settings["env"], learner={"warmup": 10_000})
    canter.train(RIDDLE, steps=settings["steps"] // 10, out=folder / "run", settings=random)
    record_replay(folder / "run", folder / "data", force=False)
    return folder / "data"


def score(agent, settings):
    # More entities than training ever showed, which only attention can carry over to.
    crowded = merge(settings["env"], {"kwargs": {"crowd": 3, "crowd_first": True}})
    return canter.evaluate(agent, RIDDLE, episodes=160, settings={"env": crowded})


def test_the_cases_cover_every_sound_pair():
    values = [[(name, value) for value in values] for name, values in FEATURES.items()]
    pairs = {pair for two in itertools.combinations(values, 2) for pair in itertools.product(*two)}
    assert set().union(*(case.pairs for case in CASES)) == pairs - REFUSED - MEANINGLESS


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_case_is_learned_saved_exported_and_resumed(case, tmp_path, tmp_path_factory):
    settings = settings_for(case)
    if case.learner == "iql":
        settings["cloning"] = {"demos": random_play(settings, tmp_path_factory.mktemp("random"))}
    agent = canter.train(RIDDLE, out=tmp_path, settings=settings)
    scored = score(agent, settings)
    assert scored.success_rate >= SOLVED
    assert score(canter.load(tmp_path), settings) == scored
    for target in ("any", "unity"):
        agreement = agent.export(tmp_path / "model.onnx", target)
        assert agreement.action <= 1e-5
        assert agreement.ties == 0 or case.learner == "softq"  # Its best samples are much alike.
    assert_resumes_exactly(tmp_path)


class Unmasked(Riddle):
    """The same riddle, for a learner that is not told. A forbidden joker is just wrong."""

    def deal(self):
        super().deal()
        return {}

    def choice_error(self, choice):
        return choice != (2 if self.joker else self.answer > 0)


WITHOUT = {
    "lstm": (Case("ppo", "discrete", "vector", "lstm"), {"network": {"memory": 0}}),
    "stack": (Case("ppo", "discrete", "vector", "stack"), {"env": {"frame_stack": 1}}),
    "a camera": (Case("ppo", "discrete", "cameras"), {"env": {"drop": ["board"]}}),
    "attention": (
        Case("ppo", "discrete", "entities"),
        {"network": {"inputs": {"observation": "vector"}}},
    ),
    "the goal": (
        Case("ppo", "discrete", "goal"),
        {"network": {"inputs": {"goal": {"goal": False, "critic_only": True}}}},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("feature", WITHOUT)
def test_a_riddle_is_not_solved_without_its_feature(feature):
    case, removal = WITHOUT[feature]
    settings = merge(settings_for(case), removal)
    assert score(canter.train(RIDDLE, settings=settings), settings).success_rate < SOLVED


@pytest.mark.slow
def test_a_riddle_is_not_solved_without_its_mask():
    settings = settings_for(Case("ppo", "discrete", "vector", mask=True))
    agent = canter.train(Unmasked, settings=settings)
    played = canter.evaluate(agent, Unmasked, episodes=160, settings={"env": settings["env"]})
    assert played.success_rate < SOLVED


@pytest.mark.parametrize("pair", sorted(REFUSED), ids=lambda pair: f"{pair[0][1]}-{pair[1][1]}")
def test_an_unsound_pair_is_refused_with_what_to_use_instead(pair):
    case = Case("ppo", "discrete", "vector")._replace(**dict(pair))
    settings = settings_for(case._replace(priorities=False))
    if case.priorities:
        settings["replay"] = {"priority": "td"}
    with pytest.raises(canter.UsageError, match=rf"{case.learner} (cannot learn|keeps no) .*sac"):
        canter.train(RIDDLE, settings=settings)
