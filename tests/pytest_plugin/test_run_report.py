"""One report for the run, with pytest's own verdict."""

import re

import pytest

GREEN = """
    def test_right(): refcheck.validate(double, double, (x,))
    def test_raises():
        with pytest.raises(refcheck.ValidationError):
            refcheck.validate(triple, double, (x,))
    @pytest.mark.xfail(reason="known")
    def test_known(): refcheck.assert_close(triple(x), double(x))
    @pytest.mark.refcheck_gpu
    def test_skipped(): pass
    def test_unrelated(): pass
"""
RED = """
    @pytest.mark.parametrize("name", ["z", "<b>", "a"])
    def test_wrong(name): refcheck.prepare(double, (x,)).validate(triple)
    def test_fails_later():
        assert refcheck.compare(x, x)
        assert x.size == 0
    def test_fails_alone(): raise OSError("no disk")
"""


def page(project):
    return (project.folder / "run.html").read_text()


def test_a_green_run_passes_whatever_failures_it_expected(project):
    project.tests(GREEN)
    result, document, tests = project.report("--refcheck-html=run.html")
    assert result.returncode == 0
    assert document | {"tests": None} == {
        "format": "refcheck-pytest",
        "version": 1,
        "passed": True,
        "reason": None,
        "counts": {"passed": 3, "skipped": 1, "xfailed": 1},
        "coverage": {},
        "tests": None,
    }
    assert [
        (t["id"], t["status"], [r["passed"] for r in t["reports"]]) for t in tests.values()
    ] == [
        ("test_it.py::test_right", "passed", [True]),
        ("test_it.py::test_raises", "passed", [False]),
        ("test_it.py::test_known", "xfailed", [False]),
        ("test_it.py::test_skipped", "skipped", []),
    ]
    assert "<title>PASSED" in page(project)
    assert "the test accepted 1 failed check" in page(project)


@pytest.mark.slow
def test_a_red_run_fails_and_xdist_gives_the_same_report(project):
    project.tests(GREEN)
    project.tests(RED, "test_red.py")
    _, serial, tests = project.report("--refcheck-html=run.html")
    serial_page = page(project)
    assert (serial["passed"], serial["counts"]["failed"]) == (False, 5)
    assert list(tests)[4:7] == ["test_wrong[z]", "test_wrong[<b>]", "test_wrong[a]"]
    assert tests["test_wrong[a]"]["reports"][0]["findings"][0]["kind"] == "mismatch"
    assert tests["test_fails_later"]["checks"] == {"passed": 1, "failed": 0}
    assert tests["test_fails_alone"]["reason"] == "OSError: no disk"
    assert "<title>FAILED" in serial_page
    assert "test_wrong[&lt;b&gt;]" in serial_page

    pytest.importorskip("xdist")
    result, spread, _ = project.report("--refcheck-html=run.html", "-n2", "-rf")
    assert result.stdout.count("hint (scaled)") == 3
    assert "validation.py" not in result.stdout
    assert (spread, page(project)) == (serial, serial_page)


def test_many_checks_are_counted_and_few_are_kept_the_last_failure_among_them(project):
    project.tests(
        """
        import gc, weakref
        def test_many():
            for _ in range(200):
                refcheck.compare(x, x)
            failures = [weakref.ref(refcheck.compare(x, x + 1)) for _ in range(20)]
            gc.collect()
            assert sum(failure() is not None for failure in failures) == 1
            refcheck.assert_close(x[:7], x[:7] + 1)
        def test_pytest_holds_none(request):
            stats = request.config.pluginmanager.get_plugin("terminalreporter").stats
            assert not hasattr(stats["failed"][0], "refcheck_checks")
        """
    )
    _, document, tests = project.report("--refcheck-html=run.html")
    assert document["counts"] == {"failed": 1, "passed": 1}
    many = tests["test_many"]
    assert (many["checks"], len(many["reports"])) == ({"passed": 200, "failed": 21}, 15)
    assert many["reports"][-1]["outputs"][0]["size"] == 7
    assert "and 206 more checks" in page(project)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "arguments", "status"),
    [
        ("os._exit(0)", [], None),
        ("os._exit(0)", ["-n1"], "failed"),
        ("raise KeyboardInterrupt", [], "unfinished"),
    ],
)
def test_a_run_that_is_cut_short_leaves_no_pass_behind(project, ending, arguments, status):
    if arguments:
        pytest.importorskip("xdist")
    project.write("run.json", '{"passed": true}')
    project.write("test_it.py", f"import os\ndef test_it(): {ending}")
    _, document, tests = project.report(*arguments)
    assert document["passed"] is False
    assert tests.get("test_it", {}).get("status") == status


@pytest.mark.slow
def test_an_ini_path_is_from_the_root_and_collecting_writes_nothing(project):
    project.write("pytest.ini", "[pytest]\nrefcheck_html = run.html\n")
    project.write("deep/test_it.py", "import os\ndef test_it(): os.chdir('deep')")
    assert project.run("--collect-only").returncode == 0
    assert not (project.folder / "run.html").exists()
    assert f"refcheck's report: {project.folder / 'run.html'}" in project.run("deep").stdout
    assert "<title>PASSED" in page(project)


@pytest.mark.slow
def test_a_sweep_is_one_check_on_threads_too(project):
    project.tests(
        """
        from concurrent.futures import ThreadPoolExecutor
        def build(rng, n): return triple if n == 33 else double, double, (x[:n],)
        def test_serial(): refcheck.sweep(build, {"n": (1, 40)})
        def test_threads():
            with ThreadPoolExecutor(2) as pool:
                refcheck.sweep(build, {"n": (1, 20)}, executor=pool)
            refcheck.compare(x, x)
        def test_mistake(): refcheck.sweep(lambda rng, n: 1 / 0, {"n": (1, 20)})
        def test_benchmark(): refcheck.prepare(double, (x,)).benchmark(triple)
        """
    )
    result, _, tests = project.report("--refcheck-html=run.html", CI="true")
    formats = {name: [r["format"] for r in test["reports"]] for name, test in tests.items()}
    assert formats == {
        "test_serial": ["refcheck-sweep"],
        "test_threads": ["refcheck-sweep", "refcheck-report"],
        "test_mistake": [],
        "test_benchmark": ["refcheck-report"],
    }
    assert tests["test_serial"]["reports"][0]["smallest"]["sizes"] == {"n": 33}
    assert "To run this case alone" in page(project)
    assert result.stdout.count("hint (scaled)") == 2
    assert not re.search(r"refcheck/[\w/]+\.py", result.stdout)
