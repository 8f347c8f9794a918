"""Every CUDA kernel in the project compiles and assembles, which needs no GPU."""

from pathlib import Path

import pytest
from numba import types

from refcheck.arrays.spans import SPANS
from refcheck.arrays.transfer import COPY
from refcheck.gpu import programs
from refcheck.gpu.numba_target import compile_ptx, has_numba_cuda
from refcheck.strategies.kernels import operands
from refcheck.strategies.kernels.gpu import MERGE, direct_program, general_program
from refcheck_kernels.reduction import reduction_kernel

pytestmark = pytest.mark.skipif(not has_numba_cuda(), reason="needs the extra 'cuda'")
HOPPER, TURING = (9, 0), (7, 5)
ELF = b"\x7fELF"


@pytest.mark.parametrize(
    "program",
    [
        COPY,
        SPANS,
        MERGE,
        general_program(False),
        general_program(True),
        direct_program(operands.FLOAT16, operands.FLOAT32),
        direct_program(operands.FLOAT64, operands.FLOAT64),
    ],
    ids=lambda program: f"{program.factory}{program.variant}",
)
def test_own_kernels(program):
    ptx = program.ptx(TURING)
    assert ".local" not in ptx
    assert programs.assemble(ptx, HOPPER).startswith(ELF)


@pytest.mark.parametrize(
    ("dtype", "element"),
    [("float32", types.float32), ("float16", types.float16), ("bfloat16", types.uint16)],
)
def test_reduction(dtype, element):
    array = types.Array(element, 1, "C")
    signature = (array, array, *[types.int64] * 3, types.boolean, types.boolean)
    assert "bar.sync" in compile_ptx(reduction_kernel(dtype).py_func, signature, HOPPER)


def test_machine_code_is_kept_on_disk_and_rebuilt_if_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    built = programs.machine_code(COPY, HOPPER)
    with monkeypatch.context() as patch:
        patch.setattr(programs, "assemble", pytest.fail)
        assert programs.machine_code(COPY, HOPPER) == built
    (stored,) = filter(Path.is_file, tmp_path.rglob("*"))
    stored.write_bytes(stored.read_bytes()[:-100])
    assert programs.machine_code(COPY, HOPPER)[1].startswith(ELF)
    assert len(stored.read_bytes()) > len(built[1])


def test_another_toolkit_builds_its_own_machine_code(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    programs.machine_code(COPY, HOPPER)
    monkeypatch.setattr("cuda.bindings.nvjitlink.version", lambda: (99, 0))
    monkeypatch.setattr(programs, "_toolchain", programs._toolchain.__wrapped__)
    monkeypatch.setattr(programs, "assemble", lambda *_: b"newer")
    assert programs.machine_code(COPY, HOPPER)[1] == b"newer"
