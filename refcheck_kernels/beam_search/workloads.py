"""What `refcheck bench` times of the two stages that have tuned kernels."""

from functools import cache
from typing import Any

import numpy as np

import refcheck
from refcheck_kernels.beam_search import stages
from refcheck_kernels.beam_search.model import random_bias, random_scores
from refcheck_kernels.beam_search.stages import END_ID, Inputs, Size
from refcheck_kernels.tuning import peers

# The vocabulary is GPT-2's.
SIZE = Size(128, 4, 50257)
_SCORE_BYTES = 4 * SIZE.rows * SIZE.words


def _live_logits(rng: np.random.Generator) -> Inputs:
    logits, bias = random_scores(SIZE.rows, SIZE.words, rng), random_bias(SIZE.words, rng)
    return stages.update_logits_inputs(logits, bias, np.zeros(SIZE.rows, bool), END_ID)


def _scores(rng: np.random.Generator) -> Inputs:
    return stages.top_k_inputs(random_scores(SIZE.rows, SIZE.words, rng), SIZE.beams)


@refcheck.launcher
def torch_log_softmax(logits: Any, bias: Any, finished: Any, end_id: int) -> Any:
    """The workload has no finished row, so the peer is spared looking for one."""
    return (peers.tensor(logits) + peers.tensor(bias)).log_softmax(1)


@cache
def _batch_starts(batch: int, scores_in_a_batch: int, device: Any) -> Any:
    return peers.pytorch().arange(batch, device=device)[:, None] * scores_in_a_batch


@refcheck.launcher
def torch_top_k(log_probs: Any, ids: Any, beams: int) -> Any:
    scores = peers.tensor(log_probs).view(-1, beams * log_probs.shape[1])
    return (scores.topk(beams).indices + _batch_starts(*scores.shape, scores.device)).flatten()


WORKLOADS = {
    stages.UPDATE_LOGITS.name: [
        refcheck.Workload(
            f"bias and log-softmax of {SIZE.rows}x{SIZE.words}",
            _live_logits,
            # Auto runs the reference many times, which takes too long at this size.
            strategy=stages.UPDATE_LOGITS.rule(original=True),
            bytes=2 * _SCORE_BYTES + 4 * SIZE.words,
            baseline=torch_log_softmax,
            baseline_name="torch.log_softmax(logits + bias)",
            target=2,
        )
    ],
    stages.TOP_K.name: [
        refcheck.Workload(
            f"top {SIZE.beams} of {SIZE.batch}x{SIZE.beams * SIZE.words}",
            _scores,
            # The kernels keep the reference's very order, ties included.
            strategy=refcheck.Exact(),
            bytes=_SCORE_BYTES + 4 * SIZE.rows,
            baseline=torch_top_k,
            baseline_name="torch.topk",
            target=5,
        )
    ],
}
