"""Arrays that are known only through the CUDA Array Interface."""

from types import SimpleNamespace

import pytest

from refcheck.arrays.reading import values_of
from refcheck.gpu import driver
from tests.support import run_script

# Writes 1.0 after a second and a half.
LATE = """.version 7.0
.target sm_70
.address_size 64
.visible .entry late(.param .u64 p) {
  .reg .u64 a, start, t; .reg .pred early; .reg .f32 one;
  ld.param.u64 a, [p];
  mov.u64 start, %globaltimer;
L: mov.u64 t, %globaltimer;
  sub.u64 t, t, start;
  setp.lt.u64 early, t, 1500000000;
  @early bra L;
  mov.f32 one, 0f3F800000;
  st.global.f32 [a], one;
  ret;
}
"""


@pytest.mark.parametrize(("stream", "waited"), [(None, []), (1, [1]), (0x7000, [0x7000])])
def test_only_a_stream_that_is_named_is_waited_for(stream, waited, monkeypatch):
    calls = []
    monkeypatch.setattr(driver, "require_gpu", lambda _: None)
    monkeypatch.setattr(driver, "device_of", lambda _: 0)
    monkeypatch.setattr(driver, "wait_for_stream", calls.append)
    interface = {"shape": (1,), "typestr": "<f4", "data": (256, False), "stream": stream}
    values_of(SimpleNamespace(__cuda_array_interface__=interface), "x")
    assert calls == waited


@pytest.mark.gpu
def test_a_write_pending_in_another_context_is_waited_for():
    script = f"""
        import ctypes, types
        import numpy as np, refcheck
        from cuda.bindings import driver as cu
        from refcheck.gpu.driver import checked

        checked(cu.cuInit(0))
        try:
            checked(cu.cuCtxCreate(None, 0, 0))
        except TypeError:  # CUDA 12
            checked(cu.cuCtxCreate(0, 0))
        stream = checked(cu.cuStreamCreate(1))
        # A pool's memory is valid in every context of its device.
        address = int(checked(cu.cuMemAllocAsync(256, stream)))
        checked(cu.cuMemsetD32Async(address, 0, 64, stream))
        module = checked(cu.cuModuleLoadData({LATE.encode() + bytes(1)!r}))
        late = checked(cu.cuModuleGetFunction(module, b"late"))
        interface = dict(shape=(1,), typestr="<f4", data=(address, False), stream=int(stream))
        array = types.SimpleNamespace(__cuda_array_interface__=interface)
        assert refcheck.compare(array, np.zeros(1, "f4"))
        arguments = (address,), (ctypes.c_void_p,)
        checked(cu.cuLaunchKernel(late, 1, 1, 1, 1, 1, 1, 0, stream, arguments, 0))
        assert refcheck.compare(array, np.ones(1, "f4"))
    """
    run_script(script)
