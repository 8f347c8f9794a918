import contextlib
import json
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from refcheck.cli import main
from tests.cuda_cpp.case import line_of

pytestmark = pytest.mark.slow
PROGRAM = Path(__file__).with_name("program.cu")
COMMAND = ["sanitize", str(PROGRAM), "-D", "WIDTH=64"]


def line(text):
    return line_of(PROGRAM.read_text(), text)


@pytest.fixture
def sanitize(capfd):
    return lambda *words: (main([*map(str, words)]), *capfd.readouterr())


# A job in the background inherits an ignored SIGINT.
AS_AT_A_TERMINAL = """
import runpy, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
runpy.run_module("refcheck", run_name="__main__")
"""


@contextlib.contextmanager
def start(*words, **environment):
    with subprocess.Popen(
        [sys.executable, "-c", AS_AT_A_TERMINAL, *map(str, words)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {name: str(value) for name, value in environment.items()},
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def test_arguments_and_output_pass_through(sanitize):
    code, out, err = sanitize(*COMMAND, "--", "right", "two words", "--json")
    assert out == "[right][two words][--json]\nfrom the kernel\nfirst is 63\n"
    assert (code, err) == (0, "refcheck: PASSED: 0 findings in 1 launch on the emulator\n")


@pytest.mark.parametrize(
    ("task", "kind", "at"),
    [
        ("race", "race", "tile[threadIdx.x] ="),
        ("global-race", "race", "*total +="),
        ("crash", "crash", '"crash"'),
    ],
)
def test_a_finding_has_its_line_in_every_form(sanitize, tmp_path, task, kind, at):
    stored, page = tmp_path / "report.json", tmp_path / "report.html"
    code, out, err = sanitize(*COMMAND, "--json", stored, "--html", page, "--", task)
    assert code == 1 and "first is" in out and "refcheck: FAILED" in err
    assert f"line {line(at)}" in err and f"line {line(at)}" in page.read_text()
    findings = json.loads(stored.read_text())["findings"]
    assert (kind, str(PROGRAM), line(at)) in [(f["kind"], f["file"], f["line"]) for f in findings]


def test_a_program_that_fails_with_no_finding_exits_1(sanitize):
    code, _, err = sanitize(*COMMAND, "--", "fail")
    assert code == 1 and "0 findings" in err and "exit code was 3" in err


def test_a_call_that_the_runtime_lacks_is_named(sanitize):
    code, _, err = sanitize(*COMMAND, "--", "texture")
    assert code == 2 and "cudaDestroyTextureObject" in err and f"line {line('texture')}" in err


def test_a_program_too_large_for_the_machine_is_refused(sanitize, monkeypatch):
    monkeypatch.setattr("refcheck.emulator.runtime.allocations.machine_bytes", lambda: 2**34)
    code, _, err = sanitize(*COMMAND, "--", "huge")
    assert code == 2 and "smaller problem" in err and f"line {line('huge')}" in err


def test_a_launch_too_long_for_the_emulator_is_refused(sanitize):
    code, _, err = sanitize(*COMMAND, "--launch-limit", "10", "--", "long")
    assert code == 2 and "smaller problem" in err and f"line {line('spin<<<')}" in err


def test_a_closed_library_is_named(sanitize, tmp_path):
    (path := tmp_path / "blas.cu").write_text(
        "#include <cublas_v2.h>\nint main() { cublasHandle_t h; return cublasCreate(&h); }"
    )
    code, _, err = sanitize("sanitize", path)
    assert code == 2 and "cublas" in err.lower()


def test_broken_source_is_a_finding(sanitize):
    code, _, err = sanitize("sanitize", PROGRAM)
    assert code == 1 and "compile" in err and "WIDTH" in err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_program_ends_with_refcheck_and_leaves_no_file(tmp_path, number):
    with start(*COMMAND, "--", "wait", TMPDIR=tmp_path) as process:
        program = os.pidfd_open(int([process.stdout.readline() for _ in range(4)][-1]))
        process.send_signal(number)
        assert select.select([program], [], [], 120)[0]
        assert process.communicate()[1] == ""
    os.close(program)
    assert process.returncode == (-number if number == signal.SIGKILL else 130)
    assert not list(tmp_path.iterdir())


def test_an_interrupted_build_leaves_no_file(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    # The compiler waits for this header for ever.
    os.mkfifo(header := tmp_path / "endless.h")
    (path := tmp_path / "slow.cpp").write_text('#include "endless.h"\nint main() {}')
    with start("sanitize", path, TMPDIR=scratch) as process, open(header, "wb", 0) as writer:
        assert list(scratch.iterdir())
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 130
        (watch := select.poll()).register(writer, select.POLLERR)
        assert watch.poll(120_000)
    assert not list(scratch.iterdir())


def test_two_runs_at_once_share_the_build_cache(tmp_path):
    # Its path is new, and so is its build.
    (path := tmp_path / "both.cpp").write_text("int main(int count, char**) { return count - 1; }")
    with start("sanitize", path) as one, start("sanitize", path) as other:
        assert "PASSED" in one.communicate()[1] and "PASSED" in other.communicate()[1]
