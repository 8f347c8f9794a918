import json
import os
import sys
import textwrap

import pytest

import refcheck
from refcheck.cli import main
from refcheck.gpu.driver import why_no_gpu
from refcheck.toolchain import toolkit
from tests.support import python

PLUGIN = """
    import numpy as np
    import refcheck

    plugin = refcheck.Plugin(
        name="{name}",
        kernel=lambda x: {kernel},
        reference=lambda x: 2 * x,
        cases=[refcheck.Case("small", lambda rng: (rng.random({size}),), large={large})],
    )
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Registers a module as pip would."""

    def install(name, source=PLUGIN, kernel="x + x", size=5, large=False):
        module = f"plugin_{name}_{tmp_path.name}"
        text = textwrap.dedent(source).format(name=name, kernel=kernel, size=size, large=large)
        (tmp_path / f"{module}.py").write_text(text)
        folder = tmp_path / f"{module}-1.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1\n")
        (folder / "entry_points.txt").write_text(f"[refcheck.kernels]\n{name} = {module}:plugin\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


def test_list(install, capsys):
    install("twice")
    assert main(["list"]) == 0
    assert {line.split()[0] for line in capsys.readouterr().out.splitlines()} >= {"reduce", "twice"}
    assert main(["list", "reduce"]) == 0
    assert "48x8x512x512" in capsys.readouterr().out


def test_run_validates_the_reduction(device, capsys, tmp_path):
    where = "auto" if device == "cuda" else "cpu"
    assert main(["run", "reduce", "--device", where, "--json", str(tmp_path / "run.json")]) == 0
    output = capsys.readouterr().out
    assert ("SKIPPED" in output) == (device == "cpu")
    document = json.loads((tmp_path / "run.json").read_text())
    assert (document["format"], document["version"], document["passed"]) == (
        "refcheck-run",
        1,
        True,
    )
    assert {case["report"]["device"] for case in document["cases"] if "report" in case} == {device}


def test_a_wrong_kernel_exits_1_and_says_where(install, capsys):
    install("wrong", kernel="3 * x")
    assert main(["run", "wrong"]) == 1
    assert "first result[0]" in capsys.readouterr().out


@pytest.mark.parametrize("source", ["import no_such_module", "raise SystemExit", "plugin = 3"])
def test_a_broken_plugin_is_reported_and_hides_no_other(install, capsys, source):
    install("broken", source)
    install("twice")
    assert main(["list"]) == 0
    listed = capsys.readouterr()
    assert "twice" in listed.out
    assert "the plugin broken is broken" in listed.err
    assert main(["run", "broken", "twice"]) == 1
    assert "PASSED  twice" in capsys.readouterr().out
    assert main(["run", "twice"]) == 0


def test_a_case_that_cannot_be_built_hides_no_other(install, capsys):
    install("careless", size=-1)
    install("twice")
    assert main(["run", "careless", "twice"]) == 1
    assert "1 passed, 1 failed" in capsys.readouterr().out


@pytest.mark.slow
def test_jobs_print_and_store_what_one_process_does(install, device, capsys, tmp_path):
    install("wrong", kernel="3 * x")
    install("careless", size=-1)
    files, seen = [tmp_path / "run.json", tmp_path / "run.html"], []
    for jobs in ("1", "2"):
        flags = ["--jobs", jobs, "--device", device, "--json", files[0], "--html", files[1]]
        assert main(["run", "wrong", "careless", "beam-init", *map(str, flags)]) == 1
        seen.append([capsys.readouterr().out, *(file.read_text() for file in files)])
    assert seen[0] == seen[1]
    assert "passed, 2 failed" in seen[0][0]


@pytest.mark.slow
def test_a_kernel_that_kills_its_job_is_a_crash_and_hides_no_other(install):
    install("deadly", kernel="__import__('os')._exit(3)")
    install("twice")
    path = os.pathsep.join(sys.path)
    result = python("-m", "refcheck", "run", "deadly", "twice", "--jobs", "2", PYTHONPATH=path)
    assert result.returncode == 1
    assert "crash" in result.stdout and "PASSED  twice" in result.stdout


@pytest.mark.slow
def test_a_case_that_cannot_run_in_its_job_gets_another_try(install, capsys):
    install("hungry", size=f"5 if __import__('os').getpid() == {os.getpid()} else 2**50")
    install("twice")
    assert main(["run", "hungry", "twice", "--jobs", "2"]) == 0


def test_only_the_command_line_looks_for_a_kernel_in_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "kernel_beside.py").write_text("raise ImportError('it was found')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(filter(None, sys.path)))
    with pytest.raises(refcheck.UsageError, match="No module named"):
        refcheck.find_kernel("kernel_beside:kernel")
    assert main(["hgemm", "--kernel", "kernel_beside:kernel"]) == 2
    with pytest.raises(refcheck.UsageError, match="it was found"):
        refcheck.find_kernel("kernel_beside:kernel")


def test_running_no_case_fails(install, capsys):
    install("huge", large=True)
    assert main(["run", "huge", "--device", "cpu"]) == 1
    assert "no case ran" in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments",
    [[], ["fly"], ["run", "nothing"], ["run", "--device", "tpu"], ["run", "--json", "no/such/file"]]
    + [["run", "--jobs", "0"], ["run", "--jobs", "2", "--scheduler", "unused"]]
    + [["run", "--device", "cuda"]] * bool(why_no_gpu()),
)
def test_bad_usage_exits_2_in_one_line(arguments, capsys):
    assert main(arguments) == 2
    output = capsys.readouterr()
    assert (output.out, len(output.err.splitlines())) == ("", 1)


@pytest.mark.slow
def test_doctor(device):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    result = python("-m", "refcheck", "doctor", **hidden)
    assert (result.returncode, result.stderr) == (0, "")
    assert "emulator     works" in result.stdout
    assert ("CUDA C++     works" if toolkit.nvrtc_version() else "extra 'cpp'") in result.stdout
    assert ("GPU          none" if device == "cpu" else "GPU          works") in result.stdout
    assert ("GPU timing   by " in result.stdout) == (device == "cuda")
