"""Messages on standard error, single-line errors and exit codes."""

import atexit
import gc
import io
import sys
import warnings
from typing import Any, NoReturn

import click

from svmsolve.errors import ConvergenceWarning, InputError

# click exits with 2 for a usage error.
EXIT_INVALID_INPUT = 1
EXIT_NOT_CONVERGED = 3
EXIT_INTERRUPTED = 130
COLLECTION_THRESHOLD = 500_000  # new objects; the imports create fewer, and leave no garbage

STAGE_KEY = "svmsolve.stage"  # in the click context's `meta`


def print_stderr(*messages: str) -> None:
    for message in messages:
        click.echo(message, err=True)


def print_warnings(*messages: str) -> None:
    print_stderr(*(f"Warning: {format_as_flags(message)}" for message in messages))


def format_as_flags(text: str) -> str:
    """Rewrite the keyword arguments in the library's hints as command-line options."""
    return text.replace('class_weight="balanced"', "--class-weight balanced").replace(
        'kernel="rbf"', "--kernel rbf"
    )


def set_stage(stage: str) -> None:
    """Record the current operation for the out-of-memory message."""
    click.get_current_context().meta[STAGE_KEY] = stage


def _exit_with_error(message: str, exit_code: int = EXIT_INVALID_INPUT) -> NoReturn:
    print_stderr(f"Error: {' '.join(message.splitlines())}")
    sys.exit(exit_code)


class CommandGroup(click.Group):
    """A group whose commands return their exit code. click itself exits silently on a broken pipe."""

    def main(self, *args: Any, **kwargs: Any) -> NoReturn:
        kwargs["standalone_mode"] = False
        gc.set_threshold(COLLECTION_THRESHOLD)
        atexit.register(gc.freeze)  # skips the interpreter's last collections
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # the data files' encoding, in any locale
        with warnings.catch_warnings(action="always", category=ConvergenceWarning):
            warnings.showwarning = lambda message, *_, **__: print_warnings(str(message))
            try:
                sys.exit(super().main(*args, **kwargs))
            except click.exceptions.NoArgsIsHelpError as error:
                error.show()
                sys.exit(error.exit_code)
            except click.ClickException as error:
                _exit_with_error(error.format_message(), error.exit_code)
            except click.Abort:
                _exit_with_error("interrupted", EXIT_INTERRUPTED)
            except InputError as error:
                _exit_with_error(str(error))
            except OSError as error:
                _exit_with_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except MemoryError:
            stage = ctx.meta.get(STAGE_KEY)
            _exit_with_error(f"out of memory while {stage}" if stage else "out of memory")
