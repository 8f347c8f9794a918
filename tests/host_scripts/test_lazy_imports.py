import importlib

import pytest

from refcheck.kernels.gpu_code import is_gpu_code


@pytest.mark.parametrize(("text", "is_for_gpu"), [("load_inline(...)", True), ("pass", False)])
def test_a_module_that_a_call_will_import_may_build_a_kernel(
    tmp_path, monkeypatch, text, is_for_gpu
):
    (tmp_path / "not_yet_imported.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)

    def forward(x):
        import not_yet_imported

        return not_yet_imported.ModelNew()(x)

    assert is_gpu_code(forward) == is_for_gpu


def test_code_that_is_loaded_by_name_may_be_for_a_gpu():
    assert is_gpu_code(lambda x: importlib.import_module("solution").ModelNew()(x))
