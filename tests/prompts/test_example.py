import json

import pytest

from edge_rec.core.errors import UserError
from edge_rec.lists.reranking import Reranking, read_order
from edge_rec.prompts.example import template_of_codes, template_of_lists

CODES = ["<a_1><b_2>", "<a_3><b_4>", "<a_5><b_6>"]
MARKED = "".join(f"<|sid_begin|>{code}<|sid_end|>" for code in CODES)


@pytest.mark.parametrize(
    ("text", "end", "template", "separator"),
    [
        (f"Seen:  \n{', '.join(CODES)}\nNext:\n", None, "Seen:  \n{history}\nNext:\n", ", "),
        (f"Seen {', '.join(CODES)}. Next: \n  \n", "", "Seen {history}. Next:", ", "),
        (f"Seen {', '.join(CODES)}. Next: <a_7><b_7>\n", "\n", "Seen {history}. Next: ", ", "),
        (f"{''.join(CODES)}?", None, "{history}?", ""),
        (f"{' '.join(CODES)}<a_7><b_7>", None, "{history}", " "),
        (
            f"{MARKED}?\n\n",
            None,
            "<|sid_begin|>{history}<|sid_end|>?\n\n<|sid_begin|>",
            "<|sid_end|><|sid_begin|>",
        ),
    ],
)
def test_the_template_is_all_around_the_history(tmp_path, text, end, template, separator):
    (tmp_path / "p.txt").write_text(text)
    assert template_of_codes(tmp_path / "p.txt", end) == (template, separator)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Seen Halo, Portal and Doom.", "For titles"),
        ("1. {} 2. {} 3. {} 4. {}".format(*CODES, CODES[0]), "one separator"),
        ("{} {}{} {}".format(*CODES, CODES[0]), "one separator"),
    ],
)
def test_an_example_that_no_template_can_repeat_is_refused(tmp_path, text, cause):
    (tmp_path / "p.txt").write_text(text)
    with pytest.raises(UserError, match=cause):
        template_of_codes(tmp_path / "p.txt")


def test_titles_with_quotes_and_slots_stay_text(tmp_path):
    titles = {"1": 'Tom\'s "Big" [1]', "2": "{candidates}", "3": "It's"}
    text = Reranking("A {history} B {candidates}.", titles, 50, 20).request("12", "3")
    assert text == f'A {["0. " + titles["1"], "1. {candidates}"]} B ["0. It\'s"].'
    (tmp_path / "p.txt").write_text(text)
    assert template_of_lists(tmp_path / "p.txt") == "A {history} B {candidates}."


def test_an_answer_is_read_by_containment_or_nine_tenths_of_a_title():
    titles = {"1": "The Legend of Zelda: Ocarina", "2": "Portal 2", "3": "Doom"}
    text = "My order:\n1. Portal\n2. The Legend of Zelda - Ocarina\n3. Portal 2\n4. Quake\n5. Doom"
    read = read_order(text, titles, [])
    assert (read.items, read.written) == (["2", "1", "3"], ["2", "1", None, None, "3"])


LISTS = "I've seen:\n" + str(["0. Amélie's 猫", '1. A "B"']) + "\n\nRank:\n['0. Up']\nGo."


@pytest.mark.parametrize(
    "logged",
    [
        f"Tue 23 May 2023 10:00:01 INFO  {[{'role': 'user', 'content': LISTS}]}\n1. Up\n",
        json.dumps([{"role": "user", "content": LISTS}], indent=1),
        repr(LISTS) + "\n",
        repr(LISTS)[1:-1] + "\n",
    ],
)
def test_a_prompt_copied_from_a_log_is_unescaped(tmp_path, logged):
    (tmp_path / "p.txt").write_text(logged, encoding="utf-8")
    template = template_of_lists(tmp_path / "p.txt")
    assert template == "I've seen:\n{history}\n\nRank:\n{candidates}\nGo."


def test_a_printed_prompt_of_codes_keeps_its_line_breaks(tmp_path):
    (tmp_path / "p.txt").write_text(repr(f"看过:\n{' '.join(CODES)}\nNext:\n"), encoding="utf-8")
    assert template_of_codes(tmp_path / "p.txt") == ("看过:\n{history}\nNext:\n", " ")
