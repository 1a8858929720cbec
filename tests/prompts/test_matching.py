import pytest

from edge_rec.prompts.matching import Matcher

TITLES = {
    "a": "Halo 2",
    "b": "Tom Clancy's Splinter Cell: Chaos Theory",
    "c": "Rock & Roll Racing",
    "d": "Twin",
    "e": "Twin",
    "f": "007: Nightfire",
    "g": "2.5 Inch Drive",
    "h": "Halo 3",
}
A, B, C = (TITLES[item] for item in "abc")


@pytest.mark.parametrize(
    "text",
    [
        f"1. {A}\n2. {B}\n3. {C}",
        f"1) {A}\r\n\r\n2) {B}\r\n\r\n3) {C}\r\n",
        f"Sure! Here you go:\n\n1. {A}\n2. {B}\n3. {C}\n\nEnjoy your games!",
        f"Try these: 1. {A} 2. {B} 3. {C}",
        f"I suggest\n- {A}\n* {B}\n• {C}\nThat is all.",
        f"1. \"{A}\"\n2. “{B}”\n3. '{C}'.",
        f"**1. {A}**\n**2.** {B}\n3. **{C}** - a classic",
        f"1. **{A}**: fun\n   - fast\n2. *{B}*\n   - quiet\n3. `{C}`",
        f'["{A}", "{B}", "{C}"]',
        f'Here:\n```json\n{{"items": [{{"Title": "{A}"}}, {{"name": "{B}"}}, "{C}"]}}\n```\nBye',
        f'[{{"title": "{A}", "why": "x"}}, {{"title": "{B}"}}, {{"title": "{C}"}}, {{"title": "Tw',
        f'["{A}", "{B}", "{C}", "Tw',
        f"My list:\n{A}\n{B}\n{C}",
        f"1. {A.upper()}\n2. {B}\n3. Rock &amp; Roll   Racing",
    ],
)
def test_each_way_of_writing_a_list_reads_the_same(text):
    matched = Matcher(TITLES).match(text, 10)
    assert matched.items == ["a", "b", "c"]
    assert matched.counts == {"exact": 3, "fuzzy": 0, "unknown": 0, "repeated": 0}


def test_each_line_is_counted_under_its_kind_and_only_matches_take_a_rank():
    text = "1. Halo 9\n2. Tom Clancys Splinter Cell Chaos Theory\n3. Halo 3\n4. halo 3\n5. Twin"
    matched = Matcher(TITLES).match(text, 10)
    assert matched.items == ["b", "h", "d", "e"]
    assert matched.counts == {"exact": 2, "fuzzy": 1, "unknown": 1, "repeated": 1}


def test_the_start_of_a_title_matches_if_it_is_long_and_begins_no_other():
    tape = "Temflex 2155 Rubber Splicing Tape"
    titles = {"a": f"{tape}, 3/4 in by 22 ft, Black", "b": f"{tape}, Two Inches, Pack of Twenty"}
    matcher = Matcher(titles | {"c": "Neato XV-21 Pet and Allergy Automatic Vacuum Cleaner"})
    matched = matcher.match(
        f"1. {tape}\n2. Neato\n3. Neato XV-21 Pet and Allergy\n4. {tape}, Two", 10
    )
    assert (matched.items, matched.counts["unknown"]) == (["c", "b"], 2)


def test_a_title_that_starts_with_a_number_keeps_it():
    numbered = Matcher(TITLES | {"i": "(4) Batteries", "j": "4 - Red Lamps"})
    assert numbered.match(f"(4) Batteries\n{A}\n4 - Red Lamps", 10).items == ["i", "a", "j"]
    assert Matcher(TITLES).match("007: Nightfire\n2.5 Inch Drive", 10).items == ["f", "g"]


def test_a_title_before_a_comment_is_only_a_fuzzy_match():
    matched = Matcher(TITLES).match("1. Halo 2 - because you like shooters", 10)
    assert (matched.items, matched.counts["fuzzy"]) == (["a"], 1)


def test_entries_beyond_k_and_excluded_items_are_left_out():
    assert Matcher(TITLES).match(f"- Nothing\n- {A}\n- {B}\n- {C}", 3, {"a"}).items == ["b"]


@pytest.mark.parametrize("text", ["", "\n\n", "I cannot help with that.", "1.", "[", "[{" * 5000])
def test_no_list_is_an_empty_list(text):
    assert Matcher(TITLES | {"untitled": ""}).match(text, 10).items == []


@pytest.mark.parametrize(
    ("entry", "title", "same"),
    [
        ("The Godfather: Part III", "The Godfather: Part II", False),
        ("The Godfather: Part II", "The Godfather", False),
        ("The Godfather - Part Two", "The Godfather", False),
        ("The Chronicles of Riddick", "The Chronicles of Riddick 2", False),
        ("Steel Guitar Strings, 12 Gauge", "Steel Guitar Strings, 10 Gauge", False),
        ("Little Women (1994)", "Little Women (1949)", False),
        ("The Godfather: Part 2", "The Godfather: Part II", True),
        ("The Godfather (1972)", "The Godfather", True),
        ("The Shawshank Redemption", "The Shawshank Redemption (1994)", True),
    ],
)
def test_titles_that_differ_in_a_number_are_different_items(entry, title, same):
    assert Matcher({"a": title}).match(f"1. {entry}", 10).items == ["a"] * same


def test_one_line_may_hold_titles_with_commas_and_colons():
    matcher = Matcher({"a": "Salt, Sand and Sea", "b": "Halo: Reach", "c": "Up"})
    text = "Try these: Halo: Reach, Nothing, Salt, Sand and Sea and Up."
    assert matcher.match(text, 10).items == ["b", "a", "c"]
