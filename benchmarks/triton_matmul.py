"""The CPU time of a 1024³ float16 Triton matmul with every check on, beside ttsem's.

pip install --no-deps --ignore-requires-python ttsem    # It needs Triton 3.8 or later.
python benchmarks/triton_matmul.py

Each figure is the least of three fresh processes, with all their threads and children. An earlier
process has filled the disk caches.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

SIZE, REPEATS = 1024, 3
PROGRAM = f"""
import os, torch, triton, triton.language as tl

@triton.jit
def matmul(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(1) * BN + tl.arange(0, BN)[None]
    total = tl.zeros((BM, BN), tl.float32)
    for at in range(0, K, BK):
        k = at + tl.arange(0, BK)
        p = tl.load(a + m * K + k[None], (m < M) & (k[None] < K), 0.0)
        q = tl.load(b + k[:, None] * N + n, (k[:, None] < K) & (n < N), 0.0)
        total = tl.dot(p, q, total)
    tl.store(c + m * N + n, total, (m < M) & (n < N))

torch.manual_seed(0)
a, b = torch.randn(2, {SIZE}, {SIZE}, device="cuda").half()
c = torch.empty_like(a)
start = sum(os.times()[:4])
matmul[{SIZE} // 128, {SIZE} // 128](a, b, c, {SIZE}, {SIZE}, {SIZE}, 128, 128, 64, num_warps=8)
print("launch", sum(os.times()[:4]) - start)
assert torch.allclose(c.float(), a.float() @ b.float(), atol=0.01, rtol=0.001)
print("right")
"""
SIMULATE = (
    "import refcheck, runpy, sys, triton\nwith refcheck.simulate(): runpy.run_path(sys.argv[1])"
)
CHECKERS = {"refcheck": ("-c", SIMULATE), "ttsem": ("-m", "ttsem.sanitize")}


def seconds(checker: str, program: Path) -> tuple[float, float]:
    """Of the launch, and of the whole process."""
    start = sum(os.times()[2:4])
    command = [sys.executable, *CHECKERS[checker], str(program)]
    # An installed package has its bytecode, and a checkout must not lack it.
    cached = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(program.parent)}
    words = subprocess.check_output(command, text=True, env=os.environ | cached).split()
    assert "right" in words, words
    return float(words[words.index("launch") + 1]), sum(os.times()[2:4]) - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        (program := Path(folder, "matmul.py")).write_text(PROGRAM)
        rounds = [[seconds(name, program) for name in CHECKERS] for _ in range(1 + REPEATS)][1:]
    for at, part in enumerate(("The launch", "The process")):
        own, peer = (min(each[at] for each in runs) for runs in zip(*rounds, strict=True))
        print(f"{part}: {own:.1f} s, and {peer:.1f} s in ttsem; {own / peer:.2f} of its time")


if __name__ == "__main__":
    main()
