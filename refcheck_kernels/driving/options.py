"""The flags that every driver takes."""

import argparse
import inspect
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import refcheck

# Beyond NumPy's index type, no size can be meant.
_MOST_DIGITS = 18


def _report_path(text: str) -> Path:
    """Checked with the flags, so that no long run ends in a file that cannot be written."""
    path = Path(text)
    place = path if os.path.exists(path) else path.parent
    if os.path.isdir(path) or not os.path.isdir(path.parent) or not os.access(place, os.W_OK):
        raise argparse.ArgumentTypeError(
            f"{text} cannot be written; give a file in a writable folder"
        )
    return path


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--kernel`, `--device`, `--json` and `--html`."""
    parser.add_argument(
        "--kernel",
        metavar="MODULE:NAME",
        help="check this host function, or the kernel of the plugin with this name",
    )
    parser.add_argument(
        "--device",
        choices=("auto", "cuda", "cpu", "both"),
        default="auto",
        help="cpu is the emulator; auto, the default, takes a GPU if there is one",
    )
    parser.add_argument(
        "--json", type=_report_path, metavar="FILE", help="also write the reports there"
    )
    parser.add_argument(
        "--html", type=_report_path, metavar="FILE", help="also write them as a web page"
    )


def add_rule_arguments(parser: argparse.ArgumentParser, default: str, meaning: str) -> None:
    """Add `--rule`, and the declarations that `Auto` takes."""
    parser.add_argument(
        "--rule",
        choices=("auto", "original"),
        default=default,
        help=f"{meaning} (default: {default})",
    )
    for flag, subject in (("--compute", "its operations"), ("--accumulate", "its running sums")):
        parser.add_argument(
            flag, metavar="TYPE", help=f"for --rule auto: the kernel's narrower type for {subject}"
        )


def chosen_rule(options: argparse.Namespace, original: refcheck.Strategy) -> refcheck.Strategy:
    if options.rule == "auto":
        return refcheck.Auto(options.compute, options.accumulate)
    if options.compute or options.accumulate:
        raise refcheck.UsageError("--compute and --accumulate have no use without --rule auto")
    return original


def chosen_kernel(options: argparse.Namespace, default: Any) -> Any:
    """The kernel that `--kernel` names, or else `default`, made to take Numba device arrays."""
    kernel = default if options.kernel is None else refcheck.find_kernel(options.kernel)
    if hasattr(kernel, "py_func") and hasattr(kernel, "forall"):
        raise refcheck.UsageError(
            f"--kernel {options.kernel} has no launch shape; name a host function that launches it"
        )
    marked = refcheck.launcher(kernel)
    # A second mark would hide the parameters, and a wrong signature would pass for a crash.
    is_configured = hasattr(kernel, "dispatcher")
    return kernel if is_configured or type(kernel) is type(marked) else marked


def require_signature(kernel: Any, parameters: str, remedy: str = "") -> None:
    """Refuse a host function that cannot take these parameters, which commas part."""
    try:
        signature = inspect.signature(getattr(kernel, "function", kernel), follow_wrapped=False)
    except (TypeError, ValueError):
        return
    try:
        signature.bind(*parameters.split(","))
    except TypeError:
        raise refcheck.UsageError(
            f"the kernel is called with ({parameters}), but takes "
            f"({', '.join(signature.parameters)}){'; ' * bool(remedy)}{remedy}"
        ) from None


def on_gpu(options: argparse.Namespace) -> bool:
    """Whether the kernel runs on a GPU. Asking for one that is not there is an error."""
    if options.device == "cpu":
        return False
    if options.device != "auto" and not refcheck.has_gpu():
        raise refcheck.UnsupportedError(
            f"--device {options.device} needs a GPU, and there is none (refcheck doctor says why); "
            "leave --device out to use the emulator"
        )
    return refcheck.has_gpu()


def on_emulator(options: argparse.Namespace) -> bool:
    return not on_gpu(options) or options.device == "both"


def whole_number(least: int) -> Callable[[str], int]:
    """The `type` of a flag that takes a whole number of `least` or more."""

    def parse(text: str) -> int:
        if not re.fullmatch(rf"\+?[0-9]{{1,{_MOST_DIGITS}}}", text) or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} must be a whole number of {least} or more")
        return int(text)

    return parse


def parse_shape(text: str, name: str = "the shape") -> tuple[int, ...]:
    """Sizes of 1 or more, as in `256x4x8732` or `256,4,8732`. `name` is for the message."""
    parts = re.split(r"\s*[xX,]\s*", text.strip())
    if not all(re.fullmatch(rf"[0-9]{{1,{_MOST_DIGITS}}}", part) and int(part) for part in parts):
        raise refcheck.UsageError(
            f"{name} {text!r} must be whole numbers of 1 or more, parted by x or commas"
        )
    return tuple(map(int, parts))
