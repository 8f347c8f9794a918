"""What the README's first example costs in a new process, with empty caches and with full ones.

    python benchmarks/first_check.py [another checkout, to measure in place of this one]

The figures are CPU seconds, imports included, since those hold on a machine that is busy.
"""

import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
REPEATS = 3


def cpu_seconds(script: Path, checkout: Path, caches: str) -> float:
    settings = {"PYTHONPATH": str(checkout), "NUMBA_CACHE_DIR": caches, "XDG_CACHE_HOME": caches}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    run = subprocess.run(
        [sys.executable, script], env=os.environ | settings, capture_output=True, text=True
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert "out-of-bounds-write" in run.stdout, run.stdout + run.stderr
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    checkout = Path(sys.argv[1]).resolve() if len(sys.argv) > 1 else ROOT
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0]
    cold, warm = [], []
    for _ in range(REPEATS):
        with tempfile.TemporaryDirectory() as folder:
            script = Path(folder, "example.py")
            script.write_text(example)
            cold.append(cpu_seconds(script, checkout, folder))
            warm.append(cpu_seconds(script, checkout, folder))
    print(f"empty caches  {statistics.median(cold):5.2f} s")
    print(f"full caches   {statistics.median(warm):5.2f} s")


if __name__ == "__main__":
    main()
