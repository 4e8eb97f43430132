"""The `canter` command: each subcommand turns its arguments into one call."""

import gc
import io
import os
import signal
import sys

from canter.core.errors import CanterError, as_command, exit_code


def start() -> None:
    """The entry point of a `canter` process, which owns the interpreter and so tunes it."""
    # Importing JAX makes many objects that never die. By default, Python would search them
    # for garbage many times during the imports. A command that trains lowers this again.
    gc.set_threshold(500_000, 20, 20)
    if sys.platform == "win32" and "PYTHONIOENCODING" not in os.environ:
        # Output to a pipe or a file would be in a code page, which lacks most characters of paths.
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    main()


def main() -> None:
    """Run the command line.

    The exit code is 0 on success, 2 for a user's mistake, 1 for a failure and 130 after Ctrl-C.
    """
    # Put the working folder on the path, as `python -m` does, so that `my_module:MyEnv-v0` imports.
    sys.path.append("")
    _exit_on_stray_interrupts()
    try:
        from canter.cli.commands import app

        with as_command():
            app(prog_name="canter")
    except CanterError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(exit_code(error))
    except Exception as error:
        # Ctrl-C in the middle of an import or of cleaning up can surface as another error.
        if not _follows_interrupt(error):
            raise
        print(f"error: while stopping, {error!r}", file=sys.stderr)
        sys.exit(exit_code(KeyboardInterrupt()))
    except KeyboardInterrupt as error:
        sys.exit(exit_code(error))


def _follows_interrupt(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _exit_on_stray_interrupts() -> None:
    """Install a hook that exits the process on a Ctrl-C that Python would print and then ignore.

    Python cannot raise the `KeyboardInterrupt` in some code, such as an exit handler.

    This does nothing during a run, which has its own signal handler and saves before it stops.
    """
    usual = sys.unraisablehook

    def hook(unraisable: "sys.UnraisableHookArgs") -> None:
        if not isinstance(unraisable.exc_value, KeyboardInterrupt):
            usual(unraisable)
        elif signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            os._exit(exit_code(unraisable.exc_value))

    sys.unraisablehook = hook
