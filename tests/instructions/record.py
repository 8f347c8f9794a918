"""Records the results of every form on this machine's GPU, for the tests to hold the emulator to.

python -m tests.instructions.record
"""

import lzma
import re
import zlib
from pathlib import Path

import numpy as np

from refcheck.gpu import driver
from refcheck.gpu.programs import AssemblyError, assembled
from tests.instructions.forms import FAMILIES
from tests.instructions.harness import EDGES, LANES, batches, program, results_of
from tests.instructions.products import PRODUCTS

RECORDING = Path(__file__).with_name("h100.txt.xz")
PRODUCT_RECORDING = RECORDING.with_name("h100_products.txt.xz")
# Of an exact form, the other lanes are kept as one checksum.
KEPT_LANES = EDGES**2 + 32


def is_approximate(form):
    return ".approx" in form or "div.full" in form


def accepted(forms):
    """Those that the assembler takes."""
    text = program(forms)
    first = text[: text.index("// forms")].count("\n") + 2
    try:
        assembled(text, "sm_90")
    except AssemblyError as error:
        refused = {int(n) - first for n in re.findall(r"line (\d+); (?:error|fatal)", str(error))}
        assert refused and min(refused) >= 0, error
        return accepted([form for n, form in enumerate(forms) if n not in refused])
    return forms


def summary(form, results):
    """A form's results in the kept lanes, and the checksum of all."""
    if re.search(r"\.f64 ", form) and not form.startswith("cvt"):
        # Which payload a NaN in float64 gets depends on the order that the assembler gives
        # operands.
        results = np.where(np.isnan(results.view("f8")), np.uint64(0x7FF8 << 48), results)
    kept = results[:, : LANES if is_approximate(form) else KEPT_LANES]
    return kept, zlib.crc32(results.astype("<u8").tobytes())


def save(device, results):
    """A line for each form: its text, its checksum, and the lanes of `d`, `e`, `p` and `q`."""
    lines = [device]
    for form, whole in results.items():
        kept, checksum = summary(form, whole)
        rows = (" ".join(f"{value:x}" for value in row) if row.any() else "" for row in kept)
        lines.append("\t".join([form, f"{checksum:x}", *rows]))
    RECORDING.write_bytes(lzma.compress("\n".join(lines).encode(), preset=9))


def load():
    recorded = {}
    for line in lzma.decompress(RECORDING.read_bytes()).decode().splitlines()[1:]:
        form, checksum, *rows = line.split("\t")
        kept = np.zeros((4, LANES if is_approximate(form) else KEPT_LANES), np.uint64)
        for number, row in enumerate(rows):
            kept[number] = np.array([int(value, 16) for value in row.split()] or [0], np.uint64)
        recorded[form] = kept, int(checksum, 16)
    return recorded


def product_summary(result):
    """The checksum of all elements, and a corner that has every size of row and of column."""
    checksum = zlib.crc32(result.astype("<u8").tobytes())
    return [f"{value:x}" for value in (checksum, *result[:8, :8].ravel())]


def save_products(device):
    lines = ["\t".join([name, *product_summary(run())]) for name, run in PRODUCTS.items()]
    PRODUCT_RECORDING.write_bytes(lzma.compress("\n".join([device, *lines]).encode(), preset=9))


def load_products():
    lines = lzma.decompress(PRODUCT_RECORDING.read_bytes()).decode().splitlines()[1:]
    return {name: values for name, *values in (line.split("\t") for line in lines)}


if __name__ == "__main__":
    groups = [group for forms in FAMILIES.values() for group in batches(accepted(forms))]
    pairs = (pair for group in groups for pair in zip(group, results_of(group), strict=True))
    results = dict(pairs)
    save(driver.name_of_device(0), results)
    save_products(driver.name_of_device(0))
