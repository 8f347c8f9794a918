"""What the HTML holds. test_browser.py checks how it looks."""

import argparse
import pickle
import re
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from markupsafe import Markup

import refcheck
from refcheck.cli import main, run
from refcheck.cli.common import add_output_arguments, require_writable, write_report
from refcheck.report.html.distribution import ErrorDistribution, Grid
from refcheck.strategies.pair import Evidence
from tests.explaining import html_samples as samples
from tests.explaining.html_samples import MARKUP, Page, one_wrong
from tests.support import normal, on, run_script

GROSS, RIGHT = "over 1,000\N{MULTIPLICATION SIGN} bound", "up to 0.1\N{MULTIPLICATION SIGN}, right"
CLOSE = refcheck.Pointwise(atol=1e-4)


def drawn(report):
    markup = report._repr_html_()
    assert "cannot be shown" not in markup
    assert len(markup.encode()) < 10**6
    return Page(markup)


def distribution(report):
    return ErrorDistribution(report.outputs[0], report.outputs[0]._evidence)


@pytest.mark.parametrize("order", "CF")
def test_a_failure_is_drawn_from_either_device(device, order):
    expected = normal(300, 500)
    actual = expected.copy(order)
    actual[299, 7], actual[5, 499] = 50, np.nan
    page = drawn(refcheck.compare(on(device, actual), on(device, expected), CLOSE))
    assert page.legend() == {"NaN or infinity": 1, GROSS: 1, RIGHT: 149_998}
    assert page.texts("rc-worst", "code") == ["actual[5, 499]", "actual[299, 7]"]


def test_each_kind_of_damage_has_its_own_place():
    page = drawn(samples.every_kind_of_damage())
    assert page.legend() == {
        "guard overwritten": 1,
        "never written": 160,
        "NaN or infinity": 128,
        GROSS: 64,
        RIGHT: 3648,
    }
    assert "4001" in page.texts("rc-guards", "svg")
    assert page.texts("rc-histogram", "title") == ["3,648", "160", "128", "64"]


@pytest.mark.parametrize(
    "shape", [(), (1,), (999,), (700, 1), (3, 1000), (333, 7), (5, 31, 130), (2, 3, 1, 50, 9, 1)]
)
@pytest.mark.parametrize("slab", [64, 2**16])
def test_each_cell_holds_the_worst_of_its_elements(shape, slab, monkeypatch):
    monkeypatch.setattr("refcheck.report.html.distribution.SLAB", slab)
    states = np.random.default_rng(0).geometric(0.7, shape).astype(np.uint8)
    pooled = Grid(shape)
    for part in pooled.slabs():
        pooled.pool(part, states.ravel()[part.flat])
    wanted = np.zeros_like(pooled.cells)
    for index in np.ndindex(shape):
        cell = pooled.cell_of(index)
        wanted[cell] = max(wanted[cell], states[index])
    assert (pooled.cells == wanted).all()
    last = tuple(n - 1 for n in shape)
    assert drawn(one_wrong(shape, last)).legend()[GROSS] == 1


def test_axes_give_real_indices():
    page = drawn(one_wrong((6, 50, 3000), (4, 9, 2999)))
    assert page.texts("rc-column")[:: len(page.texts("rc-column")) - 1] == ["0", "2999"]
    assert {"0, 0", "5, 49"} <= set(page.texts("rc-row"))
    assert page.texts("rc-worst", "code") == ["actual[4, 9, 2999]"]


@pytest.mark.parametrize("side", [2000, pytest.param(10_000, marks=pytest.mark.slow)])
def test_one_bad_element_shows_in_bounded_memory(side):
    report = one_wrong((side, side), (side - 1, 0))
    assert report.hints is not None  # Worked out now, so that only the drawing is measured.
    tracemalloc.start()
    try:
        page = drawn(report)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 16e6
    ((left, top, width, height),) = page.boxes("gross")
    assert (left, top + height) == (0, max(y + h for _, y, _, h in page.boxes("well")))
    assert min(width, height) >= 5
    assert [tag for tag, _ in page.tags].count("ellipse") == 1


def test_the_bound_parts_right_from_wrong_exactly():
    errors = np.array([0, 0.05, 0.5, 1, np.nextafter(1, 2), 9, 11, 2000])
    page = drawn(refcheck.compare(errors, np.zeros(8), refcheck.Pointwise(atol=1)))
    assert list(page.legend().values()) == [1, 1, 2, 2, 2]
    assert "bound" in page.texts("rc-histogram", "svg")


def test_the_worst_elements_come_in_order_from_all_slabs():
    actual = np.abs(normal(200_000))
    report = refcheck.compare(actual, np.zeros_like(actual), CLOSE)
    assert [e.index[0] for e in distribution(report).worst] == np.argsort(-actual)[:6].tolist()


def test_a_sample_is_drawn_in_its_real_places():
    for count in (500, 150_000):
        errors = distribution(one_wrong((640, 512), (639, 511), refcheck.Strided(CLOSE, count)))
        assert np.argwhere(errors.grid.cells > 2).tolist() == [[39, 127]]
        assert errors.worst[0].index == (639, 511)


class Never:
    def judge(self, pair):
        return refcheck.Verdict(False)


@pytest.mark.parametrize(
    ("strategy", "words"),
    [
        (refcheck.Exact(), "no bound"),
        (refcheck.RMS(1e-6), "over its bound"),
        (refcheck.Unordered(CLOSE), "sorted"),
        (refcheck.Strided(CLOSE, 7), "sample"),
        (Never(), "does not say"),
    ],
)
def test_every_strategy_says_what_its_map_means(strategy, words):
    assert words in drawn(one_wrong((9, 9), (8, 8), strategy)).texts("rc-map", "figcaption")[0]


def test_an_error_too_large_for_a_float():
    assert drawn(refcheck.compare([1.7e308 + 1.7e308j], [1j])).texts("rc-worst", "code")


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.complex64, ml_dtypes.bfloat16])
def test_every_type(dtype):
    page = drawn(refcheck.compare(np.array([1, 0], dtype), np.array([1, 1], dtype)))
    assert page.texts("rc-worst", "code") == ["actual[1]"]


def test_large_integers_keep_every_digit():
    page = drawn(refcheck.compare(np.array([2**62 + 1]), np.array([2**62])))
    assert page.texts("rc-worst", "td")[1:3] == [str(2**62 + 1), str(2**62)]


def test_elements_outside_a_mask_are_not_compared():
    marked = refcheck.out((4, 4), "float32", where=np.tri(4, dtype=bool))
    report = refcheck.check(lambda y: None, np.ones((4, 4)), (marked,), strategy=CLOSE)
    assert drawn(report).legend() == {"never written": 10, "not compared": 6}


def test_reports_with_nothing_to_draw():
    assert "PASSED" in drawn(refcheck.compare([1.0], [1.0])).texts("h2")[0]
    assert drawn(refcheck.compare(np.ones(0), np.ones(0))).texts("rc-warnings", "li")
    assert drawn(refcheck.compare([1.0], [1.0, 2.0])).texts("rc-kind") == ["shape"]


def test_hints_and_the_tolerance_that_would_pass_are_shown():
    report = refcheck.compare(2 * normal(30, 30), normal(30, 30))
    assert drawn(report).texts("rc-hints", "li")[:2] == ["scaled", report.hints[0].message]
    report = refcheck.compare(normal(30, 30).astype("f2").astype("f4"), normal(30, 30))
    assert drawn(report).texts("rc-output", "p", "code") == [str(report.outputs[0].would_pass)]


def test_both_lines_of_a_race_are_marked():
    page = drawn(samples.race())
    assert page.texts("rc-faulty")[1::2] == samples.RACING_LINES
    assert "def racy_reverse(x, y):" in page.texts("rc-line")
    assert page.texts("rc-source", "figcaption") == ["html_samples.py"]


def test_a_long_source_is_cut_and_a_missing_one_named(tmp_path):
    path = tmp_path / "long.py"
    path.write_text("".join(f"line {n} <b>\n" for n in range(1, 1000)))
    finding = refcheck.Finding("crash", "it raised", line=500, file=str(path))
    report = refcheck.Report((finding,), (), (), "cpu")
    assert drawn(report).texts("rc-line")[1::2] == [f"line {n} <b>" for n in range(495, 506)]
    path.unlink()
    assert drawn(report).texts("rc-source", "p") == ["The source of long.py is not available."]


def test_a_pickled_report_keeps_all_but_the_map_of_errors():
    page = drawn(pickle.loads(pickle.dumps(samples.every_kind_of_damage())))
    assert page.legend()["never written"] == 160
    assert page.texts("rc-worst", "code")


def test_unreadable_evidence_leaves_the_verdict(monkeypatch):
    def fail(*_):
        raise RuntimeError("the device is lost")

    report = one_wrong(9, 3)
    monkeypatch.setattr(Evidence, "at", fail)
    page = Page(report._repr_html_())
    assert "mismatch" in page.texts("rc-findings")
    assert "the device is lost" in page.texts("rc-output", "p")[0]


def test_names_and_messages_stay_text():
    report = refcheck.compare({MARKUP: np.ones(3)}, {MARKUP: np.zeros(3)})
    finding = refcheck.Finding(
        "crash", MARKUP + "\ud800\0", MARKUP, 1, MARKUP, 1, None, "gap", (1,)
    )
    report = replace(report, findings=(finding,), warnings=(MARKUP,), kernel=MARKUP, ran_on=MARKUP)
    page = Page(refcheck.html_page({MARKUP: report}, title=MARKUP).encode().decode())
    assert not {"img", "script"} & {tag for tag, _ in page.tags}
    assert not any("onerror" in attributes for _, attributes in page.tags)
    assert page.texts("summary") == page.texts("rc-warnings", "li") == [MARKUP]


def test_one_report_stays_under_a_megabyte(tmp_path):
    noise = 10 ** (4 * normal(64, 128, dtype="float64"))
    (output,) = refcheck.compare(noise, 0 * noise, refcheck.Pointwise(atol=1)).outputs
    long = '"' * 5000
    for number in range(5):
        (tmp_path / f"{number}.py").write_text(f"{long[:400]}\n" * 500)
    findings = tuple(
        refcheck.Finding(
            "race", long, long, n // 5 + 1, str(tmp_path / f"{n % 5}.py"), 1, None, "gap", (n,)
        )
        for n in range(2000)
    )
    outputs = (replace(output, name=long, notes=(long,)),) * 30
    report = refcheck.Report(findings, (long,) * 99, outputs, "cpu", long, long, (long,) * 99)
    page = drawn(report)
    assert re.fullmatch(r"and [\d,]+ more findings", page.texts("rc-findings", "p")[-1])
    assert page.texts("rc-output", "rc-legend")


def test_no_style_reaches_outside_the_report():
    (style,) = re.findall(r"<style>(.*?)</style>", one_wrong(3, 1)._repr_html_(), re.S)
    rules = re.sub(r"/\*.*?\*/|@media[^{]*\{", "", style, flags=re.S)
    for selectors in re.findall(r"([^{}]+)\{", rules):
        for selector in selectors.split(","):
            assert {".refcheck", ".refcheck-page"} & set(selector.split())


def test_a_name_that_claims_to_be_markup_stays_text():
    report = replace(one_wrong(3, 1), kernel=Markup(MARKUP), warnings=(Markup(MARKUP),))
    page = Page(refcheck.html_page({Markup(MARKUP): report}, title=Markup(MARKUP)))
    assert not {"img", "script"} & {tag for tag, _ in page.tags}


def test_jinja_is_imported_with_the_first_page():
    script = """
        import sys, refcheck, refcheck.cli
        report = refcheck.compare([1], [1])
        print("jinja2" in sys.modules, "PASSED" in report._repr_html_(), "jinja2" in sys.modules)
    """
    assert run_script(script) == "False True True\n"


def test_many_reports_get_a_summary():
    right, wrong = refcheck.compare([1.0], [1.0]), one_wrong(3, 1)
    page = Page(refcheck.html_page([("a", right), ("b", wrong)], title="nightly"))
    assert page.texts("head", "title") == ["FAILED: nightly"]
    assert page.texts("rc-checks", "a") == ["a", "b"]
    assert page.texts("summary") == ["b", "a"]
    for reports, passed in [({}, None), ({"a": right}, False)]:
        assert "<title>FAILED" in refcheck.html_page(reports, passed=passed)
    with pytest.raises(refcheck.UsageError, match="pairs"):
        refcheck.html_page([right])


def test_the_flags_of_a_single_report(tmp_path):
    parser = argparse.ArgumentParser()
    add_output_arguments(parser)
    path = tmp_path / "report.html"
    write_report(parser.parse_args(["--html", str(path)]), one_wrong(3, 1))
    assert Page(path.read_text("utf-8")).legend()[GROSS] == 1
    with pytest.raises(refcheck.UsageError, match="its own file"):
        require_writable(parser.parse_args(["--html", str(path), "--json", str(path)]))


@pytest.mark.parametrize(
    ("command", "statuses"),
    [
        pytest.param("run reduce", {"PASSED", "SKIPPED"}, marks=pytest.mark.slow),
        ("reducecalculation -X 5x6x7", {"PASSED"}),
    ],
)
def test_commands_write_a_page(command, statuses, tmp_path, capsys):
    flags = [*command.split(), "--device", "cpu", "--html"]
    assert main([*flags, str(tmp_path / "absent" / "run.html")]) == 2
    assert "cannot be written" in capsys.readouterr().err
    assert main([*flags, str(tmp_path / "run.html")]) == 0
    page = Page((tmp_path / "run.html").read_text("utf-8"))
    assert {words[2:] for words in page.texts("rc-checks", "rc-badge")} == statuses


def test_a_run_lists_failures_and_errors(tmp_path, monkeypatch):
    cases = [
        refcheck.Case("wrong", lambda rng: (np.ones(5),), strategy=CLOSE),
        refcheck.Case("unmade", lambda rng: 1 / 0),
    ]
    plugin = refcheck.Plugin(name="same", kernel=np.negative, reference=np.copy, cases=cases)
    registry = SimpleNamespace(plugins={"same": plugin}, broken=[("lost", "no such module")])
    monkeypatch.setattr(run, "select_plugins", lambda names: registry)
    assert main(["run", "--html", str(tmp_path / "run.html")]) == 1
    page = Page((tmp_path / "run.html").read_text("utf-8"))
    assert page.texts("rc-checks", "td") == [
        *("✗ ERROR", "lost", "no such module"),
        *("✗ FAILED", "same: wrong", "mismatch"),
        *("✗ ERROR", "same: unmade", "ZeroDivisionError: division by zero"),
    ]
    assert page.legend() == {GROSS: 5}
