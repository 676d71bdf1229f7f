"""YAML as kubectl reads it.

Values are built here from the parser's events. PyYAML's own composer recurses in C, so a deeply nested
file would crash the process, and it cannot say how far a file's aliases expand.
"""

import re

import yaml

from cpuwarden.core.errors import InputError
from cpuwarden.formats.limits import MAX_NESTING, MAX_NUMBER_LENGTH, MAX_VALUES, too_deep, too_many_values
from cpuwarden.formats.pasted import LONGEST_PROMPT, TYPOGRAPHY, foreign_line, typography_remedy

_Parser = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader

_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(("y", "Y", "yes", "Yes", "YES", "true", "True", "TRUE", "on", "On", "ON"), True),
    **dict.fromkeys(("n", "N", "no", "No", "NO", "false", "False", "FALSE", "off", "Off", "OFF"), False),
    **dict.fromkeys(("", "~", "null", "Null", "NULL"), None),
}
_NUMBER_START = frozenset("+-.0123456789")
_OLD_OCTAL = re.compile(r"[-+]?0[0-7]+")
_PREFIXED = re.compile(r"[-+]?0([xX][0-9a-fA-F]+|[oO][0-7]+|[bB][01]+)")
_DECIMAL = re.compile(r"[-+]?[0-9]+")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_TYPED_TAGS = frozenset(f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "null"))

# An alias of a long text costs whoever reads it as much as many short values would.
_CHARACTERS_PER_VALUE = 64
_VALUES_PER_SIGN = {",": 1, "- ": 1, "-\n": 1, ": ": 2, ":\n": 2}
_NEARBY_CHARACTERS = 80

_NO_KEY = object()
_MERGE_KEY = object()


def load_yaml(text: str) -> list[object]:
    # A flood of values is plain from the punctuation, seconds before the parser would have counted them.
    if sum(text.count(sign) * values for sign, values in _VALUES_PER_SIGN.items()) > MAX_VALUES:
        raise too_many_values()
    builder = _Builder()
    event = None
    try:
        parser = _Parser(text)
        while (event := parser.get_event()) is not None:
            builder.take(event)
    except InputError as error:
        mark = event.start_mark if event else None
        raise error.located(place=f"line {mark.line + 1}" if mark else "") from error
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text) from error
    except (yaml.YAMLError, UnicodeError) as error:
        raise _unprintable_error(text) from error
    return builder.documents


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> InputError:
    mark = error.problem_mark
    line = mark.line if mark else 0
    if "nesting depth" in str(error.problem):
        # The scanner reads ahead of the events, so a newer libyaml can meet its own limit first.
        return too_deep().located(place=f"line {line + 1}")
    # YAML takes a line of other text for a key, and complains only when no colon follows.
    if (start := error.context_mark) and (foreign := _foreign_line_at(text, start.index, start.line)):
        return foreign
    index = mark.index if mark else 0
    if foreign := _foreign_line_at(text, index, line):
        return foreign
    nearby = text[max(index - _NEARBY_CHARACTERS, 0) : index + _NEARBY_CHARACTERS]
    if "\t" in nearby:
        remedy = "indent with spaces, not tabs"
    elif "{{" in nearby:
        remedy = "render the template first, with `helm template` for instance"
    else:
        remedy = typography_remedy(nearby) or "check the indentation and the quotes there"
    return InputError(f"this is not valid YAML: {error.problem}", remedy=remedy, place=f"line {line + 1}")


def _foreign_line_at(text: str, index: int, line: int) -> InputError | None:
    return foreign_line(text[index : index + LONGEST_PROMPT].partition("\n")[0], line + 1)


def _unprintable_error(text: str) -> InputError:
    found = yaml.reader.Reader.NON_PRINTABLE.search(text)
    line = text.count("\n", 0, found.start() if found else 0) + 1
    return InputError("YAML may not hold control characters", remedy="remove them", place=f"line {line}")


def _plain_value(text: str) -> object:
    """Dates and `1:30` stay text; `y`, `0o17`, `08` and `1e3` do not."""
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in _NUMBER_START or len(text) > MAX_NUMBER_LENGTH:
        return text
    digits = text.replace("_", "")
    if _OLD_OCTAL.fullmatch(digits):
        return int(digits, 8)
    if _PREFIXED.fullmatch(digits):
        return int(digits, 0)
    if _DECIMAL.fullmatch(digits):
        return int(digits)
    if _FLOAT.fullmatch(digits) and abs(number := float(digits)) != float("inf"):
        return int(number) if number.is_integer() and abs(number) < 2**53 else number
    return text


def _key_text(key: object) -> str:
    if isinstance(key, str):
        # Web pages indent with no-break spaces, and YAML takes those or curly quotes for part of the key.
        if remedy := TYPOGRAPHY.get(key[:1]):
            raise InputError("this key does not start as it seems to", remedy=remedy)
        return key
    if isinstance(key, bool):
        return str(key).lower()
    if isinstance(key, int | float):
        return str(key)
    raise InputError(
        "a key must be text or a number", remedy="correct the key; if this is a template, render it first"
    )


class _Open:
    """A list or mapping whose end has not been reached."""

    def __init__(
        self, value: list[object] | dict[str, object], anchor: str | None, values_before: int
    ) -> None:
        self.value = value
        self.anchor = anchor
        self.values_before = values_before
        self.key = _NO_KEY


class _Builder:
    def __init__(self) -> None:
        self.documents: list[object] = []
        self._open: list[_Open] = []
        self._anchors: dict[str, tuple[object, int]] = {}
        self._values = 0

    def take(self, event: yaml.Event) -> None:
        if isinstance(event, yaml.ScalarEvent):
            self._take_scalar(event)
        elif isinstance(event, yaml.CollectionStartEvent):
            if len(self._open) >= MAX_NESTING:
                raise too_deep()
            is_mapping = isinstance(event, yaml.MappingStartEvent)
            self._open.append(_Open({} if is_mapping else [], event.anchor, self._values))
        elif isinstance(event, yaml.CollectionEndEvent):
            closed = self._open.pop()
            if closed.anchor:
                self._anchors[closed.anchor] = closed.value, self._values - closed.values_before + 1
            self._add(closed.value, 1)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise InputError(
                    "this alias has no complete anchor above it", remedy="define it with & first"
                )
            self._add(*self._anchors[event.anchor])
        elif isinstance(event, yaml.DocumentEndEvent):
            self._anchors.clear()

    def _take_scalar(self, event: yaml.ScalarEvent) -> None:
        plain = event.tag in _TYPED_TAGS if event.tag else not event.style
        value = _plain_value(event.value) if plain else event.value
        size = 1 + len(event.value) // _CHARACTERS_PER_VALUE
        if event.anchor:
            self._anchors[event.anchor] = value, size
        self._add(_MERGE_KEY if plain and value == "<<" and self._expects_key() else value, size)

    def _expects_key(self) -> bool:
        return bool(self._open) and isinstance(self._open[-1].value, dict) and self._open[-1].key is _NO_KEY

    def _add(self, value: object, size: int) -> None:
        self._values += size
        if self._values > MAX_VALUES:
            raise too_many_values()
        if not self._open:
            self.documents.append(value)
            return
        parent = self._open[-1]
        if isinstance(parent.value, list):
            parent.value.append(value)
        elif parent.key is _NO_KEY:
            parent.key = value if value is _MERGE_KEY else _key_text(value)
        else:
            if isinstance(parent.key, str):
                parent.value[parent.key] = value
            else:
                _merge(parent.value, value)
            parent.key = _NO_KEY


def _merge(mapping: dict[str, object], merged: object) -> None:
    """Unlike the YAML specification, kubectl lets `<<` override the keys that stand above it."""
    for other in reversed(merged) if isinstance(merged, list) else [merged]:
        if not isinstance(other, dict):
            raise InputError("<< merges only mappings", remedy="give it an alias of a mapping")
        mapping.update(other)
