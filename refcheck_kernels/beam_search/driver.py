"""`refcheck beam-search`."""

import argparse
from collections.abc import Iterator
from typing import Any

import refcheck
from refcheck_kernels import driving
from refcheck_kernels.beam_search.decode import Checked, Decode
from refcheck_kernels.beam_search.operands import MOST_SCORES
from refcheck_kernels.beam_search.stages import END_ID, STAGES, START_ID, USUAL_SIZES, Size, Stage
from refcheck_kernels.driving.options import on_emulator, require_signature, whole_number

SMALL_SIZE = Size(4, 4, 1031)
# For each score: Auto's float64 copies on the host, and the guarded buffers on the device.
HOST_BYTES, DEVICE_BYTES = 100, 32
# Scores a second through one step on the emulator. A beam costs as much as so many more.
SCORES_PER_SECOND, SCORES_PER_BEAM = 1e6, 1000


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "size",
        nargs="*",
        metavar="B K V",
        help=f"batches, beams and words; by default {USUAL_SIZES[0]} on a GPU, "
        f"and {SMALL_SIZE} on the emulator",
    )
    parser.add_argument(
        "--steps", type=whole_number(1), default=6, help="steps to decode, 6 by default"
    )
    parser.add_argument(
        "--rule",
        choices=("auto", "original"),
        default="auto",
        help="auto, the default, derives each tolerance; original has FasterTransformer's",
    )
    for flag, default in (("--start-id", START_ID), ("--end-id", END_ID), ("--seed", 0)):
        parser.add_argument(
            flag, type=whole_number(0), default=default, metavar="N", help=f"{default} by default"
        )
    driving.add_common_arguments(parser)
    parser.add_argument_group("your own kernels", conflict_handler="resolve").add_argument(
        "--kernel",
        action="append",
        default=[],
        metavar="[STAGE=]MODULE:NAME",
        help=f"check this host function, or a plugin's kernel, as one of {', '.join(STAGES)}. "
        "A function named after its stage needs no STAGE=, and all=MODULE takes five such "
        "functions. May repeat",
    )


def _size(options: argparse.Namespace) -> Size:
    if not options.size:
        return SMALL_SIZE if on_emulator(options) else USUAL_SIZES[0]
    sizes = driving.parse_shape("x".join(options.size), "the size")
    if len(sizes) != len(Size._fields):
        raise refcheck.UsageError(f"give three sizes, B K V, not {len(sizes)}")
    return Size(*sizes)


def _require_possible(size: Size, options: argparse.Namespace) -> None:
    for flag, word in (("--start-id", options.start_id), ("--end-id", options.end_id)):
        if word >= size.words:
            raise refcheck.UsageError(
                f"{flag} {word} is not one of the words 0 to {size.words - 1}; "
                "give a smaller id or a larger V"
            )
    scores = size.rows * size.words
    if scores > MOST_SCORES:
        raise refcheck.UsageError(f"{size} has {scores:,} scores, too many for int32 indices")
    driving.require_memory(options, HOST_BYTES * scores, DEVICE_BYTES * scores)


def _stage_named(name: str) -> Stage | None:
    known = (s for s in STAGES.values() if name in (s.name, s.function_name, s.plugin_name))
    return next(known, None)


def _replacements(text: str) -> Iterator[tuple[Stage, str]]:
    """The stages that one `--kernel` replaces, each with the name of its kernel."""
    label, _, name = text.rpartition("=")
    if label == "all":
        prefix = f"{name}." if ":" in name else f"{name}:"
        yield from ((stage, prefix + stage.function_name) for stage in STAGES.values())
    elif stage := _stage_named(label or name.replace(":", ".").rpartition(".")[2]):
        yield stage, name
    else:
        raise refcheck.UsageError(
            f"--kernel {text} names no stage; write STAGE={name}, "
            f"where STAGE is {', '.join(STAGES)} or all"
        )


def _kernels(texts: list[str]) -> dict[str, Any]:
    kernels = {}
    for stage, name in (replacement for text in texts for replacement in _replacements(text)):
        if stage.name in kernels:
            raise refcheck.UsageError(f"--kernel gives the stage {stage.name} two kernels")
        kernels[stage.name] = driving.chosen_kernel(argparse.Namespace(kernel=name), None)
        require_signature(kernels[stage.name], stage.parameters, f"it was given as {stage.name}")
    return kernels


def _place(checked: Checked) -> str:
    return f"{checked.stage.name} at step {checked.step}"


def _stage_summary(stage: Stage, reports: list[refcheck.Report]) -> Iterator[str]:
    outputs = [output for report in reports for output in report.outputs]
    error = max(output.max_abs_error for output in outputs)
    figure = f"max abs error {error:.3g}" if error else "no error"
    yield f"{stage.name}: {reports[0].kernel} passed by {outputs[0].strategy}, {figure}"
    # That no beam is finished yet, say, weakens one step and not the decode.
    for warning in reports[0].warnings:
        if all(warning in report.warnings for report in reports):
            yield f"  warning: {warning}"


def _summary(decode: Decode) -> Iterator[str]:
    if failure := decode.failure:
        yield str(failure.report)
        yield f"FAILED: beam search first differs in {_place(failure)}"
        return
    for stage in STAGES.values():
        yield from _stage_summary(stage, [c.report for c in decode.checks if c.stage is stage])
    if not any(decode.finished_counts[:-1]):
        yield "warning: no step began with a finished beam; give more --steps"
    reports = [checked.report for checked in decode.checks]
    for skipped in dict.fromkeys(text for report in reports for text in report.not_checked):
        yield f"not checked: {skipped}"
    places = ", ".join(dict.fromkeys(report.ran_on for report in reports))
    yield f"PASSED: every stage of every step, {places}"


def _run(options: argparse.Namespace) -> int:
    size = _size(options)
    _require_possible(size, options)
    decode = Decode(
        size,
        options.steps,
        _kernels(options.kernel),
        original_rules=options.rule == "original",
        device=options.device,
        start_id=options.start_id,
        end_id=options.end_id,
        seed=options.seed,
    )

    def show_step(step: int) -> None:
        count = decode.finished_counts[-1]
        print(f"step {step} of {decode.steps}: {count} of {size.rows} beams finished", flush=True)

    print(f"beam search: B {size.batch}, K {size.beams}, V {size.words}", flush=True)
    work = options.steps * size.rows * (size.words + SCORES_PER_BEAM)
    with driving.announcing(options, work, SCORES_PER_SECOND, f"beam search of {size}"):
        decode.run(show_step)
    print(*_summary(decode), sep="\n")

    failure = decode.failure
    driving.write_reports(
        options,
        [(_place(checked), checked.report) for checked in decode.checks],
        size=size._asdict(),
        seed=options.seed,
        finished_beams=decode.finished_counts,
        first_failure=failure and {"stage": failure.stage.name, "step": failure.step},
    )
    return 1 if failure else 0


command = refcheck.Command(
    name="beam-search",
    summary="check each stage of a beam search over a whole decode",
    add_arguments=_add_arguments,
    run=_run,
)
