from pathlib import Path

import pytest

pytest_plugins = ["tests.emulated_cuda.plugin", "tests.shared_ranks"]

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture
def real_data():
    """`real_data("criteo/train-10k.txt")` is that file's path; the test is skipped where it is absent."""

    def find(name):
        if not (DATA / name).exists():
            pytest.skip(f"{name} is other people's data, expected in ../shared/data")
        return DATA / name

    return find
