"""The benchmark behind scripts/benchmark. docs/performance.md gives the method.

cases.py says what is compared, contenders.py builds each training loop, and timing.py times them on each
rank. __main__.py launches the ranks and prints the results. gpu.py is the benchmark of scripts/check_gpu.
"""
