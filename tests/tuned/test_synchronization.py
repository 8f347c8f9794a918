"""Each tuned kernel passes on the emulator, and fails without any one of its waits or barriers."""

import inspect
import re
import runpy
from typing import Any, NamedTuple

import numpy as np
import pytest

import refcheck
from refcheck import references

pytest.importorskip("numba_cuda")
from refcheck_kernels.tuning import hardware
from tests.tuned import test_attention as attention
from tests.tuned import test_contraction as contraction
from tests.tuned import test_hgemm as hgemm
from tests.tuned import test_log_softmax as log_softmax
from tests.tuned import test_tensor_core_attention as tensor_cores
from tests.tuned import test_top_k as top_k

pytestmark = pytest.mark.slow
ORDERING = re.compile(
    r" +((cuda|hopper)\.)?(sync\w+|wait_for_\w+|show_to_copy_engine|start_products|acquire_map)\("
)


class Tuned(NamedTuple):
    module: Any
    reference: Any
    inputs: Any


def rng():
    return np.random.default_rng(0)


KERNELS = {
    "attention": Tuned(
        attention.tuned,
        references.local_attention,
        lambda: attention.operands((1, 200, 1, 16), 150),
    ),
    "contraction": Tuned(
        contraction.tuned,
        contraction.contraction,
        lambda: contraction.operands("ik,kj->ij", i=128, j=128, k=48),
    ),
    "hgemm": Tuned(hgemm.tuned, references.gemm, lambda: hgemm.operands(rng(), 130, 504, 330)),
    "log_softmax": Tuned(
        log_softmax.tuned,
        log_softmax.update_logits,
        lambda: log_softmax.inputs_of(log_softmax.normal(7, 1031)),
    ),
    "tensor_cores": Tuned(
        tensor_cores.tensor_cores,
        references.local_attention,
        lambda: tensor_cores.operands(rng(), 1, 300, 1, 16, 200),
    ),
    "top_k": Tuned(
        top_k.tuned,
        top_k.top_k,
        lambda: top_k.stages.top_k_inputs(top_k.normal(6, 2 * top_k.SEGMENT), 3),
    ),
}


def lines_of(name):
    return inspect.getsource(KERNELS[name].module).splitlines()


@pytest.fixture
def check(tmp_path, monkeypatch):
    # So that a block has several turns.
    monkeypatch.setattr(hardware, "multiprocessors", lambda: 2)

    def check(name, lines):
        path = tmp_path / "tuned.py"
        path.write_text(re.sub(r"(?m)^MOST_BLOCKS = .*", "MOST_BLOCKS = 2", "\n".join(lines)))
        launch, (_, reference, inputs) = runpy.run_path(str(path))["launch"], KERNELS[name]
        return refcheck.check(refcheck.launcher(launch), reference, inputs(), device="cpu")

    return check


@pytest.mark.parametrize("name", KERNELS)
def test_as_it_is(check, name):
    report = check(name, lines_of(name))
    assert report.passed, report
    assert not any("tensor map" in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("name", "number"),
    [
        (name, n)
        for name in KERNELS
        for n, line in enumerate(lines_of(name))
        if ORDERING.match(line)
    ],
)
def test_without_one_line(check, name, number):
    lines = lines_of(name)
    removed = lines[number].strip()
    lines[number] = lines[number].replace(removed, "pass")
    report = check(name, lines)
    if "acquire_map" in removed:
        # It matters only if an earlier launch had another map there.
        assert any("tensormap::generic.acquire" in warning for warning in report.warnings)
    elif (name, lines[number - 1].strip()) == ("tensor_cores", "is_spoiled = False"):
        # The shuffles after it also wait for the loads of the queries.
        assert report.passed, report
    else:
        assert {"race", "barrier"} & {finding.kind for finding in report.findings}, report
