import pytest

from tests.support.runs import write


@pytest.fixture
def run(dataset, tmp_path):
    return lambda name, *details, **more: write(tmp_path / name, dataset, *details, **more)
