"""A pytest plugin: the tests marked `cuda` run on the GPU if there is one, and else on the emulated device.

The device has to be there before torch is imported. So one child pytest runs all those tests, and each of
its reports is replayed here as the test's own.

On the emulated device a test fails for a race, for a copy from unpinned memory, and for a host wait in the
product's part of a step, unless its marker plans that one: `cuda(waits=["Updater._accept"])`.
"""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from tests.emulated_cuda import FAULTS, SITE, is_active, native

_PIPE = "EMULATED_CUDA_REPORTS"  # the variable that gives the child the descriptor to write reports to
_child = pytest.StashKey()


def _obstacle():
    if sys.platform != "linux" or torch.version.cuda is not None:
        return "needs a GPU: the emulated one takes a CPU build of torch, on Linux"
    if not shutil.which(os.environ.get("CXX", "c++")):
        return "needs a GPU, or a C++ compiler for the emulated one"
    return None


def _needs_child(item):
    return item.get_closest_marker("cuda") and not torch.cuda.is_available() and not _obstacle()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available() and _obstacle():
            item.add_marker(pytest.mark.skip(reason=_obstacle()))
    items.sort(key=lambda item: bool(_needs_child(item)))  # together, so that nothing runs beside the child


class Child:
    """The pytest process on the emulated device."""

    def __init__(self, config, tests):
        native.build(Path(importlib.util.find_spec("torch").origin).parent)
        reading, writing = os.pipe()
        path = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
        self._output = tempfile.TemporaryFile("w+")  # noqa: SIM115  (closed with the child)
        self._process = subprocess.Popen(
            [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests],
            cwd=config.rootpath,
            env=os.environ | {"PYTHONPATH": path, _PIPE: str(writing)},
            pass_fds=[writing],
            stdout=self._output,
            stderr=subprocess.STDOUT,
        )
        os.close(writing)
        self._config, self._lines, self._arrived = config, os.fdopen(reading), {}

    def reports_of(self, item):
        reports = self._arrived.setdefault(item.nodeid, [])
        while not (reports and reports[-1].when == "teardown"):
            if not (line := self._lines.readline()):
                self._output.seek(0)
                text = f"pytest on the emulated device ended early:\n{self._output.read()[-4000:]}"
                return [pytest.TestReport(item.nodeid, item.location, {}, "failed", text, "call")]
            report = self._config.hook.pytest_report_from_serializable(
                config=self._config, data=json.loads(line)
            )
            if isinstance(report.longrepr, list):  # a skip's tuple, after JSON
                report.longrepr = tuple(report.longrepr)
            self._arrived.setdefault(report.nodeid, []).append(report)
        return reports

    def close(self):
        self._process.kill()
        self._process.wait()
        self._lines.close()
        self._output.close()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item):
    if not _needs_child(item):
        return None
    config = item.config
    if _child not in config.stash:
        config.stash[_child] = Child(
            config, [each.nodeid for each in item.session.items if _needs_child(each)]
        )
        config.add_cleanup(config.stash[_child].close)
    item.session._setupstate.teardown_exact(None)  # the last test here was told that another would follow
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in config.stash[_child].reports_of(item):
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    if _PIPE in os.environ:
        data = item.config.hook.pytest_report_to_serializable(config=item.config, report=report)
        with os.fdopen(int(os.environ[_PIPE]), "w", closefd=False) as pipe:
            pipe.write(json.dumps(data) + "\n")
    return report


class Faults:
    """What the emulated device has reported inside a `with` block, from this process and its children."""

    def __enter__(self):
        from tests.emulated_cuda.monitor import monitor

        self._monitor, self._before = monitor, os.environ.get(FAULTS)
        self._monitor.catch_up()
        self._file = tempfile.NamedTemporaryFile("r")
        os.environ[FAULTS] = self._file.name
        return self

    def __exit__(self, *error):
        self._monitor.catch_up()
        with self._file:
            self.found = list(dict.fromkeys(tuple(json.loads(line)) for line in self._file))
        os.environ.pop(FAULTS)
        if self._before is not None:
            os.environ[FAULTS] = self._before

    def require_none(self, planned_waits=()):
        unplanned = [f for f in self.found if not (f[0] == "host wait" and f[1] in planned_waits)]
        if unplanned:
            lines = ["{} in {}: {}".format(*fault) for fault in unplanned[:20]]
            pytest.fail("on the emulated device:\n" + "\n".join(lines), pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if not (is_active() and (marker := item.get_closest_marker("cuda"))):
        return (yield)
    with Faults() as faults:
        result = yield
    faults.require_none(marker.kwargs.get("waits", ()))
    return result
