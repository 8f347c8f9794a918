"""The command line. Exit 0: all passed. 1: something failed. 2: bad usage."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from refcheck.cli import bench, compare, doctor, run, sanitize
from refcheck.cli.common import report_broken
from refcheck.errors import UsageError, ValidationError
from refcheck.gpu.numba_target import allowing_small_grids
from refcheck.plugins import load_registry
from refcheck.version import __version__


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def _parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    parser = _Parser(prog="refcheck", description="Tell whether a GPU kernel is right.")
    parser.add_argument("--version", action="version", version=f"refcheck {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (sanitize, run, bench, compare, doctor):
        module.add_command(commands)
    wanted = arguments[0] if arguments else ""
    # Plugins take seconds to import, which refcheck's own commands need not wait for.
    if wanted not in (*commands.choices, "--version"):
        registry = load_registry()
        for command in (c for plugin in registry.plugins.values() for c in plugin.commands):
            if command.name not in commands.choices:
                summary = command.summary
                added = commands.add_parser(command.name, help=summary, description=summary)
                command.add_arguments(added)
                added.set_defaults(command=command.run)
        if wanted not in commands.choices:
            report_broken(registry)
        elif os.getcwd() not in sys.path:
            # For `--kernel module:name`.
            sys.path.append(os.getcwd())
    return parser


def _parsed(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _parser(arguments)
    if list(arguments[:1]) != ["sanitize"]:
        return parser.parse_args(arguments)
    own, passed = sanitize.split(arguments)
    options, other_words = parser.parse_known_args(own)
    options.other_words, options.passed = other_words, passed
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        options = _parsed(arguments)
        with allowing_small_grids():
            return int(options.command(options))
    except ValidationError as error:
        print(error.report)
        return 1
    except (UsageError, MemoryError) as error:
        print(f"refcheck: {' '.join(str(error).split()) or 'out of memory'}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
