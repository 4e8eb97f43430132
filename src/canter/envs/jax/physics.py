"""The physics model with which a Brax or a Playground environment is traced."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from canter.core.errors import UsageError
from canter.core.trees import PyTree
from canter.envs.kinds import is_kind

log = logging.getLogger(__name__)

_IN_USE = threading.RLock()
"""Training and evaluation may share the user's object, and be traced on different threads."""


class Physics:
    """An environment's model in a form that Canter can step, with its randomised variants.

    `randomiser` is the libraries' wrapper for domain randomisation, if the environment has one.
    That wrapper holds a batch of models, and gives each of its environments one for good. Here
    each episode draws one, so the number of environments need not match.
    """

    def __init__(self, env: Any, randomiser: Any = None) -> None:
        self._env = env
        self._attribute = "_mjx_model" if is_kind(env, "MjxEnv") else "sys"
        self._model = _usable(env, getattr(env, self._attribute, None))
        self._varied: dict[str, jax.Array] = {}
        """By the dotted path of each randomised array, its values `[variant, ...]`."""
        if randomiser is not None:
            models = _by_path(getattr(randomiser, f"_{self._attribute.lstrip('_')}_v"))
            for path, axis in _by_path(randomiser._in_axes).items():
                self._varied[path] = jnp.moveaxis(models[path], axis, 0)
            shared = {path: x for path, x in models.items() if path not in self._varied}
            self._model = _with_arrays(self._model, shared)
        self.variants = min(map(len, self._varied.values()), default=1)

    @contextmanager
    def applied(self, variant: jax.Array) -> Iterator[None]:
        """Inside this block, the environment has the model with the number `variant`."""
        if self._model is None:
            yield
            return
        model = self._model.tree_replace({path: x[variant] for path, x in self._varied.items()})
        with _IN_USE:
            own = getattr(self._env, self._attribute)
            setattr(self._env, self._attribute, model)
            try:
                yield
            finally:
                setattr(self._env, self._attribute, own)


def _usable(env: Any, model: Any) -> Any:
    """The `model` of `env`, changed if it cannot be stepped as it is. None if it has none."""
    if not hasattr(model, "tree_replace"):
        return None
    if is_kind(env, "MjxEnv"):
        return _in_jax(env, model) if model.impl.value == "warp" else model
    source = getattr(model, "mj_model", None)
    if source is None or hasattr(source, "geom_solmix") or env.backend == "mjx":
        return model
    return model.replace(mj_model=_WithSolmix(source))


def _in_jax(env: Any, model: Any) -> Any:
    """A Warp model for MJX's JAX implementation.

    Warp keeps one array of contacts for a whole batch, so its environments cannot be reset and
    stored one by one. On a CPU it is also many times slower.
    """
    from mujoco import mjx

    name = type(env).__name__
    refuse_vision(getattr(env, "_config", None), name)
    log.debug(f"{name} is stepped by MJX's JAX implementation, in place of Warp.")
    # The user may have changed the arrays of the model after it was made.
    return _with_arrays(mjx.put_model(env.mj_model, impl="jax"), _by_path(model))


def refuse_vision(config: object, name: str) -> None:
    """Raise a `UsageError` if a Playground configuration asks for camera observations."""
    if getattr(config, "vision", False):
        raise UsageError(
            f"{name} draws its observations with Warp, for a whole batch at once, and Canter "
            "steps each environment by itself in JAX. Leave `vision` off."
        )


def _with_arrays(model: Any, arrays: dict[str, Any]) -> Any:
    """`model` with those of `arrays` that it has too. Each implementation keeps its own."""
    shared = {
        path: arrays[path]
        for path, own in _by_path(model).items()
        if "_impl" not in path and path in arrays and np.shape(arrays[path]) == np.shape(own)
    }
    return model.tree_replace(shared)


def _by_path(tree: PyTree) -> dict[str, Any]:
    """The pytree leaves of `tree`, by the dotted paths that a model's `tree_replace` takes."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


class _WithSolmix:
    """A MuJoCo model with the field `geom_solmix`, which newer releases of MuJoCo have removed.

    Brax 0.14 reads the field at each reset, only to check that all its values are equal.
    """

    geom_solmix = np.ones(1)

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_model"), name)
