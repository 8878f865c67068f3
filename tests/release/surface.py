"""This module gives the public surface as plain data: names, their parameters, flags and settings.

A release promises only the names that its user docs show. To pin one, run this file with that release on the
path, and keep what it prints:

    PYTHONPATH=path/to/release python -P tests/release/surface.py > tests/release/surface.json
"""

import dataclasses
import importlib
import inspect
import json
import re
from pathlib import Path

import typer

import batches
import trainpipe
from trainpipe.cli.commands import app
from trainpipe.job.planning.settings import Settings
from trainpipe.options import Options
from trainpipe.streams import SideStreams

PIPELINES = ("TrainPipelineSparseDist", "TrainPipelineStaged")


def public_modules():
    for package in (batches, trainpipe):
        root = Path(package.__file__).parent
        for file in sorted(root.rglob("*.py")):
            if re.search(r"^__all__ = ", file.read_text(), re.MULTILINE):
                parts = file.relative_to(root.parent).with_suffix("").parts
                yield importlib.import_module(".".join(parts).removesuffix(".__init__"))


def parameters(function):
    """Each as "name KIND" or "name KIND default"."""
    try:
        found = list(inspect.signature(function).parameters.values())
    except ValueError:  # an exception with no constructor of its own
        return []
    if getattr(function, "__name__", "") in PIPELINES and found[-1].kind is found[-1].VAR_KEYWORD:
        named = {each.name for each in found}
        found[-1:] = [p for p in inspect.signature(Options).parameters.values() if p.name not in named]
    return [f"{each.name} {each.kind.name} {_default(each)}".strip() for each in found]


def _default(parameter):
    value = parameter.default
    if value is parameter.empty:
        return ""
    if dataclasses.is_dataclass(value) or callable(value):
        return getattr(value, "__name__", type(value).__name__)
    return repr(value)


def members(cls):
    """The public methods and attributes that the project defines, inherited ones too."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith(("trainpipe", "batches"))]
    names = {name for base in ours for name in (*vars(base), *vars(base).get("__annotations__", ()))}
    if issubclass(cls, SideStreams):  # SimulatedDevice implements the device seam for the engine alone
        names -= set(dir(SideStreams))
    return sorted(name for name in names if not name.startswith("_") or name in ("__iter__", "__enter__"))


def names():
    """Each name's parameters; None for what is not called."""
    found = {}
    for module in public_modules():
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = parameters(value) if callable(value) else None
            for member in members(value) if inspect.isclass(value) else ():
                inner = getattr(value, member, None)
                # A cached_property passes for a routine.
                called = inspect.isroutine(inner) and callable(inner)
                found[f"{path}.{member}"] = parameters(inner) if called else None
    return found


def flags():
    """For each command, its arguments in order and its flags, with what each takes."""

    def describe(option):
        takes = "nothing" if getattr(option, "is_flag", False) else "many" if option.multiple else "one"
        return [f"{spelling} {takes}" for spelling in option.opts]

    root = typer.main.get_command(app)
    commands = {"": root, **root.commands}
    return {
        name: [line for option in each.params for line in describe(option)] for name, each in commands.items()
    }


def surface():
    settings = [field.name for field in dataclasses.fields(Settings)]
    return {"names": names(), "flags": flags(), "settings": settings}


def words_in_the_docs():
    """Return every word that the user docs set as code, in a sample or between backticks."""
    root = Path(trainpipe.__file__).parents[1]
    pages = [root / "README.md", *(root / "docs").glob("*.md")]
    text = "\n".join(page.read_text() for page in pages if page.name != "design.md")
    code = re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL)
    return set(re.findall(r"\w+", " ".join(code)))


def documented(all_names):
    """Keep the names that the docs show. A class's member is kept only if the class is."""
    words = words_in_the_docs() | {"__iter__", "__enter__"}

    def is_shown(path):
        parent, _, name = path.rpartition(".")
        return name in words and (parent not in all_names or is_shown(parent))

    return {path: described for path, described in all_names.items() if is_shown(path)}


if __name__ == "__main__":
    print(json.dumps(surface() | {"names": documented(names())}, indent=1))
