"""Which session, if any, is hosting."""

import threading
from typing import Any

_own = threading.local()
_all: list[Any] = []


def push(session: Any) -> None:
    vars(_own).setdefault("sessions", []).append(session)
    _all.append(session)


def pop() -> None:
    session = _own.sessions.pop()
    del _all[max(n for n, other in enumerate(_all) if other is session)]


def own_session() -> Any:
    """This thread's innermost session, or None."""
    sessions = getattr(_own, "sessions", None)
    return sessions[-1] if sessions else None


def hosting_session() -> Any:
    """This thread's innermost session; for a thread that hosted code started, the newest one."""
    return own_session() or next(reversed(_all), None)


def is_hosting() -> bool:
    """Whether host code launches its kernels on the emulator just now."""
    return hosting_session() is not None
