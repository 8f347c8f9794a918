"""Stack switching, and native memory that is all freed at the end of a launch."""

import platform
import sys

from refcheck.emulator.native.dialect import WORD, Array, calloc, external, free, malloc, rare
from refcheck.emulator.runtime.state import OUT_OF_MEMORY, Allocation, Fiber, machine
from refcheck.errors import UnsupportedError

STACK_BYTES = 96 * 1024
# Signal handlers and the C library also run on these stacks.
STACK_RESERVE = 32 * 1024
_FRAME_WORDS = 24

# On x86-64 the switch is a jump inside its caller: a call and a return would each be mispredicted.
_X86_SWITCH = [
    "subq $$128, %rsp",  # Steps over the caller's red zone.
    "pushq %rbp",
    "leaq 1f(%rip), %rax",
    "pushq %rax",
    "movq %rsp, (%rdi)",
    "movq (%rsi), %rsp",
    "popq %rax",
    "jmpq *%rax",
    "1: popq %rbp",
    "addq $$128, %rsp",
]
_X86_LOST = ["rax", "rbx", "rcx", "rdx", "flags", "memory", *(f"r{n}" for n in range(8, 16))]
_X86_LOST += [f"xmm{n}" for n in range(32)]
_X86_CLOBBERS = ",".join(f"~{{{name}}}" for name in _X86_LOST)
_ARM_SAVED = [f"x{n}, x{n + 1}" for n in range(19, 31, 2)]
_ARM_SAVED += [f"d{n}, d{n + 1}" for n in range(8, 16, 2)]
_ARM_SWITCH = [
    "sub sp, sp, #160",
    *(f"stp {pair}, [sp, #{16 * n}]" for n, pair in enumerate(_ARM_SAVED)),
    "mov x2, sp",
    "str x2, [x0]",
    "ldr x2, [x1]",
    "mov sp, x2",
    *(f"ldp {pair}, [sp, #{16 * n}]" for n, pair in enumerate(_ARM_SAVED)),
    "add sp, sp, #160",
    "ret",
]
_NEWLINE = "\\0A"
_SWITCHES = {
    "x86_64": f"""
        define void @refcheck_switch(i64 %from, i64 %to) alwaysinline nounwind {{
        call {{i64, i64}} asm sideeffect "{_NEWLINE.join(_X86_SWITCH)}",
            "={{rdi}},={{rsi}},0,1,{_X86_CLOBBERS}"(i64 %from, i64 %to)
        ret void
        }}""",
    "aarch64": f"""
        define void @refcheck_switch(i64, i64) naked noinline nounwind {{
        call void asm sideeffect "{_NEWLINE.join(_ARM_SWITCH)}", "~{{memory}}"()
        unreachable
        }}""",
}
PROCESSOR = platform.machine().lower().replace("arm64", "aarch64").replace("amd64", "x86_64")
# The word of a saved frame that holds the address to return to.
_RETURN_WORD = 0 if PROCESSOR == "x86_64" else 11

switch = external("refcheck_switch", None)
"""Saves the running code in the first fiber and resumes the second."""


def switch_definition(processor: str = PROCESSOR) -> str:
    if processor not in _SWITCHES or sys.platform == "win32":
        raise UnsupportedError(
            "The emulator runs on Linux and macOS, on x86-64 and AArch64; "
            f"this is {sys.platform} on {processor}."
        )
    return _SWITCHES[processor]


@rare
def pause(reason: int) -> None:
    """Goes back to Python, which may resume here."""
    machine.reason = reason
    switch(machine.paused, machine.host)


def _enlist(address: int) -> int:
    if not address:
        pause(OUT_OF_MEMORY)
    allocation = Allocation.at(address)
    allocation.previous = Allocation.at(0)
    allocation.next = machine.allocations
    if allocation.next:
        allocation.next.previous = allocation
    machine.allocations = allocation
    return address + Allocation.BYTES


def allocate(size: int) -> int:
    """Zeroed memory."""
    return _enlist(calloc(1, size + Allocation.BYTES))


def deallocate(address: int) -> None:
    allocation = Allocation.at(address - Allocation.BYTES)
    if allocation.previous:
        allocation.previous.next = allocation.next
    else:
        machine.allocations = allocation.next
    if allocation.next:
        allocation.next.previous = allocation.previous
    free(allocation.address)


def deallocate_all() -> None:
    while machine.allocations:
        deallocate(machine.allocations.address + Allocation.BYTES)


def new_fiber(start: int) -> Fiber:
    """A fiber that will begin in the function at address `start`, which must never return."""
    fiber = Fiber.at(allocate(Fiber.BYTES))
    fiber.stack = _enlist(malloc(STACK_BYTES + Allocation.BYTES))
    fiber.pointer = fiber.stack + STACK_BYTES - _FRAME_WORDS * WORD
    frame = Array[int].at(fiber.pointer)
    for word in range(_FRAME_WORDS):
        frame[word] = 0
    frame[_RETURN_WORD] = start
    return fiber
