"""With any one key taken out of a stored record, a command works or refuses."""

import json
import shutil
from functools import reduce
from operator import getitem


def key_paths(record, above=()):
    for key, value in record.items():
        yield (*above, key)
        if isinstance(value, dict) and key not in ("identity", "ranks"):
            yield from key_paths(value, (*above, key))


def outcomes_without_each_key(file, command):
    whole = file.read_text()
    for *above, key in key_paths(json.loads(whole)):
        record = json.loads(whole)
        del reduce(getitem, above, record)[key]
        file.write_text(json.dumps(record))
        yield command()


def test_a_summary(cli, factored_gguf, data, tmp_path):
    run, other = tmp_path / "run", tmp_path / "other"
    assert cli("eval", factored_gguf, "--data", data, "--users", 3, "--out", run).status == 0
    shutil.copytree(run, other)
    flags = ("--csv", tmp_path / "t.csv", "--max-latency", "1s", "--max-memory", "9GB")
    outcomes = list(
        outcomes_without_each_key(run / "summary.json", lambda: cli("compare", run, other, *flags))
    )
    assert {outcome.status for outcome in outcomes} == {0, 2}
    assert all(outcome.refused("summary.json") for outcome in outcomes if outcome.status)


def test_a_checkpoints_metadata(cli, factored, data, tmp_path):
    folder = shutil.copytree(factored, tmp_path / "c")
    command = ("convert", folder, "--data", data, "--out", tmp_path / "m.gguf")
    outcomes = list(outcomes_without_each_key(folder / "edge_rec.json", lambda: cli(*command)))
    assert {outcome.status for outcome in outcomes} == {0, 2}
