"""Right kernels, written as tutorials write them, pass with no finding."""

import pytest

from refcheck import validate
from tests.corpus.catalogue import BUILDERS


@pytest.mark.parametrize("name", BUILDERS)
def test_passes_on_the_emulator(name):
    case = BUILDERS[name]()
    report = validate(
        case.kernel, case.reference, case.inputs, strategy=case.strategy, device="cpu"
    )
    assert report.device == "cpu"
    assert not report.warnings, report
    assert all(output.checked == output.size > 0 for output in report.outputs)
