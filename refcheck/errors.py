"""The exceptions that refcheck raises."""

import sys
from typing import Any


class UsageError(ValueError):
    """A mistake in the call. It is never the kernel's failure."""


class UnsupportedError(UsageError):
    """This machine cannot run the check that was asked for."""


class NoGpuError(UnsupportedError):
    """Host code launched a kernel that the emulator did not get, and there is no GPU for it."""


class WeakCheckWarning(UserWarning):
    """`validate` passed, on inputs for which a kernel that does no work would pass too."""


class ValidationError(AssertionError):
    """The check failed. `report` says how."""

    _is_shown = False

    def __init__(self, report: Any) -> None:
        super().__init__(report)
        self.report = report

    def _render_traceback_(self) -> list[str]:
        """IPython calls this only if nothing caught the error: the time to show the report."""
        shell = sys.modules["IPython"].get_ipython()
        # A terminal has no kernel, and cannot show HTML.
        if hasattr(shell, "kernel") and hasattr(self.report, "_repr_html_") and not self._is_shown:
            # IPython asks a second time, for its history.
            self._is_shown = True
            shell.display_pub.publish({"text/html": self.report._repr_html_()})
        return shell.InteractiveTB.structured_traceback(type(self), self, self.__traceback__)
