import json
import os
import shutil

import pytest

from edge_rec.core.cache_key import SOURCE_ROOT
from tests.support.processes import start


def test_a_new_cutoff_or_metric_is_one_edit_and_leaves_the_primary_metric_alone(data, tmp_path):
    table = shutil.copytree(SOURCE_ROOT / "edge_rec", tmp_path / "edge_rec") / "evaluate/metrics.py"
    text = table.read_text().replace("(5, 10)", "(5, 10, 20)")
    table.write_text(text.replace('"HR":', '"MRR": lambda rank: 1 / rank, "HR":'))

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        return start(*arguments, cwd=tmp_path, env=environment).communicate()[0]

    for name in ("markov", "popularity"):
        run("eval", name, "--data", data, "--out", name)
    first, second = json.loads(run("compare", "markov", "popularity", "--json"))["runs"]
    changes = {name: second["metrics"][name] - value for name, value in first["metrics"].items()}
    assert second["delta"] == pytest.approx(changes["NDCG@10"])
    assert second["delta"] != pytest.approx(changes["NDCG@20"])
    assert "MRR@20" in run("compare", "markov", "popularity")
