from importlib import metadata

import pytest

from trainpipe import install
from trainpipe.tables.extension import extension

CPU = {"torch": "2.13.0+cpu", "torchrec": "1.8.0", "fbgemm-gpu-cpu": "1.8.0"}


class FakeMachine:
    """Installed packages, with a pip that edits the list."""

    def __init__(self, monkeypatch, versions, gpus=(), pip_works=True, cuda_build=False):
        self.versions, self.gpus, self.pip_works, self.commands = dict(versions), gpus, pip_works, []
        monkeypatch.setattr(
            install, "inspect", lambda: install.Machine(dict(self.versions), gpus, None, cuda_build)
        )
        monkeypatch.setattr(install.packages, "run_pip", self.pip)
        monkeypatch.setattr(install, "run_python", self.import_torchrec)
        monkeypatch.setattr(install.machine, "run_python", self.import_torchrec)
        monkeypatch.setattr(metadata, "requires", lambda name: ["fbgemm-gpu", "tensordict"])

    def import_torchrec(self, code):
        return "", "OSError: libcuda.so.1" if "fbgemm-gpu" in self.versions and not self.gpus else None

    def pip(self, arguments):
        self.commands.append(arguments)
        if arguments[0] == "download":
            return self.pip_works
        for argument in arguments[1:] if self.pip_works else []:
            if arguments[0] == "uninstall":
                del self.versions[argument]
            elif "==" in argument:
                name, version = argument.split("==")
                self.versions[name] = version.replace("*", "0")
        assert sum(name.startswith("fbgemm") for name in self.versions) <= 1
        return self.pip_works


@pytest.mark.parametrize(
    ("versions", "gpus", "complaint"),
    [
        ({**CPU, "torchrec": "1.6.1"}, (), "torch 2.13.0+cpu needs torchrec 1.8, not 1.6.1"),
        ({**CPU, "fbgemm-gpu": "1.8.0"}, (), "both installed"),
        ({"torch": "2.13.0", "torchrec": "1.8.0", "fbgemm-gpu": "1.8.0"}, (), "torch sees no GPU"),
        ({"torch": "2.14.1", "torchrec": "1.9.0"}, (), "without fbgemm"),
        ({**CPU, "torch": "2.13.0"}, ("H100",), "no kernels"),
    ],
)
def test_doctor_explains_a_mismatch_and_setup_repairs_it(monkeypatch, capsys, versions, gpus, complaint):
    machine = FakeMachine(monkeypatch, versions, gpus)
    assert install.doctor() == 1
    assert complaint in capsys.readouterr().out
    assert install.setup() == 0
    assert machine.versions["torch"] == versions["torch"]
    assert ("fbgemm-gpu" if gpus else "fbgemm-gpu-cpu") in machine.versions


def test_setup_beside_torch_alone(monkeypatch):
    machine = FakeMachine(monkeypatch, {"torch": "2.12.1+cpu"})
    assert install.doctor() == 0
    assert install.setup() == 0
    assert machine.commands == [
        ["install", "--no-deps", "fbgemm-gpu-cpu==1.7.*"],
        ["install", "--no-deps", "torchrec==1.7.*"],
        ["install", "torch==2.12.1+cpu", "tensordict", "iopath"],
    ]


def test_gpu_kernels_come_from_the_index_of_torchs_toolkit(monkeypatch):
    machine = FakeMachine(monkeypatch, {"torch": "2.13.0+cu126"}, ("H100",))
    assert install.setup() == 0
    assert machine.commands[0][-1].endswith("/whl/cu126")


@pytest.mark.parametrize(("versions", "code"), [(CPU, 0), ({"torch": "2.4.0"}, 1), ({}, 1)])
def test_setup_changes_nothing_when_all_fits_or_nothing_can(monkeypatch, versions, code):
    machine = FakeMachine(monkeypatch, versions)
    assert install.setup() == code
    assert machine.commands == []


def test_setup_stops_when_pip_fails(monkeypatch, capsys):
    machine = FakeMachine(monkeypatch, {"torch": "2.13.0"}, pip_works=False)
    assert install.setup() == 1
    assert len(machine.commands) == 1
    assert "pip failed" in capsys.readouterr().err


def test_doctor_on_this_installation(capsys):
    assert install.doctor() == 0
    report = capsys.readouterr().out
    assert metadata.version("torch") in report
    assert f"table kernels   {'torch' if extension is None else 'C'} on cpu" in report


ON_A_CLUSTER = {"torch": "2.13.0", "torchrec": "1.8.0", "fbgemm-gpu": "1.8.0"}


def test_a_login_node_keeps_its_gpu_build_unless_asked(monkeypatch, capsys):
    machine = FakeMachine(monkeypatch, ON_A_CLUSTER, cuda_build=True)
    assert (install.doctor(), install.setup(), machine.commands) == (0, 0, [])
    assert "trainpipe setup --cpu" in capsys.readouterr().out
    assert install.setup(cpu=True) == 0
    assert "fbgemm-gpu-cpu" in machine.versions


def test_an_image_that_is_built_without_a_gpu_gets_the_build_of_its_torch(monkeypatch):
    machine = FakeMachine(monkeypatch, {"torch": "2.13.0"}, cuda_build=True)
    assert install.setup() == 0
    assert "fbgemm-gpu" in machine.versions


def test_nothing_is_removed_before_its_replacement_is_at_hand(monkeypatch):
    machine = FakeMachine(monkeypatch, CPU | {"fbgemm-gpu-cpu": "1.6.0"}, pip_works=False)
    assert install.setup() == 1
    assert [command[0] for command in machine.commands] == ["download"]


@pytest.mark.parametrize(("others", "code"), [({"torchrec": "1.4.0", "fbgemm-gpu": "2026.2.1"}, 0), ({}, 1)])
def test_a_vendors_torch_is_left_alone(monkeypatch, others, code):
    machine = FakeMachine(monkeypatch, {"torch": "2.11.0a0+eb65b36914.nv26.2", **others}, ("H100",))
    assert (install.doctor(), install.setup(), machine.commands) == (0, code, [])
