"""The five stages: each one's kernel, its reference, its arguments and its rules."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from numpy.typing import NDArray

import refcheck
from refcheck_kernels.beam_search import scores, selection, state

Array = NDArray[Any]
Inputs = tuple[Any, ...]


class Size(NamedTuple):
    batch: int
    beams: int
    words: int

    def __str__(self) -> str:
        return f"{self.batch}x{self.beams}x{self.words}"

    @property
    def rows(self) -> int:
        return self.batch * self.beams


USUAL_SIZES = Size(32, 4, 30000), Size(8, 4, 31538), Size(128, 4, 32001)
START_ID, END_ID = 1, 2


@dataclass(frozen=True)
class Stage:
    name: str
    summary: str
    kernel: Any
    reference: Callable[..., Any]
    # What the kernel writes, in the order of its arguments.
    outputs: tuple[str, ...]
    # FasterTransformer's tolerance. A stage without one does no arithmetic that could round.
    tolerance: float | None = None

    @property
    def plugin_name(self) -> str:
        return f"beam-{self.name}"

    @property
    def function_name(self) -> str:
        return self.name.replace("-", "_")

    @property
    def parameters(self) -> str:
        return ", ".join(inspect.signature(self.kernel).parameters)

    def rule(self, original: bool) -> refcheck.Strategy:
        """Top-k's rule needs the scores, so `top_k_rule` makes that one."""
        if self.tolerance is None:
            return ZerosAreRight(refcheck.Exact())
        if original:
            return refcheck.Pointwise(atol=self.tolerance, round_expected=True)
        return refcheck.Auto()


@dataclass(frozen=True)
class ZerosAreRight:
    """`strategy`, for state that starts as zeros, such as `finished`.

    That a constant would pass is then no weakness to warn of: poison still shows a missing write.
    """

    strategy: refcheck.Strategy

    def __repr__(self) -> str:
        return repr(self.strategy)

    def judge(self, pair: refcheck.Pair) -> refcheck.Verdict:
        return replace(self.strategy.judge(pair), zeros_pass=False, constant_passes=False)


def update_in_place(
    log_probs: Array, finished: Array, lengths: Array, word_ids: Array, beams: int, end_id: int
) -> tuple[Array, ...]:
    """`beam_update` with the arguments of the device's update, which writes the words twice."""
    results = refcheck.references.beam_update(log_probs, word_ids, finished, lengths, end_id)
    return (*results, results[-1])


INIT = Stage(
    "init",
    "the state before the first step",
    state.init,
    refcheck.references.beam_init,
    ("finished", "lengths", "word_ids", "cum_log_probs"),
)
UPDATE_LOGITS = Stage(
    "update-logits",
    "bias and log-softmax, in place",
    scores.update_logits,
    refcheck.references.update_logits,
    ("logits",),
    tolerance=2e-5,
)
BROADCAST = Stage(
    "broadcast",
    "add each beam's sum to its row, in place",
    scores.broadcast,
    refcheck.references.broadcast,
    ("log_probs",),
    tolerance=1e-5,
)
TOP_K = Stage(
    "top-k",
    "the K best of each batch's K * V scores",
    selection.top_k,
    refcheck.references.top_k,
    ("ids",),
)
UPDATE = Stage(
    "update",
    "advance the beams, in place",
    state.update,
    update_in_place,
    ("cum_log_probs", "finished", "parent_ids", "lengths", "word_ids", "output_ids"),
)
STAGES = {stage.name: stage for stage in (INIT, UPDATE_LOGITS, BROADCAST, TOP_K, UPDATE)}


def init_inputs(batch: int, beams: int, start_id: int) -> Inputs:
    types = "bool", "int32", "int32", "float32"
    return (*(refcheck.out(batch * beams, dtype) for dtype in types), batch, beams, start_id)


def update_logits_inputs(logits: Array, bias: Array, finished: Array, end_id: int) -> Inputs:
    return refcheck.inout(logits), bias, finished, end_id


def broadcast_inputs(log_probs: Array, cum_log_probs: Array) -> Inputs:
    return refcheck.inout(log_probs), cum_log_probs


def top_k_inputs(log_probs: Array, beams: int) -> Inputs:
    return log_probs, refcheck.out(len(log_probs), "int32"), beams


def top_k_rule(log_probs: Array, beams: int) -> refcheck.Strategy:
    return refcheck.TopK(log_probs, groups=len(log_probs) // beams)


def update_inputs(
    log_probs: Array, ids: Array, finished: Array, lengths: Array, beams: int, end_id: int
) -> Inputs:
    return (
        log_probs,
        refcheck.out(ids.size, "float32"),
        refcheck.inout(finished),
        refcheck.out(ids.size, "int32"),
        refcheck.inout(lengths),
        refcheck.inout(ids),
        refcheck.out(ids.size, "int32"),
        beams,
        end_id,
    )
