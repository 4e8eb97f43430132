"""The built-in tasks, against their definitions."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import opened
from pytest import approx

import canter
from canter.tasks.drawing import AGENT, GOAL
from canter.tasks.maze import Maze
from canter.tasks.multigoal import MultiGoal
from canter.tasks.point import FourRoom, PointState

KEY = jax.random.key(0)


def step(task, state, action):
    return jax.device_get(jax.jit(task.step)(state, jnp.array(action, float), KEY))


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize(
    ("name", "kwargs", "limit"),
    [
        ("Point", {}, 100),
        ("FourRoom", {}, 100),
        ("MultiGoal", {}, 30),
        ("Maze", {"layout": "u"}, 200),
    ],
)
def test_each_is_a_gymnasium_environment_that_renders(name, kwargs, limit):
    env = gymnasium.make(f"canter/{name}-v0", render_mode="rgb_array", **kwargs)
    check_env(env.unwrapped, skip_close_check=True)
    env.reset(seed=0)
    picture = env.render()
    assert all((picture == colour).all(-1).any() for colour in (AGENT, GOAL))
    truncations = [env.step(np.float32([0, 0]))[3] for _ in range(limit)]
    assert truncations == [False] * (limit - 1) + [True]
    with opened(f"canter/{name}-v0", kwargs=kwargs) as envs:
        assert (envs.placement, envs.env_info.max_steps) == ("compiled with the learner", limit)


def test_importing_canter_registers_them_without_jax(python):
    code = (
        "import sys, gymnasium as g, canter; g.spec('canter/Maze-v0'); print('jax' in sys.modules)"
    )
    assert python("-c", code).out == "False\n"


@pytest.mark.parametrize(
    ("start", "move", "end"),
    [
        ((-1.2, 1.0), (1, 0.2), (-0.81, 1.2)),  # It slides along a wall,
        ((-0.5, 2.5), (1, 0), (0.5, 2.5)),  # passes through a door,
        ((-1.0, -1.0), (1, 1), (-0.81, -0.81)),  # stops in a corner,
        ((3.5, 3.5), (5, 5), (4, 4)),  # and stays in the arena.
    ],
)
def test_the_four_rooms_have_solid_walls(start, move, end):
    state, _, reward, terminated, *_ = step(
        FourRoom(), PointState(jnp.array(start), jnp.zeros(2) + 4), move
    )
    assert state.position == approx(end)
    assert (reward, terminated) == (0 if end == (4, 4) else -1, False)


def test_no_start_goal_or_step_lies_in_a_wall():
    task = FourRoom()

    def wander(key):
        def move(state, action):
            state = task.step(state, action, key)[0]
            return state, jnp.stack(state)

        return jax.lax.scan(move, task.reset(key)[0], jax.random.normal(key, (100, 2)))[1]

    assert not task.is_in_wall(
        np.array(jax.jit(jax.vmap(wander))(jax.random.split(KEY, 300)))
    ).any()


def test_multigoal_charges_for_effort_and_distance_and_ends_at_a_goal():
    assert step(MultiGoal(), jnp.array([0.0, 1]), [0, 3])[2:4] == (-30 - 9, False)
    assert step(MultiGoal(), jnp.array([-4.0, 0]), [-0.5, 0])[2:4] == (10 - 7.5 - 0.25, True)


def test_the_maze_accelerates_holds_at_a_wall_and_pays_at_the_goal():
    maze = Maze()
    assert step(maze, jnp.zeros(4), [9, -1])[0] == approx([0.00384, -0.00192, 0.192, -0.096])
    assert step(maze, jnp.array([-0.99, 0, -1, 0]), [0, 0])[0] == approx([-0.99, 0, -1, 0])
    assert step(maze, jnp.array([3.69, 4, 1, 0]), [0, 0])[2:4] == (1, True)
    assert Maze("u").goal_state.tolist() == [0, 4]
    with pytest.raises(canter.UsageError, match=r"no maze 'spirl'. Did you mean 'spiral'"):
        canter.train("canter/Maze-v0", settings={"env": {"kwargs": {"layout": "spirl"}}})
