"""Machine code for this processor, from LLVM IR text."""

from collections.abc import Iterable
from typing import Any

import llvmlite.binding as llvm

# Enough to remove Numba's stack traffic; a full -O2 costs more time than it saves.
_PASSES = (
    "always_inliner",
    "sroa",
    "simplify_cfg",
    "instruction_combine",
    "sroa",
    "jump_threading",
    "simplify_cfg",
    "global_dead_code_eliminate",
)


def _features() -> str:
    try:
        return str(llvm.get_host_cpu_features().flatten())
    except RuntimeError:
        return ""


def _target_machine(level: int = 2) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=_features(), opt=level, jit=True
    )


def processor() -> tuple[object, ...]:
    """All besides the text that shapes the machine code."""
    return llvm.llvm_version_info, llvm.get_process_triple(), llvm.get_host_cpu_name(), _features()


def object_code(text: str, exported: Iterable[str], is_optimised: bool = True) -> bytes:
    machine = _target_machine(2 if is_optimised else 0)
    header = f'target triple = "{machine.triple}"\n'
    header += f'target datalayout = "{machine.target_data}"\n'
    module = llvm.parse_assembly(header + text, llvm.create_context())
    kept = set(exported)
    for function in module.functions:
        if not function.is_declaration and function.name not in kept:
            function.linkage = "internal"
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    for name in _PASSES if is_optimised else ("sroa",):
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(module))


class NativeCode:
    """Loaded object code, which lives as long as this does."""

    def __init__(self, code: bytes) -> None:
        empty = llvm.parse_assembly("", llvm.create_context())
        self._engine = llvm.create_mcjit_compiler(empty, _target_machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, symbol: str) -> int:
        return self._engine.get_function_address(symbol)
