import numpy as np
import pytest

import refcheck
from refcheck.references import update_logits

pytest.importorskip("numba_cuda")

from numba import types

from refcheck_kernels.beam_search import plugins, scores, stages
from refcheck_kernels.beam_search import tuned_log_softmax as tuned
from tests.support import normal
from tests.tuned.picking import count_launches, ptx_of, validate_workload

launch = refcheck.launcher(tuned.launch)
(PLUGIN,) = (plugin for plugin in plugins if plugin.kernel is scores.update_logits)
ROOM_TO_SHIFT = tuned.LINE - 1
SMALLEST_TILE = tuned.SLOT_STEP * tuned.THREADS - ROOM_TO_SHIFT
LARGEST_TILE = tuned.MOST_SLOTS * tuned.THREADS - ROOM_TO_SHIFT
FOUR_TILES = 4 * tuned.TILE_SLOTS * tuned.THREADS


def inputs_of(logits, bias=None):
    """The third row is finished."""
    bias = np.cos(np.arange(logits.shape[1]), dtype=np.float32) if bias is None else bias
    return stages.update_logits_inputs(logits, bias, np.arange(len(logits)) == 2, 5)


@pytest.mark.parametrize(
    "words",
    [
        *(SMALLEST_TILE - 1, SMALLEST_TILE, SMALLEST_TILE + 1),
        *(LARGEST_TILE, LARGEST_TILE + 1, FOUR_TILES - 1, FOUR_TILES + 1),
    ],
)
def test_words_around_a_tile(words, device):
    # These rows are shifted by the least and by the most.
    logits = 3 * normal(3, words // tuned.LINE * tuned.LINE + tuned.LINE + ROOM_TO_SHIFT)
    assert refcheck.validate(launch, update_logits, inputs_of(logits[:, :words]), device=device)


@pytest.mark.parametrize("words", [1031, LARGEST_TILE + 1])
def test_special_values_under_the_original_rule(words, device):
    logits, bias = 3 * normal(8, words), normal(words)
    bias[3:900] = -np.inf
    logits[0] += 100
    logits[1, :-1] = logits[3] = -np.inf
    logits[2] = logits[4, 1] = np.nan
    logits[5, 1], logits[6] = np.inf, logits[6] - 100
    logits[7, 1000:] = -np.inf
    rule = refcheck.Pointwise(atol=2e-5, equal_nan=True, round_expected=True)
    inputs = inputs_of(logits, bias)
    assert refcheck.validate(launch, update_logits, inputs, strategy=rule, device=device)


def test_a_block_may_take_several_rows(monkeypatch, device):
    monkeypatch.setattr(tuned, "MOST_BLOCKS", 2)
    assert refcheck.validate(launch, update_logits, inputs_of(normal(7, 1031)), device=device)


def test_what_fits():
    logits, bias = normal(4, 4096), normal(4096)
    assert tuned.fits(logits, bias) and tuned.fits(logits[:, 1:2000], bias[1:2000])
    assert not tuned.fits(logits[:, :1023], bias[:1023])
    assert not tuned.fits(logits[:, ::2], bias[:2048])
    assert not tuned.fits(logits[:, :2048], bias[::2])
    assert not tuned.fits(logits[::-1], bias)


def test_a_row_stays_in_registers():
    rows, flags = types.float32[:, ::1], types.boolean[::1]
    kernel = tuned.log_softmax_kernel(tuned.MOST_SLOTS, True)
    ptx = ptx_of(kernel, rows, types.float32[::1], flags, types.int64, types.int64)
    assert ".local" not in ptx and ".f64" not in ptx


@pytest.mark.gpu
def test_the_workload_gets_the_tuned_kernel(monkeypatch):
    launches = count_launches(monkeypatch, tuned)
    assert validate_workload(PLUGIN, *PLUGIN.workloads) and launches


@pytest.mark.gpu
@pytest.mark.parametrize("words", [50257, LARGEST_TILE + 2])
def test_between_guard_pages(words):
    inputs, guard = inputs_of(3 * normal(5, words)), refcheck.InvalidRegion("pages")
    assert refcheck.validate(PLUGIN.kernel, update_logits, inputs, guard=guard, device="cuda")


def test_a_sweep(device, monkeypatch):
    launches = count_launches(monkeypatch, tuned)
    kernel = PLUGIN.kernel if device == "cuda" else refcheck.launcher(tuned.launch)
    cases, most_words = (150, 20000) if device == "cuda" else (6, SMALLEST_TILE)

    def build(rng, rows, words, padding):
        logits = 3 * rng.standard_normal((rows, words + padding), np.float32)
        return kernel, update_logits, inputs_of(logits[:, padding:])

    sizes = {"rows": (1, 6), "words": (tuned.LEAST_WORDS, most_words), "padding": [0, 1, 7]}
    assert refcheck.sweep(build, sizes, cases=cases, device=device)
    assert len(launches) >= cases
