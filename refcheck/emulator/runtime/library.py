"""Host code in Python's own process, as an extension must be."""

import atexit
import ctypes
import mmap
import os
from collections.abc import Callable
from typing import Any

from refcheck.emulator.current import hosting_session
from refcheck.emulator.page_watch import CLOSED, PAGE, THIS_PROCESS, PageWatch
from refcheck.emulator.runtime import calls
from refcheck.emulator.runtime.calls import REPLY, REQUEST, BadAddress, Error
from refcheck.emulator.runtime.image import Image
from refcheck.emulator.runtime.server import Server
from refcheck.findings import FindingError

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_size_t)
_Function = ctypes.PYFUNCTYPE(ctypes.c_size_t, *[ctypes.c_size_t] * 3)
_CRASHED = object()
_libc = ctypes.CDLL(None)
_libc.msync.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int]
_MS_ASYNC = 1


def _require_mapped(address: int, size: int) -> None:
    if _libc.msync(address - address % PAGE, size + address % PAGE, _MS_ASYNC):
        raise BadAddress


class HostLibrary:
    """It stays loaded, so keep it. Raises OSError if the loader refuses it."""

    is_this_process = True

    def __init__(self, image: Image) -> None:
        self.server = Server(image, self)
        self._session: Any = None
        self._shared: dict[int, mmap.mmap] = {}
        # What serving a request raised, which cannot pass through C++.
        self._error: BaseException | None = None
        self._callback = _Callback(self._serve)
        address = ctypes.cast(self._callback, ctypes.c_void_p).value
        os.environ["REFCHECK_CHANNEL"] = f"callback {address:#x}"
        try:
            self.functions = ctypes.PyDLL(image.path)
        finally:
            del os.environ["REFCHECK_CHANNEL"]
        self.functions.refcheck_guarded.restype = ctypes.py_object
        # Its destructors run when Python is gone.
        atexit.register(self.functions.refcheck_hang_up)

    def _attach(self) -> bool:
        if (session := hosting_session()) not in (None, self._session):
            self.server.attach(session)
            self._session = session
            # An error that an earlier check left unread is none of this one's.
            self.functions.cudaGetLastError()
        return session is not None

    def _serve(self, request: int, reply: int) -> None:
        verb, words = calls.DONE, (0, 0)
        try:
            if self._attach():
                words = self.server.serve(ctypes.string_at(request, REQUEST.size))
        except BaseException as error:
            self._error = self._error or error
            verb, words = calls.ABANDON, (Error.UNKNOWN, 0)
        ctypes.memmove(reply, REPLY.pack(verb, *words, 0, 0), REPLY.size)

    def guarded(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        """Calls a function of the library's, in a session. A crash raises FindingError."""
        self._attach()
        python = ctypes.pythonapi
        try:
            result = self.functions.refcheck_guarded(
                *(python.PyObject_Call, python.PyGILState_Ensure, python.Py_IncRef),
                *map(ctypes.py_object, (function, args, kwargs, _CRASHED)),
            )
        finally:
            error, self._error = self._error, None
            crash, self.server.end = self.server.end, None
            if error:
                raise error from None
        if crash:
            self._session.note([crash])
            raise FindingError(crash)
        return result

    def read(self, address: int, size: int) -> bytes:
        _require_mapped(address, size)
        return THIS_PROCESS.read(address, size)

    def write(self, address: int, data: Any) -> None:
        _require_mapped(address, memoryview(data).nbytes)
        THIS_PROCESS.write(address, data)

    def protect(self, address: int, size: int, access: int) -> None:
        THIS_PROCESS.protect(address, size, access)

    def catch_faults(self, watch: PageWatch, is_on: bool) -> None:
        """It does while it is called."""

    def call(self, function: int, *words: int) -> int:
        return int(_Function(function)(*(*words, 0, 0, 0)[:3]))

    def share(self, size: int) -> int:
        # The page after it makes an overrun fault.
        pages = mmap.mmap(-1, (size := size + -size % PAGE) + PAGE, mmap.MAP_PRIVATE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        self.protect(address + size, PAGE, CLOSED)
        self._shared[address] = pages
        return address

    def unshare(self, address: int, size: int) -> None:
        self._shared[address].madvise(mmap.MADV_DONTNEED)
        self.protect(address, size, CLOSED)
