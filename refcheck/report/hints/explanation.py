"""All that a report adds to a failed output's figures, as plain data that can be pickled."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from refcheck.report.hints.hint import Hint
from refcheck.report.hints.ranking import causes
from refcheck.report.hints.rounding import is_rounding
from refcheck.report.hints.survey import Survey, survey_of
from refcheck.report.hints.tolerance import passing_rule
from refcheck.strategies.pointwise import Pointwise
from refcheck.strategies.protocol import Element
from refcheck.strategies.tolerance import Tolerance

if TYPE_CHECKING:
    from refcheck.report.data import Output

_NEXT_WORST = 2
T = TypeVar("T")


@dataclass(frozen=True)
class Explanation:
    hints: tuple[Hint, ...] = ()
    # The worst mismatches after the output's `worst`; of a large output, the worst of a sample.
    next_worst: tuple[Element, ...] = ()
    would_pass: Pointwise | None = None
    # Whether that rule is for a sample or for sorted values, as the strategy's inner one.
    is_inner: bool = False
    # Whether a lower precision may be all that is wrong.
    may_be_rounding: bool = False


def _attempt(step: Callable[[], T]) -> T | None:
    """A report must print whatever has become of its data: a GPU may have faulted since."""
    try:
        with np.errstate(all="ignore"):
            return step()
    except Exception:
        return None


def _next_worst(survey: Survey) -> tuple[Element, ...]:
    output, evidence = survey.output, survey.evidence
    pair, wrong = evidence.pair, survey.seen[survey.is_wrong]
    if not pair.shape or survey.has_unwritten:
        return ()
    has_bounds = bool(np.all(wrong.allowed != 0))
    badness = np.nan_to_num(wrong.error / wrong.allowed if has_bounds else wrong.error, nan=np.inf)
    elements = []
    for _ in range(min(_NEXT_WORST + 1, len(wrong))):
        at = int(np.argmax(badness))
        badness[at] = -1
        position = survey.positions[survey.is_wrong][at]
        index = tuple(map(int, np.unravel_index(position, pair.shape)))
        element = pair._element(index, evidence.tolerance or Tolerance(), evidence.bound)
        elements.append(element if evidence.tolerance else replace(element, allowed=None))
    shown = output.worst and output.worst.index
    return tuple(element for element in elements if element.index != shown)[:_NEXT_WORST]


def explain(output: "Output") -> Explanation:
    evidence = output._evidence
    survey = None if evidence is None else _attempt(lambda: survey_of(output, evidence))
    if survey is None:
        return Explanation()
    is_noise = bool(_attempt(lambda: is_rounding(survey)))
    found = _attempt(lambda: causes(survey, is_noise)) or []
    # A tolerance that covers a bug would be taken for a remedy. Past a derived bound, noise
    # that fits no type is a bug too.
    kinds = {kind for kind, _ in found}
    is_excusable = kinds == {"precision"} or (is_noise and not kinds and not survey.is_derived)
    return Explanation(
        tuple(Hint(kind, message, output.name) for kind, message in found),
        _attempt(lambda: _next_worst(survey)) or (),
        _attempt(lambda: passing_rule(survey)) if is_excusable else None,
        not survey.evidence.pair.is_whole,
        kinds == {"precision"} or (survey.is_integer and not kinds),
    )
