"""What a container executes, with which variables and as whom."""

import os
import pwd
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cpuwarden.core.errors import InputError
from cpuwarden.core.pods import Pod
from cpuwarden.formats.pods import Part
from cpuwarden.formats.values import Count, dig, shown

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


class Security(Part, frozen=True):
    run_as_user: Count | None = None
    run_as_group: Count | None = None
    run_as_non_root: bool | None = None
    privileged: bool | None = None
    allow_privilege_escalation: bool = True
    supplemental_groups: tuple[Count, ...] = ()
    fs_group: Count | None = None


class _Variable(Part, frozen=True):
    name: str = ""
    value: str = ""
    value_from: dict[str, Any] | None = None


class ContainerSpec(Part, frozen=True):
    name: str = ""
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    env: tuple[_Variable, ...] = ()
    working_dir: str = ""
    security_context: Security = Security()


def read_command(
    spec: ContainerSpec, place: str, pod_security: Security, pod: Pod, ignored: list[str]
) -> Command:
    """Variables whose source does not exist here are added to `ignored`."""

    def refusal(key: str, problem: str, remedy: str) -> InputError:
        return InputError(problem, remedy=remedy, place=f"{place}.{key}")

    env = tuple(each.name + each.value for each in spec.env)
    given = {"command": spec.command, "args": spec.args, "workingDir": (spec.working_dir,), "env": env}
    for key, texts in given.items():
        if re.search(r"[\0\ud800-\udfff]", "".join(texts)):
            raise refusal(key, "a process cannot be given a NUL or half a character", "remove it")
    if not spec.command or not spec.command[0]:
        raise refusal("command", "there is no image to supply a command", "add one, as a list")
    if spec.working_dir[:1] not in ("", "/"):
        raise refusal("workingDir", f"{shown(spec.working_dir)} is not absolute", "start it with /")
    known = {"metadata.name": pod.name, "metadata.namespace": pod.namespace, "metadata.uid": pod.uid}
    variables = []
    for index, each in enumerate(spec.env):
        if not each.name or "=" in each.name:
            problem = f"{shown(each.name)} is not a variable's name"
            raise refusal(f"env[{index}].name", problem, "give one without '='")
        if not each.value_from:
            variables.append(Variable(each.name, each.value))
        elif value := known.get(str(dig(each.value_from, "fieldRef").get("fieldPath"))):
            variables.append(Variable(each.name, value, literal=True))
        else:
            ignored.append(f"{place}.env[{index}].valueFrom")
    return Command(
        argv=(*spec.command, *spec.args),
        variables=tuple(variables),
        working_dir=spec.working_dir or "/",
        user=_read_user(spec.security_context, pod_security, place),
        no_new_privileges=not spec.security_context.allow_privilege_escalation,
    )


def _read_user(own: Security, pods: Security, place: str) -> User | None:
    def refusal(key: str, value: object, problem: str, remedy: str) -> InputError:
        holder = "spec" if value is None else place
        return InputError(problem, remedy=remedy, place=f"{holder}.securityContext.{key}")

    uid = pods.run_as_user if own.run_as_user is None else own.run_as_user
    gid = pods.run_as_group if own.run_as_group is None else own.run_as_group
    groups = pods.supplemental_groups + (() if pods.fs_group is None else (pods.fs_group,))
    if (os.geteuid() if uid is None else uid) == 0:
        remedy = "set runAsUser to another user"
        if pods.run_as_non_root if own.run_as_non_root is None else own.run_as_non_root:
            raise refusal("runAsNonRoot", own.run_as_non_root, "the container would run as root", remedy)
        if own.privileged is False:
            raise refusal("privileged", False, "a host process that runs as root is privileged", remedy)
    if os.geteuid() != 0:
        for key, value, is_own in (
            ("runAsUser", own.run_as_user, uid in (None, os.geteuid())),
            ("runAsGroup", own.run_as_group, gid in (None, os.getegid())),
            ("supplementalGroups", None, set(groups) <= {os.getegid(), *os.getgroups()}),
        ):
            if not is_own:
                raise refusal(key, value, "only root can change user or group", "remove it, or run as root")
        return None
    if uid is None and gid is None and not groups:
        return None
    if gid is None:
        # A container runtime would pick group 0, which on the host can read much that is root's.
        account = _account(uid or 0)
        gid = account.pw_gid if account else _NO_GROUP
    return User(uid or 0, gid, groups)


def _account(uid: int) -> pwd.struct_passwd | None:
    try:
        return pwd.getpwuid(uid)
    except KeyError:
        return None
