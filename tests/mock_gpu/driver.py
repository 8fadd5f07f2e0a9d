"""Build the mock driver, and talk to it. This runs a Python on it: python -m tests.mock_gpu.driver ARGUMENTS

That Python needs a CUDA 13 build of torch, and the package nvidia-cuda-crt for the headers.
"""

import contextlib
import ctypes
import functools
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

SOURCE = Path(__file__).with_name("driver.c")
CUDA = Path(sysconfig.get_path("purelib"), "nvidia/cu13")
LIBRARY = Path(sys.prefix, "mock_gpu/libcuda.so.1")
CARD = ("major", "minor", "processors", "shared_memory", "memory")
T4 = dict(zip(CARD, (7, 5, 40, 65536, 15_642_329_088), strict=True), name=b"Tesla T4 (mock)")


class State(ctypes.Structure):
    """The variable `mock` of driver.c."""

    _fields_ = (
        *((name, ctypes.c_long) for name in ("launches", "waits", "largest_copy", *CARD)),
        ("name", ctypes.c_char * 64),
    )


def is_loaded():
    return str(LIBRARY) in os.environ.get("LD_PRELOAD", "")


@functools.cache
def state():
    return State.in_dll(ctypes.CDLL(str(LIBRARY)), "mock")


@contextlib.contextmanager
def skipping_copies(above):
    before, state().largest_copy = state().largest_copy, above
    try:
        yield
    finally:
        state().largest_copy = before


def insert_t4():
    """In place of the H100. Call this before torch first uses the device."""
    for name, value in T4.items():
        setattr(state(), name, value)


def build():
    if LIBRARY.exists() and LIBRARY.stat().st_mtime > SOURCE.stat().st_mtime:
        return
    libraries = [CUDA / f"lib/lib{name}.so.13" for name in ("cudart", "cublas", "cublasLt")]
    exported = subprocess.check_output(["nm", "-D", "--defined-only", *libraries], text=True)
    declared = subprocess.check_output(["gcc", "-E", f"-I{CUDA}/include", CUDA / "include/cuda.h"], text=True)
    names = {*re.findall(r" T ((?:__)?cu\w+)", exported), *re.findall(r"CUresult\s+(cu\w+)", declared)}
    LIBRARY.parent.mkdir(exist_ok=True)
    others = LIBRARY.with_name("others.c")
    others.write_text("".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in sorted(names)))
    options = ["-w", "-shared", "-fPIC", f"-I{CUDA}/include", f"-Wl,-soname,{LIBRARY.name}"]
    subprocess.check_call(["gcc", *options, SOURCE, others, "-o", LIBRARY])


if __name__ == "__main__":
    build()
    variables = {"LD_PRELOAD": str(LIBRARY), "TRITON_LIBCUDA_PATH": str(LIBRARY.parent)}
    variables["TORCH_CUDNN_SDPA_DEPRIORITIZED"] = "1"  # The mock has no cuDNN.
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | variables)
