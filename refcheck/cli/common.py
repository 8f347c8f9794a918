"""What the commands share: plugins picked by name, `--json FILE` and `--html FILE`."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias, get_args

from refcheck.errors import UsageError
from refcheck.options import DeviceChoice
from refcheck.plugins import Registry, load_registry
from refcheck.report.data import Report
from refcheck.report.html import html_page

Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def report_broken(registry: Registry) -> None:
    for name, reason in registry.broken:
        print(f"refcheck: the plugin {name} is broken: {reason}", file=sys.stderr)


def select_plugins(names: Sequence[str]) -> Registry:
    """All of them if no name is given. Those that are wanted and broken are reported."""
    registry = load_registry()
    known = [*registry.plugins, *(name for name, _ in registry.broken)]
    for name in names:
        if name not in known:
            raise UsageError(
                f"no kernel is named {name!r}; there are: {', '.join(known) or 'none'}"
            )
    if names:
        plugins = {name: registry.plugins[name] for name in names if name in registry.plugins}
        registry = Registry(plugins, [entry for entry in registry.broken if entry[0] in names])
    report_broken(registry)
    return registry


def add_plugin_arguments(parser: argparse.ArgumentParser, device_help: str) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these kernels")
    parser.add_argument(
        "--device", choices=get_args(DeviceChoice), default="auto", help=device_help
    )


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results as JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write them as a web page")


def require_writable(options: argparse.Namespace) -> None:
    """Call it first, so that no long run ends in a file that cannot be written."""
    for flag, path in (("--json", options.json), ("--html", options.html)):
        if path is None:
            continue
        place = path if os.path.exists(path) else path.parent
        if os.path.isdir(path) or not os.path.isdir(path.parent) or not os.access(place, os.W_OK):
            raise UsageError(f"{flag} {path} cannot be written; give a file in a writable folder")
    if options.json and options.html and options.json.absolute() == options.html.absolute():
        raise UsageError(f"--json and --html both name {options.json}; give each its own file")


def write_outputs(
    options: argparse.Namespace, as_json: Callable[[], str], as_html: Callable[[], str]
) -> None:
    for flag, path, text in (("--json", options.json, as_json), ("--html", options.html, as_html)):
        if path is None:
            continue
        try:
            path.write_text(text().removesuffix("\n") + "\n", encoding="utf-8")
        except OSError as error:
            raise UsageError(f"{flag} {path} cannot be written: {error.strerror}") from None


def write_report(options: argparse.Namespace, report: Report) -> None:
    write_outputs(options, report.to_json, lambda: html_page(report))
