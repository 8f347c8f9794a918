"""A report as users get it. Diagnosis and renderers are loaded when they are first asked for."""

from dataclasses import dataclass
from functools import cached_property

from refcheck.report.records import Explanation, OutputRecord, ReportRecord


@dataclass(frozen=True)
class Output(OutputRecord):
    """How one output compared. Each error is NaN if a mismatch involves NaN."""

    @cached_property
    def _explanation(self) -> Explanation:
        if self._evidence is None:
            return Explanation()
        from refcheck.report.diagnosis import explain

        return explain(self, self._evidence)


@dataclass(frozen=True, repr=False)
class Report(ReportRecord):
    """The verdict and its evidence. It is true if the check passed."""

    outputs: tuple[Output, ...]

    def __repr__(self) -> str:
        from refcheck.report.text import to_text

        return to_text(self)

    def to_json(self) -> str:
        """Strict JSON, in the format that docs/reports.md describes."""
        from refcheck.report.json_form import to_json

        return to_json(self)

    def _repr_html_(self) -> str:
        from refcheck.report.html import body_of
        from refcheck.report.html.rendering import fragment

        return fragment(body_of(self))
