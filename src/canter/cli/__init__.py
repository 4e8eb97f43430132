"""The `canter` command: each subcommand turns its arguments into one call."""

import sys

from canter.cli.commands import app
from canter.core.errors import CanterError, as_command, exit_code


def main() -> None:
    """Exit with 0 on success, 2 for the user's mistake, 1 for a failure and 130 after Ctrl-C."""
    # A console script lacks the working folder that `python -m` has, for `my_module:MyEnv-v0`.
    sys.path.append("")
    try:
        with as_command():
            app(prog_name="canter")
    except CanterError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(exit_code(error))
    except KeyboardInterrupt as error:
        sys.exit(exit_code(error))
