"""Building and loading device.cpp. Nothing here imports torch."""

import ctypes
import hashlib
import os
import subprocess
import sys
from enum import IntEnum
from pathlib import Path

SOURCE = Path(__file__).with_name("device.cpp")
library = None


class Kind(IntEnum):
    """Of an entry in the log, as in device.cpp."""

    ALLOCATE = 0
    FREE = 1
    RECORD_EVENT = 2
    WAIT_FOR_EVENT = 3
    DESTROY_EVENT = 4
    SYNCHRONIZE_EVENT = 5
    SYNCHRONIZE_STREAM = 6
    SYNCHRONIZE_DEVICE = 7


class Entry(ctypes.Structure):
    """`subject` is an address or an event's number."""

    _fields_ = [(name, ctypes.c_int64) for name in ("kind", "subject", "device", "stream")]


def build(torch_folder):
    """Once for each version of the source and of torch. It takes about 20 seconds."""
    digest = hashlib.sha256(SOURCE.read_bytes() + (torch_folder / "version.py").read_bytes()).hexdigest()
    built = Path(sys.prefix, "emulated-cuda", f"{digest[:16]}.so")
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        draft, libraries = built.with_suffix(f".{os.getpid()}"), torch_folder / "lib"
        compiler = [
            os.environ.get("CXX", "c++"),
            "-std=c++20",
            "-shared",
            "-fPIC",
            f"-I{torch_folder}/include",
        ]
        linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lc10", "-ltorch_cpu"]
        subprocess.run([*compiler, SOURCE, "-o", draft, *linking], check=True)
        draft.replace(built)  # several ranks may be building at once
    return built


def load(torch_folder):
    global library
    library = ctypes.CDLL(str(build(torch_folder)))
    library.allocated_bytes.restype = library.peak_bytes.restype = ctypes.c_int64


def take_log():
    """The entries since the last call."""
    entry = Entry()
    while library.next_entry(ctypes.byref(entry)):
        yield Kind(entry.kind), entry.subject, (entry.device, entry.stream)
