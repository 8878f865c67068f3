"""The shape of the source: which way imports point, and who may touch whose private names."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# From the bottom up. A room imports only from those on earlier lines, and from itself.
ROOMS = [
    ["batches"],
    ["errors", "options", "stats", "streams", "install"],
    ["comm", "timeline"],
    ["feed"],
    ["tables.extension", "tables.patching", "tables.torchrec_private", "tables.uncompiled"],
    ["tables.random", "tables.config"],
    ["tables.store"],
    ["tables.optim", "tables.views", "tables.filling", "tables.dtensors"],
    ["tables.whole_reads", "tables.derived"],
    ["tables.operators"],
    ["tables.weight", "tables.plan"],
    ["tables.table"],
    ["tables.assign", "tables.other_loops", "tables.packing", "tables.state_dicts", "tables.state_sharing"],
    ["tables.leaves", "tables.mapped_ids", "tables.watching"],
    ["tables.modules"],
    ["tables.adapters"],
    ["tables.allocate"],
    ["tables.shard"],
    ["tables.kernels"],
    ["tables.fused", "tables.direct"],
    ["tables.exchange"],
    ["tables.explain", "tables.gradients"],
    ["tables.model_tables"],
    ["dense"],
    ["engine"],
    ["checkpoint"],
    ["pipeline", "retrieval"],
    ["stages", "metrics", "models", "testing"],
    ["trainer", "serving"],
    ["job"],
    ["cli"],
    ["__main__"],
]
LEVELS = {room: level for level, rooms in enumerate(ROOMS) for room in rooms}


def module_name(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


TREES = {
    module_name(file): ast.parse(file.read_text())
    for package in ("trainpipe", "batches")
    for file in sorted((ROOT / package).rglob("*.py"))
}
# These two only name what is public, and load it on first use.
FRONTS = {"trainpipe", "trainpipe.tables"}


def imports_of(name):
    """Wherever they stand: under TYPE_CHECKING and inside functions too."""
    found = set()
    for node in ast.walk(TREES[name]):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{name} has a relative import"
            members = [f"{node.module}.{alias.name}" for alias in node.names]
            found.update(member if member in TREES else node.module for member in members)
    return found.intersection(TREES) - FRONTS


def room_of(name):
    package, *parts = name.split(".")
    return "batches" if package == "batches" else ".".join(parts[: 2 if parts[0] == "tables" else 1])


def nodes(kind):
    return [(name, node) for name, tree in TREES.items() for node in ast.walk(tree) if isinstance(node, kind)]


def test_at_most_eight_files_lie_loose():
    assert len(list((ROOT / "trainpipe").glob("*.py"))) <= 8


def test_imports_point_down():
    upward = [
        f"{name} imports {other}"
        for name in TREES.keys() - FRONTS
        for other in imports_of(name)
        if room_of(other) != room_of(name) and LEVELS[room_of(other)] >= LEVELS[room_of(name)]
    ]
    assert upward == []


def test_imports_make_no_circle():
    graph = {name: imports_of(name) for name in TREES.keys() - FRONTS}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names_defined(tree):
    names = {node.name for node in ast.walk(tree) if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and on_self(node):
            names.add(node.attr)
    return set(filter(is_private, names))


def on_self(node):
    return ast.unparse(node.value) in ("self", "cls", "super()")


def private_names_of_others():
    """Each as (module, name): attributes of anything but `self`, also through getattr and its like."""
    found = [(name, node.attr) for name, node in nodes(ast.Attribute) if not on_self(node)]
    for name, call in nodes(ast.Call):
        by_name = ast.unparse(call.func) in ("getattr", "setattr", "hasattr")
        if by_name and isinstance(call.args[1], ast.Constant):
            found.append((name, call.args[1].value))
    found += [(name, alias.name) for name, node in nodes(ast.ImportFrom) for alias in node.names]
    return {(name, attribute) for name, attribute in found if is_private(attribute)}


def test_no_file_touches_the_private_names_of_another():
    defined = {name: private_names_defined(tree) for name, tree in TREES.items()}
    ours = set().union(*defined.values())
    # The same spelling, on objects of Python's, torch's or torchrec's.
    foreign = {("trainpipe.tables.torchrec_private", name) for name in ("_optimizer", "_weights")}
    foreign |= {
        ("trainpipe.tables.adapters.torchrec.rates", "_schedulers"),
        ("trainpipe.engine.binding", "_buffers"),
    }
    foreign |= {
        ("trainpipe.testing.races", "_schema"),
        ("trainpipe.tables.derived", "_schema"),
        ("trainpipe.checkpoint.weights", "_save_to_state_dict"),
        ("batches.containers.tree", "_fields"),
        ("batches.containers.tree", "_values"),
    }
    touched = {(name, each) for name, each in private_names_of_others() if each in ours - defined[name]}
    assert touched - foreign == set()


def test_one_file_touches_the_private_names_of_torchrec():
    torchrec = pytest.importorskip("torchrec")
    import torch

    def defined_under(package, *folders):
        files = [f for folder in folders for f in (Path(package.__file__).parent / folder).glob("*.py")]
        return set().union(*(private_names_defined(ast.parse(file.read_text())) for file in files))

    theirs = defined_under(torchrec, "distributed", "modules", "optim", "sparse")
    theirs -= defined_under(torch, ".", "nn/modules", "nn/parallel", "optim", "distributed/optim")
    theirs -= {"_make", "_replace", "_fields"}  # a named tuple's
    theirs -= {"_optimizer_classes", "_optimizer_kwargs"}  # torch's apply_optimizer_in_backward sets these
    touching = {
        name
        for name, attribute in private_names_of_others()
        if attribute in theirs - private_names_defined(TREES[name])
        and (name, attribute) != ("batches.containers.tree", "_values")  # of a sparse tensor
    }
    assert touching == {"trainpipe.tables.torchrec_private"}


def test_one_adapter_imports_torchrec():
    imported = [(name, alias.name) for name, node in nodes(ast.Import) for alias in node.names]
    imported += [(name, node.module) for name, node in nodes(ast.ImportFrom)]
    importers = {name for name, module in imported if module.partition(".")[0] == "torchrec"}
    # Jagged.to_torchrec is for a user's own DistributedModelParallel, too.
    others = importers - {"batches.containers.jagged"}
    assert {name.rpartition(".")[0] for name in others} == {"trainpipe.tables.adapters.torchrec"}


def test_every_class_has_a_docstring():
    assert [f"{name}.{node.name}" for name, node in nodes(ast.ClassDef) if not ast.get_docstring(node)] == []
