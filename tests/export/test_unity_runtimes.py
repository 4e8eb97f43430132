"""The tests' models of Unity's runtimes play the graphs that ML-Agents' own trainer exported."""

import numpy as np
import onnx
import pytest
from helpers import shared
from onnx import helper
from pytest import approx
from unity_runtimes.barracuda import RefusedError, session
from unity_runtimes.games import game, import_model, without_noise
from unity_runtimes.trials import observed


def trainers(name):
    return without_noise(onnx.load(shared(f"mlagents/onnx/{name}.onnx")))


def test_attention_exported_for_package_3_ignores_the_order_of_entities_only_there():
    sensors, model = [(20, 23), (10,), (8,)], trainers("Sorter")
    entities, *others = observed(sensors, 40, np.random.default_rng(0))[1]

    def share_changed(package):
        played, allowed = game(package, model, sensors, 0, (3, 3, 3)), np.ones((40, 9))
        first, second = (
            played.decide([x, *others], allowed)[1] for x in (entities, entities[:, ::-1])
        )
        return np.mean(first != second)

    assert share_changed("3.0.0") == 0
    assert share_changed("2.0.1") > 0.1


@pytest.mark.parametrize("package", ["2.0.1", "3.0.0"])
def test_the_trainers_lstm_keeps_its_whole_memory(package):
    sensors, model, rng = [(105,), (3,)], trainers("Hallway"), np.random.default_rng(0)
    played, memory = game(package, model, sensors, 0, (5,)), np.zeros((8, 1, 128), np.float32)
    for _ in range(4):
        seen, allowed = observed(sensors, 8, rng)[1], np.ones((8, 5), np.float32)
        fed = {"obs_0": seen[0], "obs_1": seen[1], "action_masks": allowed, "recurrent_in": memory}
        choices, memory = session(model).run(["discrete_actions", "recurrent_out"], fed)
        assert played.decide(seen, allowed)[1].tolist() == choices.tolist()


def test_package_2_plays_the_hybrid_lstm_that_its_own_trainer_exported():
    model, rng = trainers("hybrid0vis8vec_2c_2_3d_v2_0"), np.random.default_rng(0)
    played, memory = game("2.0.1", model, [(8,)], 2, (2, 3)), np.zeros((8, 1, 128), np.float32)
    for _ in range(3):
        seen, allowed = observed([(8,)], 8, rng)[1], np.ones((8, 5), np.float32)
        fed = {"obs_0": seen[0], "action_masks": allowed, "recurrent_in": memory}
        continuous, memory = session(model).run(["continuous_actions", "recurrent_out"], fed)
        assert continuous.std(0).min() > 1e-4
        assert played.decide(seen, allowed)[0] == approx(continuous, abs=1e-6)


@pytest.mark.parametrize("package", ["1.7.2", "1.9.1"])
def test_both_importers_read_the_trainers_grid_model_of_version_2(package):
    model, allowed = trainers("GridFoodCollector"), np.ones((4, 2), np.float32)
    (grid,) = observed([(40, 40, 5)], 4, np.random.default_rng(0))[1]
    grid = np.float32(grid > 0.98)
    fed = {"visual_observation_0": grid.transpose(0, 3, 1, 2), "action_masks": allowed}
    continuous, log_probs = session(model).run(["continuous_actions", "discrete_actions"], fed)
    played = game(package, model, [(40, 40, 5)], 3, (2,))
    assert continuous.std(0).max() > 0.02
    assert played.decide([grid], allowed)[0] == approx(continuous, abs=1e-4)
    assert played.log_probs[0] == approx(log_probs, abs=1e-3)
    assert not played.engine.warnings
    with pytest.raises(RefusedError, match="no action output"):
        game("1.0.8", model, [(40, 40, 5)], 3, (2,))


@pytest.mark.parametrize(("version", "expected"), [((1, 0), [1, 1, 2, 2]), ((1, 1), [1, 2, 1, 2])])
def test_barracuda_before_1_1_shuffles_the_weights_of_a_gemm_after_a_concat(version, expected):
    ports = [helper.make_tensor_value_info(name, 1, [1, n]) for name, n in (("x", 2), ("y", 4))]
    nodes = [
        helper.make_node("Concat", ["x", "x"], ["both"], axis=1),
        helper.make_node("Gemm", ["both", "weight"], ["y"]),
    ]
    weight = onnx.numpy_helper.from_array(np.eye(4, dtype=np.float32), "weight")
    model = helper.make_model(helper.make_graph(nodes, "join", ports[:1], ports[1:], [weight]))
    outputs = import_model(model, version).run({"x": np.float32([[[[1, 2]]]])}, ["y"])
    assert outputs["y"].ravel().tolist() == expected
