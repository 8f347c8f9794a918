"""Local attention: its kernel, its cases and the command `refcheck attention`."""

import refcheck
from refcheck_kernels.attention.cases import cases
from refcheck_kernels.attention.driver import command
from refcheck_kernels.attention.launcher import local_attention
from refcheck_kernels.attention.workloads import WORKLOADS

__all__ = ["local_attention", "plugin"]

plugin = refcheck.Plugin(
    name="attention",
    summary="causal attention over a sliding window, in float32 or float16",
    kernel=local_attention,
    reference=refcheck.references.local_attention,
    cases=tuple(cases()),
    commands=(command,),
    workloads=WORKLOADS,
)
