"""Each stage's kernel, alone."""

import numpy as np
import pytest
from numba import types

import refcheck
from refcheck.gpu import programs
from refcheck.gpu.numba_target import compile_ptx, has_numba_cuda
from refcheck_kernels.beam_search import plugins, scores, selection, stages, state
from tests.operations import broken_beam_search as broken
from tests.support import finding, normal


@pytest.mark.parametrize("plugin", plugins, ids=lambda plugin: plugin.name)
def test_cases(plugin, device):
    for case in plugin.cases:
        if device == "cuda" or not case.large:
            inputs = case.inputs(np.random.default_rng(0))
            options = {"strategy": case.strategy, "device": device}
            report = refcheck.validate(plugin.kernel, plugin.reference, inputs, **options)
            assert report.device == device
            assert not report.warnings or case.name == "1x1x1"


@pytest.mark.parametrize("plugin", plugins, ids=lambda plugin: plugin.name)
def test_the_usual_sizes_are_large_cases(plugin):
    large = [case.name for case in plugin.cases if case.large]
    assert large == ["32x4x30000", "8x4x31538", "128x4x32001"]


def test_the_exact_stages_pass_under_auto_too(device):
    refcheck.validate(state.init, stages.INIT.reference, stages.init_inputs(2, 3, 1), device=device)
    inputs = plugins[-1].cases[1].inputs(np.random.default_rng(1))
    assert refcheck.validate(state.update, stages.UPDATE.reference, inputs, device=device)


@pytest.mark.parametrize(("beams", "words"), [(1, 300), (4, 1), (5, 600), (40, 3)])
def test_top_k_has_the_very_order_of_the_reference(beams, words, device):
    values = np.float32([np.nan, -np.inf, -1e20, -1, -0.0, 0.0, 2, np.inf])
    log_probs = np.random.default_rng(beams).choice(values, (3 * beams, words))
    log_probs[:beams] = np.nan
    log_probs[beams : 2 * beams] = -np.inf
    inputs = stages.top_k_inputs(log_probs, beams)
    options = {"strategy": refcheck.Exact(), "device": device}
    assert refcheck.validate(selection.top_k, stages.TOP_K.reference, inputs, **options)


def test_one_thread_may_hold_all_the_best_words(device):
    log_probs = normal(4, 3 * selection.THREADS)
    log_probs[:, 7 :: selection.THREADS] += 10
    inputs = stages.top_k_inputs(log_probs, 4)
    assert refcheck.validate(selection.top_k, stages.TOP_K.reference, inputs, device=device)


def test_banned_words_and_nan_in_a_finished_row(device):
    logits, bias = normal(2, 300), normal(300)
    bias[3:290], logits[1] = -np.inf, np.nan
    inputs = stages.update_logits_inputs(logits, bias, np.array([False, True]), 2)
    stage = stages.UPDATE_LOGITS
    assert refcheck.validate(stage.kernel, stage.reference, inputs, device=device)


def test_an_index_from_another_batch_fails_on_a_tie():
    log_probs = np.tile(normal(2, 5), (2, 1))
    report = refcheck.check(
        refcheck.launcher(broken.indexes_within_the_batch),
        stages.TOP_K.reference,
        stages.top_k_inputs(log_probs, 2),
        strategy=stages.top_k_rule(log_probs, 2),
    )
    picked = log_probs.ravel()[report.outputs[0].actual]
    assert np.array_equal(picked, log_probs.ravel()[report.outputs[0].expected])
    assert "2 outside their group" in finding(report, "mismatch").message


@pytest.mark.parametrize(
    ("stage", "arguments", "message"),
    [
        (stages.BROADCAST, (normal(2, 3, dtype="float64"), normal(2)), "log_probs must be float32"),
        (stages.BROADCAST, (normal(2, 3), normal(3)), r"cum_log_probs must be float32 \(2,\)"),
        (stages.UPDATE_LOGITS, (normal(1, 3), normal(3), np.ones(1, bool), 3), "end_id=3"),
        (stages.TOP_K, (normal(3, 3), np.zeros(3, np.int32), 2), "beams=2"),
        (stages.TOP_K, (np.broadcast_to(np.float32(0), (2, 2**30)), None, 2), "int32 indices"),
    ],
)
def test_wrong_arguments_are_refused_before_a_launch(stage, arguments, message):
    with pytest.raises(refcheck.UsageError, match=message):
        stage.kernel(*arguments)


@pytest.mark.skipif(not has_numba_cuda(), reason="needs the extra 'cuda'")
@pytest.mark.parametrize("layout", ["C", pytest.param("A", marks=pytest.mark.slow)])
def test_the_kernels_compile_and_assemble(layout):
    flags, ids, sums = types.boolean[::1], types.int32[::1], types.float32[::1]
    rows, number = types.Array(types.float32, 2, layout), types.int64
    for kernel, signature in [
        (state.start_beams, (flags, ids, ids, sums, number, number)),
        (scores.log_softmax, (rows, sums, flags, number)),
        (scores.add_to_rows, (rows, sums)),
        (selection.select_best, (rows, ids, number)),
        (state.read_parents, (rows, ids, flags, ids, sums, ids, ids)),
        (state.replace_parents, (flags, ids, ids, ids, number, number)),
    ]:
        ptx = compile_ptx(kernel.py_func, signature, (7, 5))
        assert ".f64" not in ptx
        assert programs.assemble(ptx, (9, 0)).startswith(b"\x7fELF")
