"""Telling whether Canter runs in a notebook, or at an interactive prompt."""

import sys
from typing import Any


def is_in_notebook() -> bool:
    """Whether this process is a Jupyter kernel, as in JupyterLab, VS Code or Colab."""
    return hasattr(_ipython_shell(), "kernel")


def is_interactive() -> bool:
    """Whether a person types the code as it runs: in a notebook, IPython or Python's prompt."""
    return _ipython_shell() is not None or hasattr(sys, "ps1")


def _ipython_shell() -> Any:
    ipython = sys.modules.get("IPython")  # If nobody has imported it, no shell is running.
    return ipython and ipython.get_ipython()
