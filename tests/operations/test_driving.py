"""What the drivers share."""

import argparse
import contextlib
import json
import os
import threading

import numpy as np
import pytest
from numba import cuda

import refcheck
from refcheck_kernels import driving
from refcheck_kernels.driving import memory, progress

GIB = 2**30


def flags(*arguments):
    parser = argparse.ArgumentParser()
    driving.add_common_arguments(parser)
    return parser.parse_args(list(map(str, arguments)))


@cuda.jit
def double_kernel(x, y):
    i = cuda.grid(1)
    if i < x.size:
        y[i] = 2 * x[i]


def double(x, y):
    double_kernel[1, 32](x, y)


marked_double = refcheck.launcher(double)
configured_double = double_kernel[1, 32]


@pytest.mark.parametrize("name", ["double", "marked_double", "configured_double"])
def test_a_chosen_kernel_gets_device_arrays_and_keeps_its_parameters(name, device):
    kernel = driving.chosen_kernel(flags("--kernel", f"{__name__}:{name}"), None)
    inputs = np.arange(9, dtype="f4"), refcheck.out(9, "f4")
    assert refcheck.validate(kernel, lambda x: 2 * x, inputs, device=device).device == device
    with pytest.raises(refcheck.UsageError, match="do not fit"):
        refcheck.check(kernel, lambda x, _: 2 * x, (*inputs, 3), device=device)


def test_a_kernel_with_no_launch_shape_is_refused():
    with pytest.raises(refcheck.UsageError, match="name a host function"):
        driving.chosen_kernel(flags("--kernel", f"{__name__}:double_kernel"), None)


def test_a_gpu_that_is_asked_for_must_be_there(monkeypatch):
    monkeypatch.setattr(refcheck, "has_gpu", lambda: True)
    assert [driving.on_gpu(flags("--device", d)) for d in ("auto", "both", "cpu")] == [1, 1, 0]
    monkeypatch.setattr(refcheck, "has_gpu", lambda: False)
    assert not driving.on_gpu(flags())
    with pytest.raises(refcheck.UnsupportedError, match="--device cuda needs a GPU"):
        driving.on_gpu(flags("--device", "cuda"))


def test_shapes():
    assert [driving.parse_shape(text) for text in ("2x3", "2X3", " 2, 3")] == [(2, 3)] * 3
    for text in ("", "2x", "2x0", "-1", "2.5", "1_0", "two", "9" * 5000):
        with pytest.raises(refcheck.UsageError, match=r"^--input '.*whole numbers"):
            driving.parse_shape(text, "--input")


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 8 * GIB),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "max"}, 8 * GIB),
        (
            {
                "proc/self/cgroup": "0::/jobs/mine",
                "sys/fs/cgroup/jobs/mine/memory.max": "max",
                "sys/fs/cgroup/jobs/memory.max": 4 * GIB,
                "sys/fs/cgroup/jobs/memory.current": 3 * GIB,
                "sys/fs/cgroup/jobs/memory.stat": f"anon 5\ninactive_file {GIB}",
            },
            2 * GIB,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/abc",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB,
                "sys/fs/cgroup/memory/memory.usage_in_bytes": GIB,
            },
            3 * GIB,
        ),
    ],
    ids=["no cgroup", "no limit", "version 2, set by a parent", "version 1, in a container"],
)
def test_free_memory_honours_cgroups(tmp_path, files, free):
    for name, content in {"proc/meminfo": f"MemAvailable: {8 * 2**20} kB", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert memory.free_host_bytes(tmp_path) == free


def test_on_the_emulator_device_memory_is_the_host_s(monkeypatch):
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 3 * GIB)
    driving.require_memory(flags("--device", "cpu"), 2 * GIB, GIB)
    with pytest.raises(refcheck.UsageError, match=r"needs 4.0 GiB of host memory, and 3.0 GiB is"):
        driving.require_memory(flags("--device", "cpu"), 2 * GIB, 2 * GIB)


@pytest.mark.gpu
def test_a_problem_too_large_for_the_gpu():
    driving.require_memory(flags(), 0, 2**20)
    with pytest.raises(refcheck.UsageError, match=r"1\.0 PiB of GPU memory"):
        driving.require_memory(flags(), 0, 2**50)


def test_a_long_run_is_announced_and_shows_progress(monkeypatch):
    lines, has_progress = [], threading.Event()

    def say(line):
        lines.append(line)
        if "so far" in line:
            has_progress.set()

    monkeypatch.setattr(progress, "_say", say)
    monkeypatch.setattr(progress, "_interval", lambda estimate: 0.001)
    with driving.announcing(flags("--device", "cpu"), 10, 1, "a short job"):
        assert not lines
    with driving.announcing(flags("--device", "cpu"), 600, 2, "a long job"):
        assert lines[0].startswith("a long job will take about 5 min on the emulator")
        assert has_progress.wait(60)
    assert lines[-1].startswith("a long job: done in")


def test_nothing_is_announced_on_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(refcheck, "has_gpu", lambda: True)
    with driving.announcing(flags(), 600, 1, "a long job"):
        assert capsys.readouterr().err == ""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "a.ini").write_bytes("\ufeffa = é\r\nb\rc\n".encode(encoding))
    assert driving.read_text_file(tmp_path / "a.ini") == "a = é\nb\nc\n"


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    (tmp_path / "binary").write_bytes(b"\x93NUMPY\x01\x00")
    for name, reason in [("binary", "not a text file"), ("absent", "cannot be read")]:
        with pytest.raises(refcheck.UsageError, match=f"{name} .*{reason}"):
            driving.read_text_file(tmp_path / name)


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), driving.atomic_write(path) as file:
        file.write("new")
        file.flush()
        raise KeyboardInterrupt
    assert (os.listdir(tmp_path), path.read_text()) == (["a.txt"], "old")


def test_a_file_that_appears_during_a_write_is_kept(tmp_path):
    path = tmp_path / "a.txt"
    refusal = pytest.raises(refcheck.UsageError, match="already exists")
    with refusal, driving.atomic_write(path, replace=False) as file:
        file.write("mine")
        path.write_text("theirs")
    assert (os.listdir(tmp_path), path.read_text()) == (["a.txt"], "theirs")


def test_a_write_to_redirected_standard_output_keeps_what_was_printed(tmp_path):
    path = tmp_path / "log.txt"
    with path.open("w") as log, contextlib.redirect_stdout(log):
        print("before")
        with driving.atomic_write(path) as file:
            file.write("report\n")
        print("after")
    assert path.read_text() == "before\nreport\nafter\n"


def test_reports_are_written_with_a_version(tmp_path):
    path = tmp_path / "reports.json"
    right, wrong = refcheck.compare([1.0], [1.0]), refcheck.compare([np.nan], [1.0])
    for reports, passed in [({"a": right}, True), ({"a": right, "b": wrong}, False), ({}, False)]:
        driving.write_reports(flags("--json", path), reports)
        document = json.loads(path.read_text())
        assert (document["format"], document["version"]) == ("refcheck-driver", 1)
        assert document["passed"] is passed
        assert [check["name"] for check in document["checks"]] == list(reports)
