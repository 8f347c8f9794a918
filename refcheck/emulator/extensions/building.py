"""Compiles an extension's sources, and links them against the stand-in runtime."""

import re
import sysconfig
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch.utils import cpp_extension

from refcheck.emulator.runtime import image
from refcheck.emulator.runtime.image import Image
from refcheck.errors import UnsupportedError
from refcheck.findings import Finding, FindingError
from refcheck.toolchain import host_code, toolkit
from refcheck.toolchain.source import ModuleSource, source_of

_FOLDER = Path(image.__file__).parent
_LIBRARIES = "c10", "torch_cpu", "torch", "torch_python"
_OPERATOR = re.compile(r"\b(?:at|torch)::(\w+?)_?(?:_outf?|_symint)?\s*\(")
_OWN_ERROR = re.compile(
    r'the linker refused|the assembler refused|.*source: (expected a "[;)}]"|#error C\+\+)'
)
_UNDEFINED = re.compile(r'.*source: identifier "([a-z]\w*)(?<!_t)" is undefined')
_LEAN_OPTIONS = {
    r"\brequires_grad\b|torch::tensor\b|\bautograd\b": "-DREFCHECK_WITH_AUTOGRAD",
    r"\bautograd\b": "--pre-include=torch/autograd.h",
    r"PYBIND11|\bpy::|pybind11": "-DREFCHECK_WITH_PYTHON",
    r"TORCH_LIBRARY|torch/library.h|\bautograd\b": "-DREFCHECK_WITH_LIBRARY",
    r"\bindexing\b|\.index(_put_)?\(\s*\{": "--pre-include=ATen/TensorIndexing.h",
}


def _lean(source: ModuleSource) -> ModuleSource:
    """With only the parts of PyTorch's headers that its text names."""
    folder = Path(cpp_extension.include_paths()[0])
    headers = (f"ATen/ops/{name}.h" for name in sorted(set(_OPERATOR.findall(source.text))))
    added = [f"--pre-include={header}" for header in headers if (folder / header).exists()]
    added += [option for words, option in _LEAN_OPTIONS.items() if re.search(words, source.text)]
    return replace(
        source,
        options=(*source.options, "-DAT_PER_OPERATOR_HEADERS", *added),
        folders=(*source.folders, str(_FOLDER / "include" / "lean_torch")),
    )


def _may_lack_header(error: Finding, source: ModuleSource) -> bool:
    """No header mends a slip of syntax, too old a standard, or a variable's misspelt name."""
    if (undefined := _UNDEFINED.match(error.message)) and "using namespace" not in source.text:
        return bool(re.search(rf"\b{undefined[1]}\s*[(<]", source.text))
    return not _OWN_ERROR.match(error.message)


def built(sources: Sequence[ModuleSource], link_flags: Sequence[str]) -> Image:
    """Raises FindingError for broken source."""
    if reason := toolkit.why_no_extensions():
        raise UnsupportedError(f"an extension {reason}")
    folders = _FOLDER / "include" / "for_torch", *cpp_extension.include_paths()
    # These are no part of a source, whose own headers are read for their digest.
    flags = ["-O0", "-std=c++20", f"-DREFCHECK_TORCH={torch.__version__}"]
    for folder in (*folders, sysconfig.get_path("include")):
        flags += ["-isystem", str(folder)]
    libraries = cpp_extension.library_paths()[0]
    link_flags = [
        *("-shared", "-Wl,-Bsymbolic-functions", f"-L{libraries}", f"-Wl,-rpath,{libraries}"),
        *(f"-l{name}" for name in _LIBRARIES),
        *(flag for flag in link_flags if not host_code.CUDA_LIBRARY.fullmatch(flag)),
    ]
    own = source_of((path := _FOLDER / "torch_cuda.cpp").read_text(), str(path), [])
    # nvcc takes minutes over all of torch/extension.h, of which most sources use little.
    whole: set[ModuleSource] = set()
    while True:
        try:
            chosen = [source if source in whole else _lean(source) for source in sources]
            return Image([*chosen, own], flags, link_flags)
        except FindingError as error:
            # An error in a header does not say which source it is from.
            blamed = {each for each in sources if each.path == error.finding.file} or {*sources}
            if blamed <= whole or not any(_may_lack_header(error.finding, s) for s in blamed):
                raise
            whole |= blamed
