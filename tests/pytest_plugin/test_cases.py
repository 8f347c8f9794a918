"""One line makes a test of each registered case."""

import pytest

from refcheck import UsageError, plugins
from refcheck.testing import case_tests

PACKAGE = """
    import numpy as np, refcheck
    def plugin(name, kernel, **options):
        def inputs(rng): return (rng.standard_normal(10, np.float32),)
        cases = [
            refcheck.Case("small", inputs, **options), refcheck.Case("big", inputs, large=True)
        ]
        return refcheck.Plugin(name=name, kernel=kernel, reference=lambda x: 2 * x, cases=cases)
    loose = refcheck.Pointwise(atol=0.5)
    plugins = [
        plugin("mine-right", lambda x: x + x),
        plugin("mine-wrong", lambda x: 2 * x + 0.25),
        plugin("mine-loose", lambda x: 2 * x + 0.25, strategy=loose),
    ]
"""


@pytest.fixture
def registered(project):
    project.write("mine.py", PACKAGE)
    project.write("mine-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
    project.write(
        "mine-1.dist-info/entry_points.txt",
        "[refcheck.kernels]\nmine = mine:plugins\nmine-broken = absent:plugin\n",
    )
    return project


@pytest.mark.slow
def test_every_registered_case_is_a_test(registered):
    registered.tests("test_kernels = case_tests()")
    registered.write("conftest.py", "def pytest_itemcollected(item): print(item.nodeid)")
    result, _, tests = registered.report("-s", "-k", "mine-")
    for plugin in plugins.load_registry().plugins.values():
        assert result.stdout.count(f"::test_kernels[{plugin.name}-") >= len(plugin.cases)
    assert {name[len("test_kernels[mine-") : -1]: t["status"] for name, t in tests.items()} == {
        "broken": "failed",
        "right-small": "passed",
        "wrong-small": "failed",
        "loose-small": "passed",
        **{f"{name}-big": "skipped" for name in ("right", "wrong", "loose")},
    }
    assert "the plugin mine-broken is broken: absent:plugin could not be loaded" in result.stdout
    assert "SKIPPED [3] test_it.py:6: needs a GPU" in result.stdout


@pytest.mark.slow
def test_names_objects_and_options_and_a_large_case_in_a_gpu_job(registered):
    registered.tests(
        """
        import mine
        test_named = case_tests("mine-right")
        test_object = case_tests(mine.plugins[1], strategy=mine.loose)
        """
    )
    _, _, tests = registered.report("--refcheck-require-gpu")
    assert {name: test["status"] for name, test in tests.items()} == {
        "test_named[mine-right-small]": "passed",
        "test_named[mine-right-big]": "failed",
        "test_object[mine-wrong-small]": "passed",
        "test_object[mine-wrong-big]": "failed",
    }


@pytest.mark.slow
def test_an_unknown_name_stops_the_run_at_the_users_line(project):
    project.tests('test_kernels = case_tests("hgem")')
    result, document, _ = project.report()
    assert (result.returncode, document["passed"]) == (pytest.ExitCode.INTERRUPTED, False)
    assert "test_it.py:6: in <module>" in result.stdout
    assert "testing/__init__.py" not in result.stdout
    assert "no kernel is named 'hgem'; there are: " in document["tests"][0]["reason"]


def test_no_plugin_at_all_is_an_error(monkeypatch):
    monkeypatch.setattr(plugins, "entry_points", lambda group: [])
    with pytest.raises(UsageError, match="no kernel is registered"):
        case_tests()


def test_a_list_of_names_is_refused():
    with pytest.raises(UsageError, match=r"got list; .* each as its own argument"):
        case_tests(["reduce"])
