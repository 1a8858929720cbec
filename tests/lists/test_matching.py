import random

import pytest

from edge_rec.lists.matching import Matcher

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
        f"Sure, happy to help.\n{A}\n{B}\n{C}\nEnjoy your games!",
        f"{A}\n2. {B}\n3. {C}",
        f"1. {A}\n1. {B}\n1. {C}",
        f"#1 {A}\n#2 {B}\n#3 {C}",
        f"Rank 1: {A}\nRank 2: {B}\nRank 3: {C}",
        f"1. **Title:** {A}\n2. **Game**: {B}\n3. Name: {C}",
        f"Title: {A}\nTitle: {B}\nTitle: {C}",
        f"1. [{A}](https://example.org/a)\n2. _{B}_\n3. {C} 🎮",
        f"<ol><li>{A}</li><li>{B}</li><li>{C}</li></ol>",
        f"**Shooters:**\n1. {A}\n2. {B}\n\n**Racing:**\n1. {C}",
        f"1. **Shooters**\n   - {A}\n   - {B}\n2. **Racing**\n   - {C}",
        f"- {A}\n  - Halo 3 is similar\n- {B}\n- {C}",
        f"1. {A}\n2. {B}\n3. {C}\n\nGames to avoid:\n1. Halo 3",
        f"Candidates:\n1. Halo 3\n2. {C}\n\nMy picks:\n1. {A}\n2. {B}\n3. {C}",
        f"My picks:\n1. Halo 3\n\nNo, wait. Final answer:\n1. {A}\n2. {B}\n3. {C}",
        f"1. Read the history.\n2. Pick games.\n\n{A}\n{B}\n{C}",
        f"[THINK]1. Halo 3[/THINK]<answer>{A}; {B}; {C}</answer>",
        f"1. {A}\n2. {B}\n3. {C}\n<reasoning>1. Halo 3</reasoning>",
        f"<|channel|>analysis<|message|>1. Halo 3<|channel|>final<|message|>- {A}\n- {B}\n- {C}",
        f"# | Why | Game\n--|:-:|--\n1 | fun | {A}\n2 | Halo 3 | **{B}**\n3 | fast | {C}",
        f'{{"history": ["Halo 3"], "picks": ["{A}", "{B}", "{C}",]}}',
        f'{{"1": "{A}", "2": "{B}", "3": "{C}"}}',
        f'{{"rank": 1, "game": "{A}"}}\n{{"rank": 2, "game": "{B}"}}\n{{"game": "{C}"}}',
        f"picks = [{{'name': {A!r}}}, {{'name': {B!r}}}, {{'name': {C!r}}}]",
        f"[{A!r}, {B!r}, {C!r}, 'Tw",
        f"[{A}, {B}, {C}]",
        f"\ufeff\x1b[32m1.\xa0Title:\xa0{A}\n2. {B}\n3. {C}\x1b[0m\0",
        f"1. {A}\n    2. {B}\n    3. {C}",
        f"3. {C}\n2. {B}\n1. {A}",
        f"1 {A}\n2 {B}\n3 {C}",
        f"1. {A}\n   1. fast\n   2. loud\n2. {B}\n3. {C}",
        f"1. **{A}** - unlike part 2. It is fast.\n2. {B}\n3. {C}",
        f"1. {A.upper()}\n2. {B}\n3. Rock &amp; Roll   Racing",
    ],
)
def test_each_way_of_writing_a_list_reads_the_same(text):
    matched = Matcher(TITLES).match(text, 10)
    assert matched.items == ["a", "b", "c"]
    assert matched.counts["exact"] == sum(matched.counts.values()) == 3


def test_each_line_is_counted_under_its_kind_and_only_matches_take_a_rank():
    text = "1. Halo 9\n2. Tom Clancy's Splinter Cell: Choas Theory\n3. Halo 3\n4. halo 3\n5. Twin"
    matched = Matcher(TITLES).match(text, 10)
    assert matched.items == ["b", "h", "d", "e"]
    assert matched.written == [None, "b", "h", None, "d", "e"]
    assert matched.counts == {"exact": 2, "fuzzy": 1, "unknown": 1, "ambiguous": 0, "repeated": 1}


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
    assert Matcher(TITLES).match(f"- Nothing\n- {A}\n- {B}\n- {C}", 3, (), {"a"}).items == ["b"]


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
        ("Halo: The Lost Moon", "Halo", False),
        ("Halo - The Lost Moon", "Halo", False),
        ("halo: the lost moon", "Halo", False),
        ("Halo (The Lost Moon)", "Halo", False),
        ("**Halo: The Lost Moon** - a shooter", "Halo", False),
        ("Halo: The Lost Moon - because you like shooters", "Halo", False),
        ("Halo: The Lost Moon (2001)", "Halo (2001)", False),
        ("Halo Wars", "Halo", False),
        ("Return to Copper Town (1994)", "Copper Town (1994)", False),
        ("Tin City (2001) - similar to Copper Town (1994)", "Copper Town (1994)", False),
        ("Tin City (2001) - after it, watch Copper Town (1994)", "Copper Town (1994)", False),
        ("Brush (Pack of 2) Black", "Brush (Pack of 2) Black", True),
        ("Frida", "Friday (1995)", False),
        ("'Halo': The Lost Moon (2001)", "Halo (2001)", False),
        ("Zumba Fitness World Party - Wii", "Zumba Fitness World Party - Wii U", False),
        ("Aliens", "Alien (1979)", False),
        ("The Final Destination", "Final Destination (2000)", False),
        ("Orchard (1974)", "Orchard: Part II, The (1974)", False),
        ("The Chronicles of Riddick", "The Chronicles of Riddick: Dark Fury", False),
        ("**Hamlet** - 1948", "Hamlet (1996)", False),
        ("Hamlet (1948 film)", "Hamlet (1996)", False),
        ("Hamlet, 1948", "Hamlet (1996)", False),
        ("Madden NFL 2005", "Madden NFL", False),
        ("Mega Man 10", "Mega Man X", False),
        ("Galaxy S9+", "Galaxy S9", False),
        ("Learning C#", "Learning C++", False),
        ("Guitar Strap (Red)", "Guitar Strap (Black)", False),
        ("Black", "Guitar Strap (Black)", False),
        ("Braided Instrument Cable, 10 ft, Blue", "Braided Instrument Cable, 10 ft, Black", False),
        ("Brass Pipe 1.2 in", "Brass Pipe 1/2 in", False),
        ("ガラス", "カラス", False),
        ("Halo - a classic shooter", "Halo", True),
        ("Halo: A fast shooter with a great story.", "Halo", True),
        ("Halo (4.5/5)", "Halo", True),
        ("Halo - Action/Adventure", "Halo", True),
        ("**Halo** - Master Chief Saves Earth", "Halo", True),
        ("Dune by Frank Herbert", "Dune", True),
        ("I recommend Copper Town (1994).", "Copper Town (1994)", True),
        ("Hamlet, 1996", "Hamlet (1996)", True),
        ("Amelie (2001)", "Amélie (Fabuleux destin d'Amélie Poulain, Le) (2001)", True),
        ("Se7en (1995)", "Seven (Se7en)", True),
        ("Alien 3", "Alien³ (1992)", True),
        ("Matrix", "Matrix, The (1999)", True),
        ("The Beauty and the Beast (1991)", "Beauty and the Beast (1991)", True),
        ("Star Wars (1977)", "Star Wars: Episode IV - A New Hope (1977)", True),
        ("Star Wars: A New Hope (1977)", "Star Wars: Episode IV - A New Hope (1977)", True),
        ("Spiderman", "Spider-Man (2002)", True),
        ("Guitar Strap", "Guitar Strap (Black)", True),
        ("The Godfather: Part 2", "The Godfather: Part II", True),
        ("The Godfather (1972)", "The Godfather", True),
        ("The Shawshank Redemption", "The Shawshank Redemption (1994)", True),
    ],
)
def test_an_entry_matches_its_own_title_and_no_relative_of_it(entry, title, same):
    assert Matcher({"a": title}).match(f"1. {entry}", 10).items == ["a"] * same


def test_one_line_may_hold_titles_with_commas_and_colons():
    matcher = Matcher({"a": "Salt, Sand and Sea", "b": "Halo: Reach", "c": "Up"})
    text = "Try these: Halo: Reach, Nothing, Salt, Sand and Sea and Up."
    assert matcher.match(text, 10).items == ["b", "a", "c"]


FILMS = {"h": "Paper Kites (1990)", "a": "Copper Town (1994)", "b": "Salt Road (1966)"}


@pytest.mark.parametrize(
    ("entry", "items"),
    [
        ("Paper Kites (1990) -> Copper Town (1994)", ["a"]),
        ("Paper Kites: you might also like Copper Town", ["a"]),
        ("Because you liked Paper Kites (1990), try **Copper Town** (1994).", ["a"]),
        ("Copper Town (1994) - similar to Paper Kites (1990)", ["a"]),
        ("Paper Kites (1990) - a drama worth a second look", ["h"]),
        ("Paper Kites (1990) - Copper Town (1994)", []),
        ("Paper Kites (1990) is much like Copper Town (1994)", []),
        ("Paper Kites - fans of it often pick Copper Town", []),
    ],
)
def test_a_line_with_a_seen_item_and_another_is_the_other_or_ambiguous(entry, items):
    matched = Matcher(FILMS).match(f"1. {entry}", 10, {"h"})
    assert (matched.items, matched.counts["ambiguous"]) == (items, not items)


def test_a_name_without_its_year_is_ambiguous_among_remakes():
    matcher = Matcher({"old": "Hamlet (1948)", "new": "Hamlet (1996)"})
    matched = matcher.match("1. Hamlet\n2. Hamlet (1996)", 10)
    assert (matched.written, matched.counts["ambiguous"]) == ([None, "new"], 1)


@pytest.mark.parametrize(
    ("text", "items", "seen"),
    [
        ("1. Paper Kites\n\nSo:\n1. Copper Town\n2. Paper Kites", ["a", "h"], 1),
        ("You have watched:\n1. Paper Kites\n\nMy picks:\n1. Tin City", [], 0),
        ("Based on your history:\n1. Paper Kites", ["h"], 1),
        ("<think>\n1. Copper Town\n2. Salt Road", [], 0),
    ],
)
def test_a_recap_of_the_history_is_the_list_only_if_there_is_no_other(text, items, seen):
    matched = Matcher(FILMS).match(text, 10, {"h"})
    assert (matched.items, matched.seen) == (items, seen)


def test_codes_are_read_with_or_without_anything_between_them():
    matcher = Matcher({}, {"a": ("<a_0>", "<b_1>"), "b": ("<a_1>", "<b_1>")})
    for gap in ("", " ", ", ", "\n2. "):
        text = gap.join(["<a_1><b_1>", "<a_0><b_9>", "<a_0> <b_1>"]) + "<|im_end|>"
        assert matcher.match(text, 10).written == ["b", None, "a"]


def test_no_text_makes_the_parser_fail():
    pieces = [*"[]{}()\"'*|:,-\n\t#<>\\", "1. ", "2. ", " - ", "\n|-|\n", "<think>", "</think>"]
    pieces += [
        "(1994)",
        "Copper Town",
        "Paper Kites",
        ", The",
        " try ",
        "\ud800",
        "\0",
        "²",
        "<a_0>",
    ]
    matcher, rng = Matcher(FILMS, {"a": ("<a_0>",)}), random.Random(0)
    for _ in range(2000):
        matched = matcher.match("".join(rng.choices(pieces, k=rng.randint(1, 14))), 10, {"h"})
        assert len(set(matched.items)) == len(matched.items) and set(matched.items) <= set(FILMS)


@pytest.mark.parametrize(
    ("entry", "title", "same"),
    [
        ("Salt Orchard by Mira Tolvane", "Salt Orchard (novel)", True),
        ("Glass Ferry by Odo Brenwick: a quiet book", "Glass Ferry (Harbour Tales, #1)", True),
        ("**Glass Ferry by Odo Brenwick** - Moving", "Glass Ferry (Harbour Tales, #1)", True),
        ("Salt Orchard - a quiet novel", "Salt Orchard (novel)", True),
        ("Paper Comet by Teleandros", "Paper Comet", True),
        ("Paper Comet By 50 Cent (2003)", "Paper Comet", True),
        ("Paper Comet by bell hooks", "Paper Comet", True),
        ("Meadow by Lise de Varnoux", "Meadow", True),
        ("Meadow by Émile Zola", "Meadow", True),
        ("Meadow by J.R.R. Tolvane", "Meadow", True),
        ("Meadow by The Ferrymen", "Meadow", True),
        ("Meadow, by Teleandros", "Meadow", True),
        ("Meadow (by Teleandros)", "Meadow", True),
        ("Meadow directed by Teleandros", "Meadow", True),
        ("Hobbit by J. R. R. Tolkien", "The Hobbit", True),
        ("Stand by Me by Ben E. King", "Stand by Me", True),
        ("Stand by Me by Ben E. King", "Stand", False),
        ("Stand By Your Man", "Stand", False),
        ("North by Northwest", "North (1994)", False),
        ("North by Northwest is a Hitchcock film", "North", False),
        ("The House by the Cemetery", "The House", False),
        ("Salt Orchard 2 by Mira Tolvane", "Salt Orchard (novel)", False),
        ("Salt Orchard: The Return by Mira Tolvane", "Salt Orchard", False),
        ("Salt Orchard by Mira Tolvane (2001)", "Salt Orchard (1990)", False),
        ("Braided Instrument Cable by Odo", "Braided Instrument Cable by Mira Tolvane", False),
        ("Guitar Strap (red)", "Guitar Strap (Black)", False),
        ("盐湖果园：节奏舒缓，适合你。", "盐湖果园", True),
        ("**盐湖果园**：温情", "盐湖果园", True),
        ("盐湖果园——一部温情的家庭剧", "盐湖果园", True),
        ("盐湖果园（作者：米拉）", "盐湖果园", True),
        ("书名：《盐湖果园》（2014年）", "盐湖果园 (2014)", True),
        ("米拉的《盐湖果园》很好看", "盐湖果园", True),
        ("村上春樹『紙の彗星』", "紙の彗星", True),
        ("【盐湖果园】温情", "盐湖果园", True),
        ("盐湖果园: 失落的月亮", "盐湖果园：失落的月亮", True),
        ("盐湖果园：失落的月亮：节奏舒缓。", "盐湖果园：失落的月亮", True),
        ("你好，李焕英：节奏舒缓。", "你好，李焕英", True),
        ("锡色草原", "锡色草原（2014）", True),
        ("锡色草原（２０１４）", "锡色草原（1990）", False),
        ("盐湖果园：失落的月亮", "盐湖果园", False),
        ("盐湖果园：失落的月亮 - 节奏舒缓。", "盐湖果园", False),
        ("盐湖果园2：节奏舒缓。", "盐湖果园", False),
        ("《盐湖果园》第二部", "盐湖果园", False),
        ("「紙の彗星」の続編", "紙の彗星", False),
        ("《玻璃渡船》：类似《盐湖果园》。", "盐湖果园", False),
        ("玻璃渡船：类似《盐湖果园》。", "盐湖果园", False),
    ],
)
def test_an_author_or_a_comment_in_any_script_is_no_part_of_a_title(entry, title, same):
    assert Matcher({"a": title}).match(f"1. {entry}", 10).items == ["a"] * same


def test_a_list_whose_entries_mostly_name_authors_has_them_after_dashes_too():
    matcher = Matcher({"a": "Emma", "b": "Candide", "c": "Salt - Sea Air", "d": "Salt"})
    text = "- Emma - Jane Austen\n- Candide by Voltaire\n- Salt - Sea Air\n"
    assert matcher.match(text, 10).items == ["c"]
    assert matcher.match(text + "- X - Odo Bren\n- Y - A. Tol", 10).items == ["a", "b", "c"]
    albums = Matcher({"a": "Queen", "b": "Salt Road", "c": "Tin City"})
    assert not albums.match("- Queen - Salt Road\n- Odo - Tin City\n- Mira - Sea Air", 9).items
    games = Matcher({"a": "Halo", "b": "Doom - Nintendo Wii"})
    assert not games.match("".join(f"- {g} - Nintendo Wii\n" for g in ("Halo", "X", "Y")), 9).items


@pytest.mark.parametrize(
    "text",
    [
        "1、{0}\n2、{1}\n3、{2}",
        "１．{0}\n２．{1}\n３．{2}",
        "（1）{0}\n（2）{1}\n（3）{2}",
        "①{0}\n②{1}\n③{2}",
        "一、{0}\n二、{1}\n三、{2}",
        "・{0}\n・{1}\n・{2}",
        "第3位：{2}\n第2位：{1}\n第1位：{0}",
        "好的！\n{0}\n{1}\n{2}\n希望你喜欢。",
        "{0}、{1}、{2}",
        "推荐：{0}，{1}，{2}。",
        "我推荐《{0}》、《{1}》和《{2}》。",
        "「{0}」「{1}」「{2}」",
        "你看过：\n1. {2}\n\n为你推荐：\n1. {0}\n2. {1}\n3. {2}\n\n不推荐：\n1. 旧年鉴",
        "1. 因为你喜欢《旧年鉴》，推荐《{0}》。\n2. {1}\n3. {2}",
        "| 排名 | 片名 |\n|-|-|\n| 1 | 《{0}》 |\n| 2 | {1} |\n| 3 | {2} |",
        '["{0}"，"{1}"，"{2}"]',
    ],
)
def test_each_way_of_writing_a_chinese_or_japanese_list_reads_the_same(text):
    titles = {
        "a": "盐湖果园",
        "b": "你好，李焕英",
        "c": "けいおん！",
        "d": "けいおん！！",
        "h": "旧年鉴",
    }
    assert Matcher(titles).match(text.format(*titles.values()), 10, {"h"}).written == [*"abc"]


def test_a_long_run_of_spaces_is_one_space():
    gap = " " * 40_000
    assert Matcher(TITLES).match(f"{gap}\n1.{gap}{A}{gap}- a classic\n{gap}|", 10).items == ["a"]
