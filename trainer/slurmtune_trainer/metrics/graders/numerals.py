"""Numbers as answers write them."""

import re
from decimal import Decimal
from fractions import Fraction

_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
# After a digit, a letter or a bracket, a hyphen is a range, a name or a subtraction, and no sign.
_NUMBER = re.compile(rf"(?P<sign>(?<![0-9A-Za-z)\]%-])-[$€£¥₹]?)?(?P<top>{_DECIMAL})(?:/(?P<bottom>{_DECIMAL}))?")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?[\d.,]+)\}\{([\d.,]+)\}")
_SPELLINGS = {"\N{MINUS SIGN}": "-", "{,}": ",", ",\\!": ",", "\\$": "$", "\N{NARROW NO-BREAK SPACE}": ","}


def last_number(text: str) -> Fraction | None:
    """Exact, so that long integers stay apart and a tolerance of 0.1 means just that."""
    matches = list(_NUMBER.finditer(_plain(text)))
    if not matches:
        return None
    top, bottom = (Fraction(Decimal((matches[-1][part] or "1").replace(",", ""))) for part in ("top", "bottom"))
    return (-top if matches[-1]["sign"] else top) / bottom if bottom else None


def is_bare_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(_plain(text).strip().strip("$€£¥₹%.")))


def _plain(text: str) -> str:
    for spelling, plain in _SPELLINGS.items():
        text = text.replace(spelling, plain)
    return _LATEX_FRACTION.sub(r"\1/\2", text)
