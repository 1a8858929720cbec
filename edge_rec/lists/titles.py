"""Normalise titles, so that the usual ways of writing one compare as equal.

A catalogue's titles and a model's entries both go through `parse_title`, and nothing else.
"""

import re
import unicodedata
from typing import NamedTuple

Words = tuple[str, ...]

LONGEST_TITLE = 2000
"""Only this many characters of a title or an entry are parsed, which bounds the time."""
YEAR = r"(?:18|19|20)\d\d"
BRACKETED_YEAR = re.compile(
    rf"[(\[](?:[^()\[\]]{{0,40}}[,;] ?|released (?:in )?)?({YEAR})年?"
    rf"(?: ?[-–] ?\d{{0,4}}|[,;] ?[^()\[\]]{{0,60}}| (?:film|movie|remake|version))?[)\]]"
)
"""Matches (1994), [1994], (2006–2007), (1994 film) and (Drama, 1994)."""
ARTICLES = frozenset({"the", "a", "an"})
MARKS = " \t*_`\"'“”„‘’«»《》〈〉「」『』"
"""Quotation marks and emphasis, which may stand around a title and are no part of it."""
ASCII_PUNCTUATION = str.maketrans(
    dict(zip("０１２３４５６７８９．！？）【】｜－", "0123456789.!?)[]|-", strict=True))
    | {"：": ": ", "，": ", ", "；": "; ", "。": ". ", "（": " ("}
)
"""Translates full-width punctuation, which includes the space that its ASCII form needs."""

_MOVED_ARTICLE = re.compile(
    r"(.+?), (the|an?|l[aeo]s?|l['’]|il?|el|gli|de[rnt]?|die|das|het|un[ea]?|eine?|en|ett|os?)"
    r"(\W*|(?::| [-–—]) .*)",
    re.IGNORECASE,
)
_LAST_BRACKET = re.compile(r"(\W*+\w.*)[(\[]((?:[^()\[\]]|\([^()]*\))*)[)\]]\W*")
_ALSO_KNOWN_AS = re.compile(r"^(?:a\.k\.a\b\.?|aka\b|also known as)\s*", re.IGNORECASE)
_BETWEEN_PARTS = re.compile(r",? or: |: | [-–—] |, or ")
_ONES = ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")
_NUMBER_WORDS = (
    *("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen"),
)
_SPELLINGS = {
    # A lone X is as often a letter: Mega Man X is not Mega Man 10.
    **{"x" * (n // 10) + _ONES[n % 10]: str(n) for n in range(1, 30) if n != 10},
    **{word: str(n) for n, word in enumerate(_NUMBER_WORDS, 1)},
    **{"volume": "vol", "pt": "part", "versus": "vs", "doctor": "dr", "mister": "mr"},
}
_SYMBOLS = (
    (re.compile(r"['’‘`´™®©]|(?<=\d),(?=\d{3})"), ""),
    (re.compile(r"&|(?<=\s)\+(?=\s)"), " and "),
    (re.compile(r"(?<=[\w+])\+"), " plus "),
    (re.compile(r"(?<=[^\W\d])#"), " sharp "),
    (re.compile(r"(?=[¹²³¼-¾⅐-⅞])"), " "),
    (re.compile(r"(?<=\b[^\W\d])\.(?=[^\W\d]\b)"), ""),
)
_ACCENTS = dict.fromkeys(range(0x300, 0x370)) | str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "ı": "i", "æ": "ae", "œ": "oe"}
)
# The range holds the vowel signs of Indic scripts and Thai, and Japanese voicing marks.
_WORD = re.compile(r"\d+(?:\.\d+)?|(?:[^\W\d_]|[\u0900-\u0eff\u3099\u309a])+")


class Title(NamedTuple):
    """Holds the normalised pieces of a title such as "Salt Road, The (Route du sel, La) (1966)"."""

    name: Words
    """The words outside the closing brackets, with a moved article put back in front."""
    other_names: tuple[Words, ...]
    """What each closing bracket holds: a film's second name, or a product's colour or size."""
    year: str | None
    parts: tuple[Words, ...]
    """The name's main title and subtitles."""

    @property
    def full_name(self) -> Words:
        return sum(self.other_names, self.name)


def parse_title(text: str) -> Title:
    text, year, others = text[:LONGEST_TITLE].translate(ASCII_PUNCTUATION), None, list[Words]()
    while (")" in text or "]" in text) and (bracket := _LAST_BRACKET.fullmatch(text)):
        text, inside = bracket[1].rstrip(), bracket[2]
        if not year and (dated := BRACKETED_YEAR.fullmatch(f"({inside})")):
            year = dated[1]
        elif other := words_of(_article_first(_ALSO_KNOWN_AS.sub("", inside))):
            others.insert(0, other)
    parts = tuple(filter(None, map(words_of, _BETWEEN_PARTS.split(text := _article_first(text)))))
    return Title(words_of(text) if len(parts) > 1 else sum(parts, ()), tuple(others), year, parts)


def _article_first(name: str) -> str:
    moved = _MOVED_ARTICLE.fullmatch(name) if ", " in name else None
    return f"{moved[2]} {moved[1]}{moved[3]}" if moved else name


def words_of(text: str) -> Words:
    """Return the words without case, accents or punctuation, and with numbers as digits."""
    for symbol, spelling in _SYMBOLS:
        text = symbol.sub(spelling, text)
    if not text.isascii():
        text = unicodedata.normalize("NFKD", text).casefold().translate(_ACCENTS)
    return tuple(_SPELLINGS.get(word, word) for word in _WORD.findall(text.lower()))


def key_of(words: Words) -> str:
    """Join words so that "Spider-Man" equals "Spiderman", but "1 2" does not equal "12"."""
    return "".join(f"{word}|" if word[0].isdigit() else word for word in words)


def numbers_in(words: Words) -> list[str]:
    """Return the numbers, which tell a sequel or another size from a misspelling."""
    return [word for word in words if word[0].isdigit() or word == "x"]


def without_article(words: Words) -> Words:
    return words[1:] if len(words) > 1 and words[0] in ARTICLES else words
