"""Where the API server is and who we are to it: from a kubeconfig, or from the pod's service account.

lightkube has the formats, the TLS set-up and the tokens. It is never left to look for a configuration,
since it would end at a local proxy's address. The rest is what kubectl does and lightkube does not.
"""

import asyncio
import base64
import ipaddress
import os
import re
import socket
import ssl
import subprocess
from collections.abc import AsyncGenerator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx2 as httpx
import msgspec
from lightkube import ConfigError, KubeConfig
from lightkube.config import client_adapter, models

from cpuwarden.core.errors import InputError, WardenError
from cpuwarden.formats.documents import load_documents
from cpuwarden.formats.inputs import read_input
from cpuwarden.formats.values import did_you_mean

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

_REMEDY = "give a kubeconfig that works with kubectl"
# To pass over one of these would be to act as someone other than kubectl does.
_UNSUPPORTED = ("auth-provider", "username", "as")
_PLUGINS_EXTENSION = "client.authentication.k8s.io/exec"
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----(.*?)-----END", re.DOTALL)
# In DER: the identifier of a common name, a string's tag, and a length of one to three bytes.
_NODE_COMMON_NAME = re.compile(rb"\x55\x04\x03[\x0c\x13](?:\x81?(.)|\x82(..))(?=system:node:)", re.DOTALL)

_Part = TypeVar("_Part")


class Cluster(models.Cluster, rename="kebab"):
    server: str = ""
    tls_server_name: str | None = None
    proxy_url: str | None = None
    extensions: list[dict[str, Any]] | None = None


class _Plugin(models.UserExec, rename="camel"):
    interactive_mode: str | None = None
    provide_cluster_info: bool = False


class User(models.User):
    exec: _Plugin | None = None


class _Issued(msgspec.Struct, rename="camel"):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""


class _ExecCredential(msgspec.Struct):
    status: _Issued


class _Kubeconfig(msgspec.Struct, rename="kebab"):
    """Only the entries in use have to be valid."""

    current_context: str | None = None
    clusters: list[dict[str, Any]] | None = None
    contexts: list[dict[str, Any]] | None = None
    users: list[dict[str, Any]] | None = None


_Files = Sequence[tuple[Path, _Kubeconfig]]


@dataclass(frozen=True)
class Credentials:
    """Certificates and tokens rotate, so their files are read when they are needed and never kept."""

    cluster: Cluster
    user: User
    directory: Path
    """Relative paths start here."""

    def tls_context(self) -> ssl.SSLContext:
        cluster, user = self.cluster, self.user
        with ExitStack() as files:

            def path(name: str | None, data: str | None) -> str | None:
                """lightkube would put an inline key in /tmp, which may be on a disk or absent."""
                if not name and not data:
                    return None
                memory = files.enter_context(open(os.memfd_create("credential"), "wb", buffering=0))
                memory.write(self._read(name, data))
                return f"/proc/self/fd/{memory.fileno()}"

            insecure = cluster.insecure
            authority = None if insecure else path(cluster.certificate_auth, cluster.certificate_auth_data)
            certificate = path(user.client_cert, user.client_cert_data)
            key = path(user.client_key, user.client_key_data) or certificate
            context = client_adapter.verify_cluster(
                models.Cluster(cluster.server, certificate_auth=authority, insecure=insecure),
                models.User(client_cert=certificate, client_key=key),
                abs_file=str,
            )
        # Python 3.13 turned this on, and it rejects the authorities of clusters made before Kubernetes 1.17.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        return context

    @property
    def plugin(self) -> _Plugin | None:
        return None if self.user.token or self.user.token_file else self.user.exec

    def auth(self) -> httpx.Auth | None:
        user = self.user
        if self.plugin:
            return _PluginAuth(self, self.plugin)
        token_file = str(self.directory / user.token_file) if user.token_file else None
        token = (user.token or "").strip() or None
        return client_adapter.user_auth(models.User(token=token, token_file=token_file))

    def node_name(self) -> str:
        """The node that a kubelet's certificate names, else the kubelet's own default."""
        pem = _CERTIFICATE.search(self._read(self.user.client_cert, self.user.client_cert_data))
        der = base64.b64decode(pem[1]) if pem else b""
        if found := _NODE_COMMON_NAME.search(der):
            common_name = der[found.end() :][: int.from_bytes(found[1] or found[2])]
            return common_name.decode().removeprefix("system:node:")
        return socket.gethostname().strip().lower()

    def plugin_call(self, plugin: _Plugin, *, interactive: bool) -> tuple[list[str], dict[str, str]]:
        """The command line and its environment."""
        spec: dict[str, object] = {"interactive": interactive}
        if plugin.provide_cluster_info:
            cluster = self.cluster
            extensions = {str(it.get("name")): it.get("extension") for it in cluster.extensions or ()}
            spec["cluster"] = {
                "server": cluster.server,
                "tls-server-name": cluster.tls_server_name,
                "insecure-skip-tls-verify": cluster.insecure,
                "certificate-authority-data": self._read(
                    cluster.certificate_auth, cluster.certificate_auth_data
                ),
                "proxy-url": cluster.proxy_url,
                "config": extensions.get(_PLUGINS_EXTENSION),
            }
        request = {"apiVersion": plugin.apiVersion, "kind": "ExecCredential", "spec": spec}
        environment = os.environ | {variable.name: variable.value for variable in plugin.env or ()}
        environment["KUBERNETES_EXEC_INFO"] = msgspec.json.encode(request).decode()
        command = str(self.directory / plugin.command) if "/" in plugin.command else plugin.command
        return [command, *(plugin.args or ())], environment

    def _read(self, name: str | None, data: str | None) -> bytes:
        try:
            return (self.directory / name).read_bytes() if name and not data else base64.b64decode(data or "")
        except ValueError as error:
            raise OSError(f"a certificate or key in the kubeconfig is not base64: {error}") from error


class _PluginAuth(httpx.Auth):
    """lightkube's own refuses the v1 protocol, and leaves a plugin that hangs running."""

    def __init__(self, credentials: Credentials, plugin: _Plugin) -> None:
        self._credentials, self._plugin = credentials, plugin
        self._token = ""

    async def async_auth_flow(self, request: httpx.Request) -> AsyncGenerator[httpx.Request, httpx.Response]:
        if self._token:
            request.headers["Authorization"] = f"Bearer {self._token}"
            if (yield request).status_code != HTTPStatus.UNAUTHORIZED:
                return
        self._token = await self._run()
        request.headers["Authorization"] = f"Bearer {self._token}"
        yield request

    async def _run(self) -> str:
        try:
            command, environment = self._credentials.plugin_call(self._plugin, interactive=False)
            process = await asyncio.create_subprocess_exec(
                *command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
            )
            try:
                if token := _issued((await process.communicate())[0]).token:
                    return token
            finally:
                with suppress(ProcessLookupError):
                    process.kill()
            problem = "gave no token"
        except (OSError, ValueError) as error:
            problem = f"cannot be run: {error}"
        raise ConfigError(f"the credential plugin {self._plugin.command} {problem}")


def _issued(output: bytes) -> _Issued:
    try:
        return msgspec.json.decode(output, type=_ExecCredential).status
    except (msgspec.DecodeError, UnicodeError):
        return _Issued()


def find_credentials(kubeconfig: Path | None) -> Credentials | None:
    """For a daemon: the given kubeconfig, else the pod's service account. An address is never guessed."""
    return _service_account() if kubeconfig is None else _from_files([kubeconfig], None)


def users_credentials(kubeconfig: Path | None, context: str | None) -> Credentials:
    """For a command that a person runs: those that kubectl would use."""
    listed = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
    paths = (
        [kubeconfig] if kubeconfig else [Path(it) for it in listed.split(os.pathsep) if os.path.exists(it)]
    )
    if not paths:
        if not context and (account := _service_account()):
            return account
        raise WardenError(
            f"there is no kubeconfig at {listed}", remedy="name one with --kubeconfig or KUBECONFIG"
        )
    found = _from_files(paths, context)
    if not found.cluster.proxy_url:
        proxy = _proxy_in_environment(found.cluster.server)
        found = replace(found, cluster=msgspec.structs.replace(found.cluster, proxy_url=proxy))
    return _logged_in(found, found.plugin) if found.plugin else found


def _logged_in(found: Credentials, plugin: _Plugin) -> Credentials:
    """A login may ask on the terminal or wait for a browser, so it has no deadline."""
    subject = f"the credential plugin {plugin.command}"
    interactive = plugin.interactive_mode != "Never" and os.isatty(0)
    if plugin.interactive_mode == "Always" and not interactive:
        raise WardenError(f"{subject} needs a terminal", remedy="do not redirect standard input")
    try:
        command, environment = found.plugin_call(plugin, interactive=interactive)
        stdin = None if interactive else subprocess.DEVNULL
        done = subprocess.run(command, env=environment, stdin=stdin, stdout=subprocess.PIPE)
    except (OSError, ValueError) as error:
        hint = " ".join((plugin.installHint or "install it, and put it on the PATH").split())
        raise WardenError(f"{subject} cannot be run: {error}", remedy=hint) from error
    issued = _issued(done.stdout)
    if done.returncode or not (issued.token or issued.client_certificate_data):
        problem = f"{subject} gave no credentials, and exited with {done.returncode}"
        raise WardenError(problem, remedy="log in again, until kubectl works")
    user = msgspec.structs.replace(found.user, exec=None, token=issued.token)
    if issued.client_certificate_data:
        user.client_cert_data = base64.b64encode(issued.client_certificate_data.encode()).decode()
        user.client_key_data = base64.b64encode(issued.client_key_data.encode()).decode()
    return replace(found, user=user)


def _proxy_in_environment(server: str) -> str | None:
    """Go's rules, which unlike Python's exempt the loopback and take networks in NO_PROXY."""
    url, proxies = urlsplit(server), getproxies()
    proxy = proxies.get(url.scheme)
    if not proxy or url.hostname == "localhost" or proxy_bypass(url.netloc):
        return None
    for network in ("127.0.0.0/8", "::1", *proxies.get("no", "").split(",")):
        with suppress(ValueError):
            if ipaddress.ip_address(url.hostname or "") in ipaddress.ip_network(network.strip(), False):
                return None
    if not _is_url(proxy := proxy if "://" in proxy else f"http://{proxy}"):
        # Its value may hold a password.
        problem = f"{url.scheme.upper()}_PROXY is not the URL of an HTTP proxy"
        raise WardenError(problem, remedy=f"correct it, or add {url.hostname} to NO_PROXY")
    return proxy


def _service_account() -> Credentials | None:
    if not os.environ.get("KUBERNETES_SERVICE_HOST") or not os.environ.get("KUBERNETES_SERVICE_PORT"):
        return None
    try:
        found = KubeConfig.from_service_account(SERVICE_ACCOUNT)
    except ConfigError:
        return None
    (cluster,), (user,) = found.clusters.values(), found.users.values()
    account = User(token=user.token, token_file=user.token_file)
    return Credentials(Cluster(cluster.server, cluster.certificate_auth), account, SERVICE_ACCOUNT)


def _from_files(paths: Sequence[Path], context: str | None) -> Credentials:
    """As in kubectl, the first file to name a thing defines it, and a relative path starts from there."""
    files = []
    for path in paths:
        documents = load_documents(read_input(path), str(path))
        files.append((path, _convert(documents[0] if documents else {}, _Kubeconfig, path)))
    name = context or next((it.current_context for _, it in files if it.current_context), None)
    if not name:
        remedy = "choose one with `kubectl config use-context`"
        raise InputError("no current-context is set", remedy=remedy, source=_listed(files))
    chosen, _ = _named(files, "context", name, models.Context)
    cluster, path = _named(files, "cluster", chosen.cluster, Cluster)
    for key, url in (("server", cluster.server), ("proxy-url", cluster.proxy_url or cluster.server)):
        if not _is_url(url):
            error = InputError(f"`{key}`: {url!r} is not a URL", remedy="write https://HOST:PORT")
            raise error.located(str(path), f"cluster {chosen.cluster}")
    if cluster.certificate_auth:
        cluster.certificate_auth = str(path.absolute().parent / cluster.certificate_auth)
    # Like kubectl, never send credentials in the clear.
    if not chosen.user or urlsplit(cluster.server).scheme == "http":
        return Credentials(cluster, User(), path.absolute().parent)
    fields, path = _named(files, "user", chosen.user, dict[str, Any])
    place = f"user {chosen.user}"
    for key in _UNSUPPORTED:
        if fields.get(key):
            remedy = "use only a token, a certificate or an exec plugin"
            raise InputError(f"`{key}` is not supported", remedy=remedy, source=str(path), place=place)
    return Credentials(cluster, _convert(fields, User, path, place), path.absolute().parent)


def _is_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("https", "http") and bool(httpx.URL(text).host) and url.port != 0
    except (ValueError, httpx.InvalidURL):
        return False


def _named(files: _Files, section: str, name: str, kind: type[_Part]) -> tuple[_Part, Path]:
    entries = [(entry, path) for path, config in files for entry in getattr(config, f"{section}s") or ()]
    for entry, path in entries:
        if entry.get("name") == name:
            return _convert(entry.get(section) or {}, kind, path, f"{section} {name}"), path
    near = did_you_mean(name, [str(entry.get("name")) for entry, _ in entries])
    remedy = f"did you mean {near}?" if near else f"`kubectl config get-{section}s` lists them"
    problem = f"there is no entry named {name!r}"
    raise InputError(problem, remedy=remedy, source=_listed(files), place=f"{section}s")


def _listed(files: _Files) -> str:
    return ", ".join(str(path) for path, _ in files)


def _convert(value: object, kind: type[_Part], path: Path, place: str = "") -> _Part:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InputError(str(error), remedy=_REMEDY, source=str(path), place=place) from error
