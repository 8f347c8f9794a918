"""Numba kernels with inline PTX, or with functions in CUDA C++ or PTX."""

import numpy as np
import pytest
from llvmlite import ir
from numba import cuda, types
from numba.extending import intrinsic

from refcheck.errors import UnsupportedError
from refcheck.toolchain import toolkit
from tests.emulator.harness import Out, clean, fault, needs_numba_cuda, ramp, run, source

needs_nvrtc = pytest.mark.skipif(toolkit.nvrtc_version() is None, reason="needs the extra 'cpp'")


def with_assembly(text, constraints="=r,l"):
    """A kernel that gives the assembly the address of its element of `x`."""

    @intrinsic
    def assembly(context, address):
        def emit(context, builder, signature, arguments):
            kind = ir.FunctionType(ir.IntType(32), [ir.IntType(64)])
            return builder.call(ir.InlineAsm(kind, text, constraints, True), arguments)

        return types.int32(types.uint64), emit

    @intrinsic
    def start_of(context, array):
        def emit(context, builder, signature, arguments):
            data = context.make_array(array)(context, builder, arguments[0]).data
            return builder.ptrtoint(data, ir.IntType(64))

        return types.uint64(array), emit

    @cuda.jit
    def kernel(x, out):
        i = cuda.grid(1)
        out[i] = assembly(start_of(x) + np.uint64(4 * i))

    return kernel[1, 4], ramp(4, dtype="i4"), Out(4, "i4")


def test_inline_ptx_runs():
    text = "{ .reg .b32 t; ld.global.u32 t, [$1]; brev.b32 t, t; shr.u32 $0, t, 30; }"
    assert clean(*with_assembly(text)).tolist() == [0, 2, 1, 3]


def test_an_access_in_inline_ptx_is_checked():
    found = fault("out-of-bounds-read", *with_assembly("ld.global.u32 $0, [$1+4];"))
    assert (found.argument, found.index) == ("x", (4,))
    assert "assembly(" in source(found)


@pytest.mark.parametrize(
    ("text", "constraints"),
    [("mov.u32 $0, $2;", "=r,l"), ("mov.u32 $0, 1;", "=r,h"), ("mov.u32 $0, nothing;", "=r,l")],
)
def test_broken_inline_ptx_is_a_compile_finding(text, constraints):
    assert "assembly(" in source(fault("compile", *with_assembly(text, constraints)))


def test_an_instruction_that_the_emulator_lacks_is_named():
    with pytest.raises(UnsupportedError, match=r"tcgen05\.fence.*line"):
        run(*with_assembly("tcgen05.fence::before_thread_sync; mov.u32 $0, 0;"))


SUM = """extern "C" __device__ int sum_of(float* result, const float* x, int n) {
  float total = 0;
  for (int i = 0; i < n; i++) total += x[i];
  *result = total;
  return 0;
}"""


def linking(path):
    import cffi

    ffi = cffi.FFI()
    sum_of = cuda.declare_device("sum_of", "float32(CPointer(float32), int32)", link=path)

    @cuda.jit
    def kernel(x, n, out):
        out[0] = sum_of(ffi.from_buffer(x), n)

    return kernel[1, 1]


@needs_numba_cuda
@needs_nvrtc
def test_linked_cuda_cpp_runs_and_is_checked_at_its_own_line(tmp_path):
    pytest.importorskip("cffi")
    (path := tmp_path / "sum.cu").write_text(SUM)
    kernel = linking(str(path))
    assert clean(kernel, ramp(5), 5, Out(1))[0] == 10
    found = fault("out-of-bounds-read", kernel, ramp(5), 6, Out(1))
    assert (found.file, found.line, found.argument) == (str(path), 3, "x")


def calling(name, link):
    foreign = cuda.declare_device(name, "int32(int32)")

    @cuda.jit(link=link)
    def kernel(out):
        out[0] = foreign(20)

    return kernel[1, 1], Out(1, "i4")


TWICE = """.version 8.0
.target sm_90
.address_size 64
.visible .func (.param .b32 status) twice(.param .b64 result, .param .b32 x) {
  .reg .b32 a; .reg .b64 p;
  ld.param.b64 p, [result]; ld.param.b32 a, [x]; add.s32 a, a, a; st.b32 [p], a;
  st.param.b32 [status], 0; ret;
}"""


def test_linked_ptx_needs_no_compiler(tmp_path):
    (path := tmp_path / "twice.ptx").write_text(TWICE)
    assert clean(*calling("twice", [str(path)]))[0] == 40
    assert "nothing linked defines" in fault("compile", *calling("thrice", [str(path)])).message


def test_linked_machine_code_is_unsupported(tmp_path):
    (path := tmp_path / "twice.cubin").write_bytes(b"\x7fELF")
    with pytest.raises(UnsupportedError, match=r"twice.*machine code"):
        run(*calling("twice", [str(path)]))
