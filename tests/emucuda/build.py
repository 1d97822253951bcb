"""Compile the emulator's two libraries, once for each version of their sources and of torch."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

HERE = Path(__file__).resolve().parent
# Nearly all the time is spent in torch, so -O2 would only make the compilation slower.
COMPILER = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC"]


def runtime():
    """The library that stands in for NVIDIA's."""
    # Torch opens NVRTC, the driver and NVML by name. The first is found loaded, and the others as links.
    as_nvrtc = ["-Wl,-soname,libnvrtc.so.13", f"-Wl,--version-script,{HERE}/runtime/nvrtc.map"]
    library = _compiled("runtime", [f"-I{_cuda_headers()}", *as_nvrtc])
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        with suppress(FileExistsError):
            library.with_name(name).symlink_to(library.name)
    return library


def operators():
    """The library that computes the values of torch's CUDA operators."""
    torch = _torch_folder()
    linking = [f"-L{torch}/lib", "-lc10", "-lc10_cuda", "-ltorch_cpu"]
    return _compiled("operators", [f"-I{_cuda_headers()}", f"-I{torch}/include", *linking])


def has_requirements():
    """Whether torch is built for CUDA 13, and CUDA's headers are complete."""
    return (_torch_folder() / "lib" / "libtorch_cuda.so").exists() and (_cuda_headers() / "crt").exists()


def _torch_folder():
    """Importing torch would take seconds."""
    return Path(importlib.util.find_spec("torch").origin).resolve().parent


def _cuda_headers():
    return _torch_folder().parent / "nvidia" / "cu13" / "include"


def _cache_folder(name, options):
    sources = [path.read_text() for path in [HERE / "bridge.h", *sorted((HERE / name).iterdir())]]
    # Checkouts with the same sources share a library, wherever they are.
    command = [part.replace(str(HERE), "") for part in [*COMPILER, *options]]
    key = hashlib.sha256(repr([sources, command, importlib.metadata.version("torch")]).encode())
    cache = os.environ.get("EMULATED_CUDA_CACHE") or Path(sys.prefix, "emucuda-cache")
    return Path(cache).resolve() / f"{name}-{key.hexdigest()[:16]}"


def _compiled(name, options):
    folder = _cache_folder(name, options)
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / f"libemucuda_{name}.so"
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            print(f"emucuda: compiling the {name} library, once", file=sys.stderr)
            partial = folder / "partial"
            subprocess.run([*COMPILER, HERE / name / "library.cpp", *options, "-o", partial], check=True)
            partial.rename(library)
    return library
