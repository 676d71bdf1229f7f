"""Files to text, YAML or JSON text to plain values, and those to typed ones, all within the stated limits."""

import difflib
import io
import json
import os
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, BinaryIO, TypeVar

import msgspec
import yaml

from cpuwarden.core.errors import InputError

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]

STANDARD_INPUT = "-"
MANIFEST_SUFFIXES = (".yaml", ".yml", ".json")

# Each limit is far above real use, and far below what exhausts memory.
MAX_FILE_BYTES = 64 * 2**20
MAX_MACHINE_TEXT_BYTES = 8 * 2**20
MAX_DIRECTORY_FILES = 10_000
MAX_NESTING = 100
MAX_VALUES = 2_000_000
MAX_NUMBER_LENGTH = 64

_SHOWN_CHARACTERS = 80


def source_name(path: Path | str) -> str:
    return "standard input" if str(path) == STANDARD_INPUT else str(path)


def standard_input() -> BinaryIO:
    if sys.stdin is None:
        raise InputError("is closed", remedy="pipe the text in, or name a file", source="standard input")
    return sys.stdin.buffer


def unreadable(source: str, error: OSError) -> InputError:
    remedy = "run as a user who may read it" if isinstance(error, PermissionError) else "check the path"
    return InputError(f"cannot be read: {error.strerror or error}", remedy=remedy, source=source)


def read_input(path: Path | str) -> str:
    """The text of a file, or of standard input for `-`."""
    source = source_name(path)
    try:
        if str(path) == STANDARD_INPUT:
            data = standard_input().read(MAX_FILE_BYTES + 1)
        else:
            with open(path, "rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise unreadable(source, error) from error
    except ValueError as error:
        raise InputError("this is not a path", remedy="remove its NUL character", source=source) from error
    return decode_text(data, source)


def list_folder(directory: Path, *, recursive: bool = False) -> list[Path]:
    """The files in a directory, by name. Hidden ones, such as an editor's or a ConfigMap's, are left out."""

    def refuse(error: OSError) -> None:
        raise unreadable(error.filename, error) from error

    files: list[Path] = []
    for parent, directories, names in os.walk(directory, onerror=refuse):
        directories[:] = [name for name in directories if recursive and not name.startswith(".")]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
        if len(files) > MAX_DIRECTORY_FILES:
            problem = f"holds more than {MAX_DIRECTORY_FILES:,} files"
            raise InputError(problem, remedy="check the path", source=str(directory))
    # A pipe would keep its reader waiting. A broken link stays, so that the reader can report it.
    return sorted(file for file in files if os.path.isfile(file) or not os.path.exists(file))


def decode_text(data: bytes, source: str) -> str:
    """UTF-8, or the UTF-16 that PowerShell's `>` writes, with line ends made plain."""
    if len(data) > MAX_FILE_BYTES:
        problem = f"is larger than {MAX_FILE_BYTES // 2**20} MiB"
        raise InputError(problem, remedy="split it into smaller files", source=source)
    remedy = "save it as UTF-8"
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        place = "line " + str(data.count(b"\n", 0, error.start) + 1)
        raise InputError("this is not UTF-8 text", remedy=remedy, source=source, place=place) from error
    if "\0" in text:
        remedy += "; from /proc/PID/cmdline, pipe it through `xargs -0`"
        raise InputError("holds NUL bytes, which text does not", remedy=remedy, source=source)
    return text


# Messages


def shown(value: object) -> str:
    """A value as a message may quote it: short, whatever the file held."""
    if isinstance(value, Mapping | list):
        return "a list" if isinstance(value, list) else "a mapping"
    text = json.dumps(value) if value is None or isinstance(value, bool) else repr(value)
    return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."


def did_you_mean(name: str, known: Iterable[str]) -> str | None:
    """The known name that differs from this one in case, punctuation or a few letters."""

    def letters(text: str) -> str:
        return "".join(filter(str.isalnum, text[:_SHOWN_CHARACTERS])).lower()

    by_letters = {letters(candidate): candidate for candidate in known}
    close = difflib.get_close_matches(letters(name), by_letters, n=1, cutoff=0.85)
    return by_letters[close[0]] if close else None


def odd_character(text: str) -> str | None:
    """The remedy for a curly quote, long dash or no-break space, which web pages put for plain ones."""
    found = re.search(r"[^\x00-\x7f\w]", text, re.UNICODE)
    return found and f"retype or remove the {unicodedata.name(found[0], 'odd character').lower()}"


@contextmanager
def within(place: str, source: str = "") -> Iterator[None]:
    """Puts a path in front of the place of any error."""
    try:
        yield
    except InputError as error:
        error.place = ".".join(filter(None, (place[: 3 * _SHOWN_CHARACTERS], error.place)))
        error.source = error.source or source
        raise


# Typed values

_EXPECTED = re.compile(r"Expected `(\w+)[^`]*`, got `(\w+)`")
_TYPES = {
    "str": ("text", "write one value, and put it in quotes"),
    "int": ("a whole number", "write digits, unquoted"),
    "bool": ("true or false", "write it without quotes"),
    "object": ("a mapping", "write `key: value` lines"),
    "array": ("a list", "start each item with `- `"),
    "float": ("a fraction", "write a number"),
}


def convert(value: object, kind: type[T], place: str = "") -> T:
    """msgspec's conversion, in words for users. As in Kubernetes, null means that a field is not set."""
    with suppress(msgspec.ValidationError, UnicodeError):
        return msgspec.convert(value, kind)
    try:
        return msgspec.convert(_without_nulls(value), kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        problem, _, path = str(error).partition(" - at `$")
        remedy = "correct it"
        if (match := _EXPECTED.match(problem)) and match[1] in _TYPES:
            expected, remedy = _TYPES[match[1]]
            problem = f"expected {expected}, found {_TYPES.get(match[2], ['null'])[0]}"
        elif problem.startswith("Expected `int`"):
            problem = f"this is out of range: it must be{problem.rpartition('`')[2]}"
        raise InputError(problem, remedy=remedy, place=(place + path.rstrip("`")).lstrip(".")) from error


def _without_nulls(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def entry(mapping: Mapping[str, object], key: str, parse: Callable[[Any], T], place: str = "") -> T | None:
    """One value of a mapping, parsed if it is set. An error names its key."""
    if (value := mapping.get(key)) is None:
        return None
    try:
        return parse(value)
    except InputError:
        with within(place + key):
            raise


def dig(value: object, *keys: str) -> dict[str, Any]:
    """The mapping at a path, or an empty one."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


# YAML and JSON

# Root's bare prompt, `# kubectl get ...`, is a comment to YAML, and may stand above JSON as well.
_BLANKS = re.compile(r"(?:\s++|#.*+)*+")
_JSON_START = re.compile(_BLANKS.pattern + r'\{\s*"')

_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(("y", "Y", "yes", "Yes", "YES", "true", "True", "TRUE", "on", "On", "ON"), True),
    **dict.fromkeys(("n", "N", "no", "No", "NO", "false", "False", "FALSE", "off", "Off", "OFF"), False),
    **dict.fromkeys(("", "~", "null", "Null", "NULL"), None),
}
_INTEGER = re.compile(r"[-+]?(?:(0[0-7]+)|(0[xX][0-9a-fA-F]+|0[oO][0-7]+|0[bB][01]+)|[0-9]+)")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_PLAIN_TAGS = frozenset({"?", *(f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "null"))})


def load_documents(text: str, source: str) -> list[object]:
    """The documents of a YAML stream, or of JSON objects one after another. Empty ones are left out."""
    # Files that were joined with `cat` each bring their own byte-order mark.
    text = text.replace("\n\ufeff", "\n").replace("}\ufeff", "}")
    with within("", source):
        documents = _load_json(text) if _JSON_START.match(text) else _load_yaml(text)
        # Level by level, since aliases can nest values far deeper than the text that holds them.
        level: list[Any] = documents
        for _ in range(MAX_NESTING + 1):
            holders = (each for each in level if isinstance(each, dict | list))
            level = [value for each in holders for value in (each.values() if type(each) is dict else each)]
        if level:
            raise _too_deep()
    return [document for document in documents if document is not None]


def _too_deep() -> InputError:
    return InputError(f"values are nested more than {MAX_NESTING} deep", remedy="flatten the document")


def _check_count(values: int) -> None:
    if values > MAX_VALUES:
        problem = f"holds more than {MAX_VALUES:,} values, counting aliases at their full size"
        raise InputError(problem, remedy="split the file, or use fewer aliases")


def _load_json(text: str) -> list[object]:
    # A flood of values is plain from the punctuation, before any memory is spent.
    _check_count(sum(map(text.count, ",[{")))
    decoder = json.JSONDecoder()
    documents: list[object] = []
    position = 0
    try:
        while (blanks := _BLANKS.match(text, position)) and blanks.end() < len(text):
            document, position = decoder.raw_decode(text, blanks.end())
            documents.append(document)
            _check_count(len(documents))
    except RecursionError:
        raise _too_deep() from None
    except json.JSONDecodeError as error:
        # YAML's flow style starts like JSON, and `---` may stand between JSON objects.
        with suppress(InputError):
            return _load_yaml(text)
        if error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated"):
            raise _syntax_error("JSON", "it ends too early", text, error.lineno, error.colno) from error
        raise _syntax_error("JSON", error.msg.lower(), text, error.lineno, error.colno) from error
    except ValueError as error:
        raise InputError("a number has thousands of digits", remedy="put it in quotes") from error
    return documents


def _load_yaml(text: str) -> list[object]:
    _check_count(sum(map(text.count, (",", "- ", "-\n", *(": ", ":\n") * 2))))
    try:
        loader = _Loader(text)
        return [loader.document(loader.get_node()) for _ in iter(loader.check_node, False)]
    except yaml.MarkedYAMLError as error:
        problem = str(error.problem)
        if "nesting depth" in problem:
            # The scanner reads ahead, so a newer libyaml can meet its own limit first.
            raise _too_deep() from error
        # YAML takes a title or a prompt for the start of a key, and complains only of what follows it.
        mark = error.context_mark if "expected ':'" in problem else error.problem_mark
        line, column = (mark.line + 1, mark.column) if mark else (1, 0)
        if problem.startswith("mapping values") or "<document start>" in problem:
            *above, this = text.split("\n", line)[:line]
            while above and _BLANKS.fullmatch(above[-1]):
                above.pop()
            if above and ": " not in this[:column] and not re.search(r":([ \t]|$)|^---", above[-1]):
                problem, line, column = "expected `key: value`", len(above), 0
        raise _syntax_error("YAML", problem, text, line, column) from error
    except (yaml.YAMLError, UnicodeError) as error:
        found = yaml.reader.Reader.NON_PRINTABLE.search(text)
        line = text.count("\n", 0, found.start() if found else 0) + 1
        raise _syntax_error("YAML", "control characters are not allowed", text, line, 0) from error


def _syntax_error(language: str, problem: str, text: str, number: int, column: int) -> InputError:
    lines = text.rstrip().split("\n", number)[:number]
    line = lines[-1][max(column - _SHOWN_CHARACTERS // 2, 0) :][: 2 * _SHOWN_CHARACTERS]
    if "too early" in problem:
        remedy = "save the whole document"
    elif language == "YAML" and "\t" in line:
        remedy = "indent with spaces, not tabs"
    elif "{{" in line:
        remedy = "render the template first, with `helm template` for instance"
    else:
        remedy = odd_character(line) or "check its indentation and quotes, or remove it if it does not belong"
    problem = f"{shown(line)} cannot be read as {language}: {problem}"
    return InputError(problem, remedy=remedy, place=f"line {len(lines)}")


class _Loader(yaml.CBaseLoader):
    """libyaml's nodes, with the values that kubectl gives them."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._count = 0
        self._built: dict[yaml.Node, tuple[object, int]] = {}

    def descend_resolver(self, current_node: object, current_index: object) -> None:
        # The composer recurses in C, where a deep file would crash the process.
        self._depth += 1
        if self._depth > MAX_NESTING + 1:
            raise _too_deep()

    def ascend_resolver(self) -> None:
        self._depth -= 1

    def resolve(self, kind: object, value: object, implicit: Any) -> str:
        return "?" if kind is yaml.ScalarNode and implicit[0] else "!"

    def document(self, node: Any) -> object:
        # The last of two equal keys wins, which must not cost a whole object.
        first: dict[str, object] = {}
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            is_header = key.value in ("kind", "metadata", "spec", "items")
            if is_header and first.setdefault(key.value, value.value) != value.value:
                problem = f"a second {key.value} starts here, so the document above would be lost"
                place = f"line {key.start_mark.line + 1}"
                raise InputError(problem, remedy="put a line of --- between documents", place=place)
        self._built.clear()
        try:
            return self._value(node)
        except RecursionError:
            raise _refusal(node, "an alias stands inside its own anchor") from None

    def _value(self, node: yaml.Node) -> object:
        before = self._count
        if isinstance(node, yaml.ScalarNode):
            value = _plain_value(node.value) if node.tag in _PLAIN_TAGS else node.value
            # An alias of a long text costs whoever reads it as much as many short values would.
            self._count += 1 + len(node.value) // 64
        elif node in self._built:
            value, size = self._built[node]
            self._count += size
        else:
            is_mapping = isinstance(node, yaml.MappingNode)
            value = self._mapping(node) if is_mapping else [self._value(item) for item in node.value]
            self._count += 1
            self._built[node] = value, self._count - before
        _check_count(self._count)
        return value

    def _mapping(self, node: yaml.Node) -> dict[str, object]:
        mapping: dict[str, object] = {}
        for key_node, value_node in node.value:
            key, value = self._value(key_node), self._value(value_node)
            if key == "<<" and key_node.tag == "?":
                # Unlike the YAML specification, kubectl lets `<<` override the keys that stand above it.
                for other in reversed(value) if isinstance(value, list) else [value]:
                    if not isinstance(other, dict):
                        raise _refusal(key_node, "<< merges only mappings")
                    mapping.update(other)
            elif key is None or isinstance(key, dict | list):
                raise _refusal(key_node, "a key must be text or a number")
            elif isinstance(key, str) and not key.isascii() and odd_character(key[0]):
                # A no-break space that was meant as indentation would move the key elsewhere in silence.
                raise _refusal(key_node, "a key does not start as it seems to")
            else:
                mapping[key if isinstance(key, str) else str(key).lower()] = value
        return mapping


def _refusal(node: yaml.Node, problem: str) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _plain_value(text: str) -> object:
    """Dates and `1:30` stay text; `y`, `0o17`, `08` and `1e3` do not."""
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "+-.0123456789" or len(text) > MAX_NUMBER_LENGTH:
        return text
    digits = text.replace("_", "")
    if match := _INTEGER.fullmatch(digits):
        return int(digits, 8 if match[1] else 0 if match[2] else 10)
    if _FLOAT.fullmatch(digits) and abs(number := float(digits)) != float("inf"):
        return int(number) if number.is_integer() and abs(number) < 2**53 else number
    return text
