"""Beam search: a plugin for each of its five stages, and the driver that checks a whole decode."""

import refcheck
from refcheck_kernels.beam_search.cases import cases_of
from refcheck_kernels.beam_search.driver import command
from refcheck_kernels.beam_search.stages import INIT, STAGES
from refcheck_kernels.beam_search.workloads import WORKLOADS

plugins = tuple(
    refcheck.Plugin(
        name=stage.plugin_name,
        summary=f"beam search: {stage.summary}",
        kernel=stage.kernel,
        reference=stage.reference,
        cases=cases_of(stage),
        commands=[command] if stage is INIT else [],
        workloads=WORKLOADS.get(stage.name, ()),
    )
    for stage in STAGES.values()
)
