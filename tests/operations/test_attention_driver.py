"""`refcheck attention`, and each defect of the verifier that it replaces."""

import json
import os

import numpy as np
import pytest
from numba import cuda

import refcheck
from refcheck.cli import main
from refcheck.references import local_attention as reference
from refcheck_kernels.attention import local_attention
from tests.support import normal, python

QKV = normal(1, 20, 3, 2, 4)


def in_float32(qkv, out, window):
    q, k, v = qkv.copy_to_host().transpose(2, 0, 3, 1, 4)
    distance = np.arange(q.shape[2])[:, None] - np.arange(q.shape[2])
    hidden = (distance < 0) | (distance > window)
    result = np.empty(out.shape, np.float32)
    for b, h in np.ndindex(q.shape[:2]):
        scores = q[b, h] @ k[b, h].T * np.float32(q.shape[3] ** -0.5)
        scores[hidden] = -np.inf
        weights = np.exp(scores - scores.max(1, keepdims=True))
        result[b, :, h] = weights / weights.sum(1, keepdims=True) @ v[b, h]
    out.copy_to_device(result)


def one_key_short(qkv, out, window):
    local_attention(qkv, out, window - 1)


def two_percent_high(qkv, out, window):
    out.copy_to_device(np.float32(1.02 * reference(qkv.copy_to_host(), window)))


def from_float16_inputs(qkv, out, window):
    out.copy_to_device(np.float32(reference(np.float16(qkv.copy_to_host()), window)))


def one_nan(qkv, out, window):
    result = np.float32(reference(qkv.copy_to_host(), window))
    result[0, 7, 1, 2] = np.nan
    out.copy_to_device(result)


def raises(qkv, out, window):
    raise RuntimeError("no such tile")


@cuda.jit
def move(source, target):
    i = cuda.grid(1)
    if i < source.size:
        target[i] = source[i]
        source[i] = 0


def overwrites(qkv, out, window, workspace):
    batch, length, _, heads, head_size = qkv.shape
    assert workspace.shape == (3, batch, heads, length, head_size)
    move.forall(qkv.size)(qkv.reshape(qkv.size), workspace.reshape(qkv.size))
    local_attention(workspace.reshape(*qkv.shape), out, window)


def save(folder, qkv=QKV, result=None, window=128, number_format="%.9g"):
    """A pair as the original makes it, with none of refcheck's code."""
    result = reference(qkv, window) if result is None else result
    header = "\n".join(map(str, result.shape))
    for suffix, values in (("tcin", np.moveaxis(qkv, 2, 0)), ("tcout", result)):
        path = folder / f"example_1.{suffix}"
        np.savetxt(path, values.ravel(), number_format, header=header, comments="")
    return folder


@pytest.fixture
def attention(capsys):
    def attention(*arguments, kernel=None, device="cpu"):
        chosen = ["--kernel", f"{__name__}:{kernel.__name__}"] if kernel else []
        code = main(["attention", "--device", device, *chosen, *map(str, arguments)])
        output = capsys.readouterr()
        return code, output.err if code == 2 else output.out

    return attention


@pytest.mark.parametrize(("rule", "checks"), [("auto", 3), ("original", 2)])
def test_written_files_pass(attention, tmp_path, device, rule, checks):
    folder, report = tmp_path / "new" / "golden", tmp_path / "report.json"
    assert attention(folder, "--write")[0] == 0
    code, output = attention(folder, "--rule", rule, "--json", report, device=device)
    assert (code, output.splitlines()[-1]) == (0, "3 passed, 0 failed")
    document = json.loads(report.read_text())
    assert (document["passed"], len(document["checks"])) == (True, 3 * checks)
    assert document["checks"][1]["report"]["device"] == device


def test_write_is_seeded_and_replaces_nothing_unless_told_to(attention, tmp_path):
    def contents():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    write = tmp_path, "--write", "--shape", "1x3x1x2", "--shape", "1x2x1x2"
    (tmp_path / "example_1.tcout").write_text("mine")
    code, error = attention(*write)
    assert (code, contents()) == (2, {"example_1.tcout": b"mine"})
    assert "example_1.tcout already exists; --force" in error
    assert attention(*write, "--force")[0] == 0
    first = contents()
    assert (len(first), first["example_1.tcout"][:8]) == (4, b"1\n2\n1\n2\n")
    assert (attention(*write, "--force")[0], contents()) == (0, first)
    assert attention(*write, "--force", "--seed", 1)[0] == 0
    assert contents() != first


def test_the_report_has_the_original_s_figures(attention, tmp_path):
    result = reference(QKV)
    result[0, 3, 1, 2] += 2
    got, want = np.float32([reference(QKV)[0, 3, 1, 2], result[0, 3, 1, 2]])
    code, output = attention(save(tmp_path, result=result))
    assert code == 1
    assert "FAILED the reference against the file" in output
    assert "PASSED the kernel against the reference" in output
    assert (
        f"1 of 160 mismatches (0.625%), largest relative error {2 / abs(want):.3g}, "
        f"RMSE {2 / 160**0.5:.3g}\n"
        f"    first mismatch at [b, t, head, column] = [0, 3, 1, 2]: got {got:.9g}, want {want:.9g}"
    ) in output


@pytest.mark.parametrize("rule", ["auto", "original"])
def test_a_broken_kernel_exits_1_and_says_where(attention, tmp_path, device, rule):
    save(tmp_path, window=5)
    code, output = attention(
        tmp_path, "--window", 5, "--rule", rule, kernel=one_key_short, device=device
    )
    assert code == 1
    assert "PASSED the reference against the file" in output
    assert "first mismatch at [b, t, head, column] = [0, 5, " in output


def test_a_mismatch_reaches_the_shell_as_1(tmp_path):
    save(tmp_path, result=-reference(QKV))
    assert python("-m", "refcheck", "attention", tmp_path, "--device", "cpu").returncode == 1


@pytest.mark.parametrize("rule", ["auto", "original"])
def test_nan_fails_from_the_kernel_from_the_file_and_from_both(attention, tmp_path, rule):
    spoiled = reference(QKV)
    spoiled[0, 7, 1, 2] = np.nan
    for kernel, result in [(one_nan, None), (in_float32, spoiled), (one_nan, spoiled)]:
        code, output = attention(save(tmp_path, result=result), "--rule", rule, kernel=kernel)
        assert code == 1
        assert "= [0, 7, 1, 2]: got " in output.partition("FAILED the kernel against the file")[2]


@pytest.mark.parametrize("suffix", ["tcin", "tcout"])
def test_a_short_file_is_noticed(attention, tmp_path, suffix):
    path = save(tmp_path) / f"example_1.{suffix}"
    path.write_text("\n".join(path.read_text().splitlines()[:-1]))
    code, error = attention(tmp_path)
    assert code == 2
    assert f"example_1.{suffix}, line " in error and "[0, 19, 1, 3]" in error


def test_the_two_headers_are_compared(attention, tmp_path):
    path = save(tmp_path) / "example_1.tcout"
    # As many numbers as before, so only the header can tell.
    path.write_text(path.read_text().replace("1\n20\n2\n4\n", "1\n20\n4\n2\n", 1))
    code, error = attention(tmp_path)
    assert code == 2
    assert "the headers differ: NH is 2" in error


@pytest.mark.parametrize("number_format", ["%.2f", "%.4f", "%f", "%g", "%.3E"])
def test_a_file_is_as_exact_as_its_printed_digits(attention, tmp_path, number_format):
    qkv = np.round(normal(1, 200, 3, 2, 16), 2)
    assert attention(save(tmp_path, qkv, number_format=number_format), kernel=in_float32)[0] == 0


def test_the_original_rule_fails_a_right_kernel_on_few_digits(attention, tmp_path):
    save(tmp_path, np.round(normal(1, 200, 3, 2, 16), 2), number_format="%.4f")
    assert attention(tmp_path, "--rule", "original", kernel=in_float32)[0] == 1


@pytest.mark.slow
def test_auto_passes_float32_arithmetic_at_the_usual_size(attention):
    # With this seed the original rule can fail the same kernel, at results near zero.
    assert attention("--shape", "8x1024x12x64", "--seed", 9, kernel=in_float32)[0] == 0


@pytest.mark.parametrize("number_format", ["%d", "%.1f", "%f"])
def test_few_digits_do_not_excuse_a_file_of_zeros(attention, tmp_path, number_format):
    save(tmp_path, np.round(QKV), np.zeros((1, 20, 2, 4)), number_format=number_format)
    assert attention(tmp_path, kernel=in_float32)[0] == 1


def test_auto_finds_an_error_that_the_original_rule_lets_through(attention, tmp_path):
    assert attention(save(tmp_path), "--rule", "original", kernel=two_percent_high)[0] == 0
    assert attention(tmp_path, kernel=two_percent_high)[0] == 1


def test_a_narrower_precision_can_be_declared(attention):
    problem = "--shape", "1x20x2x8"
    assert attention(*problem, kernel=from_float16_inputs)[0] == 1
    assert attention(*problem, "--compute", "float16", kernel=from_float16_inputs)[0] == 0


def test_the_workspace_and_leave_to_overwrite(attention, tmp_path, device):
    code, output = attention(save(tmp_path), "--workspace", kernel=overwrites, device=device)
    assert code == 1
    assert "input-modified" in output and "give --allow-overwrite" in output
    allowed = tmp_path, "--workspace", "--allow-overwrite"
    assert attention(*allowed, kernel=overwrites, device=device)[0] == 0
    assert attention(*allowed, "--kernel", "attention", device=device)[0] == 0
    code, error = attention(tmp_path, kernel=overwrites)
    assert (code, "--workspace adds a fourth argument" in error) == (2, True)


def test_a_kernel_that_raises_exits_1(attention, tmp_path):
    code, output = attention(save(tmp_path), kernel=raises)
    assert (code, "no such tile" in output) == (1, True)


def test_a_long_run_on_the_emulator_is_announced(monkeypatch, capsys):
    def stop(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(refcheck, "check", stop)
    assert main(["attention", "--shape", "1x8192x1x64", "--window", "8192", "--device", "cpu"])
    assert "attention of 1x8192x1x64 will take about 6 min" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give either DIR"),
        (". --shape 1x1x1x1", "give either DIR"),
        (".", "holds no golden files"),
        ("absent", "absent cannot be read as a folder"),
        ("--write", "--write needs DIR"),
        (". --force", "--force has no use"),
        (". --write --json a.json", "--write checks nothing"),
        ("--shape 1x2x3", "four sizes"),
        ("--shape 1x0x3x4", "whole numbers of 1 or more"),
        ("--shape 1x1x1x1 --window -1", "'-1' must be a whole number of 0 or more"),
        ("--shape 1x1x1x1 --compute float7", "float7"),
        ("--shape 1x1x1x1 --kernel absent:kernel", "could not be loaded"),
        ("--shape 1x1x1x1 --json absent/a.json", "cannot be written"),
        ("--shape 9999x99999x99x999", "too large"),
        ("new --write --shape 9999x99999x99x999", "too large"),
    ],
)
def test_bad_usage_exits_2_in_one_line(attention, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    code, error = attention(*arguments.split())
    assert (code, len(error.splitlines()), os.listdir()) == (2, 1, [])
    assert message in error


@pytest.mark.gpu
@pytest.mark.parametrize("rule", ["auto", "original"])
def test_the_usual_size(attention, rule):
    code, output = attention("--shape", "8x1024x12x64", "--rule", rule, device="cuda")
    assert (code, "on the GPU" in output) == (0, True), output
