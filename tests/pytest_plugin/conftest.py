import json
import os
import subprocess
import sys
import textwrap

import pytest

PRELUDE = """\
import numpy as np, pytest, refcheck
from refcheck.testing import case_tests
x = np.linspace(1, 2, 100, dtype="float32")
def double(x): return 2 * x
def triple(x): return 3 * x
"""


class Project:
    """A user's folder, in which pytest runs as a process of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.write("pytest.ini", "[pytest]\n")

    def write(self, name, source):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(source))

    def tests(self, source, name="test_it.py"):
        self.write(name, PRELUDE + textwrap.dedent(source))

    def run(self, *arguments, gpu=False, **environment):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        hidden = {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
        return subprocess.run(
            [sys.executable, "-m", "pytest", "-ra", "-p", "no:hypothesispytest", *arguments],
            cwd=self.folder,
            env=inherited | hidden | {"COLUMNS": "200", "PY_COLORS": "0"} | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
            check=False,
        )

    def report(self, *arguments, **options):
        """The run, its JSON report, and that report's tests by name."""
        result = self.run("--refcheck-json=run.json", *arguments, **options)
        document = json.loads((self.folder / "run.json").read_text())
        return result, document, {t["id"].split("::")[-1]: t for t in document["tests"]}


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
