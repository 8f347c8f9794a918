"""`refcheck sanitize`."""

import argparse
import contextlib
import importlib.util
import os
import runpy
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from refcheck.cli.common import Subparsers, add_output_arguments, require_writable, write_report
from refcheck.cpp.module import read_source
from refcheck.emulator import Session
from refcheck.emulator.unserved import refusal_for
from refcheck.errors import UnsupportedError, UsageError
from refcheck.findings import FindingError
from refcheck.report.data import Report
from refcheck.wording import count_of

_COMPILED = ".cu", ".cpp", ".cc", ".cxx", ".c"
_USAGE = """refcheck sanitize program.cu [more.cu] [-I DIR] [-D NAME] [-- arguments]
       refcheck sanitize script.py [-- arguments]
       refcheck sanitize -m pytest [arguments]"""


def add_command(commands: Subparsers) -> None:
    parser = commands.add_parser(
        "sanitize",
        usage=_USAGE,
        allow_abbrev=False,
        help="run a CUDA program, a script or a test suite on the emulator",
        description="Run a program with no GPU, and report its races, its accesses out of bounds, "
        "its reads of unwritten memory and its misused barriers. Other options go to nvcc.",
    )
    parser.add_argument(
        "-I", action="append", default=[], metavar="DIR", help="look for headers there"
    )
    parser.add_argument("-D", action="append", default=[], metavar="NAME", help="define a macro")
    parser.add_argument(
        "--launch-limit",
        type=float,
        default=600,
        metavar="SECONDS",
        help="refuse a launch of a CUDA program's that would take longer (default: 600)",
    )
    parser.add_argument("--module", help=argparse.SUPPRESS)
    add_output_arguments(parser)
    parser.set_defaults(command=_sanitize)


def split(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """refcheck's own arguments, and the program's."""
    for at, word in enumerate(arguments):
        if word == "--":
            return [*arguments[:at]], [*arguments[at + 1 :]]
        if word == "-m":
            if len(arguments) == at + 1:
                raise UsageError("-m takes a module, as in refcheck sanitize -m pytest")
            module, *rest = arguments[at + 1 :]
            return [*arguments[:at], f"--module={module}"], rest[rest[:1] == ["--"] :]
    return [*arguments], []


def _say(text: str) -> None:
    sys.stdout.flush()
    print(text, file=sys.stderr, flush=True)


class _Printer:
    """Shows each finding once, as soon as it is there."""

    def __init__(self) -> None:
        self._count = 0

    def __call__(self, session: Session) -> None:
        for finding in session.findings[self._count :]:
            _say("refcheck: " + str(Report((finding,), (), (), "cpu")).partition("\n")[2].strip())
        self._count = len(session.findings)


def _run_program(
    files: list[str], flags: list[str], options: argparse.Namespace, session: Session
) -> int:
    from refcheck.emulator.page_watch import Ended
    from refcheck.emulator.runtime.image import Image
    from refcheck.emulator.runtime.process import HostProcess

    try:
        image = Image([read_source(Path(file), flags) for file in files])
    except FindingError as error:
        if "undefined reference to `main'" in str(error):
            raise UsageError(
                f"{files[0]} has no main(); give all of the program's sources, or check a kernel "
                "or a host function with refcheck.cuda_module"
            ) from None
        session.note([error.finding])
        return 1
    arguments = [os.path.splitext(files[0])[0], *options.passed]
    with HostProcess(image, session, arguments) as process, session.running_host_code():
        process.server.launches.most_seconds = options.launch_limit
        with contextlib.suppress(Ended):
            process.serve_until(None)
        session.note(list(filter(None, [process.crash()])))
        return process.exit_code()


def _exit_code_of(run: Callable[[], object]) -> int:
    try:
        run()
    except SystemExit as exit_:
        if not isinstance(exit_.code, int | None):
            _say(str(exit_.code))
        return int(exit_.code if isinstance(exit_.code, int) else exit_.code is not None)
    except UnsupportedError:
        raise
    except FindingError:
        # The session has it already.
        return 1
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals["__name__"] in (__name__, "runpy"):
            frames = frames.tb_next
        _say("".join(traceback.format_exception(type(error), error, frames)).rstrip())
        if refusal := refusal_for(error):
            raise refusal from None
        return 1
    return 0


def _run_script(file: str, passed: list[str], session: Session) -> int:
    if not os.path.isfile(file):
        raise UsageError(f"{file} cannot be read: no such file")
    sys.argv[:] = [file, *passed]
    sys.path.insert(0, os.path.dirname(os.path.abspath(file)))
    with session.hosting():
        return _exit_code_of(partial(runpy.run_path, os.path.abspath(file), run_name="__main__"))


def _run_module(name: str, passed: list[str], session: Session) -> int:
    sys.argv[:] = [name, *passed]
    sys.path.insert(0, os.getcwd())
    if not name or importlib.util.find_spec(name.partition(".")[0]) is None:
        raise UsageError(f"no module is named {name!r}")
    with session.hosting():
        if name != "pytest":
            return _exit_code_of(
                partial(runpy.run_module, name, run_name="__main__", alter_sys=True)
            )
        from refcheck.testing.sanitizing import run_pytest

        return run_pytest(passed, session)


def _runner(options: argparse.Namespace) -> tuple[str, Callable[[Session], int]]:
    words, passed = options.other_words, options.passed
    files = [word for word in words if word.endswith(_COMPILED) and not word.startswith("-")]
    flags = [*(f"-I{f}" for f in options.I), *(f"-D{name}" for name in options.D)]
    if options.module is None and files:
        flags += [word for word in words if word not in files]
        return os.path.basename(files[0]), partial(_run_program, files, flags, options)
    is_script = options.module is None and bool(words) and words[0].endswith(".py")
    if options.module is None and not is_script:
        given = f"{words[0]} is neither" if words else "give"
        raise UsageError(f"{given} a .cu source or a .py script, or -m and a module")
    if extra := [*flags, *words[is_script:]]:
        raise UsageError(f"{extra[0]} is no option for Python code; its own arguments go after --")
    if is_script:
        return os.path.basename(words[0]), partial(_run_script, words[0], passed)
    return options.module, partial(_run_module, options.module, passed)


def _summary(count: int, launches: int, code: int) -> str:
    verdict = "FAILED" if count or code else "PASSED"
    ended = f"; the program's exit code was {code}" * bool(code and not count)
    work = "1 launch" if launches == 1 else f"{launches:,} launches"
    return f"refcheck: {verdict}: {count_of(count, 'finding')} in {work} on the emulator{ended}"


def _sanitize(options: argparse.Namespace) -> int:
    require_writable(options)
    if not options.launch_limit > 0:
        raise UsageError(f"--launch-limit {options.launch_limit} must be above 0")
    name, run = _runner(options)
    # The program may change its folder.
    options.json, options.html = (path and path.absolute() for path in (options.json, options.html))
    printer = _Printer()
    # Under pytest a finding is shown as its test's failure.
    session = Session(None if options.module == "pytest" else printer)
    # So that compilers and their files go too.
    outer = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        code = run(session)
    finally:
        signal.signal(signal.SIGTERM, outer)
    if options.module == "pytest":
        printer(session)
    for warning in session.warnings:
        _say(f"refcheck: warning: {warning}")
    _say(_summary(len(session.findings), session.launches, code))
    warnings = *session.warnings, *[f"The program's exit code was {code}."] * bool(code)
    report = Report(
        tuple(session.findings), warnings, (), "cpu", name, "on the emulator", (), session.coverage
    )
    write_report(options, report)
    return int(bool(session.findings or code))
