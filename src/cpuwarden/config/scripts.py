"""The command line that a systemd unit, an environment file or a script gives the kubelet."""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from itertools import takewhile

from cpuwarden.config.flags import from_kubelet_args, kubelet_words, named_values
from cpuwarden.core.errors import InputError
from cpuwarden.formats.values import shown

MAX_FLAG_FILE_BYTES = 2**18
SNAP_VARIABLES = {
    "SNAP": "/snap/microk8s/current",
    "SNAP_DATA": "/var/snap/microk8s/current",
    "SNAP_COMMON": "/var/snap/microk8s/common",
}
"""What snapd sets for MicroK8s, whose flag file uses them."""

_FIRST_LINE = re.compile(r"^[ \t]*([^\s#;].*)", re.MULTILINE)
_DOCUMENT_LINE = re.compile(r"-\s|---|\{|\[(?![A-Za-z])|\"(?!--)|[\w./+-]+:(\s|$)")
_UNIT_LINE = re.compile(
    r"^[ \t]*(\[(Unit|Service|Install)\]|(Environment(File)?|ExecStart) *=)", re.MULTILINE
)
_ASSIGNMENT = re.compile(r"(?:export\s+)?([A-Za-z_][A-Za-z0-9_]*)\s*=\s*(.*)", re.DOTALL)
_FLAG = re.compile(r"(?:^|[\s\"'])--[a-z]")
_BARE_FLAGS = re.compile(r"[\"']?--[a-z]")
_KUBELET = re.compile(r"(?:^|[\s/\"'])kubelet[\"']?\s+(?=[\"']?[-$])")
_KUBELET_ARG = re.compile(r"--kubelet-arg(?![\w-])")
_RANCHER = re.compile(r"(?:^|[\s/])(k3s|rke2)\s+(server|agent)\b")
_VARIABLE = re.compile(r"\$\{(\w+)\}|\$(\w+)")
_SHELL_OPERATOR = re.compile(r"[0-9]?[<>|&;]")


def _own_part(words: list[str]) -> list[str]:
    """Of a command that is the kubelet's, or that of a program which embeds it."""
    if any(_KUBELET_ARG.match(word) for word in words) or _RANCHER.search(" ".join(words)):
        return from_kubelet_args(
            [text for flag, text in named_values(words) if flag == "kubelet-arg" and text]
        )
    return words


def is_unit(text: str) -> bool:
    return _first_line(text) != "" and bool(_UNIT_LINE.search(text, 0, MAX_FLAG_FILE_BYTES))


def is_environment_file(text: str) -> bool:
    return not _environment(text)[1]


def _first_line(text: str) -> str:
    """Empty for YAML and JSON, which may quote units and flags."""
    match = _FIRST_LINE.search(text, 0, MAX_FLAG_FILE_BYTES)
    return match[1] if match and not _DOCUMENT_LINE.match(match[1]) else ""


def flag_file_arguments(text: str) -> list[str] | None:
    """From bare flags, a whole command, or variables that hold flags. None if the text has none of these."""
    first = _first_line(text)
    if not first or not (_ASSIGNMENT.match(first) or _FLAG.search(text, 0, MAX_FLAG_FILE_BYTES)):
        return None
    variables, lines = _environment(text)
    argv, commanded = [], False
    for line in lines:
        kubelet = _KUBELET.search(line)
        if not (kubelet or _BARE_FLAGS.match(line) or _KUBELET_ARG.search(line)):
            continue
        words = _expand(
            _words(line[kubelet.end() :] if kubelet else line), SNAP_VARIABLES | variables, unknown=None
        )
        if _KUBELET_ARG.search(line):
            argv += _own_part([part for word in words for part in _inner_words(word)])
        # `journalctl -u kubelet --no-pager` is about the kubelet, but is not its command.
        elif not kubelet or any(f"--{flag}" in kubelet_words() for flag, _ in named_values(words)):
            argv += takewhile(lambda word: not _SHELL_OPERATOR.match(word), words)
            commanded |= bool(kubelet)
    argv = argv if commanded else _flags_in(variables) + argv
    return argv if argv or _ASSIGNMENT.match(first) else None


def _inner_words(word: str) -> list[str]:
    """An installer takes a whole command as one word, such as INSTALL_K3S_EXEC="server --kubelet-arg ..."."""
    assignment = _ASSIGNMENT.fullmatch(word)
    return _words(assignment[2]) if assignment and _KUBELET_ARG.search(word) else [word]


def unit_arguments(text: str, read_environment_file: Callable[[str, bool], str]) -> list[str]:
    """The text is a unit followed by its drop-ins. The callback gets a path and whether it is optional."""
    words, variables = unit_command(text, read_environment_file)
    return _own_part(words) if words else _flags_in(variables)


def unit_command(
    text: str, read_environment_file: Callable[[str, bool], str]
) -> tuple[list[str], dict[str, str]]:
    """The words of its command, if it has one, and its environment."""
    listed: dict[str, list[str]] = {"Environment": [], "EnvironmentFile": [], "ExecStart": []}
    for line in _logical_lines(text):
        key, _, value = (part.strip() for part in line.partition("="))
        if key in listed:
            listed[key] = [*listed[key], value] if value else []
    words = (word.replace("%%", "%") for line in listed["Environment"] for word in _words(line))
    variables = dict(word.partition("=")[::2] for word in words)
    # Whatever the order of the lines, systemd lets the files override Environment=.
    for path in dict.fromkeys(listed["EnvironmentFile"]):
        variables |= _environment(read_environment_file(path.removeprefix("-"), path.startswith("-")))[0]
    command = _words(listed["ExecStart"][-1].replace("%%", "%")) if listed["ExecStart"] else []
    return _expand(command, variables, unknown=""), variables


def _logical_lines(text: str) -> Iterator[str]:
    _check_length(len(text))
    lines = (line.strip() for line in text.split("\n"))
    kept = "\n".join(line for line in lines if not line.startswith(("#", ";")))
    yield from filter(None, kept.removesuffix("\\").replace("\\\n", " ").split("\n"))


def _environment(text: str) -> tuple[dict[str, str], list[str]]:
    """The assignments of an environment file or a script, and its other lines."""
    variables: dict[str, str] = {}
    others, spent = [], 0
    lines = _logical_lines(text)
    for line in lines:
        assignment = _ASSIGNMENT.fullmatch(line)
        if assignment is None:
            others.append(line)
            continue
        name, value = assignment.groups()
        if value.startswith(('"', "'")):
            # A quoted value may run over several lines.
            parts = [value]
            closed = value[0] in value[1:]
            while not closed and (more := next(lines, None)) is not None:
                parts.append(more)
                closed = value[0] in more
            value = " ".join(_words(" ".join(parts)))
        variables[name] = _substitute(value, variables, None)
        _check_length(spent := spent + len(variables[name]))
    return variables, others


def _flags_in(variables: Mapping[str, str]) -> list[str]:
    return [word for value in variables.values() if _FLAG.search(value) for word in _own_part(_words(value))]


def _expand(command: list[str], variables: Mapping[str, str], unknown: str | None) -> list[str]:
    argv, spent = [], 0
    for word in command:
        expanded = _substitute(word, variables, unknown)
        _check_length(spent := spent + len(expanded))
        # $NAME splits into words, and so does the script in `sh -c "kubelet ..."`.
        splits = _VARIABLE.fullmatch(word) or _KUBELET.search(expanded) or _RANCHER.search(expanded)
        argv += _words(expanded) if splits else [expanded]
    return argv


def _substitute(text: str, variables: Mapping[str, str], unknown: str | None) -> str:
    """A variable that is not set becomes `unknown`, or stays as it is written."""
    _check_length(sum(len(variables.get(braced or bare, "")) for braced, bare in _VARIABLE.findall(text)))
    return _VARIABLE.sub(
        lambda match: variables.get(match[1] or match[2], match[0] if unknown is None else unknown), text
    )


def _words(text: str) -> list[str]:
    try:
        return shlex.split(re.sub(r"\s#\s[^\"#]*$", "", text))
    except ValueError as error:
        raise InputError(f"a quote or backslash is left open in {shown(text)}", remedy="close it") from error


def _check_length(length: int) -> None:
    if length > MAX_FLAG_FILE_BYTES:
        problem = f"the flags run to more than {MAX_FLAG_FILE_BYTES // 1024} KiB"
        raise InputError(problem, remedy="give only the kubelet's unit or flags")
