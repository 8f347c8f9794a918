import json
import re

import pytest

import refcheck
from refcheck_kernels.contraction import cross_check
from refcheck_kernels.contraction.type_sets import TYPE_SETS
from refcheck_kernels.driving import progress
from tests.operations.contraction_driving import CONVOLUTION, KERNEL, drive

PADDED = "-p 5,5,2,5 " + " ".join(f"--{name}-strides 1,7" for name in "abcd")
FRACTIONS = "--init-a TrigSin --init-b TrigCos"
both_rules = pytest.mark.parametrize("rule", ["original", "auto"])


def test_there_are_24_type_sets():
    assert len(set(TYPE_SETS)) == 24


@both_rules
@pytest.mark.parametrize("types", TYPE_SETS)
def test_every_type_set(device, types, rule):
    """With batches, padded strides and conjugation; then with C equal to D, and a sample."""
    flags = (
        f"--type {types} --rule {rule} --problem-identifier Contraction_l_AilkC_Bjlk_Cijk_Dijk "
        "-p 17,7,2,19 --a-strides 1,23 --b-strides 2,17,331 --d-strides 1,19"
    )
    for more in (FRACTIONS, "--c-equal-d --num-elements-to-validate 40"):
        run = drive(f"{flags} {more}", device)
        assert (run.code, run.words) == (0, ["PASSED"]), run.out
        assert f" {types} " in run.out
        assert "warning" not in run.out


@both_rules
@pytest.mark.parametrize("types", TYPE_SETS)
def test_every_type_set_can_fail(types, rule):
    run = drive(f"--type {types} --rule {rule} -p 9,5,1,3 {KERNEL}ignores_beta --print-max 1")
    assert (run.code, run.words) == (1, ["FAILED"])
    assert "  wrong D[" in run.out


@pytest.mark.gpu
@both_rules
@pytest.mark.parametrize("types", ["S_S_S", "H_H_H", "F8_F8_S", "C_C_C", "I8x4_I32_I32"])
def test_usual_sizes_and_timing(types, rule):
    flags = f"--type {types} --rule {rule} -p 1024,1024,1,1024 --num-warmups 1 --num-benchmarks 3"
    run = drive(f"{flags} --d-strides 1,1031 --num-elements-to-validate 10000", "cuda")
    assert (run.code, run.words) == (0, ["PASSED"]), run.out
    assert re.search(r"[\d.]+ ms, [\d.,]+ GFLOP/s, the median of 3 runs", run.out)


@pytest.mark.parametrize(
    ("flags", "types"),
    [
        ("", "S_S_S"),
        ("--type half", "H_H_H"),
        ("--type complex128", "Z_Z_Z"),
        ("--type BFloat16", "B_B_S"),
        ("--type Int8x4", "I8x4_I32_I32"),
        ("--type Half --alpha-type Float", "H_H_S"),
        ("--a-type float16 --b-type float16", "H_S_S"),
        ("--a-type Float8 --b-type BFloat8 --d-type Half --alpha-type Float", "F8B8_H_S"),
    ],
)
def test_types_and_their_defaults(flags, types):
    assert f" {types} i=2 " in drive(f"-p 2,2,1,2 {flags}").out


@both_rules
@pytest.mark.parametrize(
    ("types", "result"), [("F8_F8_S", "240"), ("B8_B8_S", "57344"), ("H_H_S", "inf")]
)
def test_float8_saturates_where_half_overflows(device, rule, types, result):
    flags = f"-p 1,1,1,3 --type {types} --rule {rule} --init-a Max --init-b Two --print-tensor-d"
    run = drive(flags, device)
    assert (run.words, run.out.split()[-1]) == (["PASSED"], result)


@pytest.mark.parametrize("fill", refcheck.fills.BY_NAME)
def test_every_fill(fill):
    everywhere = " ".join(f"--init-{name} {fill}" for name in ("a", "c", "d", "alpha"))
    assert drive(f"-p 5,4,2,3 {everywhere} --rule auto").words == ["PASSED"]
    # NaN never passes Tensile's rule, and a sum of infinities of both signs is NaN.
    has_nan = fill in ("NaN", "BadInput", "Inf", "BadOutput")
    assert drive(f"-p 5,4,2,3 {everywhere}").words == ["FAILED" if has_nan else "PASSED"]


@pytest.mark.parametrize(
    "flags", ["--init-c NaN --init-beta Zero", "--init-a NaN --init-b BadInput --init-alpha 0"]
)
def test_a_zero_scalar_makes_nan_harmless_unless_the_kernel_reads_it(device, flags):
    run = drive(f"-p 5,5,2,5 {flags} --kernel contraction {KERNEL}plain", device)
    assert run.words == ["PASSED", "FAILED"]


def test_one_reference_result_serves_every_kernel(monkeypatch):
    calls, contraction = [], refcheck.references.contraction

    def recorded(*arguments, sample_at):
        calls.append(len(sample_at[0]))
        return contraction(*arguments, sample_at=sample_at)

    monkeypatch.setattr(refcheck.references, "contraction", recorded)
    kernels = f"--kernel contraction {KERNEL}ignores_beta --kernel contraction"
    run = drive(f"-p 10,10,1,4 -p 14,10,1,4 --num-elements-to-validate 20 {kernels}")
    assert (run.code, run.words) == (1, ["PASSED", "FAILED", "PASSED"] * 2)
    # 100 // 20 is 5, which divides the fastest extent, so the stride is 7. Next, 7 gives way to 11.
    assert calls == [16, 14]


@both_rules
@pytest.mark.parametrize(
    ("kernel", "place"),
    [
        ("drops_last_term", "first d[0, 0, 0]"),
        ("skips_last_row", "never written: from d[4, 0, 0] to d[4, 4, 1]"),
        ("spoils_two_elements", "wrong D[4, 4, 1] = 12345.0, expected"),
        ("spoils_a", "the input a changed, first a[0, 0, 0]"),
        ("raises", "crash at contraction_kernels.py:"),
    ],
)
def test_a_broken_kernel_exits_1_and_is_placed(device, rule, kernel, place):
    run = drive(f"-p 5,5,2,5 --rule {rule} {KERNEL}plain {KERNEL}{kernel}", device)
    assert (run.code, run.words) == (1, ["PASSED", "FAILED"])
    assert place in run.out


def test_a_kernel_that_forgets_to_conjugate(device):
    flags = "--type ComplexFloat --problem-identifier Contraction_l_AilkC_Bljk_Cijk_Dijk"
    assert drive(f"{flags} -p 3,3,1,3 {KERNEL}ignores_conjugation", device).words == ["FAILED"]


def test_the_sample_always_has_the_last_element(device):
    run = drive(f"-p 30,30,1,2 --num-elements-to-validate 5 {KERNEL}spoils_two_elements", device)
    assert re.findall(r"wrong (D\[.*\])", run.out) == ["D[29, 29, 0]"]


def test_no_samples_is_no_check_but_memory_is_still_watched(device):
    kernels = f"{KERNEL}ignores_beta {KERNEL}writes_in_a_gap"
    run = drive(f"{PADDED} --num-elements-to-validate 0 {kernels}", device)
    assert (run.code, run.words) == (1, ["NO_CHECK", "FAILED"])
    assert drive("-p 2,2,1,2 --num-elements-to-validate 0", device)[:2] == (0, ["NO_CHECK"])


def test_half_sums_pass_auto_only_without_high_precision():
    flags = (
        f"-p 20,20,1,512 --type Half --init-a TrigSin --init-b RandomNarrow {KERNEL}sums_in_half"
    )
    assert drive(f"{flags} --rule auto").words == ["PASSED"]
    assert drive(f"{flags} --rule auto --high-precision-accumulate").words == ["FAILED"]
    assert drive(f"{flags} --rule auto --alpha-type Float --accumulate float16").code == 0


def test_tensiles_rule_can_fail_a_right_kernel_that_auto_passes():
    # On the emulator only. A GPU fuses this kernel's products and sums, and it then passes.
    flags = f"-p 64,64,1,1024 --init-a TrigSin {KERNEL}plain"
    assert drive(flags).words == ["FAILED"]
    assert drive(f"{flags} --rule auto").words == ["PASSED"]


def slow(*values):
    """Guard pages take a worker process, and each fault a new one."""
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "mode", ["0", "Disable", "1", "nan", slow("2"), slow("GuardPageBack"), slow("4")]
)
def test_every_bounds_check_passes_a_right_kernel(device, mode):
    run = drive(f"{PADDED} --c-equal-d --bounds-check {mode}", device)
    assert (run.code, run.words) == (0, ["PASSED"]), run.out


@pytest.mark.parametrize(
    ("name", "mode"), [*((name, 1) for name in "abcd"), slow("a", 2), slow("b", 3), slow("d", 4)]
)
def test_all_three_regions_of_every_tensor_even_when_sampling(device, name, mode):
    flags = f"{PADDED} --num-elements-to-validate 3 --bounds-check {mode}"
    run = drive(f"{flags} {KERNEL}strays_around_{name}", device)
    assert (run.code, run.words) == (1, ["FAILED"])
    assert run.out.count("out-of-bounds-write") == 3, run.out
    if device == "cuda":
        assert f"1 element written before {name}, at offset -2," in run.out
        assert f"2 elements written in the gaps of {name}, at offsets 5, 6," in run.out
        assert f"3 elements written after {name}, at offsets 68, 69, 70," in run.out


@pytest.mark.slow
def test_a_guard_page_shows_a_read(device):
    run = drive(f"-p 4,4,1,4 --bounds-check GuardPageBack {KERNEL}reads_past_a", device)
    assert run.words == ["FAILED"]
    assert "out-of-bounds-read" in run.out


def test_guard_offsets_and_disable(device):
    flags = f"{PADDED} {KERNEL}fills_gaps_from_the_host"
    assert "in the gaps of d, at offsets 5, 6, 12," in drive(flags, device).out
    assert "at offsets 5, 6 and 1 more," in drive(f"{flags} --print-max 2", device).out
    assert "offset" not in drive(f"{flags} --print-max 0", device).out
    assert drive(f"{flags} --bounds-check Disable", device).words == ["PASSED"]


@both_rules
def test_listing_elements(device, rule):
    def listed(more):
        flags = f"-p 2,2,1,9 {FRACTIONS} --rule {rule} {KERNEL}spoils_two_elements {more}"
        return re.findall(r"(\w+) D\[(\d), (\d), 0\]", drive(flags, device).out)

    wrong = [("wrong", "1", "0"), ("wrong", "1", "1")]
    valid = [("valid", "0", "0"), ("valid", "0", "1")]
    assert listed("") == listed("--print-valids false --print-max -1") == wrong
    assert listed("--print-valids") == listed("--print-valids=1") == valid + wrong
    assert listed("--print-valids true --print-max 3") == valid + wrong[:1]
    assert listed("--print-max 0") == []


SERIAL = "-p 2,2,1,2 --init-a SerialIdx --init-b Identity --init-c One --init-beta 10"


def test_tensors_are_printed_even_with_no_samples(device):
    everything = " ".join(f"--print-tensor-{name}" for name in (*"abcd", "ref"))
    run = drive(f"{SERIAL} {everything} --num-elements-to-validate 0", device)
    assert " ".join(run.out.partition("\n")[2].split()) == (
        "alpha = 2.0, beta = 10.0 A[:, :, 0] = 0.0 2.0 1.0 3.0 B[:, :, 0] = 1.0 0.0 0.0 1.0 "
        "C[:, :, 0] = 1.0 1.0 1.0 1.0 D[:, :, 0] = 10.0 14.0 12.0 16.0 "
        "Ref[:, :, 0] = 10.0 14.0 12.0 16.0"
    )


@pytest.mark.parametrize(
    "flags",
    ["--type Float8 --init-a Max --init-b One", "--type B_B_S --init-a TrigSin", "--type Int8"],
)
def test_the_reference_is_printed_in_the_type_of_d(flags):
    out = drive(f"-p 2,2,1,3 {flags} --print-tensor-d --print-tensor-ref").out
    d, reference = out.partition("D[:, :, 0] =")[2].split("Ref[:, :, 0] =")
    assert d.split() == reference.split()


def test_an_element_is_listed_with_the_value_that_the_rule_expects():
    out = drive("-p 1,1,1,5 --type Float8 --init-a Max --init-b One --print-valids").out
    assert "valid D[0, 0, 0] = 240, expected 240\n" in out


@pytest.mark.parametrize("flags", ["--print-tensor-c", "--print-tensor-c --print-tensor-d"])
def test_c_is_printed_once_where_it_is_d(flags):
    out = drive(f"{SERIAL} --c-equal-d {flags}").out
    assert out.count("[:, :, 0]") == 1
    assert out.endswith("C = D[:, :, 0] =\n    10.0 14.0\n    12.0 16.0\n")


def test_a_tensor_is_printed_as_the_kernel_left_it(device):
    assert "12345.0" in drive(f"{SERIAL} --print-tensor-a {KERNEL}spoils_a", device).out
    assert "D is unknown" in drive(f"{SERIAL} --print-tensor-d {KERNEL}raises", device).out


def test_the_convolution_cross_check_runs_once_for_each_problem(device):
    sizes = "--convolution-size 2,3,9,8,4,1 --convolution-size 1,1,5,5,1,0,2"
    run = drive(f"{CONVOLUTION} {sizes} --kernel contraction {KERNEL}ignores_beta", device)
    assert run.words == ["PASSED_CONV", "PASSED", "FAILED"] * 2


def test_a_convolution_stated_by_hand():
    flags = (
        "--convolution-vs-contraction --convolution-identifier ConvolutionForward_NCHW_KCYX_NCHW "
        "--convolution-size 2,3,4,5,6 --problem-identifier Contraction_l_Ailk_Bljk_Cijk_Dijk "
        "-p 20,6,2,3"
    )
    assert drive(f"{flags} --b-strides 1,3,0")[:2] == (0, ["PASSED_CONV", "PASSED"])
    assert "B spans 36 elements, but there are only 18 in the weights" in drive(flags).out


@pytest.mark.parametrize(
    "more", ["", "--num-elements-to-validate 0", "--init-a Zero --init-alpha Zero"]
)
@pytest.mark.parametrize(
    ("mistake", "reason"),
    [
        ("--a-strides 1,8,2,8,72,216", "the first, at (n, k, p, q) = (0, 0, 1, 0), is"),
        ("--d-strides 4,1,24,96", "the first, at (n, k, p, q) = (0, 0, 0, 1), is"),
        ("-p 5,4,4,2,2,3,3", "D has 160 elements, but the convolution's result has 192"),
    ],
)
def test_failed_conv_stands_for_every_kernel_and_needs_no_samples(mistake, reason, more):
    kernels = f"--kernel contraction {KERNEL}raises"
    run = drive(f"{CONVOLUTION} --convolution-size 2,3,9,8,4 {mistake} {more} {kernels}")
    assert (run.code, run.words) == (1, ["FAILED_CONV"] * 3)
    assert reason in run.out


def test_the_cross_check_notices_a_wrong_reference(monkeypatch):
    convolution = refcheck.references.convolution

    def flipped(x, w, *window):
        return convolution(x, w[..., ::-1, ::-1], *window)

    monkeypatch.setattr(cross_check.refcheck.references, "convolution", flipped)
    assert drive(f"{CONVOLUTION} --convolution-size 1,1,5,5,1").words == ["FAILED_CONV"] * 2


def test_an_einsum_string_has_its_last_axis_fastest():
    flags = f"--problem-identifier ik,kj->ij -p 3,4,5 {KERNEL}spoils_two_elements"
    assert re.findall(r"wrong (D\[.*\])", drive(flags).out) == ["D[0, 1]", "D[2, 3]"]


def test_json_and_timing_with_no_gpu(tmp_path):
    flags = f"-p 2,2,1,2 --kernel contraction {KERNEL}ignores_beta --num-benchmarks 2"
    assert drive(f"{flags} --json {tmp_path}/out.json").out.count("not timed") == 1
    document = json.loads((tmp_path / "out.json").read_text())
    assert (document["passed"], document["verdicts"]) == (False, ["PASSED", "FAILED"])
    assert len(document["checks"]) == 2


def test_a_long_run_is_announced(monkeypatch):
    monkeypatch.setattr(progress, "LONG_SECONDS", 0)
    assert "i=2 j=2 k=1 l=2 will take about" in drive("-p 2,2,1,2").err
