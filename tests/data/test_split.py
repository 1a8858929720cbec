from dataclasses import replace

from edge_rec.data.dataset import Case, Dataset
from edge_rec.data.split import held_out, training_part


def test_the_last_item_is_tested_and_the_one_before_validates(caplog):
    dataset = Dataset("d", {"u": tuple("abcde"), "short": tuple("xy")})
    assert held_out(dataset, "test") == [Case("u", tuple("abcd"), "e")]
    assert held_out(dataset, "valid") == [Case("u", tuple("abc"), "d")]
    assert training_part(dataset) == {"u": tuple("abc"), "short": tuple("xy")}
    assert "1 users have fewer than 3 items" in caplog.text


def test_a_larger_sample_extends_a_smaller_one_whatever_the_files_order(dataset):
    backwards = replace(dataset, sequences=dict(reversed(dataset.sequences.items())))
    assert held_out(dataset, "test", 10) == held_out(backwards, "test", 30)[:10]
    assert held_out(dataset, "test", 10) != held_out(dataset, "test", 10, seed=1)
    assert len(held_out(dataset, "test", 10**6)) == 80
