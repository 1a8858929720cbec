"""Tell the title in a list's entry from the label, markup, rating or comment around it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from edge_rec.lists.titles import BRACKETED_YEAR, LONGEST_TITLE, MARKS, YEAR, numbers_in, words_of

_MOST_CUTS = 12
_LABEL = re.compile(
    r"[\s*_]*(?:(?:movie|film|item|product|game|book|title|name|recommend\w*|pick"
    r"|[片书]名|名称|标题|タイトル) ?){1,2}[*_]*: ?(?:[*_]+(?=\s))?\s*",
    re.IGNORECASE,
)
_CJK = "\u3040-\u30ff\u3400-\u9fff"
_TITLE_BRACKETS = r"《([^《》]+)》|『([^『』]+)』|「([^「」]+)」"
# An author or "I recommend" may come before Chinese and Japanese brackets, with no space.
_MARKED = re.compile(
    rf"\W{{0,3}}?(?:[{_CJK}·]{{0,16}}(?:{_TITLE_BRACKETS})|«(.+?)»|„(.+?)[“”]|"
    r"""\*\*(.+?)\*\*|__(.+?)__|\*(.+?)\*|_(.+?)_|"(.+?)"|“(.+?)”|`(.+?)`"""
    r"""|'(.+?)'(?!\w)|\[(.+?)\](?:\([^()\s]*[/#][^()\s]*\))?)|([^*]+?)\*\*(?!\w)"""
)
_LOOSE_YEAR = re.compile(
    rf"\s*[-–—,|]\s*(?:(?:year|released)\W+)?({YEAR})\b(?! ?\w)", re.IGNORECASE
)
_RATING = (
    r"(?:\d+(?:\.\d+)? ?(?:/ ?(?:5|10|100)\b|out of \d|stars?\b|% match)|[★⭐]|[$€£]\d"
    r"|(?:0\.\d+|\d+%)\W*$|(?i:(?:predicted |imdb )?(?:rating|score|reason|genres?|why)\W*[:=\d]))"
)
_BY = r"(?:[a-z]+ed |written |sung )?[Bb]y "
_SEPARATOR = re.compile(
    rf"[:,;.] |\s[-–|]+\s|\s?—+|\t|\s[(\[]|\s(?={_RATING}|(?:because|is|since|which) |{_BY})"
)
_COMMENT_CUE = re.compile(rf"\W*(?:{_RATING}|because |since |similar to |which |is (?:an?|the) )")
_CLAUSE_END = re.compile(r": |\s[-–|]\s|—|\s\(|\)")
_CJK_PROSE = re.compile(
    r"[,.] |\.$|[适適]合|喜[欢歡]|推[荐薦]|一[部本款]|作者|著$|あなた|[でま]す"
    r"|[\u3040-\u309f\u3400-\u9fff]{14}"
)
_FEW_WORDS = re.compile(r"\W*(?!an? |by )[^\W\d]+(?: [^\W\d]+){0,2}\W*")
_SMALL_WORDS = (
    "a an the and or of in on at to for from with by vs de del della des du la le les di da der von"
)
_GENRES = re.compile(
    r"(?:\W*(?:action|adventure|animation|children|comedy|crime|documentary|drama|fantasy|horror"
    r"|musical|mystery|romance|sci-fi|thriller|western))+\W*",
    re.IGNORECASE,
)
_RECOMMENDS = re.compile(
    r"(?:→|⇒|[-=]+>|\b(?:try|recommend(?:ed)?|suggest|check out|consider|watch|buy|play)\b"
    r"|^(?:Try|Watch|Consider|Check out)\b|(?<!不)推[荐薦]|试试"
    r"|(?:['’]ll|\b(?:will|might|may|would|should))(?: also| probably)? (?:like|love|enjoy)\b):?\s*"
)
_CAPITALISED = re.compile(
    rf"[A-Z\d][^\s,;]*(?: (?:(?:{'|'.join(_SMALL_WORDS.split())}) )*[A-Z\d(][^\s,;]*)*"
)


class Reading(NamedTuple):
    title: str
    rest: str
    is_guess: bool
    """Whether only the wording of the rest says that it is not part of the title."""

    @property
    def may_be_variant(self) -> bool:
        """Tell whether the rest is so short that it may be a colour or an edition."""
        return self.is_guess and bool(_FEW_WORDS.fullmatch(self.rest))


def readings(entry: str) -> Iterator[Reading]:
    """Yield the titles that an entry may begin with, likeliest first."""
    entry = entry[:LONGEST_TITLE]
    yield Reading(entry, "", False)
    entry = entry[label.end() :] if (label := _LABEL.match(entry)) else entry
    yield Reading(entry.rstrip(".,;").strip(MARKS), "", False)
    if dated := BRACKETED_YEAR.search(entry, 1):
        name = entry[: dated.start()].strip(MARKS + "[")
        yield Reading(f"{name} ({dated[1]})", entry[dated.end() :], False)
    if marked := _MARKED.match(entry):
        title, rest = next(filter(None, marked.groups())), entry[marked.end() :]
        # Quotes and brackets may belong to a title, as in "'Hellboy': The Seeds of Creation".
        more = r"\s*[A-Z\d]" if "*" in marked[0] else r":?\s*[A-Z\d¹²³第]|[的の]?[续続]"
        if title.rstrip().endswith(":") or not re.match(more, rest) or _is_comment(rest, title):
            yield _with_year(title.strip(MARKS + ":"), rest, is_guess=False)
    for cut in reversed(list(_SEPARATOR.finditer(entry))[:_MOST_CUTS]):
        title, rest = entry[: cut.start()].strip(MARKS), entry[cut.start() :]
        if _LOOSE_YEAR.match(rest):  # It matches only a title of that year.
            yield Reading(f"{title} {re.findall(YEAR, rest)[0]}", rest, False)
        elif _is_comment(rest, title):
            yield _with_year(title, rest, is_guess=True)


def _with_year(title: str, rest: str, *, is_guess: bool) -> Reading:
    """Add the year that follows a title, or that follows its author."""
    dated = re.match(r"\s*(?:\([^()]*\)\s*)??(?:by [^()]{1,40})?(?=[(\[][^()]*\d{4})", rest)
    year = (dated and BRACKETED_YEAR.match(rest, dated.end())) or _LOOSE_YEAR.match(rest)
    if year and not BRACKETED_YEAR.search(title):
        return Reading(f"{title} ({year[1]})", rest[year.end() :], is_guess)
    return Reading(title, rest, is_guess)


def _is_comment(rest: str, title: str) -> bool:
    """Tell prose, a rating or a genre from a subtitle or a variant, which names another item."""
    if _COMMENT_CUE.match(rest) or _GENRES.fullmatch(rest):
        return True
    # In "Halo: The Lost Moon - a shooter", only the text up to the next separator is judged.
    clause = _CLAUSE_END.split(rest.lstrip(" \t:,;.|([-–—"), maxsplit=1)[0]
    by, is_set_off = re.match(f"{_BY}(.+)", clause), not rest.lower().startswith(" by")
    if by and (is_set_off or not by[1][0].islower()):
        return is_set_off or _is_author(by[1], title)
    if numbers_in(words_of(clause)[:2]) not in ([], ["1"]):
        return False
    if re.search(f"[{_CJK}]", clause):  # These scripts have no capitals to mark a subtitle.
        return bool(_CJK_PROSE.search(clause))
    words = re.findall(r"[^\W\d_][\w'’-]*", clause)
    prose = [word for word in words if word.islower() and word not in _SMALL_WORDS.split()]
    if not prose:
        return False
    if {"you", "your"}.intersection(words) or (len(words) > 4 and 2 * len(prose) > len(words) - 2):
        return rest[0] not in ",." or len(prose) > 2
    capitalised = sum(word[0].isupper() for word in words[1:])
    if title.islower() or rest[0] in ",.;" or capitalised >= len(prose):
        return False
    return words[0].lower() in ("a", "an") or (rest[0] != ":" and words[0].lower() != "the")


def _is_author(name: str, title: str) -> bool:
    """Tell the name after "by" from the end of a title, such as "North by Northwest"."""
    if re.match(r"(?:Me|You|Us|My|Your|Our|Any|Night|Day)\b|[^,.]* by [A-Z]", name):
        return False
    return " " in title.removeprefix("The ") or is_full_name(name)


def is_full_name(name: str) -> bool:
    """Tell whether a text begins with an initial, or with two capitalised words."""
    words = [word for word in name.split() if not re.fullmatch("d[eu][lr]?|l[ae]|v[ao]n", word)]
    return bool(re.match(r"\w\.|[\w'’-]+ ", name)) and all(w[0].isupper() for w in words[:2])


def split_at_cues(entry: str) -> Iterator[tuple[str, str]]:
    """Yield the text before and after each cue such as "try", as in "You liked A, so try B"."""
    for cue in list(_RECOMMENDS.finditer(entry[:LONGEST_TITLE]))[:_MOST_CUTS]:
        yield entry[: cue.start()], entry[cue.end() :]


def is_lead_in(text: str) -> bool:
    """Tell whether a text is mere talk such as "I would", with no title of its own."""
    return not re.search(r"\S.*\b[A-HJ-Z\d]|[*\"“:]|\s[-–—]\s", text)


def mentions(comment: str) -> Iterator[str]:
    """Yield the capitalised phrases of a comment, which may be titles."""
    yield from map("".join, re.findall(_TITLE_BRACKETS, comment))
    for phrase in _CAPITALISED.finditer(comment):
        words = phrase[0].split()[:_MOST_CUTS]
        # One capitalised word that opens a sentence is seldom a title.
        opens_sentence = not re.search(r"\w[\s\"“*]+$", comment[: phrase.start()])
        if len(words) > 1 or not opens_sentence or not comment[phrase.end() :].strip(" ."):
            yield from (" ".join(words[start:]) for start in range(min(2, len(words))))
