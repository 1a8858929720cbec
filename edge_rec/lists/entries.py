"""Tell the title in a list's entry from the label, markup, rating or comment around it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from edge_rec.lists.titles import BRACKETED_YEAR, YEAR, numbers_in, words_of

_LONGEST_ENTRY, _MOST_CUTS = 2000, 12
_DECORATION = " \t*_`\"'“”‘’«»"
_LABEL = re.compile(
    r"[\s*_]*(?:(?:movie|film|item|product|game|book|title|name|recommend\w*|pick) ?){1,2}"
    r"[*_]*:(?:[*_]+(?=\s))?\s*",
    re.IGNORECASE,
)
_MARKED = re.compile(
    r"""\W{0,3}?(?:\*\*(.+?)\*\*|__(.+?)__|\*(.+?)\*|_(.+?)_|"(.+?)"|“(.+?)”|`(.+?)`|《(.+?)》"""
    r"""|'(.+?)'(?!\w)|\[(.+?)\](?:\([^()\s]*[/#][^()\s]*\))?)|([^*]+?)\*\*(?!\w)"""
)
_LOOSE_YEAR = re.compile(
    rf"\s*[-–—,|]\s*(?:(?:year|released)\W+)?({YEAR})\b(?! ?\w)", re.IGNORECASE
)
_RATING = (
    r"(?:\d+(?:\.\d+)? ?(?:/ ?(?:5|10|100)\b|out of \d|stars?\b|% match)|[★⭐]|[$€£]\d"
    r"|(?:0\.\d+|\d+%)\W*$|(?i:(?:predicted |imdb )?(?:rating|score|reason|genres?|why)\W*[:=\d]))"
)
_SEPARATOR = re.compile(
    rf"[:,;.] |\s[-–|]+\s|\s?—|\t|\s[(\[]|\s(?={_RATING}|(?:because|is|since|which|by) )"
)
_COMMENT_CUE = re.compile(
    rf"\W*(?:{_RATING}|because |since |similar to |which |by [A-Z][\w.]* [A-Z]|is (?:an?|the) )"
)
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
    r"|^(?:Try|Watch|Consider|Check out)\b"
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


def readings(entry: str) -> Iterator[Reading]:
    """Yield the titles that an entry may begin with, likeliest first."""
    entry = entry[:_LONGEST_ENTRY]
    yield Reading(entry, "", False)
    entry = entry[label.end() :] if (label := _LABEL.match(entry)) else entry
    yield Reading(entry.rstrip(".,;").strip(_DECORATION), "", False)
    if dated := BRACKETED_YEAR.search(entry, 1):
        name = entry[: dated.start()].strip(_DECORATION + "[")
        yield Reading(f"{name} ({dated[1]})", entry[dated.end() :], False)
    if marked := _MARKED.match(entry):
        title, rest = next(filter(None, marked.groups())), entry[marked.end() :]
        # Quotes and brackets may belong to a title, as in "'Hellboy': The Seeds of Creation".
        goes_on = re.match(r"\s*[A-Z\d]" if "*" in marked[0] else r":?\s*[A-Z\d¹²³]", rest)
        if title.endswith(":") or not goes_on or _is_comment(rest, title):
            yield _with_year(title.strip(_DECORATION + ":"), rest, is_guess=False)
    for cut in reversed(list(_SEPARATOR.finditer(entry))[:_MOST_CUTS]):
        title, rest = entry[: cut.start()].strip(_DECORATION), entry[cut.start() :]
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
    clause = re.split(r": |\s[-–—|]\s|\s\(|\)", rest[2:] if rest[1:2] == " " else rest[1:])[0]
    words = re.findall(r"[^\W\d_][\w'’-]*", clause)
    prose = [word for word in words if word.islower() and word not in _SMALL_WORDS.split()]
    if not prose or numbers_in(words_of(clause)[:2]) not in ([], ["1"]):
        return False
    if {"you", "your"}.intersection(words) or (len(words) > 4 and 2 * len(prose) > len(words) - 2):
        return rest[0] not in ",." or len(prose) > 2
    capitalised = sum(word[0].isupper() for word in words[1:])
    if title.islower() or rest[0] in ",.;" or capitalised >= len(prose):
        return False
    return words[0].lower() in ("a", "an") or (rest[0] != ":" and words[0].lower() != "the")


def split_at_cues(entry: str) -> Iterator[tuple[str, str]]:
    """Yield the text before and after each cue such as "try", as in "You liked A, so try B"."""
    for cue in list(_RECOMMENDS.finditer(entry[:_LONGEST_ENTRY]))[:_MOST_CUTS]:
        yield entry[: cue.start()], entry[cue.end() :]


def is_lead_in(text: str) -> bool:
    """Tell whether a text is mere talk such as "I would", with no title of its own."""
    return not re.search(r"\S.*\b[A-HJ-Z\d]|[*\"“:]|\s[-–—]\s", text)


def mentions(comment: str) -> Iterator[str]:
    """Yield the capitalised phrases of a comment, which may be titles."""
    for phrase in _CAPITALISED.finditer(comment):
        words = phrase[0].split()[:_MOST_CUTS]
        # One capitalised word that opens a sentence is seldom a title.
        opens_sentence = not re.search(r"\w[\s\"“*]+$", comment[: phrase.start()])
        if len(words) > 1 or not opens_sentence or not comment[phrase.end() :].strip(" ."):
            yield from (" ".join(words[start:]) for start in range(min(2, len(words))))
