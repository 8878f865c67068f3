import gc
import inspect
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import pytest

pytest_plugins = ["tests.emulated_cuda.plugin", "tests.object_store", "tests.shared_ranks"]

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def seed_property_tests():
    """Make every property test draw the same examples in every run, and give none of them a time limit."""
    try:
        from hypothesis import settings
    except ImportError:  # scripts/check_gpu installs nothing
        return
    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


def pytest_configure():
    seed_property_tests()
    if sys.platform == "linux":
        # From Python 3.14 on this is not the default, and DataLoader workers could not take a test's lambdas.
        multiprocessing.set_start_method("fork", force=True)
        # A forked worker must not collect an earlier test's garbage: a gloo group would wait for ever for
        # threads that the worker does not have.
        os.register_at_fork(after_in_child=gc.freeze)
    # A script's background jobs ignore Ctrl-C, and so would every process of the tests that press it.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def real_data():
    """`real_data("criteo/train-10k.txt")` is that file's path; the test is skipped where it is absent."""

    def find(name):
        if not (DATA / name).exists():
            pytest.skip(f"{name} is other people's data, expected in ../shared/data")
        return DATA / name

    return find


QUICK = tuple(f"tests/trainpipe/{room}/" for room in ("engine", "feed", "dense", "tables", "comm"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Quick are the tests of the core that start no other process and compile nothing."""
    for item in items:
        source = inspect.getsource(item.function)
        if item.nodeid.startswith(QUICK) and not any(
            word in source for word in ("_ranks(", "subprocess", "compile")
        ):
            item.add_marker(pytest.mark.quick)


def pytest_collection_finish():
    """The imports have made a million objects, which every full garbage collection would visit."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    """Or Triton's bindings would report those objects as leaked."""
    gc.unfreeze()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """A file stays with one worker, as its tests share their ranks.

    So do all that share the emulated device.
    """
    from xdist.scheduler import LoadScopeScheduling

    class ByFile(LoadScopeScheduling):
        def _split_scope(self, nodeid):
            return "tests/cuda" if nodeid.startswith("tests/cuda/") else nodeid.partition("::")[0]

    return ByFile(config, log)
