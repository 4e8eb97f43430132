"""The layout of a subcommand's `--help`."""

import re
from typing import Any

from typer.core import TyperCommand


class PlainHelp(TyperCommand):
    """A command whose help leaves out the Python types and range formulas that Typer shows."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [re.sub(r"[{}]", "", piece) for piece in super().collect_usage_pieces(ctx)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                name, text = record[0], record[1].replace("x>=", "at least ")
                if parameter.param_type_name == "argument":
                    sections["Arguments"].append((parameter.metavar or name, text))
                else:
                    sections["Options"].append((name, text))
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)
