"""Lays a table's cells out in lines of a given width. No line breaks inside a word."""

import textwrap
import unicodedata
from itertools import zip_longest

_GAP = "  "
_LEAST_TEXT = 24  # a column of sentences is not squeezed below this


def lines(rows: list[list[str]], text_columns: int, width: int) -> list[str]:
    """The first row is the headers. Columns that do not fit follow below, beside the first."""
    columns = list(zip(*rows))
    wanted = [max(map(display_width, column)) for column in columns]
    least = [_least(column, n < text_columns) for n, column in enumerate(columns)]
    parts = [[0]]
    for n in range(1, len(columns)):
        if len(parts[-1]) > 1 and sum(least[k] + len(_GAP) for k in parts[-1]) + least[n] > width:
            parts.append([0])
        parts[-1].append(n)
    found: list[str] = []
    for part in parts:
        free = max(0, width - sum(least[n] for n in part) - len(_GAP) * (len(part) - 1))
        widths = {}
        for n in sorted(part, key=lambda n: wanted[n] - least[n]):
            widths[n] = min(wanted[n], least[n] + free)
            free -= widths[n] - least[n]
        found += [""] * bool(found)
        for row in rows:
            for pieces in zip_longest(*(_wrapped(row[n], widths[n]) for n in part), fillvalue=""):
                padded = (_padded(p, widths[n], n < text_columns) for p, n in zip(pieces, part))
                found.append(_GAP.join(padded))
    return found


def _least(column: tuple[str, ...], is_text: bool) -> int:
    """Headers and text wrap between their words. Figures stay whole."""
    header, *cells = column
    whole = max(map(display_width, cells))
    words = [word for cell in (column if is_text else [header]) for word in _wrapped(cell, 1)]
    indent = max(len(cell) - len(cell.lstrip()) for cell in cells) * is_text
    return max(
        indent + max(map(display_width, words)), min(whole, _LEAST_TEXT) if is_text else whole
    )


def _wrapped(cell: str, width: int) -> list[str]:
    if display_width(cell) <= width:
        return [cell]
    return textwrap.wrap(cell, max(1, width), break_long_words=False, break_on_hyphens=False) or [
        ""
    ]


def _padded(text: str, width: int, left: bool) -> str:
    space = " " * (width - display_width(text))
    return text + space if left else space + text


def display_width(text: str) -> int:
    """In a terminal's columns, of which a Chinese character takes two."""
    return len(text) + sum(unicodedata.east_asian_width(letter) in "WF" for letter in text)
