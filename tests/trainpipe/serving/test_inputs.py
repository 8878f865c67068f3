"""A request gives the scores that the same row gives in a file, in trainpipe and in an exported model."""

import contextlib
import json
import logging
import subprocess
import sys
from datetime import UTC, date, datetime, timedelta, timezone

import numpy as np
import pyarrow as pa
import pytest
import torch

from batches import DataError, Encoding, infer_schema, join
from batches.files.joins import SideTable, side_tables
from batches.values import ids
from tests import shop
from trainpipe.job.runs.export import export_model
from trainpipe.job.runs.predictor import Predictor
from trainpipe.models import DLRM, DeepFM, MMoE
from trainpipe.serving.inputs import NotPlain, RequestError, hash_text

ROWS = 200


def every_kind():
    draw, number = np.random.default_rng(0), np.arange(ROWS)
    more = {
        "price": pa.array(draw.lognormal(3, 2, ROWS), mask=number % 9 == 0),
        "level": number % 5,
        "member": number % 3 == 0,
        "city": np.array(["Köln", "NA", "007", "a rather long name of a place", ""])[number % 5],
        "device_id": [f"d{n % 150}" for n in number],
        "at": [datetime(2024, 1, 1) + timedelta(minutes=997 * int(n)) for n in number],
        "look": [None if n % 7 == 0 else draw.normal(size=3).tolist() for n in number],
        "words": [f"w{n % 4}:{n / 7:.2f}|w{4 + n % 5}:1" for n in number],
        "slots": [f"{1 + n % 4}|{n % 3 and 7}|0" for n in number],
    }
    return pa.table({**shop.log(ROWS).to_pydict(), **more})


LOG = every_kind()


def predictor(kind, labels, folder, drop=()):
    source = join(join(LOG.drop_columns(list(drop)), shop.users(100)), shop.items())
    kinds = {name: "ignored" for name in ("rating", "clicked", "bought") if name not in labels}
    histories = {} if "seen" in drop else {"seen": "item_id"}
    options = {"kinds": kinds, "histories": histories, "history_length": 4}
    schema = infer_schema(source, labels, encoding=Encoding(max_vocabulary=110), **options)
    assert schema["device_id"].hashed_rows and schema["slots"].padded and schema["level"].amount
    for index, side in enumerate(side_tables(source)):
        side.save(folder / f"{index}.parquet", schema)
    torch.manual_seed(0)
    model = kind.from_schema(schema, 8, hidden=(8,))
    for name, weight in model.named_parameters():
        weight.data.mul_(5 if "embedding" in name else 1)  # so that every column matters
    return Predictor(model, schema, sides=[SideTable.load(folder / f"{n}.parquet") for n in range(2)])


def of_table(model, table):
    with pytest.warns(UserWarning, match="no match in user_id table"):
        return model.predict(table)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return predictor(DeepFM, ["clicked"], tmp_path_factory.mktemp("sides"))


def test_the_hash_is_that_of_the_readers():
    texts = [("aé€😀\0z" * 9)[start:][:length] for start in range(6) for length in range(40)]
    assert list(map(hash_text, texts)) == ids.hash_text(pa.array(texts)).tolist()


def test_requests_score_as_rows_do(model):
    requests, expected = LOG.to_pylist(), of_table(model, LOG)
    model.inputs(requests)  # raises if they would take the slow way
    np.testing.assert_allclose(model.predict(requests), expected, atol=1e-6)
    np.testing.assert_allclose(model.predict(requests[3]), expected[3:4], atol=1e-6)
    np.testing.assert_array_equal(of_table(model, LOG.to_pydict()), expected)
    assert expected.std() > 0.01 and model.predict([]).shape == (0,)


PLAIN = {
    "price": [None, "", "12.5", " 3e2 ", 7, True, float("nan"), float("inf"), 1e300, np.float32(2.5)],
    "level": ["3", 3.0, "3.0", "3,0", "x", None, 99, np.int64(2), 2.5],
    "member": ["YES", 1, "0", None, np.True_],
    "city": ["Ko\u0308ln", " NA ", 7, "\\N", None],
    "at": [
        *(None, date(2024, 2, 3), "2024-02-03", "2024-02-03T04:05:06.7+02:00", "2024-02-03 23:59", 20240203),
        *(1706933106, 1706933106999, 1706933106.9, "1706933106000000", datetime(2024, 2, 3, tzinfo=UTC)),
        datetime(2024, 2, 3, 1, tzinfo=timezone(timedelta(hours=5))),
    ],
    "look": [[], "0.1, 0.2, 3", [1, None, 2], np.ones(3)],
    "words": [None, ["w1:30", "w2", "new:2"], "w1||w2:-0.5"],
    "slots": [[1, 0, 0], ["2.0", None], 3],
    "seen": [None, [], ["001", "002", "003", "004", "005", "nothing"], "007| 008"],
    "user_id": ["stranger", None],
}
SPELLED = {"price": ["$5", "NA", "1,234.5"], "at": ["Jan 31, 2024", 45000], "seen": ["['001', '002']"]}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("column", PLAIN)
def test_every_spelling_scores_as_in_a_table(model, column):
    for value in PLAIN[column] + SPELLED.get(column, []):
        request = LOG.to_pylist()[1] | {column: value}
        expected = model.predict({name: [each] for name, each in request.items()})
        np.testing.assert_allclose(model.predict(request), expected, atol=1e-6, err_msg=repr(value))
        if any(value is each for each in PLAIN[column]):
            model.inputs(request)
        else:
            with pytest.raises(NotPlain, match=f"request 1, column '{column}'"):
                model.inputs(request)


def test_a_request_may_respell_names_and_override_a_side_table_but_not_leave_a_column_out(model):
    request = LOG.to_pylist()[1]
    assert model.predict({name.upper(): value for name, value in request.items()}) == model.predict(request)
    assert model.predict(request | {"shelf": "new"}) != model.predict(request)
    with pytest.raises(RequestError, match="request 2 has no column 'price'; give None"):
        model.predict([request, {name: value for name, value in request.items() if name != "price"}])
    with pytest.raises(RequestError, match="request 2 is a int"):
        model.predict([request, 3])
    with pytest.raises(DataError, match="column 'price': 'cheap' is not a number"):
        model.predict(request | {"price": "cheap"})


ALONE = """
import json, sys
sys.modules["trainpipe"] = sys.modules["batches"] = sys.modules["torch"] = sys.modules["pyarrow"] = None
import onnxruntime
from model_inputs import Inputs
inputs, session = Inputs.load("model.inputs.json"), onnxruntime.InferenceSession("model.onnx")
print(json.dumps([session.run(["scores"], inputs(each))[0].tolist() for each in json.load(sys.stdin)]))
"""


def in_onnx_runtime(folder, batches):
    """In a process that has neither trainpipe nor torch."""
    pytest.importorskip("onnxruntime")
    given = json.dumps(batches, default=str)
    done = subprocess.run(
        [sys.executable, "-c", ALONE], input=given, cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@contextlib.contextmanager
def without_debug_logs():
    """Under pytest's capture the exporter describes every tensor that it meets, which triples its time."""
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def some_batches():
    requests = LOG.to_pylist()
    long = requests[0] | {"words": [f"w{n % 9}:0.1" for n in range(300)], "slots": [1, 2, 3] * 40}
    return [
        requests,
        requests[:1],
        [requests[2] | dict.fromkeys(["seen", "words", "slots"])],
        [long, requests[1]],
    ]


@pytest.mark.parametrize(
    ("kind", "labels", "drop", "suffix"),
    [
        (MMoE, ["clicked", "rating"], [], ".onnx"),
        (DLRM, ["clicked"], ["seen", "words"], ".pt2"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_exported_model_takes_any_rows_and_lengths(kind, labels, drop, suffix, tmp_path):
    model, batches = predictor(kind, labels, tmp_path, drop), some_batches()
    if suffix == ".onnx":
        pytest.importorskip("onnxscript")
    with without_debug_logs():
        export_model(model, tmp_path / f"model{suffix}", int8=False)
    if suffix == ".onnx":
        found = in_onnx_runtime(tmp_path, batches)
    else:
        program = torch.export.load(tmp_path / "model.pt2")
        assert {
            str(node.target).split(".")[0] for node in program.graph.nodes if node.op == "call_function"
        } <= {"aten", "<built-in function getitem>"}
        found = [program.module()(*map(torch.from_numpy, model.inputs(each).values())) for each in batches]
    for scores, requests in zip(found, batches, strict=True):
        np.testing.assert_allclose(model.predict(requests), scores, atol=1e-5, rtol=0)
        tables = (
            [{name: [value] for name, value in each.items()} for each in requests]
            if len(requests) < 9
            else [LOG]
        )
        np.testing.assert_allclose(
            scores, np.concatenate([model.predict(each) for each in tables]), atol=1e-5, rtol=0
        )


@pytest.mark.filterwarnings("ignore")
def test_int8_is_close_and_the_graph_traces(model):
    one, many = ([*map(torch.from_numpy, model.inputs(each).values())] for each in some_batches()[1::-1])
    exact, small = model.graph(), model.graph(int8=True)
    assert 0 < (small(*many) - exact(*many)).abs().max() < 0.01
    assert {table.weight.dtype for table in small.features.tables} == {torch.int8}
    torch.testing.assert_close(torch.jit.trace(exact, one)(*many), exact(*many))
