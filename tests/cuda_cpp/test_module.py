"""`cuda_module`: sources, names, options, and the ways in which a kernel is run."""

import json
import pickle
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import refcheck
from refcheck import UnsupportedError, UsageError, cuda_module, inout, out
from refcheck.toolchain import compiler, toolkit
from tests.support import finding, kinds, normal, on, run_script

X = normal(100)
SCALE = """// Größe
__global__ void scale(const float* x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = 2 * x[i];
}
"""
STRAY = SCALE.replace("i < n", "i <= n")


def check(module, name="scale", launch=(2, 64), **options):
    inputs = X, out(100, "f4"), 100
    return refcheck.check(module[name][launch], lambda x, n: 2 * x, inputs, **options)


def broken(report):
    assert kinds(report) == {"compile"}, report
    return report.findings[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_as_people_save_it_and_findings_name_it(tmp_path, encoding, newline):
    path = tmp_path / "my kernel é.cu"
    path.write_text(STRAY, encoding, newline=newline)
    stray = finding(check(cuda_module(path), device="cpu"), "out-of-bounds-write")
    assert (stray.file, stray.line, stray.argument, stray.index) == (str(path), 4, "y", (100,))
    assert stray.accesses[0].thread == (36, 0, 0) and stray.accesses[0].block == (1, 0, 0)


def test_source_text_has_no_file_but_its_line_is_shown():
    report = check(cuda_module(STRAY), device="cpu")
    assert finding(report, "out-of-bounds-write").file is None
    assert "4 | if (i <= n) y[i] = 2 * x[i];" in str(report)
    assert "if (i &lt;= n)" in refcheck.html_page(report)
    assert "_source" not in json.loads(report.to_json())["findings"][0]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("kernels/scale.cu", (), r"Path\('kernels/scale.cu'\)"),
        (Path("missing.cu"), (), "missing.cu cannot be read"),
        (Path("scale.cubin"), (), "machine code"),
        (SCALE.encode(), (), "source is bytes"),
        (SCALE + "\0", (), "zero byte"),
        (SCALE, "-DN=1", "list of words"),
        (" " * (2**25 + 1), (), "the most"),
    ],
    ids=range(7),
)
def test_what_is_no_source_is_refused_at_once(source, options, message):
    with pytest.raises(UsageError, match=message):
        cuda_module(source, options=options)


def test_an_unknown_option_is_a_mistake_of_the_call():
    with pytest.raises(UsageError, match="--fastest"):
        check(cuda_module(SCALE, options=["--fastest"]))


def test_options_and_headers_count_and_a_changed_header_is_compiled_again(tmp_path, device):
    (tmp_path / "include").mkdir()
    header = tmp_path / "include" / "factor.cuh"
    source = '#include "factor.cuh"\n' + SCALE.replace("2 * x[i]", "times(x[i])")
    options = ["-O3", "-DFACTOR=2", "-I", str(tmp_path / "include"), "--use_fast_math"]
    header.write_text("__device__ float times(float x) { return FACTOR * x; }")
    assert check(cuda_module(source, options=options), device=device)
    header.write_text("__device__ float times(float x) { return FACTOR + x; }")
    assert kinds(check(cuda_module(source, options=options), device=device)) == {"mismatch"}


def test_a_fault_in_the_users_header_has_that_headers_line(tmp_path):
    (tmp_path / "put.cuh").write_text("\n__device__ void put(float* y, float v) { y[1] = v; }")
    (tmp_path / "k.cu").write_text(
        '#include "put.cuh"\n' + SCALE.replace("y[i] = 2 * x[i]", "put(y + i, x[i])")
    )
    stray = finding(check(cuda_module(tmp_path / "k.cu"), device="cpu"), "out-of-bounds-write")
    assert (stray.file, stray.line) == (str(tmp_path / "put.cuh"), 2)


def test_the_usual_c_headers_need_no_host_compiler(monkeypatch):
    monkeypatch.setattr(toolkit, "nvcc", lambda: None)
    headers = "".join(
        f"#include <{name}>\n"
        for name in ("cstdint", "stdio.h", "cmath", "float.h", "cuda_runtime.h")
    )
    body = "fmaxf(-INFINITY, fminf(FLT_MAX, std::fabs(-2.f) * x[uint32_t(i)]))"
    assert check(cuda_module(headers + SCALE.replace("2 * x[i]", body)), device="cpu")


WHOLE_PROGRAM = (
    "#include <vector>\n" + STRAY + "int main() { std::vector<int> v; scale<<<1, 1>>>(0, 0, 0); }"
)


@pytest.mark.slow
def test_a_kernel_is_found_among_host_code():
    if not toolkit.nvcc():
        pytest.skip("needs nvcc and g++")
    stray = finding(check(cuda_module(WHOLE_PROGRAM), device="cpu"), "out-of-bounds-write")
    assert (stray.file, stray.line, stray.argument) == (None, 5, "y")
    assert check(cuda_module(WHOLE_PROGRAM.replace("<= n", "< n")))


def test_host_code_without_a_host_compiler_is_no_fault_of_the_kernel(monkeypatch):
    monkeypatch.setattr(toolkit, "nvcc", lambda: None)
    with pytest.raises(UnsupportedError, match=r"host code.*g\+\+"):
        check(cuda_module(WHOLE_PROGRAM + "// again"))


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("2 * x[i]", "2 * z[i]", 4, '"z" is undefined'),
        ("// Größe", '#include "nowhere.cuh"', 1, "nowhere.cuh"),
        ("if (i < n)", 'asm("frob.f32 %r1;"); if (i < n)', 4, "assembler refused"),
    ],
)
def test_broken_source_is_a_finding_with_the_compilers_line(old, new, line, message, device):
    module = cuda_module(SCALE.replace(old, new))
    found = broken(check(module, device=device))
    assert (found.line, found.file) == (line, None) and message in found.message


NAMES = "\n".join([
    "namespace a::b {" + SCALE + "}",
    SCALE.replace("scale", "twice"),
    SCALE.replace("scale", "twice").replace("float", "double"),
    "template <class T, int N>"
    + SCALE.replace("scale", "times").replace("float", "T").replace("2 *", "N *"),
    'extern "C"' + SCALE.replace("scale", "plain"),
    "namespace { __device__ float f() { return 1; }" + SCALE.replace("scale", "hidden") + "}",
])  # fmt: skip


@pytest.mark.parametrize(
    "name", ["a::b::scale", "scale", "times<float, 2>", "plain", "_Z5twicePKfPfi", "hidden"]
)
def test_a_kernel_goes_by_its_name_as_written(name, device):
    assert check(cuda_module(NAMES), name, device=device)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("twice", r"names 2 kernels.*_Z5twicePKfPfi for twice\(const float\*, float\*, int\)"),
        ("nothing", r"no kernel 'nothing'.*plain.*a::b::scale.*times<...>"),
        ("times", r"no kernel 'times'.*times<...>"),
        ("f", "no kernel 'f'"),
    ],
)
def test_an_unknown_or_ambiguous_name_lists_the_names(name, message):
    with pytest.raises(UsageError, match=message):
        check(cuda_module(NAMES), name)


def test_a_kernel_needs_a_name_and_a_launch_shape():
    module, inputs = cuda_module(SCALE), (X, out(100, "f4"), 100)
    for kernel, message in ((module, "whole module"), (module["scale"], "no launch shape")):
        with pytest.raises(UsageError, match=message):
            refcheck.check(kernel, lambda x, n: x, inputs)
    for launch, message in (
        ((2, 64, 512), "512 is no stream"),
        ((1.5, 64), "whole numbers"),
        (2, "give scale"),
    ):
        with pytest.raises(UsageError, match=message):
            module["scale"][launch]


@pytest.mark.parametrize("launch", [(0, 64), (1, 2048), ((1, 70_000), 64), (2, 64, 0, 300_000)])
def test_a_launch_that_a_gpu_refuses_is_a_finding(launch, device):
    assert kinds(check(cuda_module(SCALE), launch=launch, device=device)) == {"launch"}


def test_launch_bounds_and_registers_limit_a_block(device):
    bounded = cuda_module(SCALE.replace("void", "void __launch_bounds__(32)"))
    assert kinds(check(bounded, device=device)) == {"launch"}
    assert check(bounded, launch=(4, 32), device=device)
    hungry = cuda_module(
        """__global__ void k(volatile float* x) {
          float kept[100];
          for (int i = 0; i < 100; i++) kept[i] = x[100 * threadIdx.x + i];
          for (int i = 0; i < 100; i++) x[100 * threadIdx.x + i] = kept[99 - i];
        }""".replace("for (", '_Pragma("unroll") for (')
    )
    for threads, expected in ((1024, {"launch"}), (256, set())):
        inputs = (inout(normal(threads, 100)),)
        report = refcheck.check(
            hungry["k"][1, threads], lambda x: x[:, ::-1], inputs, device=device
        )
        assert kinds(report) == expected


def test_dynamic_shared_memory_beyond_48_kib_needs_no_opt_in(device):
    source = SCALE.replace(
        "if (i < n) y[i] = 2 * x[i];",
        (
            "extern __shared__ volatile float s[]; if (i < n) { s[40000 + i] = x[i]; "
            "y[i] = 2 * s[40000 + i]; }"
        ),
    )
    assert check(cuda_module(source), launch=(2, 64, 0, 170_000), device=device)


def test_a_ptx_file_runs_and_its_findings_have_its_own_lines(tmp_path, device):
    source = cuda_module(SCALE).source
    ptx = compiler.build(source, None, "80", []).ptx
    (tmp_path / "scale.ptx").write_text(ptx)
    module = cuda_module(tmp_path / "scale.ptx")
    assert check(module, device=device)
    inputs = X, out(100, "f4"), 101
    report = refcheck.check(module["scale"][2, 64], lambda x, n: 2 * x, inputs, device="cpu")
    stray = finding(report, "out-of-bounds-write")
    assert stray.argument == "param_1" and "st.global" in ptx.split("\n")[stray.line - 1]


COUNTER = """
__device__ int count = 5;
template <int N> __global__ void add() { atomicAdd(&count, N); }
__global__ void get(int* y) { *y = count; }
"""


def test_host_code_launches_several_kernels_whose_variables_start_afresh_in_each_run(device):
    module = cuda_module(COUNTER)

    def solve(y):
        module["add<1>"][1, 32]()
        module["add<2>"][1, 32]()
        module["get"][1, 1](y)

    for _ in range(2):
        report = refcheck.validate(solve, np.int32([101]), (out(1, "i4"),), device=device, runs=3)
        assert report.device == device and not any("device=" in text for text in report.warnings)


def test_a_fault_of_a_launch_in_host_code_is_found():
    kernel = cuda_module(STRAY)["scale"]
    report = refcheck.check(
        lambda a, b: kernel[2, 64](a, b, 100), lambda x: 2 * x, (X, out(100, "f4")), device="cpu"
    )
    assert finding(report, "out-of-bounds-write").argument == "b"


def test_host_code_may_be_the_first_to_make_a_module():
    printed = run_script(
        """
        import numpy as np, refcheck
        def solve(x):
            source = "__global__ void k(float* x) { x[threadIdx.x] *= 2; }"
            refcheck.cuda_module(source)["k"][1, 9](x)
        print(refcheck.check(solve, lambda x: 2 * x, (refcheck.inout(np.ones(8, "f4")),)))
    """,
        CUDA_VISIBLE_DEVICES="",
    )
    assert "writes x[8]" in printed


def test_simulate_runs_a_launch_and_raises_its_finding():
    y = np.zeros(100, "f4")
    with refcheck.simulate():
        cuda_module(SCALE)["scale"][2, 64](X, y, 100)
        with pytest.raises(refcheck.ValidationError, match=r"y\[100\]"):
            cuda_module(STRAY)["scale"][2, 64](X, y, 100)
    assert (y == 2 * X).all()


@pytest.mark.slow
def test_isolation_and_a_timeout_reach_a_kernel(device):
    assert check(pickle.loads(pickle.dumps(cuda_module(SCALE))), timeout=5, device=device)
    assert "out-of-bounds-write" in kinds(check(cuda_module(STRAY), isolate=True, device=device))


def test_a_sweep_shrinks_to_the_size_that_fails():
    def build(rng, n):
        kernel = cuda_module(SCALE)["scale"][max(n // 64, 1), 64]
        return kernel, lambda x, n: 2 * x, (rng.standard_normal(n, "f4"), out(n, "f4"), n)

    with pytest.raises(refcheck.ValidationError, match="n=65"):
        refcheck.sweep(build, {"n": range(1, 300)})


@pytest.mark.gpu
def test_both_devices_and_a_benchmark_and_device_arrays():
    assert check(cuda_module(SCALE), device="both").device == "both"
    assert finding(check(cuda_module(STRAY), device="both"), "out-of-bounds-write").line == 4
    x = normal(2**20)
    problem = refcheck.prepare(lambda x, n: 2 * x, (on("cuda", x), out(2**20, "f4"), 2**20))
    assert "scale" in str(problem.benchmark(cuda_module(SCALE)["scale"][2**12, 256]))


@pytest.mark.gpu
def test_tensors_on_a_side_stream():
    torch = pytest.importorskip("torch")
    kernel = cuda_module(SCALE)["scale"][2, 64, torch.cuda.Stream()]
    inputs = torch.randn(100, device="cuda"), out(100, "f4"), 100
    for device in ("cuda", "cpu"):
        assert refcheck.validate(kernel, lambda x, n: 2 * x, inputs, device=device).device == device


@pytest.fixture
def cupy(monkeypatch):
    """CuPy if it is installed, and else as much of it as refcheck looks at."""
    try:
        import cupy
    except ImportError:
        cupy = types.SimpleNamespace(
            __file__="cupy/__init__.py", RawModule=type("RawModule", (), {})
        )
        cupy.RawKernel = type(
            "RawKernel",
            (),
            {
                "options": (),
                "__init__": lambda self, code, name: vars(self).update(code=code, name=name),
            },
        )
        monkeypatch.setitem(sys.modules, "cupy", cupy)
    return cupy


def test_a_raw_kernel_of_cupy_runs_on_the_emulator(cupy):
    source = 'extern "C" __global__ void k(float* x, float a) { x[threadIdx.x] *= a; }'
    raw, x = cupy.RawKernel(source, "k"), normal(32)
    assert refcheck.validate(cuda_module(raw)["k"][1, 32], lambda x, a: a * x, (inout(x), 2.0))

    def run(threads, factor):
        return refcheck.check(
            lambda x: raw((1,), (threads,), (x, factor)), lambda x: 2 * x, (inout(x),), device="cpu"
        )

    assert run(32, np.float32(2))
    assert "out-of-bounds-write" in kinds(run(33, np.float32(2)))
    # CuPy passes a Python float as a double, of which the kernel reads half.
    assert kinds(run(32, 2.0)) == {"mismatch"}
