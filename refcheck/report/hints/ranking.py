"""Which hints to give, and in what order."""

from refcheck.report.hints import precision
from refcheck.report.hints.constant import constant
from refcheck.report.hints.edge import edge
from refcheck.report.hints.fitting import Fit
from refcheck.report.hints.hint import HintKind
from refcheck.report.hints.linear import scaled_or_offset
from refcheck.report.hints.moved import shifted, transposed
from refcheck.report.hints.overflow import overflow, overflow_within
from refcheck.report.hints.periodic import periodic
from refcheck.report.hints.places import Places
from refcheck.report.hints.survey import Survey

Cause = tuple[HintKind, str]


def _by_place(survey: Survey | None) -> Cause | None:
    if survey is None or survey.is_sorted or survey.is_wrong.all():
        return None
    frames = [Places(survey, survey.output.shape)]
    if len(frames[0].axes) > 1:
        frames.append(Places(survey, (survey.output.size,)))
    for places in frames:
        if message := edge(places):
            return "edge", message
        if message := periodic(places):
            return "periodic", message
    return None


def _best_model(survey: Survey, linear: Fit | None) -> Fit | None:
    fits = [linear] if linear and linear.is_everywhere else []
    if survey.can_look_around and survey.output.size > 1:
        fits += filter(None, (transposed(survey), shifted(survey)))
    # Of models that explain as much, the first is the simpler, unless another is far closer.
    best = None
    for fit in fits:
        if best is None or (fit.explained, best.left) > (best.explained, max(4 * fit.left, 1e-3)):
            best = fit
    return best


def causes(survey: Survey, is_rounding: bool) -> list[Cause]:
    """A cause that accounts for every value also accounts for where the mismatches fall."""
    if message := overflow(survey):
        return [("overflow", message)]
    if message := constant(survey):
        return [("constant", message)]
    if message := precision.rounded(survey):
        return [("precision", message)]
    linear, noise = scaled_or_offset(survey), precision.noisy(survey) if is_rounding else None
    if noise and linear and linear.kind == "scaled" and precision.is_truncation(survey):
        return [("precision", noise)]
    if model := _best_model(survey, linear):
        return [(model.kind, model.message)]
    place = _by_place(survey)
    if noise:
        return [("precision", noise)] if place is None else _noise_or_place(survey, noise, place)
    place = place or _by_place(survey.without_noise())
    found = [place] if place else []
    # Scattered elements that are off by a constant are common among unrelated faults.
    if place and linear:
        found.append((linear.kind, linear.message))
    if message := overflow_within(survey):
        found.append(("overflow", message))
    return found


def _noise_or_place(survey: Survey, noise: str, place: Cause) -> list[Cause]:
    """On smooth data, even noise fails in one stretch. A real fault there stands above it."""
    wrong, right = survey.wrong, survey.right
    stands_out = len(right) >= 0.1 * len(wrong) and wrong.error.mean() > 4 * right.error.max()
    return [place] if stands_out else [("precision", noise)]
