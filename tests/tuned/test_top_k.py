import numpy as np
import pytest

import refcheck
from refcheck.references import top_k

pytest.importorskip("numba_cuda")

from numba import types

from refcheck_kernels.beam_search import plugins, selection, stages
from refcheck_kernels.beam_search import tuned_top_k as tuned
from tests.support import normal
from tests.tuned.picking import count_launches, ptx_of, validate_workload

launch = refcheck.launcher(tuned.launch)
(PLUGIN,) = (plugin for plugin in plugins if plugin.kernel is selection.top_k)
SEGMENT = tuned.THREADS


def in_the_very_order(log_probs, beams, device):
    inputs = stages.top_k_inputs(log_probs, beams)
    return refcheck.validate(launch, top_k, inputs, strategy=refcheck.Exact(), device=device)


@pytest.mark.parametrize("words", [SEGMENT + extra for extra in (-1, 0, 1, 2, 3, 4, 5, 8)])
def test_words_around_a_segment(words, device):
    inputs = stages.top_k_inputs(normal(6, words), 3)
    assert refcheck.validate(launch, top_k, inputs, device=device)


@pytest.mark.parametrize("word", [0, 2, SEGMENT - 3, SEGMENT - 1, SEGMENT, -3, -1])
def test_the_best_may_lie_outside_the_whole_vectors(word, device):
    # Each row starts at another alignment, and the padding would win if it were read.
    padded = np.full((4, 3 * SEGMENT + 9), 99, np.float32)
    log_probs = padded[:, 1:-2]
    log_probs[:] = normal(*log_probs.shape)
    log_probs[:, word] = 10
    assert in_the_very_order(log_probs, 1, device)


@pytest.mark.parametrize("step", [1, 32, SEGMENT])
def test_the_best_may_share_a_segment_a_lane_or_a_thread(step, device):
    log_probs = normal(5, 5 * SEGMENT)
    log_probs[2, 7::step][:5] += 10
    assert in_the_very_order(log_probs, 5, device)


@pytest.mark.parametrize(("beams", "words"), [(1, 2100), (4, 1), (5, 2100), (40, 3)])
def test_ties_and_special_values(beams, words, device):
    values = np.float32([np.nan, -np.inf, -1e20, -1, -0.0, 0.0, 2, np.inf])
    rng = np.random.default_rng(beams)
    batches = [values[:1], values[1:2], values[:2], values[:6], values]
    log_probs = np.concatenate([rng.choice(some, (beams, words)) for some in batches])
    log_probs[beams - 1, -1] = -np.inf
    assert in_the_very_order(log_probs, beams, device)


def test_segments_grow_when_there_would_be_too_many(device):
    assert in_the_very_order(np.rint(3 * normal(33, 31 * SEGMENT + 1)), 33, device)


def test_what_fits():
    log_probs = normal(4, 4096)
    assert tuned.fits(log_probs, 4) and tuned.fits(log_probs[:, 1:2000], 2)
    assert not tuned.fits(log_probs[:, :1023], 4)
    assert not tuned.fits(log_probs[:, ::2], 4)
    assert not tuned.fits(np.broadcast_to(log_probs[0], (1025, 4096)), 1025)


def test_the_scores_stay_in_registers_and_come_as_vectors():
    ptx = ptx_of(tuned.select_best, types.float32[:, ::1], types.int32[::1], *[types.int64] * 4)
    assert ".local" not in ptx and ".f64" not in ptx
    assert ptx.count("ld.global.v4") >= tuned.DEPTH


@pytest.mark.gpu
def test_the_workload_gets_the_tuned_kernel(monkeypatch):
    launches = count_launches(monkeypatch, tuned)
    assert validate_workload(PLUGIN, *PLUGIN.workloads) and launches


@pytest.mark.gpu
def test_between_guard_pages():
    inputs, guard = stages.top_k_inputs(normal(9, 50257), 3), refcheck.InvalidRegion("pages")
    assert refcheck.validate(PLUGIN.kernel, top_k, inputs, guard=guard, device="cuda")


def test_a_sweep(device, monkeypatch):
    launches, cases = count_launches(monkeypatch, tuned), 150 if device == "cuda" else 10
    kernel = PLUGIN.kernel if device == "cuda" else refcheck.launcher(tuned.launch)

    def build(rng, batch, beams, words, padding):
        log_probs = np.rint(8 * rng.standard_normal((batch * beams, words + padding), np.float32))
        return kernel, top_k, stages.top_k_inputs(log_probs[:, padding:], beams)

    sizes = {"batch": (1, 3), "beams": (1, 9), "words": (SEGMENT, 9000), "padding": [0, 1, 6]}
    assert refcheck.sweep(build, sizes, cases=cases, strategy=refcheck.Exact(), device=device)
    assert len(launches) >= cases
