"""No action holds a table twice. The measure is the benchmark's."""

import sys

import pytest

from trainpipe.testing import run_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def peaks(*arguments):
    from benchmarks.tables import peaks

    return peaks(*arguments)


def peak_of_growing(*arguments):
    from benchmarks.tables import peak_of_growing

    return peak_of_growing(*arguments)


def test_mapped_tables_that_move_to_a_larger_arena_are_not_held_twice():
    (peak,) = run_ranks(peak_of_growing, 1, 640, 8)
    assert 1 < peak < 1.6


@pytest.mark.parametrize(
    ("ranks", "tables", "kind", "device", "copies"),
    [
        (1, 2, "adagrad", "cpu", 2),
        (1, 8, "sgd", "cpu", 1),
        (2, 2, "adagrad", "meta", 1),
        (2, 2, "adam", "meta", 1.5),
        (2, 2, "adagrad", "cpu", 1),
        (2, 1, "adam", "cpu", 1.5),
    ],
)
def test_the_weights_and_their_state_and_little_more(tmp_path, ranks, tables, kind, device, copies):
    for found in run_ranks(peaks, ranks, 320, tables, kind, device, str(tmp_path)):
        assert copies - 0.1 < min(found.values()) and max(found.values()) < copies + 0.3, found
