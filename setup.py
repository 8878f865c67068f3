"""The compiled parts. Without a C compiler the install goes on, and torch and NumPy do their work."""

import sys
from glob import glob

from setuptools import Extension, setup

threads = ["-fopenmp"] if sys.platform == "linux" else []  # the runtime that torch has loaded, and its pool
kernel = Extension(
    "trainpipe.tables.kernels._native",
    sorted(glob("trainpipe/tables/kernels/c/*.c")),
    depends=glob("trainpipe/tables/kernels/c/*.h"),
    # No fused multiply-add: results must not depend on which processor's variant runs.
    extra_compile_args=["-O3", "-ffp-contract=off", "-fno-math-errno", *threads],
    extra_link_args=threads,
    py_limited_api=True,
    optional=True,
)
probe = Extension(
    "trainpipe.tables.store._probe", ["trainpipe/tables/store/_probe.c"], py_limited_api=True, optional=True
)
setup(ext_modules=[kernel, probe], options={"bdist_wheel": {"py_limited_api": "cp311"}})
