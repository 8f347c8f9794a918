"""What takes the place of NVVM's intrinsics, and of the few PTX instructions that Numba writes."""

import re
from collections.abc import Callable
from typing import Any

from refcheck.emulator.compiler import libdevice, memory_access, narrow_floats
from refcheck.emulator.compiler.layout import CompileError
from refcheck.emulator.compiler.rewriter import Rewriter, typed
from refcheck.emulator.native.emitter import Value, constant
from refcheck.emulator.numba_internals import reshape_helper
from refcheck.emulator.runtime import inlined, meetings, order, scheduler
from refcheck.emulator.runtime.state import WARP

Rule = Callable[..., None]
_CALLS: list[tuple[re.Pattern[str], Rule]] = []
_ASSEMBLY: list[tuple[re.Pattern[str], Rule]] = []

_SHUFFLES = ("shfl_sync", "shfl_up_sync", "shfl_down_sync", "shfl_xor_sync")
_BARRIERS = {
    None: (meetings.SYNC, "syncthreads"),
    "popc": (meetings.SYNC_COUNT, "syncthreads_count"),
    "and": (meetings.SYNC_AND, "syncthreads_and"),
    "or": (meetings.SYNC_OR, "syncthreads_or"),
}
# Parts of Numba's CPU runtime, which no GPU has.
_HOST_ONLY = ("NRT_", "numba_", "Py", "_Py")


def _rule(table: list[tuple[re.Pattern[str], Rule]], pattern: str) -> Callable[[Rule], Rule]:
    """The rule gets the rewriter and the pattern's groups."""

    def register(rule: Rule) -> Rule:
        table.append((re.compile(pattern, re.DOTALL), rule))
        return rule

    return register


def _apply(table: list[tuple[re.Pattern[str], Rule]], rewriter: Rewriter, text: str) -> bool:
    for pattern, rule in table:
        if match := pattern.fullmatch(text):
            rule(rewriter, *match.groups())
            return True
    return False


def rewrite_assembly(rewriter: Rewriter, text: str) -> None:
    if not _apply(_ASSEMBLY, rewriter, text) and not narrow_floats.rewrite_assembly(rewriter, text):
        raise rewriter.unsupported(f"inline PTX ({' '.join(text.split())[:60]})")


def rewrite_external(rewriter: Rewriter, name: str, linked_source: str) -> None:
    if _apply(_CALLS, rewriter, name) or narrow_floats.rewrite_call(rewriter, name, linked_source):
        return
    if name.startswith(_HOST_ONLY):
        origin = rewriter.origin if rewriter.origin.file else rewriter.caller
        raise CompileError(f"It needs {name}, which exists only on the CPU.", origin)
    kind = "intrinsic" if name.startswith("llvm.") else "external function"
    raise rewriter.unsupported(f"the {kind} {name}")


def _arguments(rewriter: Rewriter) -> list[Value]:
    return [rewriter.widen(argument) for argument in rewriter.instruction.args]


@_rule(_CALLS, r"llvm\.nvvm\.read\.ptx\.sreg\.(tid|ctaid|ntid|nctaid)\.([xyz])")
def _position(rewriter: Rewriter, register: str, axis: str) -> None:
    record, prefix = {
        "tid": (inlined.thread, ""),
        "ctaid": (inlined.block, ""),
        "ntid": (inlined.launch, "block_"),
        "nctaid": (inlined.launch, "grid_"),
    }[register]
    rewriter.result(rewriter.field(rewriter.call(record), prefix + axis))


@_rule(_CALLS, r"llvm\.nvvm\.read\.ptx\.sreg\.(laneid|warpsize)")
def _lane(rewriter: Rewriter, register: str) -> None:
    rewriter.result(rewriter.call(inlined.lane) if register == "laneid" else constant(WARP))


@_rule(_ASSEMBLY, r"mov\.u32 \$0, %(lanemask_lt|dynamic_smem_size);")
def _register(rewriter: Rewriter, register: str) -> None:
    function = inlined.lanes_below if register == "lanemask_lt" else inlined.dynamic_shared_bytes
    rewriter.result(rewriter.call(function))


@_rule(_CALLS, r"llvm\.nvvm\.barrier0(?:\.(popc|and|or))?")
def _barrier(rewriter: Rewriter, variant: str | None) -> None:
    operation, name = _BARRIERS[variant]
    predicate = _arguments(rewriter)[0] if variant else 0
    site = rewriter.site(what=name)
    rewriter.result(rewriter.call(scheduler.meet_block, operation, predicate, site))


@_rule(_CALLS, "cudaCGGetIntrinsicHandle")
def _this_grid(rewriter: Rewriter) -> None:
    rewriter.layout.cooperative = True
    rewriter.result(constant(0))


@_rule(_CALLS, "cudaCGSynchronize")
def _grid_sync(rewriter: Rewriter) -> None:
    rewriter.result(rewriter.call(scheduler.meet_grid, rewriter.site(what="grid sync")))


@_rule(_CALLS, r"llvm\.nvvm\.membar\.(cta|gl|sys)")
def _fence(rewriter: Rewriter, scope: str) -> None:
    rewriter.call(order.fence, scope != "cta")


def _meet(rewriter: Rewriter, operation: int, name: str, *operands: Value | int) -> Value:
    mask, value, argument = (*operands, 0, 0)[:3]
    site = rewriter.site(what=name)
    return rewriter.call(scheduler.meet_warp, operation, mask, value, argument, site)


@_rule(_CALLS, r"llvm\.nvvm\.bar\.warp\.sync")
def _sync_warp(rewriter: Rewriter) -> None:
    _meet(rewriter, meetings.SYNC_WARP, "syncwarp", *_arguments(rewriter))


def _mode(rewriter: Rewriter) -> Any:
    return getattr(rewriter.instruction.args[1], "constant", None)


@_rule(_CALLS, r"llvm\.nvvm\.shfl\.sync\.i32")
def _shuffle(rewriter: Rewriter) -> None:
    mask, mode, value, argument, clamp = _arguments(rewriter)
    name = "shuffle" if _mode(rewriter) is None else _SHUFFLES[_mode(rewriter)]
    # The clamp, which can split the warp into segments, travels above the lane.
    high = rewriter.emit(f"shl {clamp}, {meetings.CLAMP_SHIFT}")
    packed = rewriter.emit(f"or i64 {high}, {rewriter.emit(f'and {argument}, {WARP - 1}')}")
    site = rewriter.site(what=name)
    result = rewriter.call(scheduler.meet_warp, mode, mask, value, Value(packed, int), site)
    rewriter.pair(result, constant(1))


@_rule(_CALLS, r"llvm\.nvvm\.vote\.sync")
def _vote(rewriter: Rewriter) -> None:
    mask, mode, predicate = _arguments(rewriter)
    operation = Value(rewriter.emit(f"add {mode}, {meetings.ALL}"), int)
    site = rewriter.site(what="warp vote")
    result = rewriter.call(scheduler.meet_warp, operation, mask, predicate, 0, site)
    rewriter.pair(result, result)


@_rule(_CALLS, r"llvm\.nvvm\.match\.(any|all)\.sync\.i\d+")
def _match(rewriter: Rewriter, variant: str) -> None:
    operation = meetings.MATCH_ANY if variant == "any" else meetings.MATCH_ALL
    result = _meet(rewriter, operation, f"match_{variant}_sync", *_arguments(rewriter))
    if variant == "any":
        rewriter.result(result)
    else:
        rewriter.pair(result, result)


@_rule(_ASSEMBLY, r"activemask\.b32 \$0;")
def _active_mask(rewriter: Rewriter) -> None:
    rewriter.result(_meet(rewriter, meetings.ACTIVE_MASK, "activemask", -1))


@_rule(_ASSEMBLY, r"nanosleep\.u32 \$0;")
def _sleep(rewriter: Rewriter) -> None:
    rewriter.call(scheduler.sleep)


@_rule(_ASSEMBLY, r"ld\.global\.(?:ca|cg|cs|lu|cv)\.b\d+ \$0, \[\$1\];")
def _hinted_load(rewriter: Rewriter) -> None:
    memory_access.checked_load(rewriter, *rewriter.instruction.args)


@_rule(_ASSEMBLY, r"st\.global\.(?:cg|cs|wb|wt)\.b\d+ \[\$0\], \$1;")
def _hinted_store(rewriter: Rewriter) -> None:
    memory_access.checked_store(rewriter, *rewriter.instruction.args)


@_rule(_ASSEMBLY, r"tanh\.approx\.f32 \$0, \$1;")
def _fast_tanh(rewriter: Rewriter) -> None:
    libdevice.rewrite(rewriter, "tanhf")


@_rule(_CALLS, r"llvm\.nvvm\.atomic\.load\.(add|inc|dec)\..*")
@_rule(_CALLS, r"___numba_atomic_(?:float|double|u64)_(add|sub|inc|dec)")
def _atomic(rewriter: Rewriter, name: str) -> None:
    pointer, value = rewriter.instruction.args
    operation = {"add": "fadd", "sub": "fsub", "inc": "uinc_wrap", "dec": "udec_wrap"}[name]
    pointer = rewriter.atomic_pointer(pointer, value.type, name)
    rewriter.define(f"atomicrmw {operation} ptr {pointer}, {typed(value)} monotonic")


@_rule(_CALLS, r"___numba_atomic_(?:float|double)_(nan)?(max|min)")
def _atomic_extreme(rewriter: Rewriter, skips_nan: str | None, name: str) -> None:
    pointer, value = rewriter.instruction.args
    kind, old, new = value.type, rewriter.instruction.get_reference(), value.get_reference()
    pointer = rewriter.atomic_pointer(pointer, kind, name)
    rewriter.define(f"load {kind}, ptr {pointer}, align 1")
    test = ("u" if skips_nan else "o") + ("lt" if name == "max" else "gt")
    wins = rewriter.emit(f"fcmp {test} {kind} {old}, {new}")
    wins = rewriter.emit(f"and i1 {wins}, {rewriter.emit(f'fcmp ord {kind} {new}, {new}')}")
    kept = rewriter.emit(f"select i1 {wins}, {kind} {new}, {kind} {old}")
    rewriter.lines.append(f"store {kind} {kept}, ptr {pointer}, align 1")


@_rule(_CALLS, "vprintf")
def _print(rewriter: Rewriter) -> None:
    rewriter.result(rewriter.call(scheduler.show, *_arguments(rewriter)))


@_rule(_CALLS, r"__nv_(\w+)")
def _libdevice(rewriter: Rewriter, name: str) -> None:
    libdevice.rewrite(rewriter, name)


def _call_as_is(rewriter: Rewriter, callee: str) -> None:
    call = rewriter.instruction
    text = f"call {call.type} {callee}({', '.join(map(typed, call.args))})"
    if str(call.type) == "void":
        rewriter.lines.append(text)
    else:
        rewriter.define(text)


@_rule(_CALLS, "numba_attempt_nocopy_reshape")
def _reshape(rewriter: Rewriter) -> None:
    _call_as_is(rewriter, rewriter.pointer(constant(reshape_helper())))


@_rule(_CALLS, r"llvm\.(?:memcpy|memmove)\..*")
def _copy(rewriter: Rewriter) -> None:
    memory_access.checked_copy(rewriter)


@_rule(_CALLS, r"llvm\.dbg\..*")
def _debug_information(rewriter: Rewriter) -> None:
    """Lines come from Numba's IR, so this has no use here."""


@_rule(_CALLS, r"(llvm\.(?!nvvm\.|trap|debugtrap).*)")
def _portable_intrinsic(rewriter: Rewriter, name: str) -> None:
    callee = rewriter.instruction.callee
    parameters = ", ".join(map(str, callee.ftype.args))
    rewriter.unit.add(name, f'declare {callee.ftype.return_type} @"{name}"({parameters})')
    _call_as_is(rewriter, callee.get_reference())
