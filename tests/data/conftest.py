import pytest

from edge_rec.data.prepare import prepare
from edge_rec.data.raw.options import PrepareOptions
from edge_rec.data.sources import load_dataset


@pytest.fixture
def prepared(tmp_path):
    """Prepares a log, given as text, bytes or a path. Returns the dataset and the report."""

    def file(content, name):
        if not isinstance(content, str | bytes):
            return content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    def run(log, items=None, **options):
        options = PrepareOptions(items=file(items, "items"), **{"min_count": 1} | options)
        report = prepare([file(log, "log")], tmp_path / "out", options)
        return load_dataset(str(tmp_path / "out")), report

    return run
