"""Compile a simulated device, once for each torch."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock

SHARED = Path(__file__).parent / "host_device.h"
BUILD = Path(__file__).parents[2] / "build" / "simulators"


def built_library(source):
    """Skips the calling test where there is no compiler."""
    root = Path(torch.__file__).parent
    content = source.read_bytes() + SHARED.read_bytes() + f"{torch.__version__} {root}".encode()
    library = BUILD / f"{hashlib.sha256(content).hexdigest()[:16]}.so"
    if library.exists():
        return library
    compiler = next(filter(None, map(shutil.which, [os.environ.get("CXX", "c++"), "g++", "clang++"])), None)
    if compiler is None or sys.platform == "win32":
        pytest.skip("A simulated device needs g++ or clang++, on Linux or macOS.")
    BUILD.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            unfinished = library.with_suffix(".part")
            flags = ["-std=c++20", "-O0", "-shared", "-fPIC", f"-I{root}/include", f"-I{SHARED.parent}"]
            flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
            links = [f"-L{root}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{root}/lib"]
            subprocess.run([compiler, *flags, source, *links, "-o", unfinished], check=True)
            unfinished.replace(library)
    return library
