"""JSON objects one after another, as `kubectl get --watch` prints them."""

import json
import re

from cpuwarden.core.errors import InputError
from cpuwarden.formats.limits import MAX_VALUES, too_deep, too_many_values
from cpuwarden.formats.pasted import LONGEST_PROMPT, foreign_line, typography_remedy

# Root's bare prompt, `# kubectl get ...`, is a comment to YAML, and may stand above JSON as well.
_BLANKS = re.compile(r"(?:\s++|#.*+)*+")
_START = re.compile(_BLANKS.pattern + r'\{\s*"')


def starts_as_json(text: str) -> bool:
    return bool(_START.match(text))


def load_json(text: str) -> list[object]:
    """Bad syntax raises JSONDecodeError, so that the caller can try YAML before `syntax_error`."""
    # An upper bound that is known before any memory is spent.
    if sum(map(text.count, ",[{")) > MAX_VALUES:
        raise too_many_values()
    decoder = json.JSONDecoder()
    documents: list[object] = []
    position = 0
    while (blanks := _BLANKS.match(text, position)) and blanks.end() < len(text):
        try:
            document, position = decoder.raw_decode(text, blanks.end())
        except RecursionError:
            raise too_deep() from None
        except json.JSONDecodeError:
            raise
        except ValueError as error:
            raise InputError("a number has thousands of digits", remedy="put it in quotes") from error
        documents.append(document)
        if len(documents) > MAX_VALUES:
            raise too_many_values()
    return documents


def syntax_error(error: json.JSONDecodeError) -> InputError:
    place = f"line {error.lineno}, column {error.colno}"
    if error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated"):
        return InputError("the JSON ends too early", remedy="save the whole document", place=place)
    # The kubelet ends its state file without a newline, so `cat` leaves the next prompt on the same line.
    rest = error.doc[error.pos : error.pos + LONGEST_PROMPT].partition("\n")[0]
    remedy = typography_remedy(rest) or "correct the syntax there"
    problem = f"this is not valid JSON: {error.msg.lower()}"
    return foreign_line(rest, error.lineno) or InputError(problem, remedy=remedy, place=place)
