"""What terminals, web pages and word processors add to text that is copied from them."""

import re

from cpuwarden.core.errors import InputError

LONGEST_PROMPT = 1000

_PROMPTS = (
    r"\[?[\w.-]{1,64}@[^\n$#%]{1,200}[$#%](?: |$)",  # user@host:~$
    r"[a-z]{0,2}sh-[0-9.]{1,9}[$#](?: |$)",  # sh-5.1#
    r"(?:[\w.-]{1,64}:)?[~/]\S{0,200} [$#](?: |$)",  # host:~ #
    r"(?:PS )?[A-Z]:\\[^\n>]{0,200}>",  # PS C:\Users>
    "[$%\N{HEAVY RIGHT-POINTING ANGLE QUOTATION MARK ORNAMENT}\N{HEAVY ROUND-TIPPED RIGHTWARDS ARROW}] ",
)
# A Python environment puts its name in front.
SHELL_PROMPT = re.compile(rf"(?:\([\w.-]{{1,64}}\) )?(?:{'|'.join(_PROMPTS)})")

_FOREIGN_LINES = {
    "```": "a code fence",
    "//": "a comment, which JSON does not allow",
    "Warning: ": "a warning from kubectl",
}
_PLAIN_QUOTES = "replace the curly quotes with straight ones"
_PLAIN_DASHES = "replace the long dash with two hyphens"
TYPOGRAPHY = {
    "\N{NO-BREAK SPACE}": "replace the no-break spaces with plain ones",
    "\N{ZERO WIDTH SPACE}": "remove the invisible zero-width space",
    "\N{LEFT DOUBLE QUOTATION MARK}": _PLAIN_QUOTES,
    "\N{RIGHT DOUBLE QUOTATION MARK}": _PLAIN_QUOTES,
    "\N{LEFT SINGLE QUOTATION MARK}": _PLAIN_QUOTES,
    "\N{EN DASH}": _PLAIN_DASHES,
    "\N{EM DASH}": _PLAIN_DASHES,
}
"""Characters that pass for plain ones, each with its remedy."""


def typography_remedy(text: str) -> str | None:
    return next((remedy for character, remedy in TYPOGRAPHY.items() if character in text), None)


def foreign_line(line: str, number: int) -> InputError | None:
    """The error for a line that is no part of the document, but was copied with it."""
    kinds = (kind for start, kind in _FOREIGN_LINES.items() if line.startswith(start))
    kind = "a shell prompt" if SHELL_PROMPT.match(line) else next(kinds, None)
    return InputError(f"this is {kind}", remedy="remove it", place=f"line {number}") if kind else None
