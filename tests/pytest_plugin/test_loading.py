"""The plugin is there for everyone, and does nothing unasked."""

import pytest


def test_a_project_that_does_not_use_it_is_left_alone(project):
    project.write("pytest.ini", "[pytest]\nmarkers = gpu: the project's own\n")
    project.write(
        "conftest.py",
        """
        import sys
        def pytest_addoption(parser):
            for flag in ("--device", "--html", "--json", "--require-gpu"):
                parser.addoption(flag)
        def pytest_unconfigure():
            print("loaded:", *sorted(m for m in sys.modules if m.startswith(("refcheck", "num"))))
        """,
    )
    project.write(
        "test_it.py",
        """
        import pytest
        @pytest.mark.gpu
        def test_own_marker(): pass
        def test_failing(): assert 1 == 2
        """,
    )
    result = project.run("--strict-markers", "--device=x")
    assert "1 failed, 1 passed" in result.stdout
    assert set(result.stdout.split("loaded:")[1].split()) - {"numbers"} == {"refcheck_pytest"}


def test_its_options_and_marker_load_no_numba(project):
    project.write(
        "test_it.py",
        """
        import sys, pytest
        @pytest.mark.refcheck_gpu
        def test_first(): pass
        def test_second(): assert "numba" not in sys.modules
        """,
    )
    result = project.run("--strict-markers", "--refcheck-html=run.html")
    assert "1 passed, 1 skipped" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--refcheck-device=gpu", "--refcheck-device=gpu must be one of auto, cuda, cpu, both"),
        ("--refcheck-require-gpu -o refcheck_device=cpu", "refcheck_device=cpu contradicts"),
        ("--refcheck-json=absent/run.json", "run.json cannot be written: No such file"),
        ("--refcheck-html=.", "cannot be written: Is a directory"),
        ("--refcheck-html=run --refcheck-json=./run", "give each its own file"),
        ("--refcheck-html test_it.py", "would overwrite test_it.py"),
    ],
)
def test_a_bad_option_is_refused_before_any_test(project, arguments, message):
    project.write("test_it.py", "def test_it(): open('ran', 'w').close()")
    result = project.run(*arguments.split())
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert message in result.stdout
    assert "Traceback" not in result.stdout
    assert not (project.folder / "ran").exists()


@pytest.mark.slow
def test_a_refcheck_that_cannot_be_imported_is_an_ordinary_error(project):
    project.write(
        "test_it.py", "import sys\nsys.modules['refcheck.plugins'] = None\nimport refcheck"
    )
    result = project.run()
    assert (result.returncode, "1 error" in result.stdout) == (pytest.ExitCode.INTERRUPTED, True)
