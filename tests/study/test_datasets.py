"""A study of several datasets, and their one table."""

import csv
import re
import shutil
import subprocess
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import edge_rec
from edge_rec.core.writing import write_json
from edge_rec.report.budgets import Budgets
from edge_rec.report.compare import compare
from edge_rec.report.render.figures import Picture, new_figure
from edge_rec.study.datasets_file import read_studies
from edge_rec.study.folder import record_datasets
from edge_rec.study.study_file import RunOptions
from tests.support.datasets import write_dataset
from tests.support.runs import BASELINE, file_facts, ranks, write

pytestmark = pytest.mark.usefixtures("quick")

METRICS = ["HR@5", "HR@10", "NDCG@5", "NDCG@10"]
HITS = {"Instruments": (200, 150, 40), "Games": (100, 101, 20), "Arts & 5%": (300, 240, 320)}
"""The hits of each dataset's three rows, among 400 users. Every hit is at rank 1."""
NAMES = ["dense-q8_0", "fisher-0.5-q4_0-gptq", "markov"]


@pytest.fixture(scope="module")
def paper(dataset, tmp_path_factory):
    """A finished study of three datasets. A published row ties with one best, and beats another."""
    out = tmp_path_factory.mktemp("paper")
    figures = {"Instruments": 0.5, "Games": 0.9}
    published = {
        name: {"source": "A paper", "rows": {"Big_7B": {"NDCG@10": figure}}}
        for name, figure in figures.items()
    }
    record_datasets(out, {name: published.get(name) for name in HITS})
    facts = [file_facts("dense", 80), file_facts("half", 5, keep=0.5), BASELINE]
    for name, hits in HITS.items():
        own, rows = replace(dataset, name=name), zip(NAMES, hits, facts, strict=True)
        runs = [write(out / name / "runs" / row, own, ranks(400, n), f) for row, n, f in rows]
        write_json(out / name / "comparison.json", compare(runs, Budgets()).as_json())
    return out


@pytest.mark.parametrize("width", [40, 80, 200])
def test_the_terminal_shows_every_figure_at_any_width(cli, paper, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    shown = cli("compare", paper).out
    assert max(map(len, shown.splitlines())) <= width
    for place, name in enumerate(NAMES):
        lines = " ".join(re.findall(rf"^{name} .*", shown, re.M))
        expected = [f"{hits[place] / 400:.4f}" for hits in HITS.values() for _ in METRICS]
        assert sorted(re.findall(r"0\.\d{4}", lines)) == sorted(expected)
    assert re.search(r"75\.0% ±\d", shown) and "400 users, test target" in " ".join(shown.split())
    assert bool(re.search("Instruments +Games +Arts", shown)) == (width >= 80)


def test_markdown_has_the_datasets_across_and_the_published_rows_last(cli, paper, tmp_path):
    cli("compare", paper, "--markdown", tmp_path / "t.md", "--csv", tmp_path / "t.csv")
    html = MarkdownIt().enable("table").render((tmp_path / "t.md").read_text("utf-8"))
    over, headings, _, fisher, _, published = (
        re.findall(r"<t[hd]\b[^>]*>(.*)</t[hd]>", row) for row in html.split("<tr>")[1:]
    )
    assert over[1::5] == ["Instruments", "Games", "Arts &amp; 5%"]
    assert headings == ["run", *[*METRICS, "retained"] * 3]
    assert fisher[4::5] == ["0.3750", "0.2525", "0.6000"] and fisher[10].startswith("101.0% ±")
    assert published == ["Big_7B (published)", "", "", "", "0.5000", *[""] * 4, "0.9000", *[""] * 6]
    with (tmp_path / "t.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [(row["dataset"], row["run"]) for row in csv.DictReader(file)]
    assert rows == [(dataset, name) for dataset in HITS for name in NAMES]


def test_latex_bolds_and_marks_only_what_was_measured(cli, paper, tmp_path):
    cli("compare", paper, "--latex", tmp_path / "t.tex", "--columns", "ndcg@10")
    text = (tmp_path / "t.tex").read_text("utf-8").replace(r"\rlap", "")
    assert text.split("\\midrule\n", 1)[1].splitlines()[:5] == [
        r"dense-q8\_0 & \textbf{0.5000} & 0.2500 & 0.7500 \\",
        r"fisher-0.5-q4\_0-gptq & 0.3750{$^\dagger$} & \textbf{0.2525} & 0.6000{$^\dagger$} \\",
        r"markov & 0.1000{$^\dagger$} & 0.0500{$^\dagger$} & \textbf{0.8000}{$^\ddagger$} \\",
        r"\midrule",
        r"Big\_7B (published) & 0.5000 & 0.9000 &  \\",
    ]


def test_the_latex_compiles(cli, paper, tmp_path):
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex on the PATH, with booktabs")
    tables = {"usual": [paper], "all": [paper, "--columns", "all"], "one": [paper / "Arts & 5%"]}
    for name, arguments in tables.items():
        cli("compare", *arguments, "--latex", tmp_path / f"{name}.tex", "--label", name)
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        + "".join(rf"\input{{{name}}}" for name in tables)
        + r"\end{document}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "Overfull" not in done.stdout, done.stdout


def test_each_dataset_has_a_folder_of_figures(cli, paper, tmp_path, monkeypatch):
    def one_chart(entries):
        return [Picture(entries[0].row["dataset"]["name"], "", new_figure(0.1))]

    monkeypatch.setattr("edge_rec.report.render.plots.pictures", one_chart)
    assert cli("compare", paper, "--figures", tmp_path).status == 0
    written = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.pdf")}
    assert written == {f"{name}/{name}.pdf" for name in ("instruments", "games", "arts-5")}


def test_compare_takes_the_folders_of_several_studies(cli, paper, tmp_path):
    copy = shutil.copytree(paper / "Games", tmp_path / "again")
    found = cli("compare", copy, paper / "Instruments", "--json").json["datasets"]
    assert [(each["name"], bool(each["published"])) for each in found] == [
        ("Games", False),
        ("Instruments", True),
    ]
    assert found[0]["runs"] == cli("compare", copy, "--json").json["runs"]
    twice = edge_rec.compare([copy, paper / "Games"])
    assert len(twice.rows) == 6 and f"Each of {copy} (Games), " in str(twice)
    tight = cli("compare", paper, "--max-size", "1kB")
    assert tight.status == 3 and "\nGames: " in tight.out
    assert cli("compare", copy, copy / "runs/markov").refused("is not a finished study")
    assert cli("compare", paper, "--html", tmp_path / "r.html").refused("A page is of one dataset")


@pytest.fixture
def study(dense, factored, data, dataset, tmp_path):
    """The second dataset does not exist yet. The third has its own model and fewer users."""
    write_dataset(dataset, tmp_path / "third")
    (tmp_path / "s.toml").write_text(f"""
        rounds = 0
        baselines = []
        also_on_llama = []
        model.checkpoint = "{dense}"
        protocol = {{ users = 3, exclude_seen = true }}
        variant = [{{ quant = "q8_0" }}]
        published.source = "A paper"
        [[dataset]]
        data = "{data}"
        name = "first"
        published.rows.Big = [0.1, 0.2, 0.3, 0.4]
        [[dataset]]
        data = "./second"
        [[dataset]]
        data = "third"
        model.checkpoint = "{factored}"
        protocol.users = 2
    """)
    return tmp_path / "s.toml"


def test_a_failed_dataset_loses_no_other_and_can_run_alone(cli, study, dataset, tmp_path):
    out = tmp_path / "out"
    partly = cli("run", study, "--out", out)
    assert partly.status == 2 and "second is missing" in partly.out and "Big (pub" in partly.out
    assert "second is missing" in (out / "table.md").read_text("utf-8")
    assert "second is missing: Its study has not finished" in cli("compare", out).out

    write_dataset(dataset, tmp_path / "second")
    alone = cli("run", study, "--out", out, "--data", "Second", "--json").json
    tables = [(out / name).read_text("utf-8") for name in ("table.md", "table.tex")]
    whole = cli("run", study, "--out", out, "--json")
    assert "Evaluating" not in whole.err and whole.json["failed"] == []
    first, second, third = whole.json["datasets"]
    assert second["runs"] == alone["runs"]
    assert first["published"]["rows"]["Big"] == dict(
        zip(METRICS, [0.1, 0.2, 0.3, 0.4], strict=True)
    )
    [[dense], [own]] = first["runs"], third["runs"]  # Without baselines, there is no no-network.
    assert (dense["users"], own["users"], own["protocol"]["exclude_seen"]) == (3, 2, True)
    assert own["file_bytes"] < dense["file_bytes"]
    assert tables == [(out / name).read_text("utf-8") for name in ("table.md", "table.tex")]
    shutil.rmtree(out / "third/runs")
    assert "third is missing" in cli("compare", out).out

    steps = cli("run", study, "--dry-run", "--json").json["steps"]
    evaluated = [step["name"] for step in steps if "evaluate" in step["name"]]
    assert evaluated == [f"{name}: evaluate dense-q8_0" for name in ("first", "second", "third")]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('name = "first"', 'name = "THIRD"', "dataset 3 cannot have the subfolder 'third'"),
        ('name = "first"', 'name = "../up"', "dataset 1 cannot have the subfolder"),
        ("protocol.users", "protocol.user", "dataset 3: unknown key 'protocol.user'"),
        ("0.3, 0.4", "0.3", "Big needs a figure for each of HR@5, HR@10, NDCG@5, NDCG@10"),
        ("[[dataset]]", "[[datasets]]", "a [[dataset]] table"),
    ],
)
def test_a_slip_in_any_dataset_is_found_before_any_work(cli, study, tmp_path, old, new, cause):
    study.write_text(study.read_text().replace(old, new))
    assert cli("run", study, "--out", tmp_path / "out").refused(cause)
    assert not (tmp_path / "out").exists()


def test_no_other_file_or_study_is_replaced(cli, study, paper, data, tmp_path):
    (tmp_path / "table.tex").write_text("mine")
    assert cli("run", study, "--out", tmp_path).refused("table.tex was not written by")
    assert cli("run", study, "--out", paper / "Games").refused("another study's folder")
    assert cli("run", data, "--out", paper).refused("holds a study of several datasets")
    study.write_text(study.read_text().replace('variant = [{ quant = "q8_0" }]', ""))
    for flag in ("--pack", "--variant", "--latency-from"):
        given = flag, tmp_path / "third", "--max-latency", "1s"
        assert cli("run", study, *given).refused("--data with one of: first")


def test_a_datasets_checkpoint_replaces_the_shared_training(dense):
    table = tomllib.loads((Path(__file__).parents[2] / "eval/paper.toml").read_text())
    table["dataset"][1]["model"] = {"checkpoint": str(dense)}
    table["dataset"][2]["model"] = {"minutes": 5}
    models = [each.study.settings.model for each in read_studies(table, RunOptions()).values()]
    assert [(bool(model.base), model.minutes, model.checkpoint) for model in models] == [
        (True, 30, None),
        (False, None, str(dense)),
        (True, 5, None),
    ]
