"""The drivers' timing flags, with a pretended clock and kernels that compute on the host."""

import itertools

import numpy as np
import pytest

import refcheck
from refcheck.cli import main
from refcheck_kernels import driving
from refcheck_kernels.contraction.problem import reference
from refcheck_kernels.hgemm import cublas
from tests.timing.pretending import PretendedGpu

COMMANDS = {
    "hgemm": "hgemm 9 8 7 --repeat 3",
    "reduction": "reducecalculation -X 5x6x7 -t 1 -i 3",
    "unverified": "reducecalculation -X 5x6x7 -t 1 -i 3 -V 0",
    "contraction": "contraction -p 4,5,1,6 --num-benchmarks 3",
    "unchecked": "contraction -p 4,5,1,6 --num-benchmarks 3 --num-elements-to-validate 0",
}


def answer(*arguments):
    """The output among a driver's arguments, and its right values."""
    given = [x.copy_to_host() if hasattr(x, "copy_to_host") else x for x in arguments]
    if len(given) == 3:
        return arguments[2], refcheck.references.gemm(*given[:2])
    if len(given) == 5:
        return arguments[1], given[0].sum(given[2], np.float64)
    return arguments[4], reference(*given[:4], *given[5:])


def write(output, values):
    host = output.copy_to_host()
    host[...] = values
    output.copy_to_device(host)


def right(*arguments):
    write(*answer(*arguments))


def wrong(*arguments):
    output, values = answer(*arguments)
    write(output, values + 1)


def cached(*arguments):
    output, values = answer(*arguments)
    write(output, cached.answers.setdefault(output.shape, values))


def raises(*arguments):
    raise RuntimeError("no such tile")


@pytest.fixture
def drive(monkeypatch, capsys):
    def drive(command, kernel):
        cached.answers = {}
        code = main([*command.split(), "--device", "cpu", "--kernel", f"{__name__}:{kernel}"])
        return code, capsys.readouterr().out

    PretendedGpu(monkeypatch)
    monkeypatch.setattr(driving, "on_gpu", lambda options: True)
    monkeypatch.setattr(cublas, "LIBRARIES", [])
    return drive


@pytest.mark.parametrize("name", COMMANDS)
def test_a_right_kernel_gets_the_device_s_time(drive, name):
    code, out = drive(COMMANDS[name], "right")
    assert code == 0 and any(f"0.02{'0' * zeros} ms" in out for zeros in (0, 2, 4)), out
    assert "cached answer" not in out


@pytest.mark.parametrize(("name", "kernel"), list(itertools.product(COMMANDS, ["wrong", "cached"])))
def test_no_other_gets_a_time(drive, name, kernel):
    code, out = drive(COMMANDS[name], kernel)
    assert (code, "FAILED" in out, " ms" in out) == (1, True, False), out
    assert ("a cached answer" in out) == (kernel == "cached")


@pytest.mark.parametrize(("kernel", "code"), [("wrong", 0), ("raises", 1)])
def test_with_neither_check_nor_time_a_reduction_only_has_to_run(drive, kernel, code):
    assert drive("reducecalculation -X 5x6x7 -V 0", kernel)[0] == code
