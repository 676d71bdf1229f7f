"""What a container executes, with which variables and as whom."""

import os
import pwd
import re
from collections.abc import Mapping
from dataclasses import dataclass

from cpuwarden.core.errors import InputError
from cpuwarden.core.pods import Pod
from cpuwarden.formats.fields import Fields, as_boolean, as_count, as_list, as_text, shown

_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")
_NO_GROUP = 65534
# Linux executes nothing with a longer argument or variable, and references can double a text at each step.
_MAX_STRING_BYTES = 128 * 1024


@dataclass(frozen=True, slots=True)
class User:
    uid: int
    gid: int
    groups: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Variable:
    name: str
    value: str
    literal: bool = False


@dataclass(frozen=True, slots=True)
class Command:
    argv: tuple[str, ...]
    variables: tuple[Variable, ...] = ()
    working_dir: str = "/"
    user: User | None = None
    """None keeps the manager's own."""
    no_new_privileges: bool = False

    def resolve(self, given: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
        """The arguments and the whole environment. Nothing of the manager's is inherited but `PATH`."""
        declared = dict(given)
        for variable in self.variables:
            if variable.name not in given:
                declared[variable.name] = (
                    variable.value if variable.literal else expand(variable.value, declared)
                )
        account = _account(self.user.uid if self.user else os.getuid())
        defaults = {"PATH": os.environ.get("PATH", os.defpath), "HOME": account.pw_dir if account else "/"}
        return [expand(argument, declared) for argument in self.argv], defaults | declared


def expand(text: str, variables: Mapping[str, str]) -> str:
    """As in Kubernetes: `$(NAME)` is a variable's value, `$$` is `$`, and an unknown name stays."""
    room = _MAX_STRING_BYTES

    def replacement(match: re.Match[str]) -> str:
        nonlocal room
        value = "$" if match[1] is None else variables.get(match[1], match[0])
        room -= len(value)
        if room < 0:
            raise InputError("an argument or variable expands to more than 128 KiB", remedy="shorten it")
        return value

    # Past the last bracket no reference can close, and searching for one from each `$(` would be quadratic.
    head, bracket, tail = text.rpartition(")")
    return _REFERENCE.sub(replacement, head + bracket) + tail.replace("$$", "$")


def read_command(container: Fields, pod_security: Fields, pod: Pod, ignored: list[str]) -> Command:
    """Variables whose source does not exist here are added to `ignored`."""
    command = container.get("command", _as_strings)
    if not command or not command[0]:
        raise container.error("command", "there is no image to supply a command", "add one, as a list")
    working_dir = container.get("workingDir", _as_string) or "/"
    if not working_dir.startswith("/"):
        raise container.error("workingDir", f"{shown(working_dir)} is not absolute", "start it with /")
    security = container.child("securityContext")
    variables = (_read_variable(entry, pod, ignored) for entry in container.children("env"))
    return Command(
        argv=(*command, *(container.get("args", _as_strings) or ())),
        variables=tuple(filter(None, variables)),
        working_dir=working_dir,
        user=_read_user(security, pod_security),
        no_new_privileges=security.get("allowPrivilegeEscalation", as_boolean) is False,
    )


def _read_variable(entry: Fields, pod: Pod, ignored: list[str]) -> Variable | None:
    name = entry.get("name", _as_string)
    if not name or "=" in name:
        raise entry.error("name", f"{shown(name)} is not a variable's name", "give one without '='")
    source = entry.child("valueFrom")
    if not source.values:
        return Variable(name, entry.get("value", _as_string) or "")
    known = {"metadata.name": pod.name, "metadata.namespace": pod.namespace, "metadata.uid": pod.uid}
    value = known.get(source.child("fieldRef").text("fieldPath"))
    if value is None:
        ignored.append(source.path)
        return None
    return Variable(name, value, literal=True)


def _read_user(security: Fields, pod_security: Fields) -> User | None:
    def holder(key: str) -> Fields:
        return security if security.values.get(key) is not None else pod_security

    uid = holder("runAsUser").get("runAsUser", as_count)
    gid = holder("runAsGroup").get("runAsGroup", as_count)
    groups = pod_security.get("supplementalGroups", lambda value: [*map(as_count, as_list(value))]) or []
    if (volume_group := pod_security.get("fsGroup", as_count)) is not None:
        groups.append(volume_group)

    if (os.geteuid() if uid is None else uid) == 0:
        remedy = "set runAsUser to another user"
        if holder("runAsNonRoot").get("runAsNonRoot", as_boolean):
            raise holder("runAsNonRoot").error("runAsNonRoot", "the container would run as root", remedy)
        if security.get("privileged", as_boolean) is False:
            raise security.error("privileged", "a host process that runs as root is privileged", remedy)
    if os.geteuid() != 0:
        own = {"runAsUser": uid in (None, os.geteuid()), "runAsGroup": gid in (None, os.getegid())}
        own["supplementalGroups"] = set(groups) <= {os.getegid(), *os.getgroups()}
        if key := next((key for key, is_own in own.items() if not is_own), None):
            raise holder(key).error(key, "only root can change user or group", "remove it, or run as root")
        return None
    if uid is None and gid is None and not groups:
        return None
    if gid is None:
        # A container runtime would pick group 0, which on the host can read much that is root's.
        account = _account(uid or 0)
        gid = account.pw_gid if account else _NO_GROUP
    return User(uid or 0, gid, tuple(groups))


def _account(uid: int) -> pwd.struct_passwd | None:
    try:
        return pwd.getpwuid(uid)
    except KeyError:
        return None


def _as_string(value: object) -> str:
    text = as_text(value)
    if any(char == "\0" or "\ud800" <= char <= "\udfff" for char in text):
        raise InputError("a process cannot be given a NUL or half a character", remedy="remove it")
    return text


def _as_strings(value: object) -> list[str]:
    return [_as_string(item) for item in as_list(value)]
