"""Running an ONNX model on the CPU."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from canter.core.errors import import_extra

if TYPE_CHECKING:
    import onnx


class OnnxRunner:
    """Runs a model in ONNX Runtime. Raises a `ValueError` if the model fails to load or to run."""

    def __init__(self, model: "onnx.ModelProto") -> None:
        runtime = import_extra("onnxruntime", "export")
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        with _as_value_error():
            content = model.SerializeToString()
            self._session = runtime.InferenceSession(content, options, ["CPUExecutionProvider"])

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return all outputs by name.

        Entries of `inputs` that the model does not take are ignored.
        """
        session = self._session
        with _as_value_error():
            results = session.run(None, {x.name: inputs[x.name] for x in session.get_inputs()})
        return {each.name: x for each, x in zip(session.get_outputs(), results, strict=True)}


@contextmanager
def _as_value_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors have no narrower base class.
        raise ValueError(f"ONNX Runtime cannot run it ({error})") from None
