"""To see that a launcher picks a tuned kernel, and what that kernel compiles to."""

import numpy as np
from numba import cuda

import refcheck
from refcheck.gpu.numba_target import compile_ptx
from refcheck.plan.arguments import Mark


def count_launches(monkeypatch, tuned):
    """A list that grows with each call of `tuned.launch`."""
    launches, launch = [], tuned.launch

    def counting(*arguments):
        launches.append(None)
        launch(*arguments)

    monkeypatch.setattr(tuned, "launch", counting)
    return launches


def ptx_of(kernel, *signature):
    return compile_ptx(kernel.py_func, signature, (9, 0))


def validate_workload(plugin, workload):
    inputs = workload.inputs(np.random.default_rng(0))
    options = {"strategy": workload.strategy, "device": "cuda"}
    return refcheck.validate(plugin.kernel, plugin.reference, inputs, **options)


def _on_device(argument):
    if isinstance(argument, Mark):
        layout = argument.layout
        return cuda.device_array(layout.shape, layout.dtype, layout.strides)
    return cuda.to_device(argument) if isinstance(argument, np.ndarray) else argument


def launch_workload(plugin, workload):
    """With no reference, which takes long at this size. `refcheck bench` validates it."""
    plugin.kernel(*map(_on_device, workload.inputs(np.random.default_rng(0))))
    cuda.synchronize()
