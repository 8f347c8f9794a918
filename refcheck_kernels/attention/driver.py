"""`refcheck attention`."""

import argparse
import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import refcheck
from refcheck_kernels import driving
from refcheck_kernels.attention import golden, portable
from refcheck_kernels.attention.cases import WINDOW, random_qkv
from refcheck_kernels.attention.checks import check_problem
from refcheck_kernels.attention.launcher import local_attention
from refcheck_kernels.driving.files import naming_errors
from refcheck_kernels.driving.options import (
    add_rule_arguments,
    chosen_rule,
    require_signature,
    whole_number,
)

# Inside the default window, one query past it, and several tiles past it.
_WRITTEN_SHAPES = [(1, 8, 2, 4), (2, 130, 2, 16), (1, 200, 2, 64)]
# For each element of the result. The host's peak comes while Auto studies the reference.
_HOST_BYTES_TO_CHECK, _HOST_BYTES_TO_WRITE, _DEVICE_BYTES = 400, 64, 100

Shape = tuple[int, ...]
Problem = tuple[str, np.ndarray, golden.StoredResult | None]


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", nargs="?", type=Path, metavar="DIR", help="a folder of .tcin and .tcout pairs")
    add(
        "--shape",
        action="append",
        metavar="BxTxNHxHS",
        help="check random inputs of this shape, or with --write, store them; may repeat",
    )
    add("--seed", type=whole_number(0), default=0, help="of the random inputs (default: 0)")
    add(
        "--window",
        type=whole_number(0),
        default=WINDOW,
        help=f"a query sees itself and so many keys before it (default: {WINDOW})",
    )
    add_rule_arguments(
        parser,
        "auto",
        "auto allows for rounding and for a file's printed digits; "
        "original is the verifier's 10%% and nothing else",
    )
    add("--write", action="store_true", help="make pairs in DIR from the reference")
    add("--force", action="store_true", help="let --write replace files")
    add(
        "--workspace",
        action="store_true",
        help="call kernel(qkv, out, window, workspace), the last being (3, B, NH, T, HS)",
    )
    add("--allow-overwrite", action="store_true", help="let the kernel overwrite qkv")
    driving.add_common_arguments(parser)


def _shapes(options: argparse.Namespace) -> list[Shape]:
    shapes = [driving.parse_shape(text, "--shape") for text in options.shape or ()]
    for shape in shapes:
        if len(shape) != 4:
            raise refcheck.UsageError(
                f"--shape {golden.shape_text(shape)} must be four sizes, BxTxNHxHS"
            )
    return shapes


def _random_input(options: argparse.Namespace, number: int, shape: Shape) -> np.ndarray:
    return random_qkv(shape, np.random.default_rng([options.seed, number]))


def _write(options: argparse.Namespace) -> int:
    if options.folder is None:
        raise refcheck.UsageError("--write needs DIR, the folder for the files")
    for flag in ("kernel", "json", "html"):
        if getattr(options, flag) is not None:
            raise refcheck.UsageError(f"--write checks nothing, so --{flag} has no use with it")
    examples = []
    for number, shape in enumerate(_shapes(options) or _WRITTEN_SHAPES):
        stem = options.folder / f"example_{number}"
        paths = stem.with_suffix(golden.INPUT), stem.with_suffix(golden.RESULT)
        for path in paths:
            if os.path.lexists(path) and not options.force:
                raise refcheck.UsageError(f"{path} already exists; --force replaces it")
        driving.require_memory(options, _HOST_BYTES_TO_WRITE * math.prod(shape))
        examples.append(golden.Example(*paths, shape))

    with naming_errors(options.folder, "made a folder"):
        options.folder.mkdir(parents=True, exist_ok=True)
    for number, example in enumerate(examples):
        qkv = _random_input(options, number, example.shape)
        result = refcheck.references.local_attention(qkv, options.window)
        golden.write_example(example, qkv, result, replace=options.force)
        names = f"{example.input_path} and {example.result_path.name}"
        print(f"wrote {names}: {golden.shape_text(example.shape)}", flush=True)
    return 0


def _problems(options: argparse.Namespace) -> Iterator[Problem]:
    """One at a time, but only after every header and size has been found sound."""
    shapes = _shapes(options)
    if (options.folder is None) == (not shapes):
        raise refcheck.UsageError(
            "give either DIR, a folder of golden files, or --shape for random inputs; "
            "with --write, both make golden files"
        )
    examples = [] if options.folder is None else golden.find_examples(options.folder)
    largest = max(map(math.prod, shapes + [example.shape for example in examples]))
    driving.require_memory(options, _HOST_BYTES_TO_CHECK * largest, _DEVICE_BYTES * largest)

    for example in examples:
        qkv, stored = golden.read_input(example.input_path), golden.read_result(example.result_path)
        yield f"{example.input_path.stem} ({golden.shape_text(example.shape)})", qkv, stored
    for number, shape in enumerate(shapes):
        yield f"random ({golden.shape_text(shape)})", _random_input(options, number, shape), None


def _check(options: argparse.Namespace) -> int:
    if options.force:
        raise refcheck.UsageError("--force has no use without --write")
    rule = chosen_rule(options, refcheck.presets.local_attention())
    # Near zero, the original rule can fail right float32 arithmetic. The portable kernel has none.
    bundled = portable.local_attention if options.rule == "original" else local_attention
    kernel = driving.chosen_kernel(options, bundled)
    if options.workspace:
        require_signature(kernel, "qkv, out, window, workspace")
    else:
        require_signature(kernel, "qkv, out, window", "--workspace adds a fourth argument")

    reports, verdicts = [], []
    for name, qkv, stored in _problems(options):
        print(name, flush=True)
        checks = list(check_problem(options, kernel, rule, qkv, stored))
        reports += [(f"{name}: {title}", report) for title, report in checks]
        verdicts.append(all(report for _, report in checks))
        if stored is not None and not checks[0][1] and qkv.shape[1] > 1:
            print(f"  the file may be wrong, or made with another --window than {options.window}")
    print(f"{verdicts.count(True)} passed, {verdicts.count(False)} failed")
    driving.write_reports(options, reports)
    return 0 if all(verdicts) else 1


command = refcheck.Command(
    name="attention",
    summary="check a local-attention kernel against golden files, or write them",
    add_arguments=_add_arguments,
    run=lambda options: _write(options) if options.write else _check(options),
)
