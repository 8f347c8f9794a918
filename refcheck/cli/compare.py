"""`refcheck compare`."""

import argparse
import os
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from refcheck.api import compare
from refcheck.arrays.files import ArrayFile, LoadedArray, knows_type, open_file, read_pair
from refcheck.arrays.files.binary import NamedArrays
from refcheck.arrays.files.requests import FileOrigin, Shape, requested_dtype, requested_shape
from refcheck.cli.common import Subparsers, add_output_arguments, require_writable, write_report
from refcheck.dtypes import DType, is_inexact, name_of, part_type
from refcheck.errors import UsageError
from refcheck.findings import Finding
from refcheck.report.data import Report
from refcheck.strategies.rules import Pointwise, default_for
from refcheck.strategies.tolerance import require_tolerance
from refcheck.wording import count_of

# What %g, %f and std::cout print. Fewer digits earn no more room: "0.5" may well be exact.
_USUAL_DIGITS = 6
_MOST_NAMES = 8


def add_command(commands: Subparsers) -> None:
    parser = commands.add_parser(
        "compare",
        help="compare the arrays in two files",
        description="Compare two files: .npy, .npz, .safetensors, raw binary or text. Named arrays "
        "are matched by name, and FILE:NAME picks one. The default tolerance is PyTorch's for the "
        "type of ACTUAL, plus what the digits of a text file lose.",
    )
    parser.add_argument("actual", metavar="ACTUAL", help="what the kernel computed")
    parser.add_argument("expected", metavar="EXPECTED", help="what it should have computed")
    parser.add_argument(
        "--dtype", metavar="T", help="the type of a raw or text file, such as float32 or bfloat16"
    )
    parser.add_argument("--shape", metavar="2x3", help="the shape of both arrays, in C order")
    parser.add_argument(
        "--rtol", type=float, metavar="R", help="allow an error of A + R * abs(expected)"
    )
    parser.add_argument("--atol", type=float, metavar="A", help="of the two, one left out is 0")
    parser.add_argument("--equal-nan", action="store_true", help="let NaN pass against NaN")
    add_output_arguments(parser)
    parser.set_defaults(command=_compare)


def _names(names: Collection[str]) -> str:
    return ", ".join(map(repr, list(names)[:_MOST_NAMES])) + ", ..." * (len(names) > _MOST_NAMES)


def _split(argument: str) -> tuple[str, str | None]:
    """FILE:NAME. Either may have colons of its own."""
    if not os.path.exists(argument):
        for at, character in enumerate(argument):
            if character == ":" and os.path.isfile(argument[:at]):
                return argument[:at], argument[at + 1 :]
    return argument, None


def _open(argument: str) -> ArrayFile | NamedArrays:
    path, name = _split(argument)
    origin = FileOrigin(path, on_command_line=True)
    file = open_file(path, origin)
    if isinstance(file, dict) and not file:
        raise origin.error("holds no array")
    if name is None:
        return file
    if not isinstance(file, dict):
        raise origin.error(f"holds one array, which has no name; leave out ':{name}'")
    if name not in file:
        raise origin.error(f"has no array named {name!r}, only {_names(file)}")
    return file[name]()


def _only_array(file: ArrayFile | NamedArrays, argument: str) -> ArrayFile:
    if not isinstance(file, dict):
        return file
    first = next(iter(file))
    if len(file) > 1:
        raise UsageError(
            f"{argument} holds {len(file):,} arrays ({_names(file)}) and the other file one; "
            f"pick one, as in {argument}:{first}"
        )
    return file[first]()


def _lost_to_digits(sides: tuple[LoadedArray, LoadedArray], fewest: int) -> tuple[float, float]:
    """The rtol and atol of half a unit in the last digit of each text file."""
    rtol = atol = 0.0
    for significant, decimals in (side.table.numerals.digits() for side in sides if side.table):
        rtol += 5 * 10.0 ** -max(significant, fewest)
        if decimals is not None:
            atol += 0.5 * 10.0 ** -max(decimals, fewest)
    return rtol, atol


def _default_strategy(
    sides: tuple[LoadedArray, LoadedArray], dtype: DType | None
) -> tuple[Pointwise, str]:
    """With a note on where it comes from, if that is not just the type of `actual`."""
    actual, expected = sides
    computed = actual.array.dtype
    if not is_inexact(computed) or not (actual.table or expected.table):
        return default_for(computed), ""
    if actual.table and dtype is None:
        partner = expected.array.dtype
        is_narrow = is_inexact(partner) and part_type(partner).itemsize < 4
        computed = partner if is_narrow else np.dtype(np.float32)
    base, (rtol, atol) = default_for(computed), _lost_to_digits(sides, _USUAL_DIGITS)
    rtol, atol = (float(f"{total:.3g}") for total in (base.rtol + rtol, base.atol + atol))
    note = f"the tolerance is that of {name_of(computed)}, plus what printed digits lose"
    return replace(base, rtol=rtol, atol=atol), note


def _advice_on_digits(sides: tuple[LoadedArray, LoadedArray], strategy: Pointwise) -> list[str]:
    """For a failure that nothing but short numbers may have caused."""
    actual, expected = sides
    texts = [side.file.origin.name for side in sides if side.table]
    if not texts or not is_inexact(actual.array.dtype):
        return []
    rtol, atol = _lost_to_digits(sides, fewest=2)
    for flag, wider in (
        ("atol", replace(strategy, atol=float(f"{1.1 * (strategy.atol + atol):.2g}"))),
        ("rtol", replace(strategy, rtol=float(f"{1.1 * (strategy.rtol + rtol):.2g}"))),
    ):
        if (atol if flag == "atol" else rtol) and compare(actual.array, expected.array, wider):
            return [
                f"the errors are within the last digit printed in {' and '.join(texts)}, so the "
                "kernel may not be their cause; print more digits, as %.9g does, "
                f"or give --rtol {wider.rtol:g} --atol {wider.atol:g}"
            ]
    return []


def _unmatched(
    actual: NamedArrays, expected: NamedArrays, options: argparse.Namespace
) -> list[Finding]:
    findings = []
    for file, other, has, lacks in (
        (expected, actual, options.expected, options.actual),
        (actual, expected, options.actual, options.expected),
    ):
        if names := [name for name in file if name not in other]:
            message = f"{has} has {count_of(len(names), 'array')} that {lacks} lacks: "
            findings.append(Finding("shape", message + _names(names), "actual"))
    return findings


def _read(
    files: dict[str | None, tuple[ArrayFile, ArrayFile]], dtype: DType | None, shape: Shape | None
) -> dict[str | None, tuple[LoadedArray, LoadedArray]]:
    pairs = {name: read_pair(*pair, dtype, shape) for name, pair in files.items()}
    if dtype is None or not all(knows_type(file) for pair in files.values() for file in pair):
        return pairs
    # No file needs it, so it says what the kernel computed in: bfloat16 is often saved widened.
    return {
        name: (replace(actual, array=actual.file.read(dtype, shape)), expected)
        for name, (actual, expected) in pairs.items()
    }


def _report(
    pairs: dict[str | None, tuple[LoadedArray, LoadedArray]],
    dtype: DType | None,
    options: argparse.Namespace,
) -> Report:
    strategies, notes = {}, []
    for name, sides in pairs.items():
        if options.rtol is None and options.atol is None:
            strategy, note = _default_strategy(sides, dtype)
        else:
            strategy, note = Pointwise(rtol=options.rtol or 0, atol=options.atol or 0), ""
        strategies[name] = replace(strategy, equal_nan=options.equal_nan)
        notes.append(tuple(filter(None, (*sides[0].notes, *sides[1].notes, note))))
    actual, expected = ({name: sides[i].array for name, sides in pairs.items()} for i in (0, 1))
    warnings = []
    if None in pairs:
        report = compare(actual[None], expected[None], strategies[None])
        if report.outputs[0].mismatches:
            warnings = _advice_on_digits(pairs[None], strategies[None])
    else:
        report = compare(actual, expected, strategies)
    outputs = tuple(
        replace(output, notes=(*output.notes, *added))
        for output, added in zip(report.outputs, notes, strict=True)
    )
    return replace(report, outputs=outputs, warnings=(*report.warnings, *warnings))


def _require_sound(options: argparse.Namespace) -> None:
    if options.rtol is not None:
        require_tolerance(options.rtol, "--rtol")
    if options.atol is not None:
        require_tolerance(options.atol, "--atol", may_be_infinite=True)
    require_writable(options)
    inputs = [_split(argument)[0] for argument in (options.actual, options.expected)]
    for flag, path in (("--json", options.json), ("--html", options.html)):
        for given in filter(os.path.isfile, inputs):
            if path and os.path.exists(path) and os.path.samefile(path, given):
                raise UsageError(f"{flag} {path} is one of the files to compare; give another")


def _compare(options: argparse.Namespace) -> int:
    _require_sound(options)
    dtype = requested_dtype(options.dtype, "--dtype ")
    shape = requested_shape(options.shape, "--shape ")
    actual, expected = _open(options.actual), _open(options.expected)
    files: dict[str | None, tuple[ArrayFile, ArrayFile]]
    unmatched = []
    if isinstance(actual, dict) and isinstance(expected, dict):
        files = {name: (actual[name](), expected[name]()) for name in expected if name in actual}
        unmatched = _unmatched(actual, expected, options)
    else:
        single = _only_array(actual, options.actual), _only_array(expected, options.expected)
        files = {None: single}
    report = Report((), (), (), "cpu", ran_on="on the CPU")
    if files:
        report = _report(_read(files, dtype, shape), dtype, options)
    report = replace(report, findings=(*unmatched, *report.findings))
    if options.actual == options.expected:
        warning = f"{options.actual} was compared with itself"
        report = replace(report, warnings=(*report.warnings, warning))
    print(report)
    write_report(options, report)
    return 0 if report else 1
