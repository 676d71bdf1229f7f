"""A kubeconfig file, cut down to the cluster and the user of its current context."""

import os
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec

from cpuwarden.core.errors import InputError
from cpuwarden.formats.documents import load_documents, read_input

_REMEDY = "give a kubeconfig that works with kubectl"
# To pass over one of these would be to act as someone other than kubectl does.
_UNSUPPORTED = ("auth-provider", "username", "as")

_Part = TypeVar("_Part")


class Cluster(msgspec.Struct, rename="kebab"):
    server: str
    certificate_authority: str | None = None
    certificate_authority_data: str | None = None
    insecure_skip_tls_verify: bool = False
    tls_server_name: str | None = None
    proxy_url: str | None = None


class _Variable(msgspec.Struct):
    name: str
    value: str


class Plugin(msgspec.Struct, rename="camel"):
    api_version: str
    command: str
    args: list[str] | None = None
    env: list[_Variable] | None = None


class User(msgspec.Struct, rename="kebab"):
    token: str | None = None
    token_file: str | None = msgspec.field(default=None, name="tokenFile")
    client_certificate: str | None = None
    client_certificate_data: str | None = None
    client_key: str | None = None
    client_key_data: str | None = None
    exec: Plugin | None = None


class _Context(msgspec.Struct):
    cluster: str
    user: str | None = None


class _Entry(msgspec.Struct):
    """An item of `clusters`, `contexts` or `users`. Only those in use have to be valid."""

    name: str
    cluster: Any = None
    context: Any = None
    user: Any = None


class _Kubeconfig(msgspec.Struct, rename="kebab"):
    current_context: str | None = None
    clusters: list[_Entry] | None = None
    contexts: list[_Entry] | None = None
    users: list[_Entry] | None = None


def users_kubeconfig() -> Path | None:
    """The file that kubectl would start with, for a command that a person runs."""
    listed = os.environ.get("KUBECONFIG", "").split(os.pathsep)
    paths = [Path(entry) for entry in listed if entry] or [Path(os.path.expanduser("~/.kube/config"))]
    return next((path for path in paths if os.path.exists(path)), None)


def read_kubeconfig(path: Path) -> tuple[Cluster, User]:
    documents = load_documents(read_input(path), str(path))
    try:
        return _current(_convert(documents[0] if documents else {}, _Kubeconfig))
    except InputError as error:
        raise error.located(str(path)) from error


def _current(config: _Kubeconfig) -> tuple[Cluster, User]:
    if not config.current_context:
        raise InputError("no current-context is set", remedy="choose one with `kubectl config use-context`")
    name = config.current_context
    context = _convert(_named(config.contexts, name, "contexts").context, _Context, f"context {name}")
    place = f"cluster {context.cluster}"
    cluster = _convert(_named(config.clusters, context.cluster, "clusters").cluster, Cluster, place)
    if not _is_url(cluster.server):
        raise InputError(f"{cluster.server!r} is not a URL", remedy="write https://HOST:PORT", place=place)
    # Like kubectl, never send credentials in the clear.
    if not context.user or urlsplit(cluster.server).scheme == "http":
        return cluster, User()
    return cluster, _user(_named(config.users, context.user, "users"))


def _is_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("https", "http") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False


def _user(entry: _Entry) -> User:
    place, fields = f"user {entry.name}", entry.user or {}
    user = _convert(fields, User, place)
    for key in _UNSUPPORTED:
        if fields.get(key):
            remedy = "use only a token, a certificate or an exec plugin"
            raise InputError(f"`{key}` is not supported", remedy=remedy, place=place)
    return user


def _convert(value: object, kind: type[_Part], place: str = "") -> _Part:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InputError(str(error), remedy=_REMEDY, place=place) from error


def _named(entries: list[_Entry] | None, name: str, place: str) -> _Entry:
    for entry in entries or ():
        if entry.name == name:
            return entry
    raise InputError(f"there is no entry named {name!r}", remedy=_REMEDY, place=place)
