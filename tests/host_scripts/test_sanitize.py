"""`refcheck sanitize` on Python code, which needs no extra."""

import json

import pytest

from refcheck.cli import main
from tests.support import python

KERNEL = """import sys
import numpy as np
from numba import cuda

@cuda.jit
def fill(y):
    y[cuda.grid(1)] = 1

def launch(threads):
    y = cuda.device_array(32, np.float32)
    fill[1, threads](y)
    return y.copy_to_host().sum()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("threads", "code"), [(32, 0), (33, 1)])
def test_a_script_gets_its_arguments_and_its_findings(tmp_path, threads, code):
    (script := tmp_path / "script.py").write_text(KERNEL + "print(launch(int(sys.argv[1])))")
    stored = tmp_path / "report.json"
    result = python("-m", "refcheck", "sanitize", script, "--json", stored, "--", threads)
    assert (result.returncode, result.stdout) == (code, "32.0\n"), result.stderr
    found = [(f["kind"], f["line"]) for f in json.loads(stored.read_text())["findings"]]
    assert found == [("out-of-bounds-write", 7)] * code


@pytest.mark.slow
def test_under_pytest_a_finding_fails_its_test_alone(tmp_path):
    tests = "def test_over(): assert launch(33) == 32\ndef test_right(): assert launch(32) == 32"
    (path := tmp_path / "test_fill.py").write_text(KERNEL + tests)
    result = python("-m", "refcheck", "sanitize", "-m", "pytest", path, "-rA", "-q")
    assert result.returncode == 1 and "1 failed, 1 passed" in result.stdout
    assert "_ test_over _" in result.stdout and "out-of-bounds-write" in result.stdout


@pytest.mark.slow
def test_a_script_that_raises_shows_only_its_own_frames(tmp_path):
    (script := tmp_path / "script.py").write_text("1 / 0")
    result = python("-m", "refcheck", "sanitize", script)
    assert result.returncode == 1 and "ZeroDivisionError" in result.stderr
    assert result.stderr.count('File "') == 1


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "give a .cu source"),
        (["a.out"], "a.out is neither"),
        (["absent.py"], "no such file"),
        (["absent.cu"], "cannot be read"),
        (["script.py", "--size"], "go after --"),
        (["-m"], "takes a module"),
    ],
)
def test_bad_usage_names_its_cause(capsys, words, cause):
    assert main(["sanitize", *words]) == 2
    assert cause in capsys.readouterr().err
