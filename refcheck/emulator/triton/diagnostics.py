"""Findings in Triton's words."""

from dataclasses import replace

from refcheck.emulator.engine.assembler import Executable
from refcheck.emulator.engine.diagnostics import Caution, Diagnosis, Diagnostic
from refcheck.emulator.engine.launch import Result
from refcheck.emulator.engine.naming import Names
from refcheck.emulator.engine.worker import FaultRecord
from refcheck.emulator.triton.run import Trial
from refcheck.findings import Finding


def naming_trial(diagnostic: Diagnostic, trial: Trial | None) -> Diagnostic:
    if trial is None or not isinstance(diagnostic, Finding):
        return diagnostic
    return replace(diagnostic, message=f"{diagnostic.message} This is {trial.name}.")


class TritonDiagnosis(Diagnosis):
    BARRIER = WARP_BARRIER = "tl.debug_barrier()"

    def __init__(self, num_ctas: int, executable: Executable, names: Names, result: Result) -> None:
        super().__init__(executable, names, result)

    def _same_value(self, fault: FaultRecord) -> Caution | None:
        return None
