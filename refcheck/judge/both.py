"""Join what the emulator found to the report from a GPU."""

from dataclasses import replace

from refcheck.report.data import Report
from refcheck.run.outcome import Outcome


def _on_gpu_alone(on_gpu: Outcome, on_emulator: Outcome) -> str:
    """A host function may pick other kernels there. Numba's own, as for a copy, do not count."""
    names = sorted(on_gpu.kernels - on_emulator.kernels)
    return ", ".join(name for name in names if not name.startswith("numba."))


def joined(
    report: Report, on_gpu: Outcome, on_emulator: Outcome, not_checked: tuple[str, ...]
) -> Report:
    """Where both found a fault, the emulator's account stays: it has the line and the thread."""
    if not on_emulator.tracked and on_emulator.outputs is not None:
        warning = "device='both', but no Numba kernel ran on the emulator"
        return replace(report, warnings=(*report.warnings, warning))
    located = {(finding.kind, finding.argument) for finding in on_emulator.findings}
    others = [f for f in report.findings if (f.kind, f.argument) not in located]
    warnings = [*on_emulator.warnings, *report.warnings]
    if on_emulator.outputs is None:
        not_checked = ("races and bounds, since the kernel did not finish on the emulator",)
    elif untracked := _on_gpu_alone(on_gpu, on_emulator):
        warnings.append(f"device='both', but the emulator ran other kernels than {untracked}")
        not_checked = (*not_checked, f"races and stray reads in {untracked}")
    if not report.outputs:
        not_checked = (*not_checked, *report.not_checked)
    return replace(
        report,
        findings=(*on_emulator.findings, *others),
        warnings=tuple(dict.fromkeys(warnings)),
        device="both",
        ran_on=f"{report.ran_on} and {on_emulator.ran_on}",
        not_checked=not_checked,
    )
