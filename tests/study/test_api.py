"""The commands as functions of `edge_rec`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import edge_rec
from edge_rec import UserError

pytestmark = pytest.mark.usefixtures("quick")

ROOT = Path(__file__).parents[2]


def test_the_functions_work_whichever_is_imported_first(tmp_path):
    script = """
import inspect, sys
from edge_rec import compress, convert
import edge_rec.training.options as options
import edge_rec.compression.options, edge_rec.conversion.options
from edge_rec import *
for function in (train, compress, convert, evaluate, edge_rec.train, edge_rec.compress):
    assert "data" in inspect.signature(function).parameters
assert convert("{0}/gguf/atomic.gguf", "{0}/dataset", "{1}/m.gguf")["quant"] == "f16"
assert options.TrainOptions and "torch" not in sys.modules
""".format(ROOT / "tests/release/d2c3424", tmp_path)
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


def test_the_manuals_examples_run(tmp_path, monkeypatch, few_steps, capsys):
    """Only the sizes are made smaller."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    code = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S))
    Path("r.toml").write_text("width = 128\nfeed_forward = 128\nlayers = 1\nepochs = 1")
    exec(code.replace("minutes=1", "recipe='r.toml'").replace("200", "5"), names := {})
    results = names["results"]
    rows = ["dense-q8_0", "dense-q4_0", "dense-q8_0-llama", "popularity", "markov", "similar"]
    rows.append("no-network")
    assert [row["run"] for row in results.rows] == rows
    ndcg = f"{results.runs[1]['metrics']['NDCG@10']:.4f}"
    assert re.search(rf"^dense-q4_0 .*{ndcg}", capsys.readouterr().out, re.M)
    assert "<table" in results._repr_html_() and ndcg in results._repr_html_()
    assert ndcg in Path("report.html").read_text() and ndcg in Path("table.tex").read_text()


def test_results_can_be_compared(data, tmp_path):
    results = [edge_rec.evaluate(name, data, tmp_path / name) for name in ("popularity", "markov")]
    by_folder = edge_rec.compare([tmp_path / "popularity", tmp_path / "markov"])
    assert edge_rec.compare(results).rows == by_folder.rows == edge_rec.compare(by_folder).rows
    assert by_folder.rows[1]["delta"] > 0


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda out: edge_rec.train("shop", out, minuts=1), "Did you mean 'minutes'"),
        (lambda out: edge_rec.compress("c", "shop", out, keep=50), "--keep"),
        (lambda out: edge_rec.prepare([], out), "files of a log"),
        (lambda out: edge_rec.run_study({"data": "shop", "model": {"bse": 1}}, out), "'base'"),
    ],
)
def test_bad_input_raises_user_error_and_writes_nothing(tmp_path, call, cause):
    with pytest.raises(UserError, match=cause):
        call(tmp_path / "out")
    assert not list(tmp_path.iterdir())
