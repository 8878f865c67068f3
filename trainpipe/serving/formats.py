"""Writes a model from `graphs.py` as a torch.export or an ONNX file.

The file takes any number of rows, and lists of any length.
"""

from __future__ import annotations

import importlib.util
import json
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainpipe.serving.graphs import RankingGraph, ScoringGraph

SUFFIXES = (".pt2", ".onnx")
_VERSION = 1
_ONE_FILE_BYTES = 2**31 - 2**26  # This is protobuf's limit on a file, less some room for the graph.


def write_graph(graph: ScoringGraph | RankingGraph, example: Mapping[str, np.ndarray], path: Path) -> None:
    """Trace the graph on the `example` inputs, and write it in the format that the path's suffix names.

    The example needs at least two rows and two ids in each list, because the tracer takes a size of 1 to be
    fixed.
    """
    if path.suffix.lower() == ".onnx" and not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise ImportError("ONNX needs two more packages: pip install onnx onnxscript")
    tensors = tuple(torch.from_numpy(example[name]) for name in graph.inputs)
    rows = torch.export.Dim("rows")
    lengths = {name: torch.export.Dim(f"length_{index}") for index, name in enumerate(graph.inputs)}
    shapes = []
    for name, dtype in graph.inputs.items():
        if name in ("dense", "ids"):
            shapes.append({0: rows})
        elif dtype == "float32":  # A list's weights have the length of its ids.
            shapes.append({0: rows, 1: lengths[name.removesuffix("_weights")]})
        else:
            shapes.append({0: rows, 1: lengths[name]})
    # Otherwise each call of the loaded model would record a graph for the backward.
    graph.requires_grad_(False)
    with _quietly():
        program = torch.export.export(graph, tensors, dynamic_shapes=(tuple(shapes),))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # A stack trace would reveal the exporter's paths.
        if path.suffix.lower() == ".pt2":
            torch.export.save(
                program, path, extra_files={"trainpipe.json": json.dumps({"version": _VERSION})}
            )
        else:
            _write_onnx(program, graph, path)


def _write_onnx(program: Any, graph: ScoringGraph | RankingGraph, path: Path) -> None:
    names = {"input_names": list(graph.inputs), "output_names": list(graph.outputs)}
    converted: Any = torch.onnx.export(program, verbose=False, **names)  # type: ignore[arg-type]
    converted.model.metadata_props["trainpipe_version"] = str(_VERSION)
    size = sum(tensor.nbytes for tensor in graph.state_dict().values())
    converted.save(path, external_data=size > _ONE_FILE_BYTES)


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporters' warnings, which concern their internals and are of no use to our caller."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
