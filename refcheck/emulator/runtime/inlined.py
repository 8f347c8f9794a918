"""The parts of the runtime that are compiled into each kernel."""

from refcheck.emulator.native.dialect import inline
from refcheck.emulator.runtime.scheduler import end_turn
from refcheck.emulator.runtime.state import SHARED_SLOT_BITS, WARP, Block, Machine, Thread, machine

_PATH_MULTIPLIER = 0x9E3779B97F4A7C15


@inline
def loop_again() -> None:
    machine.fuel -= 1
    if machine.fuel < 0:
        end_turn()


@inline
def thread() -> Thread:
    return machine.thread


@inline
def block() -> Block:
    return machine.block


@inline
def launch() -> Machine:
    return machine


@inline
def lane() -> int:
    return machine.thread.index & (WARP - 1)


@inline
def lanes_below() -> int:
    return (1 << lane()) - 1


@inline
def dynamic_shared_bytes() -> int:
    return machine.dynamic_bytes


@inline
def shared_array(slot: int) -> int:
    return machine.block.shared + (slot << SHARED_SLOT_BITS)


@inline
def callers_site(action: int) -> int:
    """Library code has no lines of its own: it acts at the line that called it."""
    return machine.thread.caller + action


@inline
def enter(site: int) -> int:
    """Notes a call, and returns what `leave` needs."""
    thread = machine.thread
    path = thread.path
    thread.path = (path + site) * _PATH_MULTIPLIER
    thread.caller = site
    if not path:
        thread.root = site
    return path


@inline
def leave(path: int) -> None:
    machine.thread.path = path
    if not path:
        machine.thread.root = 0


@inline
def note_shuffled(bit: int) -> None:
    thread = machine.thread
    thread.undefined &= ~bit
    if thread.arrived_site:
        thread.undefined |= bit
        thread.held_site = thread.arrived_site
        thread.arrived_site = 0


@inline
def use_shuffled(bits: int) -> None:
    thread = machine.thread
    if thread.undefined & bits and not thread.absent_site:
        thread.absent_site = thread.held_site
        thread.absent_lane = thread.held_lane


@inline
def note_raise(site: int) -> None:
    machine.thread.raised = site
