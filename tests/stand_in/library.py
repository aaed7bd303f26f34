"""The stand-in's C++ half, compiled once for each installation of torch. This module must not import torch."""

import ctypes
import fcntl
import functools
import hashlib
import os
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path

SOURCES = Path(__file__).with_name("native")


def built():
    torch = Path(PathFinder.find_spec("torch").origin).resolve().parent
    if any((torch / "lib" / f"libtorch_{kind}.so").exists() for kind in ("cuda", "hip")):
        sys.exit(f"The stand-in needs a CPU build of torch, and {torch} is a GPU build. See docs/gpus.md.")
    inputs = [*sorted(SOURCES.iterdir()), torch / "version.py"]
    digest = hashlib.sha256(b"".join([bytes(torch), *map(Path.read_bytes, inputs)])).hexdigest()[:16]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rankwise", "stand-in")
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / f"{digest}.so"
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            _compile(torch, library)
    return library


def _compile(torch, library):
    print(f"Building the stand-in for {torch}", file=sys.stderr)
    command = [os.environ.get("CXX", "g++"), "-std=c++20", "-w", "-shared", "-fPIC", SOURCES / "stand_in.cpp"]
    for prefix in (torch, sys.base_prefix):  # conda keeps torch's dependencies under the second
        command += [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
    draft = library.with_suffix(".draft")
    subprocess.run([*command, "-lc10", "-ltorch_cpu", "-o", draft], check=True)
    draft.replace(library)


@functools.cache
def load():
    library = ctypes.CDLL(built())
    library.live_bytes.restype = library.peak_bytes.restype = ctypes.c_int64
    library.resize_storage.argtypes = ctypes.c_void_p, ctypes.c_int64
    return library
