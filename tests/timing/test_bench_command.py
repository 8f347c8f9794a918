"""`refcheck bench`."""

import json
from dataclasses import replace

import numpy as np
import pytest
from numba import cuda

import refcheck
from refcheck.cli import common, main
from refcheck.cli.bench import WIDTH
from refcheck.plugins import Registry, load_registry
from refcheck.timing.clocks import Reading
from tests.timing.pretending import PretendedGpu


def inputs(rng):
    return rng.random(32), refcheck.out(32, "float64")


def negative(x, y):
    y[...] = -x


@cuda.jit
def negate(x, y):
    y[cuda.grid(1)] = -x[cuda.grid(1)]


def plugin(name, kernel=negative, workloads=()):
    cases = [refcheck.Case("small", inputs)]
    return refcheck.Plugin(
        name=name, kernel=kernel, reference=np.negative, cases=cases, workloads=workloads
    )


@pytest.fixture
def bench(monkeypatch, capsys, tmp_path):
    """Returns the exit code, what was printed, the JSON's workloads and the page."""

    def bench(plugins, *arguments, broken=()):
        registry = Registry({each.name: each for each in plugins}, list(broken))
        monkeypatch.setattr(common, "load_registry", lambda: registry)
        files = tmp_path / "a.json", tmp_path / "a.html"
        flags = ["--device", "cpu", "--runs", "3", "--json", files[0], "--html", files[1]]
        code = main(["bench", *map(str, flags), *arguments])
        document = json.loads(files[0].read_text())
        assert (document["format"], document["passed"]) == ("refcheck-bench", code == 0)
        page = files[1].read_text()
        assert "cannot be shown" not in page
        return code, capsys.readouterr().out, document["workloads"], page

    return bench


def test_the_table(bench, monkeypatch):
    PretendedGpu(monkeypatch, lambda result: Reading(2e-5 if result is None else 5e-5))
    near = refcheck.Workload(
        "<i>near", inputs, bytes=4 * 10**7, baseline=np.negative, baseline_name="peer", target=2
    )
    far = replace(
        near, name="a name that is much too long for the first column", target=3, flops=1e9
    )
    code, out, workloads, page = bench([plugin("neg", workloads=[near, far])])
    (row,) = [line.split() for line in out.splitlines() if "<i>near" in line]
    assert " ".join(row[1:-2]) == "20.0 us 0.0% 2.00 TB/s 50% 50.0 us 2.50x 2x met"
    assert "neg, against peer" in out and "3x MISSED" in out and "50.0 TFLOP/s" in out
    assert "a pretended GPU" in out and "cold L2" in out and "1 of 2 targets met" in out
    assert (code, [each["met"] for each in workloads]) == (0, [True, False])
    assert max(map(len, out.splitlines())) <= WIDTH
    assert page.count("<svg") == 2 and "<i>near" not in page
    assert "warm L2" in bench([plugin("neg")], "--warm-cache")[1]


def test_a_wrong_kernel_or_plugin_fails_and_the_others_are_timed(bench):
    answer = -inputs(np.random.default_rng(0))[0]
    plugins = [
        plugin("wrong", lambda x, y: np.copyto(y, x)),
        plugin("cached", lambda x, y: np.copyto(y, answer)),
        plugin("careless", workloads=[refcheck.Workload("w", lambda rng: 1 / 0)]),
        plugin("right"),
    ]
    code, out, workloads, page = bench(plugins, broken=[("absent", "no such module")])
    assert [each["status"] for each in workloads] == ["error", "failed", "failed", "error", "timed"]
    assert ["benchmark" in each for each in workloads] == [False] * 4 + [True]
    assert code == 1 and "a cached answer" in out and "a cached answer" in page
    assert bench(plugins, "right")[0] == 0


def test_a_workload_can_keep_its_inputs_scale(bench):
    workloads = [refcheck.Workload("w", inputs, rescale=rescale) for rescale in (True, False)]
    _, _, entries, _ = bench([plugin("neg", workloads=workloads)])
    assert ["rescale is False" in str(entry["benchmark"]) for entry in entries] == [False, True]


def test_a_baseline_that_raises_costs_only_the_ratio(bench):
    workload = refcheck.Workload("w", inputs, baseline=lambda x: 1 / 0, target=1)
    code, out, (entry,), _ = bench([plugin("neg", workloads=[workload])])
    assert (code, entry["status"], entry["met"]) == (0, "timed", None)
    assert "ZeroDivisionError" in out


@pytest.mark.parametrize("kernel", [negate[1, 32], lambda x, y: negate[1, 32](x, y)], ids=type)
def test_with_no_gpu_a_numba_workload_is_not_even_built(bench, kernel):
    built = []
    code, out, (entry,), _ = bench([plugin("neg", kernel, [refcheck.Workload("w", built.append)])])
    assert (code, entry["status"], built) == (0, "skipped", [])
    assert "not timed: a Numba kernel is timed only on a GPU" in out


def test_the_bundled_plugins_with_no_workloads_are_only_named(bench):
    plugins = load_registry().plugins.values()
    code, out, workloads, _ = bench(plugins)
    assert code == 0 and {each["status"] for each in workloads} <= {"skipped"}
    assert "beam-init" in out and "beam-init" not in {each["kernel"] for each in workloads}


@pytest.mark.parametrize("arguments", [["no-such"], ["--runs", "0"], ["--json", "/no/such/a"]])
def test_bad_usage_exits_2_in_one_line(arguments, capsys):
    assert main(["bench", *arguments]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1
