import pytest

from refcheck.toolchain import toolkit


@pytest.mark.parametrize(("release", "matches"), [("13.1", True), ("13.5", False)])
def test_nvcc_must_be_of_the_headers_release(tmp_path, monkeypatch, release, matches):
    for folder in ("bin", "include"):
        (tmp_path / folder).mkdir()
    (tmp_path / "include" / "cuda_runtime_api.h").write_text("#define CUDART_VERSION 13010")
    (nvcc := tmp_path / "bin" / "nvcc").write_text(f"#!/bin/sh\necho release {release}, V")
    nvcc.chmod(0o755)
    monkeypatch.setattr(toolkit, "nvcc", lambda: nvcc)
    reason = toolkit.why_no_host_code()
    assert reason is None if matches else "nvidia-cuda-nvcc==13.1.*" in reason
