"""Each part of the package imports only from the parts before it."""

import ast

import pytest

from tests.support import ROOT

LAYERS = [
    *("version", "errors", "findings", "wording", "dtypes", "compiling", "cuda_target", "gpu"),
    *("precision", "triton_kernels", "harness"),
    *("emulator", "arrays", "references", "fills", "strategies", "tracing", "tolerance", "presets"),
    *("plan", "memory"),
    *("run", "report", "judge", "options", "comparison", "timing", "problem", "validation"),
    *("simulation", "plugins", "sweeping", "testing", "cli", "__main__", "__init__"),
]


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    "layer", sorted({p.stem for p in (ROOT / "refcheck").glob("[a-z]*")} - {"py"})
)
def test_imports_go_one_way(layer):
    package = ROOT / "refcheck"
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    for path in [*package.glob(f"{layer}.py"), *package.glob(f"{layer}/**/*.py")]:
        for module in imported_modules(path):
            root, *rest = module.split(".")
            assert root != "refcheck_kernels", path
            assert root != "refcheck" or (rest and rest[0] in allowed), f"{path} imports {module}"


def test_the_kernels_use_only_the_public_interface():
    for path in (ROOT / "refcheck_kernels").rglob("*.py"):
        assert not [module for module in imported_modules(path) if module.startswith("refcheck.")]
