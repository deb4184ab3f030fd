"""The ``mercer`` command. A subcommand is imported only when it runs, so ``--help`` is instant."""

import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from mercer.cli.options import build_parser
from mercer.cli.output import check_paths, configure_stdout, escape_control_characters

_EXIT_INVALID_INPUT = 1
_EXIT_INTERNAL_ERROR = 70  # EX_SOFTWARE
_EXIT_INTERRUPTED = 130  # 128 + SIGINT
_EXIT_BROKEN_PIPE = 141  # 128 + SIGPIPE


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line with `arguments`, by default those of the process.

    Return the exit code: 0, 1 for invalid input, or 70 for a bug. Invalid usage exits with 2.
    """
    configure_stdout()
    options = build_parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _print_diagnostic("warning", message)
            check_paths(options)
            module = import_module(f"mercer.cli.{options.module}")
            getattr(module, f"run_{options.command}")(options)
    except BrokenPipeError:  # the reader, such as head, has exited
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_BROKEN_PIPE
    except (ValueError, OSError, MemoryError) as error:
        _print_diagnostic("error", getattr(error, "command_line_message", None) or error)
        return _EXIT_INVALID_INPUT
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        hint = "Please report it; PYTHONDEVMODE=1 shows the traceback."
        _print_diagnostic("bug", f"{type(error).__name__}: {error}. {hint}")
        return _EXIT_INTERNAL_ERROR
    return 0


def _print_diagnostic(severity: str, message: object) -> None:
    """Print `message` to standard error as one line, prefixed with its `severity`."""
    line = escape_control_characters(" ".join(str(message).split()))
    print(f"mercer: {severity}: {line}", file=sys.stderr)
