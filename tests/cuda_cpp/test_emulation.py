"""What only the emulator shows: erased faults, hangs, luck, and the device's C library."""

import numpy as np
import pytest

import refcheck
from refcheck import UnsupportedError, cuda_module, inout, out
from refcheck.emulator import Session
from refcheck.emulator.engine import launch
from tests.support import finding, kinds, normal, run_script

HEAD = "__global__ void k(const int* x, int* y) {\n  int t = threadIdx.x, b = blockIdx.x;\n"
X = np.arange(64, dtype="i4")


def check(body, expected=None, shape=(1, 64), before="", start=None):
    """The body starts at line 3. Unless told otherwise, it should copy x to y."""
    kernel = cuda_module(before + HEAD + body + "\n}")["k"][shape]
    expected = X if expected is None else np.resize(np.int32(expected), 64)
    y = out(64, "i4") if start is None else inout(np.full(64, start, "i4"))
    return refcheck.check(kernel, expected, (X, y), device="cpu")


@pytest.mark.parametrize(
    "body",
    [
        "int v; if (t % 32 == 0) v = x[t]; y[t] = __shfl_sync(-1, v, 0) + t % 32;",
        "int v; if (t < 9) v = x[t]; v *= 2; y[t] = t < 9 ? v / 2 : t;",
        "struct { char c; int v, unused; } a[2], c; a[t % 2].v = x[t]; c = a[t % 2]; y[t] = c.v;",
        "__shared__ int s; if (t == 0) s = x[0]; y[t] = t ? x[t] : s;",
        (
            "__shared__ int s[2]; if (t % 32 == 0) s[t / 32] = x[t]; __syncwarp(); "
            "y[t] = (t < 32 ? s[0] : s[1]) + t % 32;"
        ),
        "__shared__ short s[64]; s[t] = x[t]; y[t] = s[t];",
        (
            "unsigned half = t % 32 < 16 ? 0xffff : 0xffff0000; __shared__ int s[64]; "
            "s[t ^ 15] = x[t ^ 15]; __syncwarp(half); y[t] = s[t];"
        ),
        "y[t] = t % 2 ? __shfl_xor_sync(-1, x[t ^ 1], 1) : __shfl_xor_sync(-1, 0 + x[t ^ 1], 1);",
        "int v = 0; while (__syncthreads_or(v < x[t])) v += v < x[t]; y[t] = v;",
        (
            "switch (x[t] % 7) { case 0: y[t] = t; break; case 1: y[t] = x[t]; return; "
            "case 2: goto end; default: y[t] = t; } return; end: y[t] = t;"
        ),
        "long long start = clock64(); while (clock64() - start < 1000000) {} y[t] = x[t];",
        (
            "__shared__ volatile int turn; if (t == 0) turn = 63; __syncthreads(); "
            "while (turn != t) {} y[t] = t; turn = t - 1;"
        ),
        "int* p = (int*)malloc(8); p[1] = x[t]; y[t] = p[1]; free(p);",
    ],
)
def test_right_idioms_raise_no_alarm(body):
    report = check(body)
    assert report.passed and not report.warnings, report


@pytest.mark.parametrize(
    ("body", "kind", "argument"),
    [
        # The optimiser erases each of these, and the result is right.
        (
            "int a[4]; for (int i = 0; i <= 4; i++) a[i] = x[t]; y[t] = a[0];",
            "out-of-bounds-write",
            "a",
        ),
        ("int a[2]; a[0] = x[t]; y[t] = max(a[0], min(a[0], a[1]));", "uninitialized-read", "a"),
        ("int v; if (b) v = 0; y[t] = x[t] + v;", "uninitialized-read", None),
        ("int v = x[t + 1]; y[t] = t < 99999 ? t : v;", "out-of-bounds-read", "x"),
        # An overrun that lands in the next array.
        (
            "__shared__ volatile int a[32], c[64]; c[t] = 0; a[t] = t; y[t] = x[t];",
            "out-of-bounds-write",
            "a",
        ),
        ("__shared__ int s; if (t == 63) s = 0; y[t] = t ? x[t] : s;", "race", "s"),
        ("y[t] = x[t]; __syncthreads(); if (t == 0 && __ldg(y + 1) == 77) y[0] = 1;", "race", "y"),
        ("y[t] = ((int*)nullptr)[x[t]] * (b > 0) + t;", "out-of-bounds-read", None),
        (
            "int* p = (int*)malloc(8); free(p); p[0] = 1; y[t] = t;",
            "out-of-bounds-write",
            "memory from malloc",
        ),
        ("int* p = (int*)malloc(8); free(p); free(p); y[t] = t;", "crash", None),
        ("if (x[t] == 9) __trap(); y[t] = t;", "crash", None),
        ("if (t < 32) __syncthreads(); else __syncthreads(); y[t] = t;", "barrier", None),
        ("if (t < 32) __syncthreads(); y[t] = t;", "barrier", None),
        ('asm volatile("bar.sync 1, %0;" :: "r"(x[40])); y[t] = t;', "crash", None),
        ("int n = 0; while (((volatile int*)x)[1]) n++; y[t] = n;", "barrier", None),
        ("for (unsigned char i = 0; i < 300 + x[0]; i++) y[t] = t;", "barrier", None),
    ],
)
def test_a_fault_is_found_at_its_line(body, kind, argument):
    report = check(body)
    assert any((f.kind, f.argument, f.line) == (kind, argument, 3) for f in report.findings), report


@pytest.mark.parametrize(
    ("body", "warning"),
    [
        ("y[t] = t; if (t > 40) return; __syncthreads();", "early return"),
        ("int v; y[t] = x[t] + v * 0;", 'line 3: variable "v" is used before'),
        ("__shared__ int s; s = x[0]; __syncthreads(); y[t] = t + s;", "same value"),
        (
            "y[t] = t; if (t > 40) return; y[t] += __shfl_down_sync(-1, 0, 1) * (t < 40);",
            "takes no part",
        ),
    ],
)
def test_what_works_on_a_gpu_but_deserves_a_look_is_a_warning(body, warning):
    report = check(body)
    assert report.passed and warning in report.warnings[0], report


def test_an_absent_lane_cannot_hide_in_a_minimum():
    body = "y[t] = t; if (t > 40) return; y[t] = min(t, __shfl_down_sync(-1, t, 1));"
    assert kinds(check(body)) == {"nondeterministic"}


def test_a_deadlock_names_who_waits_where():
    message = finding(
        check("if (t % 32 < 8) __syncwarp();\n__syncthreads(); y[t] = t;"), "barrier"
    ).message
    assert "15 others wait at the __syncwarp() at line 3 for lanes 8 to 31" in message
    assert "47 others wait at the __syncthreads() at line 4" in message


def test_waiting_for_a_block_that_cannot_start_is_a_hang():
    body = "atomicAdd(y, 1); while (*(volatile int*)y < gridDim.x) {}"
    assert check(body, [500] + [0] * 63, (500, 1), start=0)
    assert "The GPU is full" in finding(check(body, 0, (5000, 1), start=0), "barrier").message


def test_a_long_loop_is_no_hang():
    assert check(
        "unsigned v = x[t]; for (int i = 0; i < 300000; i++) v = v * (x[1] & 1) + x[0]; y[t] = v;"
    )


@pytest.mark.parametrize(
    ("body", "shape", "expected"),
    [
        ("y[atomicAdd(&next, 1)] = t;", (1, 64), X),
        ("if (t == 0) y[atomicAdd(&next, 1)] = b;", (64, 32), X),
        ("atomicExch(y + t, b);", (3, 64), 2),
        ("atomicExch(y + t, atomicAdd(y + t, 0) + 1);", (3, 64), 3),
    ],
)
def test_a_result_that_holds_in_one_order_only_fails(body, shape, expected):
    report = check(body, expected, shape, "__device__ int next;", start=0)
    assert kinds(report) == {"nondeterministic"} and "another order" in report.findings[0].message


def test_printf_prints_once_and_assert_fails_with_its_text(capsys):
    assert check(
        r'y[t] = t; if (t == 3) printf("%d %5.2f %s %llx %c%%\n", -t, 0.5f, "é", 1ull << 40, 65);'
    )
    assert capsys.readouterr().out == "-3  0.50 é 10000000000 A%\n"
    crash = finding(check("assert(x[t] < 50); y[t] = t;"), "crash")
    assert "`x[t] < 50`" in crash.message and crash.line == 3 and crash.accesses[0].thread[0] == 50


def test_an_instruction_that_the_emulator_lacks_is_named_even_if_it_never_runs():
    body = 'if (x[0]) asm volatile("discard.global.L2 [%0], 128;" :: "l"(y)); y[t] = t;'
    with pytest.raises(UnsupportedError, match=r"discard.global.L2, at line 3"):
        check(body)


def test_a_shared_array_of_a_namespace_has_its_plain_name():
    before = "namespace m10 { extern __shared__ char tile[]; }"
    report = check("y[t] = m10::tile[t];", shape=(1, 64, 0, 64), before=before)
    assert finding(report, "uninitialized-read").argument == "tile"


def test_one_missing_proxy_fence_is_one_finding():
    body = """__shared__ alignas(16) int s[64];
      if (t < 32) s[t] = x[t];
      __syncthreads();
      if (t >= 32) s[t] = x[t];
      __syncthreads();
      if (!t) asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 256;"
        "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
        :: "l"(y), "r"((int)__cvta_generic_to_shared(s)) : "memory");"""
    (found,) = check(body).findings
    assert "proxy fence" in found.message


def test_shared_arrays_lie_as_on_a_gpu(device):
    source = """__global__ void k(int* y) {
      __shared__ volatile char a[3]; __shared__ volatile float b[5]; __shared__ volatile short c;
      __shared__ __align__(16) volatile float d[4]; extern __shared__ volatile float e[];
      d[0] = c = b[0] = a[0] = e[0] = 0;
      const volatile void* all[] = {a, b, &c, d, e};
      for (int i = 0; i < 5; i++) y[i] = __cvta_generic_to_shared((void*)all[i]) % (1 << 18);
    }"""
    expected = np.int32([0, 4, 24, 32, 48]) + 1024
    assert refcheck.validate(
        cuda_module(source)["k"][1, 1, 0, 4], expected, (out(5, "i4"),), device=device
    )


def test_the_gaps_of_a_strided_array_are_out_of_bounds():
    kernel = cuda_module(HEAD + "y[t] = x[t]; }")["k"][1, 32]
    report = refcheck.check(kernel, lambda x: x, (X[::2], out(32, "i4")), device="cpu")
    assert finding(report, "out-of-bounds-read").argument == "x"


SLOW_BLOCKS = """__global__ void k(const float* x, float* y, int stray, int from) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  float v = x[i];
  #pragma unroll 1
  for (int j = 0; j < 500; j++) v = __fmul_rn(v, x[j % 2] > 99 ? 2 : 1);
  y[i] = v;
  if (i == from) y[stray] += 0 * v;
}"""


@pytest.mark.parametrize(
    ("stray", "expected"), [(0, {"race"}), (17_000, {"race"}), (31_999, set())]
)
def test_blocks_on_several_cores_give_what_one_core_does(stray, expected, monkeypatch):
    workers = []
    monkeypatch.setattr(launch, "_SERIAL_SECONDS", 0)
    monkeypatch.setattr(launch, "available_cores", lambda: 4)
    monkeypatch.setattr(
        launch, "Worker", lambda *a, made=launch.Worker: workers.append(1) or made(*a)
    )
    inputs = normal(32_000), out(32_000, "f4"), stray, 31_999
    report = refcheck.check(
        cuda_module(SLOW_BLOCKS)["k"][250, 128], lambda x, *_: x, inputs, device="cpu"
    )
    assert kinds(report) == expected and len(workers) > 4


def test_a_race_outlives_many_collections_of_the_shadow_heap():
    source = """__global__ void k(float* x, int rounds) {
      __shared__ float s[32];
      if (threadIdx.x == 0) x[blockIdx.x] = x[blockIdx.x + 1];
      for (int i = 0; i < rounds; i++) {
        s[threadIdx.x ^ i % 32] = i; __syncwarp();
        x[9 + blockIdx.x * 32 + threadIdx.x] = s[0]; __syncwarp();
      }
    }"""
    session = Session()
    cuda_module(source)["k"][2, 32].emulate([np.zeros(99, "f4"), 200_000], session)
    assert [(f.kind, f.line, f.index) for f in session.findings] == [("race", 3, (1,))]


@pytest.mark.slow
def test_shadow_memory_is_at_most_four_times_the_data_and_flat_in_the_accesses():
    growth = run_script("""
        import resource, numpy as np, refcheck
        from refcheck.emulator import Session
        kernel = refcheck.cuda_module('''__global__ void k(float* x, int times) {
          for (int i = 0; i < times; i++) {
            x[blockIdx.x * 256 + (threadIdx.x ^ i % 2)] += 1; __syncthreads();
          }
        }''')["k"]
        def peak(x, times):
            kernel[x.size // 256, 256].emulate([x, times], Session())
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        x = np.ones(2**23, "f4")
        start = peak(x[:256], 1)
        print((peak(x, 1) - start) / x.nbytes, (peak(x, 12) - start) / x.nbytes)
    """)
    once, often = map(float, growth.split())
    assert once < 4 and often < 4


SCALAR = """__shared__ {type} first; int v = x[t];
{before} if (t == 0) first = v; {barrier}; y[t] = v + int(first);"""


@pytest.mark.parametrize("barrier", ["__syncwarp()", "__syncthreads()"])
@pytest.mark.parametrize(
    ("kind", "before"),
    [("Wrapped", ""), ("int", "for (int i = 0; i < x[63] * 2000; i++) v += x[i % 64] < 0;")],
)
def test_a_race_on_a_shared_scalar_is_not_put_down_to_the_optimiser(kind, before, barrier):
    wrapped = "struct Wrapped { int v; __device__ void operator=(int n) { v = n; } "
    wrapped += "__device__ operator int() const { return v; } }; "
    report = check(SCALAR.format(type=kind, before=before, barrier=barrier), before=wrapped)
    assert kinds(report) == ({"race"} if barrier == "__syncwarp()" else set()), report


def test_a_race_in_a_block_that_the_debug_build_left_out():
    body = "__shared__ int s; if (b == 30) { if (!t) s = x[0]; __syncwarp(); y[t] = x[t] + s; }"
    assert "race" in kinds(check(body, shape=(40, 64)))


@pytest.mark.parametrize(("limit", "kind"), [(64, set()), (20, {"uninitialized-read"})])
def test_an_unassigned_variable_is_followed_through_a_shuffle(limit, kind):
    body = f"int m; if (t < {limit} + x[0]) m = 0; y[t] = t + __shfl_sync(-1, m, 25);"
    assert kinds(check(body)) - {"mismatch"} == kind


def test_a_barrier_in_a_branch_is_a_finding_where_no_thread_returns():
    body = "y[t] = x[t]; if (t < 32) __syncthreads();"
    assert "skips it" in finding(check(body), "barrier").message
    assert check("y[t] = x[t]; if (t >= 32) return; __syncthreads();").passed


def test_an_empty_struct_is_not_unassigned():
    tags = """struct Tag {};
    __device__ __forceinline__ Tag tag_of(int) { return {}; }
    __device__ int zero(const Tag&) { return 0; }
    """
    report = check("Tag tag = tag_of(t); y[t] = x[t] + zero(tag);", before=tags)
    assert report.passed and not report.warnings, report


def test_an_unassigned_byte_that_is_stored_is_found():
    body = "char c; if (x[t] < 9) c = 0; y[t] = x[t]; ((char*)(y + t))[3] = c;"
    assert "uninitialized-read" in kinds(check(body))


PARTS = """struct Stage { int keys[8], rows[2][4]; union { int few[2], many[8]; }; };
#define FLAT(first) (&(first))
__shared__ Stage stages[2];
struct Packet { int count, data[1]; };
__device__ int key_of(const Stage& stage, int j) {
  return stage.keys[j];
}
"""


def check_parts(value):
    body = f"""  __shared__ int tile[4][8], cube[2][2][8];
  __shared__ Stage s;
  if (t < 32) tile[0][t] = (&cube[0][0][0])[t] = 0;
  if (t < 24) ((int*)&s)[t] = ((int*)stages)[t] = ((int*)&stages[1])[t] = 0;
  extern __shared__ int raw[];
  if (t < 48) raw[t] = 0;
  __syncthreads();
  int i = t % 2, j = t % 8, *p = tile[i];
  Stage &laid = *(Stage*)raw, *many = (Stage*)raw;
  int* flat = laid.keys;
  Packet* packet = (Packet*)raw;
  y[t] = x[t] + {value};"""
    return check(body, before=PARTS, shape=(1, 64, 0, 192))


@pytest.mark.parametrize(
    ("value", "told"),
    [
        ("tile[i][j + 1]", "index 8 into a row of tile, whose length is 8"),
        ("tile[i + 1][j - 1]", "index -1 into a row of tile"),
        ("cube[0][0][0] + tile[tile[i][j]][j + i]", "index 8 into a row of tile"),
        ("s.keys[j + 1]", "index 8 into s.keys, whose length is 8"),
        ("s.rows[i][j]", "into a row of s.rows, whose length is 4"),
        ("stages[i].keys[j + 1]", "index 8 into stages[].keys"),
        ("laid.keys[j + 1]", "index 8 into laid.keys"),
        ("many->keys[j] + many->rows[i][j]", "into a row of many.rows"),
        ("many[i].keys[j + 1] + many[1].keys[j]", "index 8 into many.keys"),
        ("key_of(laid, j + 1)", "index 8 into stage.keys"),
    ],
)
def test_an_overrun_of_a_row_or_a_member_is_found(value, told):
    assert told in finding(check_parts(value), "out-of-bounds-read").message


@pytest.mark.parametrize(
    "value",
    [
        "tile[i][j] + p[j + 8] + s.keys[j] + s.many[j] + stages[i].rows[i][j / 2]",
        "tile[0][j + 8] + cube[i][0][j + 8] + s.rows[0][j]",
        "(&tile[i][0])[j + 8] + (&s.keys[0])[j + 8]",
        "*(tile[i] + j + 8) + *(s.keys + j + 8)",
        "FLAT(tile[i][0])[j + 8]",
        "many->keys[j] + raw[j + 8]",
        "laid.keys[j] + flat[j + 8] + raw[j + 8] + many[1].rows[i][j / 2] + packet->data[j]",
        "((int*)many)[j + 8] + many->keys[j] + (&laid.keys[0])[j + 8] + laid.rows[0][j]",
        "reinterpret_cast<int*>(&tile[i][0])[j + 8] + ((int*)&s)[j + 8] + s.keys[j]",
    ],
)
def test_an_array_may_be_flattened(value):
    report = check_parts(value)
    assert report.passed and not report.warnings, report


HEADER = """struct Row { int keys[8], rest[8]; };
__device__ int in_pointer(const int* x, int j) {
  const Row* row = (Row*)x;
  return row->keys[j];
}
__device__ int in_tile(int t, int j) {
  __shared__ int tile[8][8];
  tile[t / 8][t % 8] = 0;
  __syncthreads();
  return tile[t % 2][j];
}
__device__ int in_member(int t, int j) {
  __shared__ Row row;
  if (t < 16) ((int*)&row)[t] = 0;
  __syncthreads();
  return row.keys[j];
}
"""


@pytest.mark.parametrize("extra", [0, 1])
@pytest.mark.parametrize(
    "value", ["own->keys[j]", "in_pointer(x, j)", "in_tile(t, j)", "in_member(t, j)"]
)
def test_rows_and_members_of_a_header_have_bounds(value, extra, tmp_path):
    (header := tmp_path / "row.h").write_text(HEADER)
    body = f"const Row* own = (Row*)x; int j = t % 8 + {extra};\ny[t] = t + ({value} > 99);"
    report = check(body, before=f'#include "{header}"\n')
    assert kinds(report) == ({"out-of-bounds-read"} if extra else set()), report


HELPERS = """
__device__ int clamped(int t) {
  if (t >= 32) return 32;
  return t;
}
__device__ int counted(int t) {
  int count = __syncthreads_count(1);
  return t + count - 64;
}
__device__ void finish(int t) {
  if (t >= 32) return;
  __syncthreads();
}
#define LEAVE_IF(test) if (test) return
"""


@pytest.mark.parametrize(
    ("ending", "is_skipped"),
    [
        ("if (t < 32) __syncthreads();", True),
        ("if (t < 32 || b != 20) __syncthreads();", True),
        ("if (clamped(t) < 32) __syncthreads();", True),
        ("if (counted(t) < 32) __syncthreads();", True),
        ("LEAVE_IF(t >= 48);\n  if (t < 32) __syncthreads();", True),
        ("LEAVE_IF(t >= 32);\n  __syncthreads();", False),
        ("if (t < 32) __syncthreads(); else return;", False),
        ("for (;; t += 32) { if (t >= 96) return; __syncthreads(); }", False),
        ('if (t >= 32) asm volatile("exit;");\n  __syncthreads();', False),
        ("finish(t);", False),
    ],
)
def test_a_return_excuses_only_the_threads_that_take_it(ending, is_skipped):
    body = f"  if (x[0]) return;\n  if (!b) y[t] = x[t];\n  {ending}"
    report = check(body, shape=(40, 64), before=HELPERS)
    if is_skipped:
        assert "skips it" in finding(report, "barrier").message
    else:
        assert report.passed and "returned" in report.warnings[0], report


def test_a_volatile_value_that_is_compared_and_stored_is_data():
    body = """volatile int* s = y; s[t] = x[t]; __syncwarp();
    for (int d = 2; d; d /= 2) { if (t < d) { int v = s[t + d]; if (v > s[t]) s[t] = v; } %s }"""
    expected = [3, 3, *range(2, 64)]
    assert "race" in kinds(check(body % "", expected))
    assert check(body % "__syncwarp();", expected).passed


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(
            """__shared__ int s[64];
            if (t < 64) { s[t] = x[t]; asm volatile("bar.arrive 1, 128;" ::: "memory"); }
            else { asm volatile("bar.sync 1, 128;" ::: "memory"); y[t - 64] = s[t - 64]; }""",
            id="producers exit once they arrive",
        ),
        pytest.param(
            """__shared__ int4 p[64]; if (t < 64) p[t] = {x[t], 0, 0, 0}; __syncthreads();
            if (t < 64) { int4& q = p[t ^ 1]; p[t].w = x[t]; y[t ^ 1] = q.x + q.y + q.z; }""",
            id="a vector's unused member",
        ),
        pytest.param(
            """struct P { double d; int i; }; __shared__ P s[128];
            s[t].d = 0, s[t].i = x[t % 64]; __syncthreads();
            if (t < 64) s[t] = s[t + 64]; __syncthreads();
            if (t < 64) y[t ^ 1] = s[t ^ 1].i + s[t].d;""",
            id="padding",
        ),
    ],
)
def test_what_only_looks_like_a_fault(body):
    report = check(body, shape=(1, 128))
    assert report.passed, report


def test_the_fences_of_a_block_serve_the_atomic_after_its_barrier():
    body = """__shared__ bool last; parts[b][t] = x[t] * b; %s __syncthreads();
    if (!t) last = atomicAdd(&done, 1) == 1; __syncthreads();
    if (last) { __threadfence(); y[t] = parts[0][t] + parts[1][t]; }"""
    options = {"shape": (2, 64), "before": "__device__ int done, parts[2][64]; "}
    assert check(body % "__threadfence();", **options).passed
    assert "race" in kinds(check(body % "", **options))


@pytest.mark.slow
def test_a_tile_of_two_warps():
    before = "#include <cooperative_groups.h>\nnamespace cg = cooperative_groups;\n"
    body = "y[t] = t + cg::tiled_partition<64>(cg::this_thread_block()).shfl(x[t], 0);"
    report = check(body, before=before)
    assert report.passed, report


@pytest.mark.slow
@pytest.mark.parametrize("release", ["", "lock.release();"])
def test_a_semaphore_that_is_never_released(release):
    before = "#include <cuda/semaphore>\n"
    before += "__device__ cuda::binary_semaphore<cuda::thread_scope_device> lock(1);\n"
    report = check(f"if (t < 2) {{ lock.acquire(); {release} }} y[t] = x[t];", before=before)
    assert report.passed if release else "barrier" in kinds(report)


@pytest.mark.parametrize("index", ["i", "(i + x[0]) % 4"])
@pytest.mark.parametrize("stored", [1, 2])
def test_an_unwritten_local_element_is_a_fault_only_once_it_is_used(index, stored):
    body = f"""int r[4]; r[x[0]] = x[t];
    for (int i = 0; i < 4; i++) r[{index}] *= 2;
    int sum = 0; for (int i = 0; i < {stored}; i++) sum += r[i] / 2; y[t] = sum;"""
    report = check(body)
    lines = {found.line for found in report.findings if found.kind == "uninitialized-read"}
    assert report.passed if stored == 1 else 4 in lines


@pytest.mark.parametrize("start", ["", " = {0, 0}"])
def test_an_unassigned_member(start):
    body = f"int2 m{start}; for (int i = 0; i <= t; i++) m.x = max(m.x, x[i]); y[t] = m.x;"
    assert kinds(check(body)) - {"mismatch"} == (set() if start else {"uninitialized-read"})


@pytest.mark.parametrize("place", ["__shared__ B s[64]; B& v = s[t];", "B v;"])
def test_the_first_write_to_a_bit_field(place):
    sync = "__syncthreads();"
    report = check(f"struct B {{ int a : 12, b : 20; }}; {place} v.a = x[t]; {sync} y[t] = v.a;")
    assert report.passed, report


@pytest.mark.parametrize("mask", ["0xffff", "-1"])
def test_lanes_of_a_mask_that_go_around_its_shuffle(mask):
    body = f"int v = x[t ^ (t % 32 < 16)]; if (t % 32 < 16) v = __shfl_xor_sync({mask}, v, 1);"
    assert kinds(check(body + "y[t] = v;")) == ({"barrier"} if mask == "-1" else set())


@pytest.mark.parametrize("index", ["t // 16", "t % 16", "t // 8 * 3 + t % 8", "t // 4", "63 - t"])
@pytest.mark.parametrize("lanes", [64, 43])
def test_rows_of_a_shared_tile_are_read_whole_or_a_word_each(index, lanes):
    body = f"""__shared__ int s[64];
      if (t != HOLE) s[t] = x[t];
      __syncthreads();
      y[t] = t < {lanes} ? s[{index.replace("//", "/")}] : 0;"""
    read = eval(index, {"t": X})
    expected = np.where(lanes > X, read, 0)
    assert check(body, expected, before="#define HOLE -1\n")
    holed = check(body, expected, before=f"#define HOLE {read[42]}\n")
    assert "uninitialized-read" in kinds(holed)
