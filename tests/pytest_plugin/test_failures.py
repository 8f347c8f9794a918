"""A failure shows the user's lines and the report, once."""

import re

import pytest

FRAME = re.compile(r"refcheck/[\w/]+\.py|contextlib\.py")
FAILING = """
    def broken(x):
        raise KeyError("in the reference")
    @pytest.fixture
    def checked(): refcheck.assert_close(triple(x), double(x))

    def test_validate(): refcheck.validate(triple, double, (x,))
    def test_assert_close(): refcheck.assert_close(triple(x), double(x))
    def test_problem(): refcheck.prepare(double, (x,)).validate(triple)
    def test_fixture(checked): pass
    test_cases = case_tests(refcheck.Plugin(
        name="p", kernel=triple, reference=double, cases=[refcheck.Case("c", lambda rng: (x,))]
    ))
    def test_option(): refcheck.validate(double, double, (x,), devise="cpu")
    def test_reference(): refcheck.validate(double, broken, (x,))
"""


@pytest.mark.parametrize(
    "style",
    ["auto", *(pytest.param(s, marks=pytest.mark.slow) for s in ("short", "line", "native"))],
)
def test_each_report_is_shown_once_with_no_frame_of_refcheck(project, style):
    project.tests(FAILING)
    # In CI pytest repeats each whole message in its summary.
    out = project.run(f"--tb={style}", CI="true").stdout
    assert "6 failed, 1 error" in out
    assert FRAME.findall(out) == []
    if style != "line" or pytest.version_tuple >= (9,):
        assert out.count("hint (scaled): the output is the expected values times 1.5") == 5
    assert "::test_validate - triple ran on the CPU; mismatch: in result, 100 of 100" in out
    assert re.search(r'test_it\.py(:|", line )19\b', out), "the line of the wrong option"
    assert "KeyError: 'in the reference'" in out


@pytest.mark.slow
def test_full_trace_shows_the_frames(project):
    project.tests(FAILING)
    out = project.run("--full-trace", "-k", "test_option").stdout
    assert "refcheck/problem.py" in out


def test_errors_in_groups_and_in_unittest_lose_them_and_others_do_not(project):
    project.tests(
        """
        import unittest
        class TestOld(unittest.TestCase):
            def test_it(self): refcheck.compare(x, x, strategy=3)
        def test_group():
            try:
                refcheck.compare(x, x, strategy=3)
            except refcheck.UsageError as error:
                raise ExceptionGroup("several", [error]) from None
        def test_bug(monkeypatch):
            monkeypatch.setattr("refcheck.api.leaves", None)
            refcheck.compare(x, x)
        """
    )
    out = project.run().stdout
    assert "3 failed" in out
    verdicts, bug = out.split("_ test_bug _")
    assert FRAME.findall(verdicts) == []
    assert "refcheck/api.py" in bug
