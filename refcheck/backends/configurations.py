"""A backend's runs with another configuration of each autotuned kernel."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from refcheck.backends.base import Backend, Outcome
from refcheck.backends.poison import FillPatterns
from refcheck.findings import Finding


@dataclass(frozen=True)
class _Configured:
    backend: Backend
    number: int

    def run(self, fill: FillPatterns) -> Outcome:
        return self.backend.run(fill._replace(configuration=self.number))


def other_configurations(backend: Backend, first: Outcome) -> Iterator[Backend]:
    """A user's GPU may pick any, so each must pass. `first` is a run of `backend` itself."""
    return (_Configured(backend, number) for number in range(1, first.configurations))


def naming_configuration(findings: Iterable[Finding], outcome: Outcome) -> tuple[Finding, ...]:
    """The emulator's own findings name theirs already."""

    def named(finding: Finding) -> Finding:
        if not outcome.configured or any(name in finding.message for name in outcome.configured):
            return finding
        names = "; ".join(outcome.configured)
        return replace(finding, message=f"{finding.message} (in {names})")

    return tuple(map(named, findings))
