"""Knows the errors of PyTorch's CPU build for CUDA code that the emulator did not get."""

import re
import sys
import traceback

from refcheck.errors import UnsupportedError

_LACKS_CUDA = re.compile(
    "not compiled with CUDA enabled|without ATen_cuda library|not linked with support for cuda"
    "|module 'torch._C' has no attribute '_cuda"
    r"|'aten::empty\S*' with arguments from the 'CUDA' backend"
)
_ADVICE = (
    "With no GPU, refcheck builds a CUDA extension for its emulator. For that, import the module "
    "that loads it inside `with refcheck.simulate():`, or run this under `refcheck sanitize`."
)


def lacks_cuda(error: BaseException) -> bool:
    return bool(_LACKS_CUDA.search(str(error)))


def refusal_for(error: BaseException | None) -> UnsupportedError | None:
    """Of an error in hosted code, if it is no fault of that code."""
    if error and lacks_cuda(error) and not isinstance(error, UnsupportedError):
        gist = str(error).partition(". ")[0]
        return UnsupportedError(f"the emulator does not serve this call of PyTorch's: {gist}")
    return error if isinstance(error, UnsupportedError) else None


def advice_on(error: BaseException) -> str | None:
    """If PyTorch itself failed to build a CUDA extension, and has no GPU to run one."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        place = frame.f_globals.get("__name__"), frame.f_code.co_name
        if place == ("torch.utils.cpp_extension", "_jit_compile") and frame.f_locals["with_cuda"]:
            return None if sys.modules["torch"].cuda.is_available() else _ADVICE
    return None


def advise_at_exit() -> None:
    """That error comes from no call of refcheck's, but Python keeps the one that ended it."""
    if (error := getattr(sys, "last_value", None)) and (advice := advice_on(error)):
        print(advice, file=sys.stderr)
