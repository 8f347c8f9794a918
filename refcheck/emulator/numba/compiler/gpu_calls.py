"""What takes the place of NVVM's intrinsics and of inline PTX."""

import re
from collections.abc import Callable
from typing import Any

from refcheck.emulator.engine.state import LANES
from refcheck.emulator.numba.compiler import libdevice, memory_access, narrow_floats, reshaping
from refcheck.emulator.numba.compiler.arithmetic import ptx_type
from refcheck.emulator.numba.compiler.layout import CompileError
from refcheck.emulator.numba.compiler.rewriter import Rewriter, as_written, typed

Rule = Callable[..., None]
_RULES: list[tuple[re.Pattern[str], Rule]] = []

_SHUFFLES = {
    "idx": "shfl_sync",
    "up": "shfl_up_sync",
    "down": "shfl_down_sync",
    "bfly": "shfl_xor_sync",
}
_VOTES = ("all", "any", "uni", "ballot")
_BARRIERS = {"popc": "syncthreads_count", "and": "syncthreads_and", "or": "syncthreads_or"}
# Parts of Numba's CPU runtime, which no GPU has.
_HOST_ONLY = ("NRT_", "numba_", "Py", "_Py")
# The types that each constraint of inline PTX takes.
_OPERAND_TYPES = {
    **dict.fromkeys("ch", ("i8", "i16", "half")),
    **dict.fromkeys("rf", ("i8", "i16", "i32", "float", "ptr")),
    **dict.fromkeys("ld", ("i32", "i64", "double", "ptr")),
    "b": ("i1",),
}
# A leader for each block counts in; the first block's adds what flips the top bit once all have.
_GRID_SYNC = """{
.reg .pred follower, first, waits; .reg .b32 a, b, c, d; .reg .b64 count;
bar.sync 0;
or.b32 a, %tid.x, %tid.y; or.b32 a, a, %tid.z; setp.ne.u32 follower, a, 0;
@follower bra DONE;
or.b32 a, %ctaid.x, %ctaid.y; or.b32 a, a, %ctaid.z; setp.eq.u32 first, a, 0;
mul.lo.u32 b, %nctaid.x, %nctaid.y; mul.lo.u32 b, b, %nctaid.z; sub.u32 b, 0x80000001, b;
selp.b32 b, b, 1, first;
mov.b32 a, %envreg2; mov.b32 c, %envreg1; mov.b64 count, {a, c};
atom.acq_rel.gpu.global.add.u32 c, [count], b;
WAIT: ld.acquire.gpu.global.u32 d, [count];
xor.b32 d, d, c; setp.ge.s32 waits, d, 0;
@waits bra WAIT;
DONE: bar.sync 0;
}"""


def _rule(pattern: str) -> Callable[[Rule], Rule]:
    """The rule gets the rewriter and the pattern's groups."""

    def register(rule: Rule) -> Rule:
        _RULES.append((re.compile(pattern), rule))
        return rule

    return register


def _arguments(rewriter: Rewriter) -> list[str]:
    return list(map(typed, rewriter.instruction.args))


def _fits(constraint: str, value: Any) -> bool:
    if constraint in ("n", "i"):
        return hasattr(value, "constant")
    kind = getattr(value, "type", value)
    name = "ptr" if hasattr(kind, "addrspace") else str(kind)
    return constraint.isdigit() or name in _OPERAND_TYPES.get(constraint.lstrip("=&"), ())


def rewrite_assembly(rewriter: Rewriter) -> None:
    """It stays as it is. But LLVM ends the process over operands that do not fit."""
    call = rewriter.instruction
    results = getattr(call.type, "elements", [call.type] * (str(call.type) != "void"))
    given = [word.strip() for word in call.callee.constraint.split(",")]
    constraints, operands = (
        [word for word in given if word and word[0] != "~"],
        [*results, *call.args],
    )
    named = re.findall(r"\$(?:\{?(\d+)|[$({]|(.))", call.callee.asm)
    if (
        len(constraints) != len(operands)
        or not all(map(_fits, constraints, operands))
        or any(other or int(number or -1) >= len(operands) for number, other in named)
    ):
        problem = f"The operands of its inline PTX do not fit the constraints {','.join(given)}."
        raise CompileError(problem, rewriter.origin)
    with rewriter.at_new_place(is_inline_ptx=True):
        rewriter.lines.append(as_written(call))


def rewrite_external(rewriter: Rewriter, name: str, linked_source: str) -> None:
    for pattern, rule in _RULES:
        if match := pattern.fullmatch(name):
            rule(rewriter, *match.groups())
            return
    if narrow_floats.rewrite_call(rewriter, name, linked_source):
        return
    if name.startswith("NRT_") and rewriter.layout.has_allocator:
        raise rewriter.unsupported("an array that the kernel allocates")
    if name.startswith(_HOST_ONLY):
        raise CompileError(f"It needs {name}, which exists only on the CPU.", rewriter.origin)
    if name.startswith("llvm."):
        raise rewriter.unsupported(f"the intrinsic {name}")
    rewriter.layout.externals.setdefault(name, rewriter.origin)
    _print(rewriter)


@_rule("vprintf")
def _print(rewriter: Rewriter) -> None:
    with rewriter.at_new_place():
        _portable_intrinsic(rewriter)


@_rule(r"llvm\.nvvm\.read\.ptx\.sreg\.(?:n?tid|n?ctaid)\.[xyz]")
@_rule(r"llvm\.(?:ct(?:pop|lz|tz)|bitreverse|bswap|[su](?:min|max|(?:add|sub|mul)\.with))\b.*")
@_rule(r"llvm\.(?:abs|fsh[lr]|sqrt|fma|fmuladd|floor|ceil|trunc|copysign|m(?:in|ax)num)\..*")
@_rule(r"llvm\.(?:expect|assume|trap)\b.*")
def _portable_intrinsic(rewriter: Rewriter) -> None:
    call, callee = rewriter.instruction, rewriter.instruction.callee
    parameters = ", ".join(map(str, callee.ftype.args))
    rewriter.unit.add(callee.name, f"declare {call.type} {callee.get_reference()}({parameters})")
    text = f"call {call.type} {callee.get_reference()}({', '.join(_arguments(rewriter))})"
    if str(call.type) == "void":
        rewriter.lines.append(text)
    else:
        rewriter.define(text)


@_rule(r"llvm\.(fabs|rint|nearbyint|round|sin|cos|exp2?|log(?:2|10)?|pow)\.f(?:32|64)")
def _refused_intrinsic(rewriter: Rewriter, name: str) -> None:
    if rewriter.layout.has_strict_nvvm:
        raise CompileError(
            f"Numba makes the intrinsic llvm.{name} of line {rewriter.origin.line}, which NVVM "
            "refuses. Use a function of `math` or a built-in one in place of NumPy's.",
            rewriter.origin,
        )
    libdevice.rewrite(rewriter, name)


@_rule(r"llvm\.nvvm\.read\.ptx\.sreg\.(\w+)")
def _register(rewriter: Rewriter, name: str) -> None:
    kind = rewriter.instruction.type
    text = f"mov.u{kind.width} $0, {LANES if name == 'warpsize' else '%' + name};"
    rewriter.alias(rewriter.assembly(text, kind, is_pure=name in ("laneid", "warpsize")))


@_rule(r"llvm\.nvvm\.barrier0")
def _barrier(rewriter: Rewriter) -> None:
    rewriter.located("bar.sync 0;", None, what="syncthreads")


@_rule(r"llvm\.nvvm\.barrier0\.(popc|and|or)")
def _voting_barrier(rewriter: Rewriter, variant: str) -> None:
    vote = f"bar.red.{variant}.pred p, 0, p; selp.u32 $0, 1, 0, p;"
    vote = "bar.red.popc.u32 $0, 0, p;" if variant == "popc" else vote
    text = f"{{ .reg .pred p; setp.ne.u32 p, $1, 0; {vote} }}"
    rewriter.alias(rewriter.located(text, "i32", *_arguments(rewriter), what=_BARRIERS[variant]))


@_rule("cudaCGGetIntrinsicHandle")
def _this_grid(rewriter: Rewriter) -> None:
    rewriter.layout.is_cooperative = True
    rewriter.alias("0")


@_rule("cudaCGSynchronize")
def _grid_sync(rewriter: Rewriter) -> None:
    rewriter.located(_GRID_SYNC, None, what="grid sync")
    rewriter.alias("0")


@_rule(r"llvm\.nvvm\.membar\.(cta|gl|sys)")
def _fence(rewriter: Rewriter, scope: str) -> None:
    rewriter.located(f"membar.{scope};", None)


@_rule(r"llvm\.nvvm\.bar\.warp\.sync")
def _sync_warp(rewriter: Rewriter) -> None:
    rewriter.located("bar.warp.sync $0;", None, *_arguments(rewriter), what="syncwarp")


def _pair(rewriter: Rewriter, word: str) -> None:
    """Makes the result an `{i32, i1}`."""
    kind = rewriter.instruction.type
    half = rewriter.emit(f"insertvalue {kind} undef, i32 {word}, 0")
    rewriter.define(f"insertvalue {kind} {half}, i1 {rewriter.emit(f'icmp ne i32 {word}, 0')}, 1")


def _by_mode(rewriter: Rewriter, variants: list[tuple[str, str]], *operands: str) -> None:
    """Library code may get the mode as an argument. All but one of these then fall away."""
    own = Rewriter(rewriter.unit, rewriter.layout, rewriter.callers)
    own.instruction, name = rewriter.instruction, f"@collective_{len(rewriter.layout.places)}"
    parameters = [f"i32 %word{n}" for n in range(len(operands))]
    cases = " ".join(f"i32 {n}, label %mode{n}" for n in range(1, len(variants)))
    own.lines.append(f"switch i32 %mode, label %mode0 [{cases}]")
    for number, (text, what) in enumerate(variants):
        own.lines.append(f"mode{number}:")
        own.lines.append(f"ret i32 {own.located(text, 'i32', *parameters, what=what)}")
    head = f"define i32 {name}(i32 %mode, {', '.join(parameters)}) alwaysinline convergent"
    rewriter.unit.add(name, "\n".join([head + " {", *own.lines, "}"]))
    mode = typed(rewriter.instruction.args[1])
    _pair(rewriter, rewriter.emit(f"call i32 {name}({mode}, {', '.join(operands)})"))


@_rule(r"llvm\.nvvm\.shfl\.sync\.i32")
def _shuffle(rewriter: Rewriter) -> None:
    mask, _, *operands = _arguments(rewriter)
    variants = [
        (f"shfl.sync.{mode}.b32 $0, $2, $3, $4, $1;", what) for mode, what in _SHUFFLES.items()
    ]
    _by_mode(rewriter, variants, mask, *operands)


@_rule(r"llvm\.nvvm\.vote\.sync")
def _vote(rewriter: Rewriter) -> None:
    mask, _, predicate = _arguments(rewriter)
    votes = [f"vote.sync.{mode}.pred p, p, $1; selp.u32 $0, 1, 0, p;" for mode in _VOTES[:-1]]
    votes.append("vote.sync.ballot.b32 $0, p, $1;")
    variants = [(f"{{ .reg .pred p; setp.ne.u32 p, $2, 0; {v} }}", "warp vote") for v in votes]
    _by_mode(rewriter, variants, mask, f"i32 {rewriter.emit(f'zext {predicate} to i32')}")


@_rule(r"llvm\.nvvm\.match\.(any|all)\.sync\.i(32|64)")
def _match(rewriter: Rewriter, variant: str, bits: str) -> None:
    text, what = f"match.{variant}.sync.b{bits} $0, $2, $1;", f"match_{variant}_sync"
    result = rewriter.located(text, "i32", *_arguments(rewriter), what=what)
    if variant == "any":
        rewriter.alias(result)
    else:
        _pair(rewriter, result)


@_rule(r"llvm\.nvvm\.atomic\.load\.(add|inc|dec)\..*")
@_rule(r"___numba_atomic_(?:float|double|u64)_(add|sub|inc|dec)")
def _atomic(rewriter: Rewriter, name: str) -> None:
    operation = "fsub" if name == "sub" else name
    rewriter.alias(memory_access.atomic(rewriter, operation, *rewriter.instruction.args))


@_rule(r"___numba_atomic_(?:float|double)_(nan)?(max|min)")
def _atomic_extreme(rewriter: Rewriter, skips_nan: str | None, name: str) -> None:
    kind, update = rewriter.instruction.type, name if skips_nan else "lt" if name == "max" else "gt"
    text = f"refcheck.extreme.{update}.{ptx_type(kind)} $0, [$1], $2;"
    rewriter.alias(rewriter.located(text, kind, *_arguments(rewriter), what=name))


@_rule(r"__nv_(\w+)")
def _libdevice(rewriter: Rewriter, name: str) -> None:
    libdevice.rewrite(rewriter, name)


@_rule("numba_attempt_nocopy_reshape")
def _reshape(rewriter: Rewriter) -> None:
    values = map(rewriter.widen, rewriter.instruction.args[:7])
    rewriter.result(rewriter.call(reshaping.strides_for, *values))


@_rule(r"llvm\.(memcpy|memmove|memset)\..*")
def _copy(rewriter: Rewriter, name: str) -> None:
    memory_access.copy(rewriter, name)


@_rule(r"llvm\.(?:dbg|lifetime)\..*|NRT_(?:incref|decref)")
def _annotation(rewriter: Rewriter) -> None:
    """Lines come from Numba's IR, and no array that runs here has a count of references."""
