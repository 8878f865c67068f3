"""A graph as a file of torch.export or of ONNX, for any number of rows and any length of each list."""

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
_ONE_FILE_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the graph


def write_graph(graph: ScoringGraph | RankingGraph, example: Mapping[str, np.ndarray], path: Path) -> None:
    """`example` needs two rows or more, and as many ids in a list: a size of 1 would be taken for fixed."""
    if path.suffix.lower() == ".onnx" and not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise ImportError("ONNX needs two more packages: pip install onnx onnxscript")
    tensors, rows = tuple(torch.from_numpy(example[name]) for name in graph.inputs), torch.export.Dim("rows")
    lengths = {name: torch.export.Dim(f"length_{index}") for index, name in enumerate(graph.inputs)}
    shapes = []
    for name, dtype in graph.inputs.items():
        of_list = name.removesuffix("_weights") if dtype == "float32" else name  # weights go with their ids
        shapes.append({0: rows} if name in ("dense", "ids") else {0: rows, 1: lengths[of_list]})
    graph.requires_grad_(False)  # or whoever loads the file would build a graph for the backward on each call
    with _quietly():
        program = torch.export.export(graph, tensors, dynamic_shapes=(tuple(shapes),))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it names paths of this machine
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
    """The exporters warn about their own insides, which our caller can do nothing about."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
