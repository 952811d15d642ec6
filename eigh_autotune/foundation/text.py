"""Text from a plan's file, made fit for a terminal."""

import re

# Control characters but the line feed, and the marks that reorder the text after them.
_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """With each character that a terminal would obey written as its Python escape."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
