#!/usr/bin/env python3
"""Compiles the CUDA kernels to the PTX that ships beside them, or with --check compares the two.

It needs the pinned NVRTC of scripts/requirements.txt, and no GPU. That release writes PTX ISA 7.8, which
every driver for CUDA 12 compiles for any GPU from Volta on.
"""

import argparse
import ctypes
import importlib.metadata
import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parent.parent / "crates/memory/src/cuda"
OPTIONS = [b"--gpu-architecture=compute_70", b"--std=c++17"]


def load_nvrtc() -> ctypes.CDLL:
    files = {file.name: str(file.locate()) for file in importlib.metadata.files("nvidia-cuda-nvrtc-cu11") or []}
    ctypes.CDLL(files["libnvrtc-builtins.so.11.8"], mode=ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(files["libnvrtc.so.11.2"])


def compile_to_ptx(source: Path) -> str:
    nvrtc, program = load_nvrtc(), ctypes.c_void_p()

    def fetch(what: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value.decode()

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None)
    if nvrtc.nvrtcCompileProgram(program, len(OPTIONS), (ctypes.c_char_p * len(OPTIONS))(*OPTIONS)):
        sys.exit(fetch("ProgramLog"))
    return fetch("PTX")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the PTX is out of date, and write nothing")
    check = parser.parse_args().check
    for source in sorted(FOLDER.glob("*.cu")):
        target = source.with_suffix(".ptx")
        ptx = compile_to_ptx(source)
        if not check:
            target.write_text(ptx)
        elif target.read_text() != ptx:
            sys.exit(f"{target.name} does not match {source.name}; run scripts/ptx.py")


if __name__ == "__main__":
    main()
