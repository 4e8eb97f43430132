"""`canter.make_report`: the report as an object, which a notebook shows and which can be saved."""

import html
import os
from dataclasses import dataclass, field
from pathlib import Path

from canter.agent.agent import Agent
from canter.core.errors import UsageError, require_extra
from canter.runs.files import replacing


@dataclass(frozen=True)
class ReportDocument:
    """A report as one HTML page that works offline. As a cell's last value, it is shown there."""

    html: str = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page to an .html file."""
        check_page_name(Path(path))
        with replacing(Path(path)) as scratch:
            scratch.write_text(self.html, encoding="utf-8", errors="replace")

    def _repr_html_(self) -> str:
        # In a frame of its own, the page's styles do not change the notebook's.
        style = "width: 100%; height: 720px; border: none; resize: vertical"
        return f'<iframe srcdoc="{html.escape(self.html)}" style="{style}"></iframe>'


def make_report(*runs: str | os.PathLike[str] | Agent) -> ReportDocument:
    """Draw runs as `canter report` does.

    Args:
        runs: Run folders, folders that hold runs, or agents that `train` or `resume` returned.
            Such an agent needs no folder.
    """
    for module in ("matplotlib", "jinja2"):
        require_extra(module, "report")
    from canter.report.page import page_html

    if odd := [x for x in runs if not isinstance(x, str | os.PathLike | Agent)]:
        raise UsageError(f"give each run or agent as an argument, not a {type(odd[0]).__name__}.")
    return ReportDocument(page_html([x if isinstance(x, Agent) else Path(x) for x in runs]))


def check_page_name(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise UsageError(f"{path} is not the name of an .html file.")
