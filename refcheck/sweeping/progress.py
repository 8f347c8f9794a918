"""A progress bar for long work, in a terminal or a notebook and never in a log."""

import sys
import warnings
from typing import Any

_DELAY_SECONDS = 1.0


def _is_watched() -> bool:
    ipython = sys.modules.get("IPython")
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        return True
    return bool(getattr(sys.stderr, "isatty", bool)())


class Progress:
    """`wanted` is None to show a bar only where someone is watching."""

    def __init__(self, wanted: bool | None) -> None:
        self._is_shown = _is_watched() if wanted is None else wanted
        self._delay = 0 if wanted else _DELAY_SECONDS
        self._bar: Any = None

    def start(self, title: str, total: int | None = None) -> None:
        self.close()
        if self._is_shown:
            with warnings.catch_warnings():
                # Without ipywidgets a notebook gets a bar of text, and needs no advice.
                warnings.simplefilter("ignore")
                from tqdm.auto import tqdm

            self._bar = tqdm(desc=title, total=total, unit=" cases", leave=False, delay=self._delay)

    def advance(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
