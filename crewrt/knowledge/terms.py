"""Turn text into search terms. Stored terms came from here, so a change to `words` is a change of format."""

import hashlib
import re
import unicodedata

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul: spaces don't mark their words.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7a3\U00020000-\U000323af"
)
_INDIC = "\u0900-\u0963\u0966-\u0dff"  # their vowel signs are not letters to `re`
_ACCENTS = re.compile("[\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u064b-\u065f\u00ad]")
_PLAIN = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "æ": "ae", "œ": "oe"})
_ASCII_WORD = re.compile("[a-z0-9]+")
_WORD = re.compile(f"([{_UNSPACED}]+)|((?:[^\\W_{_UNSPACED}]|[{_INDIC}])+)")
_FILLER = """a about am an and any are as at be been but by can could did do does for from had has have he her him his
how i if in into is it its me my of on or our s she should so t than that the their them then there these they this
those to was we were what when where which who whom why will with would you your"""
STOP_WORDS = frozenset(_FILLER.split())
MOST_WORDS = 128


def words(text: str) -> list[str]:
    """Letters and digits only, so nothing in them can be query syntax."""
    if text.isascii():
        return _ASCII_WORD.findall(text.lower())
    folded = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold()).translate(_PLAIN)
    found: list[str] = []
    for unspaced, word in _WORD.findall(unicodedata.normalize("NFC", folded)):
        found += [word] if word else [*unspaced, *(unspaced[at : at + 2] for at in range(len(unspaced) - 1))]
    return found


def question_words(text: str) -> list[str]:
    distinct = list(dict.fromkeys(words(text)))
    telling = [word for word in distinct if word not in STOP_WORDS] or distinct
    # A long request tends to say what it wants at its start or its end.
    return telling if len(telling) <= MOST_WORDS else telling[: MOST_WORDS // 2] + telling[-MOST_WORDS // 2 :]


def scoped(scope: int, word: str) -> str:
    """Each scope has terms of its own, so a search never even reads another's."""
    return f"{scope}z{word}"


def tag_term(scope: int, tag: str) -> str:
    return f"{scope}t{hashlib.sha256(storable(tag).encode()).hexdigest()[:24]}0"


def storable(text: str) -> str:
    """Without the lone surrogates that SQLite and JSON refuse."""
    return text if text.isascii() else text.encode(errors="replace").decode()
