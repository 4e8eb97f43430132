"""Running an ONNX model on the CPU."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from canter.core.errors import import_extra


class OnnxRunner:
    """It raises a `ValueError` for a model that cannot be loaded, or fails."""

    def __init__(self, model: Any) -> None:
        runtime = import_extra("onnxruntime", "export")
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        with _as_value_error():
            content = model.SerializeToString()
            self._session = runtime.InferenceSession(content, options, ["CPUExecutionProvider"])

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """All outputs by name. Inputs that the model lacks are passed over."""
        session = self._session
        with _as_value_error():
            results = session.run(None, {x.name: inputs[x.name] for x in session.get_inputs()})
        return {each.name: x for each, x in zip(session.get_outputs(), results, strict=True)}


@contextmanager
def _as_value_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its own have no common base.
        raise ValueError(f"ONNX Runtime cannot run it ({error})") from None
