"""The step of the usual study that spends users where they decide the verdict."""

from types import SimpleNamespace

import pytest

from edge_rec.evaluation.runs.folder import read_run
from edge_rec.study.more_users import next_round
from edge_rec.study.steps import AddUsers


def comparison_of(users, wanted):
    """The reference answers 10 users a second, and any other row 20."""
    entries = []
    for name, count in users.items():
        lines = {n: {"latency_ms": 100 if name == "reference" else 50} for n in range(count)}
        entries.append(SimpleNamespace(name=name, run=SimpleNamespace(summary={}, lines=lines)))
    return SimpleNamespace(entries=entries, users_to_decide=lambda most: wanted)


@pytest.mark.parametrize(
    ("had", "wanted", "given"),
    [(200, 600, 600), (200, 9000, 2200), (1200, 9000, 2200), (2100, 9000, None)],
)
def test_a_round_has_the_users_that_are_wanted_and_fit_the_time(had, wanted, given):
    rows = ("reference", "small")
    comparison = comparison_of(
        {**dict.fromkeys(rows, had), "other": 200}, dict.fromkeys(rows, wanted)
    )
    found = next_round(comparison, AddUsers("", first=200, most=9000, seconds=300.01))
    assert found == (dict.fromkeys(rows, given) if given else {})


@pytest.mark.usefixtures("quick")
def test_the_deciding_rows_gain_users_and_a_rerun_adds_nothing(
    cli, trained_on_titles, dataset, data, tmp_path, monkeypatch
):
    monkeypatch.setattr("edge_rec.study.variants._USUAL", ((None, "q8_0"), (None, "q4_0")))
    monkeypatch.setattr("edge_rec.study.sizing._FEWEST_USERS", 20)
    monkeypatch.setattr("edge_rec.study.sizing._FREE_SECONDS", 0)
    monkeypatch.setattr("edge_rec.study.sizing.default_threads", lambda: 2)
    monkeypatch.setattr("edge_rec.study.sizing._SECONDS_A_WORKER", 1e-6)
    command = ("run", trained_on_titles, "--data", data, "--out", tmp_path, "--json")
    first = cli(*command).json
    assert first["runs"][0]["users"] > 20
    assert all(row["single_request"] for row in first["runs"][:2])
    assert [first["runs"][0]["identity"][key] for key in ("workers", "batch")] == [2, 1]
    lines = read_run(tmp_path / "runs/dense-q8_0").lines.values()
    assert [line["items"] is not None for line in lines] == [n < 20 for n in range(len(lines))]

    again = cli(*command)
    assert again.json == first and "Evaluating" not in again.err and "Timing" not in again.err
    assert {row["users"] for row in cli(*command, "--users", 10).json["runs"]} == {10}

    listed = [
        f'{{"user": "{user}", "negatives": ["1", "2", "3"]}}' for user in [*dataset.sequences][:25]
    ]
    (few := tmp_path / "candidates.jsonl").write_text("\n".join(listed))
    assert max(row["users"] for row in cli(*command, "--candidates", few).json["runs"]) <= 25
