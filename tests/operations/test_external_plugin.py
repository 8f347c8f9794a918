"""A separate package adds its kernel and its command, with no change to refcheck."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support import ROOT, python

PACKAGE = Path(__file__).with_name("example_plugin")


@pytest.mark.slow
def test_a_package_installed_by_pip_is_listed_and_run(tmp_path):
    # pip builds in the source folder, which must stay clean.
    source, target = shutil.copytree(PACKAGE, tmp_path / "source"), tmp_path / "site"
    # With a setuptools that can build wheels, no index is needed.
    has_builder = find_spec("setuptools") and (
        find_spec("wheel") or find_spec("setuptools.command.bdist_wheel")
    )
    offline = ["--no-build-isolation", "--no-index"] if has_builder else []
    installed = python("-m", "pip", "install", "--no-deps", *offline, "--target", target, source)
    assert installed.returncode == 0, installed.stdout + installed.stderr

    def refcheck(*arguments):
        path = os.pathsep.join([str(target), str(ROOT)])
        return python("-m", "refcheck", *arguments, PYTHONPATH=path)

    assert "saxpy" not in python("-m", "refcheck", "list").stdout
    listed = refcheck("list")
    assert {"saxpy", "attention"} <= {line.split()[0] for line in listed.stdout.splitlines()}
    run = refcheck("run", "saxpy", "--device", "cpu")
    assert (run.returncode, run.stdout.splitlines()[-1]) == (0, "4 passed, 0 failed, 1 skipped")
    assert "PASSED  saxpy: size 129, on the emulator" in run.stdout
    assert refcheck("saxpy", 1000).stdout.startswith("PASSED")
    refused = refcheck("saxpy", 0)
    assert (refused.returncode, refused.stderr) == (
        2,
        "refcheck: the size must be 1 or more, not 0\n",
    )


def test_the_manual_shows_this_package():
    manual = (ROOT / "docs" / "plugins.md").read_text()
    code = (PACKAGE / "refcheck_saxpy.py").read_text().partition("\n\n")[2]
    assert code in manual
    assert 'saxpy = "refcheck_saxpy:plugin"' in manual
