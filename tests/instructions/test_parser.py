"""PTX that is odd, broken or cut. None of this needs a compiler."""

import random

import numpy as np
import pytest

import refcheck
from refcheck import UnsupportedError, UsageError, cuda_module, out
from refcheck.emulator.ptx.module import PtxModule
from refcheck.emulator.ptx.syntax import PtxError
from tests.instructions.forms import FAMILIES
from tests.instructions.harness import program
from tests.support import finding

HEAD = ".version 8.0\n.target sm_90\n.address_size 64\n"
PTX = (
    HEAD
    + """/* a comment */ .file 1 "k.cu"
.const .align 4 .u32 table[2][3] = {{1, 0x2}, {010, (1 << 4) - 0b1, -1U}};
.global .u64 row = generic(table) + 12;
.func (.param .b32 r) down(.param .b32 n);
.func (.reg .u32 r) twice(.reg .v2 .u32 pair) { add.u32 r, pair.x, pair.y; ret; }
.func (.param .b32 r) down(.param .b32 n) {
  .reg .u32 %r<3>; .reg .pred p;
  ld.param.b32 %r0, [n]; setp.eq.u32 p, %r0, 0; mov.u32 %r2, 0;
  @p bra END;
  { .param .b32 a; .param .b32 b; sub.u32 %r1, %r0, 1; st.param.b32 [a], %r1;
    call (b), down, (a); ld.param.b32 %r2, [b]; }
  add.u32 %r2, %r2, %r0;
END: st.param.b32 [r], %r2; ret;
}
.visible .entry k(.param .u64 .ptr .global .align 4 k_y) .maxntid 32, 1, 1 {
  .reg .u32 t, v, w; .reg .v2 .u32 both; .reg .u64 y, at; .reg .pred p;
  .shared .u32 s[4]; .local .u32 own[2];
  ld.param.u64 y, [k_y]; mov.u32 t, %tid.x; mad.wide.u32 y, t, 4, y;
  list: .branchtargets A, B, A;
  brx.idx t, list;
B: ld.global.u64 at, [row]; ld.u32 v, [at+4]; bra SUM;
A: { .reg .u32 v; L: mov.u32 v, 9; } { L: ld.const.u32 v, [table+8+-4]; }
SUM: mov.v2.u32 both, {v, t}; call (v), twice, (both); call (w), down, (v);
  // A loop with two entries.
  setp.eq.u32 p, t, 1; @!p bra SECOND;
FIRST: add.u32 w, w, 100;
SECOND: setp.lt.u32 p, w, 200; @p bra FIRST;
  st.local.u32 [own+4], w; ld.local.u32 w, [own+4]; st.global.u32 [y], w; exit;
}
"""
)


def check(text):
    return refcheck.check(
        cuda_module(text)["k"][1, 3], np.uint32([203, 236, 210]), (out(3, "u4"),), device="cpu"
    )


def test_hand_written_ptx_runs():
    assert check(PTX)


@pytest.mark.parametrize(
    ("old", "new", "column", "message"),
    [
        ("mov.u32 t, %tid.x;", "mov.u32 t %tid.x;", 36, "expected ';'"),
        ("bra SUM", "bra NOWHERE", 51, "NOWHERE is not declared"),
        ("mov.u32 %r2, 0;", "mov.u32 %r3, 0;", 57, "%r3 is not declared"),
        ("(1 << 4)", "(1 / 0)", 58, "divides by zero"),
        ("add.u32 w, w, 100", "add.u32 w, p, 100", 8, "add.u32: a register does not fit"),
        ("add.u32 w, w, 100", "add.u32 w, w", 8, "an operand is missing"),
        ("// A loop", "/* A loop", 3, "comment never ends"),
        ("{1, 0x2}", "{" * 200, 136, "nested more than 100 deep"),
    ],
)
def test_broken_ptx_is_a_finding_with_its_position(old, new, column, message):
    found, line = (
        finding(check(PTX.replace(old, new)), "compile"),
        PTX[: PTX.index(old)].count("\n") + 1,
    )
    assert found.line == line and f"line {line}, column {column} " in found.message
    assert message in found.message


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("add.u32 w, w, 100", "add.fancy.u32 w, w, 100", "add.fancy.u32, at line 29"),
        ("exit;", "tex.1d.v4.u32.u32 {w, w, w, w}, [y, {t}];", "tex.1d.v4.u32.u32"),
        ("row = generic(table) + 12", "row[1 << 40]", "4,294,967,296 at most"),
        (".address_size 64", ".address_size 32", "address_size 64"),
    ],
)
def test_what_the_emulator_lacks_is_said(old, new, message):
    with pytest.raises(UnsupportedError, match=message):
        check(PTX.replace(old, new))


def test_a_jump_past_its_table_is_a_crash():
    assert finding(check(PTX.replace("A, B, A", "A, B")), "crash").accesses[0].thread == (2, 0, 0)


def load(text):
    module = PtxModule(text)
    for symbol in module.entries:
        module.executable(symbol, symbol)
    return module


def test_cut_ptx_never_loads_as_the_kernel():
    for end in range(len(PTX.rstrip())):
        try:
            assert not load(PTX[:end]).entries
        except PtxError as error:
            assert 1 <= error.line <= PTX[:end].count("\n") + 1


def mutated(text, words, rng):
    tokens = text.replace(",", " , ").replace(";", " ; ").replace(".", " \0.").split(" ")
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(len(tokens))
        tokens[at : at + rng.randint(0, 2)] = rng.choices(
            rng.choice([words, tokens]), k=rng.randint(0, 1)
        )
    return " ".join(tokens).replace(" \0", "").replace("\0", "")


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_fuzzed_ptx_loads_or_gets_a_clear_error(seed):
    rng, loaded = random.Random(seed), 0
    words = [
        *'{}[]()<>|!-@_:="é',
        "0",
        "-1",
        "1e999",
        "9" * 30,
        "0f7FC00000",
        "%clock",
        "table",
        "down",
        "k",
        "list",
    ]
    words += [
        f"\0.{word}"
        for word in ("pred", "b8", "b128", "f16", "f64", "u4", "v4", "e4m3x2", "wide", "cc", "sat")
    ]
    for number in range(1500):
        form = rng.choice(FAMILIES[rng.choice(list(FAMILIES))])
        text = (
            program([form]).replace(form, mutated(form, words, rng))
            if number % 2
            else mutated(PTX, words, rng)
        )
        try:
            load(text)
            loaded += 1
        except UsageError as error:
            assert "line" in str(error) or isinstance(error, UnsupportedError)
    assert 100 < loaded < 1000


def test_a_parameters_address_may_have_32_bits():
    source = (
        HEAD
        + """.entry k(.param .u64 y, .param .u32 n) {
  .reg .u32 near, v, w; .reg .u64 at;
  mov.b32 near, n; ld.param.u32 v, [near];
  cvt.u64.u32 at, near; cvta.param.u64 at, at; ld.u32 w, [at];
  ld.param.u64 at, [y]; add.u32 v, v, w; st.global.u32 [at], v;
}"""
    )
    refcheck.validate(
        cuda_module(source)["k"][1, 1], lambda n: [2 * n], (out(1, "u4"), 21), device="cpu"
    )
