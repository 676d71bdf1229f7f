"""YAML or JSON text to plain values, as kubectl reads them, within limits on size and depth."""

import json
import re
from contextlib import suppress
from typing import Any

import yaml

from cpuwarden.core.errors import InputError
from cpuwarden.formats.values import MAX_NUMBER_LENGTH, SHOWN_CHARACTERS, odd_character, shown, within

# Each limit is far above real use, and far below what exhausts memory.
MAX_NESTING = 100
MAX_VALUES = 2_000_000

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
    line = lines[-1][max(column - SHOWN_CHARACTERS // 2, 0) :][: 2 * SHOWN_CHARACTERS]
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
