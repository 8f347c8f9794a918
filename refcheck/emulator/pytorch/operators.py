"""Runs the CUDA kernel of a `torch.library` operator on CPU tensors."""

import os
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

_OWN = ("aten", "prims", "prim", "profiler", "inductor")
_REGISTRATION = re.compile(r"^(\w+)(?:\[alias\])?: registered at (.*?):\d+ ", re.MULTILINE)


class Operators:
    """Gives each operator that is called a CPU kernel, which calls the one for CUDA."""

    def __init__(self, around: Callable[[], AbstractContextManager[object]]) -> None:
        self._around = around
        self._libraries: dict[Any, Any] = {}

    def serve(self, operator: Any) -> None:
        if isinstance(operator, torch._ops.OpOverloadPacket):
            if operator._qualified_op_name.partition("::")[0] not in _OWN:
                for name in operator.overloads():
                    self.serve(getattr(operator, name))
        elif operator.namespace not in _OWN and operator not in self._libraries:
            self._libraries[operator] = self._registered(operator)

    def _registered(self, operator: Any) -> Any:
        sites = dict(_REGISTRATION.findall(torch._C._dispatch_dump(operator.name())))
        # What was compiled elsewhere is machine code for a real GPU.
        if not os.path.exists(sites.get("CUDA") or sites.get("CompositeExplicitAutograd", "")):
            return None
        kernel = torch.library.get_kernel(operator, "CUDA")

        def on_cpu(keys: Any, *args: Any, **kwargs: Any) -> Any:
            with self._around():
                return kernel.call_boxed(keys, *args, **kwargs)

        library = torch.library.Library(operator.namespace, "IMPL")
        library.impl(operator, on_cpu, "CPU", with_keyset=True, allow_override=True)
        return library

    def close(self) -> None:
        for library in filter(None, self._libraries.values()):
            library._destroy()
        self._libraries.clear()
