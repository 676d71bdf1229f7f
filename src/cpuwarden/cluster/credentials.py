"""Where the API server is and who we are to it: from a kubeconfig, or from the pod's service account."""

import asyncio
import base64
import binascii
import json
import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from cpuwarden.core.errors import InputError
from cpuwarden.formats.documents import load_documents, read_input

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_PLUGIN_TIMEOUT_S = 60
_REMEDY = "give a kubeconfig that works with kubectl"


class _Cluster(msgspec.Struct, rename="kebab"):
    server: str
    certificate_authority: str | None = None
    certificate_authority_data: str | None = None
    insecure_skip_tls_verify: bool = False
    tls_server_name: str | None = None
    proxy_url: str | None = None


class _Variable(msgspec.Struct):
    name: str
    value: str


class _Plugin(msgspec.Struct, rename="camel"):
    api_version: str
    command: str
    args: list[str] | None = None
    env: list[_Variable] | None = None


class _User(msgspec.Struct, rename="kebab"):
    token: str | None = None
    token_file: str | None = msgspec.field(default=None, name="tokenFile")
    client_certificate: str | None = None
    client_certificate_data: str | None = None
    client_key: str | None = None
    client_key_data: str | None = None
    exec: _Plugin | None = None
    auth_provider: dict[str, Any] | None = None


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
    current_context: str = ""
    clusters: list[_Entry] | None = None
    contexts: list[_Entry] | None = None
    users: list[_Entry] | None = None


@dataclass(frozen=True)
class Credentials:
    """Certificates and tokens rotate, so their files are read when they are needed and never kept."""

    cluster: _Cluster
    user: _User
    folder: Path
    """Relative paths start here."""

    def tls_context(self) -> ssl.SSLContext:
        cluster, user = self.cluster, self.user
        with self._file(cluster.certificate_authority, cluster.certificate_authority_data) as authority:
            context = ssl.create_default_context(cafile=authority)
        if cluster.insecure_skip_tls_verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        # Python 3.13 turned this on, and it rejects the authorities of clusters made before Kubernetes 1.17.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        with (
            self._file(user.client_certificate, user.client_certificate_data) as certificate,
            self._file(user.client_key, user.client_key_data) as key,
        ):
            if certificate:
                context.load_cert_chain(certificate, key, password="")
        return context

    async def fetch_token(self) -> str | None:
        if self.user.token_file:
            return (self.folder / self.user.token_file).read_text().strip()
        if self.user.exec and not self.user.token:
            return await self._run_plugin(self.user.exec)
        return self.user.token

    @contextmanager
    def _file(self, path: str | None, data: str | None) -> Iterator[str | None]:
        """OpenSSL loads keys only by path, and an inline key must not be left on a disk."""
        if not data:
            if path:
                # OpenSSL's own error would not name the file.
                (self.folder / path).open("rb").close()
            yield str(self.folder / path) if path else None
            return
        try:
            content = base64.b64decode(data)
        except binascii.Error as error:
            raise OSError(f"a certificate or key in the kubeconfig is not base64: {error}") from error
        with open(os.memfd_create("credential"), "wb") as memory:
            memory.write(content)
            memory.flush()
            yield f"/proc/self/fd/{memory.fileno()}"

    async def _run_plugin(self, plugin: _Plugin) -> str:
        request = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": {"interactive": False}}
        environment = os.environ | {variable.name: variable.value for variable in plugin.env or ()}
        process = await asyncio.create_subprocess_exec(
            self.folder / plugin.command if "/" in plugin.command else plugin.command,
            *plugin.args or (),
            env=environment | {"KUBERNETES_EXEC_INFO": json.dumps(request)},
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
        )
        try:
            async with asyncio.timeout(_PLUGIN_TIMEOUT_S):
                output, _ = await process.communicate()
        finally:
            if process.returncode is None:
                process.kill()
        try:
            return str(json.loads(output)["status"]["token"])
        except (ValueError, LookupError, TypeError) as error:
            raise OSError(f"the credential plugin {plugin.command} gave no token") from error


def find_credentials(kubeconfig: Path | None) -> Credentials | None:
    """The given kubeconfig, else the pod's service account. An address is never guessed."""
    return read_kubeconfig(kubeconfig) if kubeconfig else _service_account()


def users_kubeconfig() -> Path | None:
    """The file that kubectl would start with, for a command that a person runs."""
    listed = os.environ.get("KUBECONFIG", "").split(os.pathsep)
    paths = [Path(entry) for entry in listed if entry] or [Path(os.path.expanduser("~/.kube/config"))]
    return next((path for path in paths if os.path.exists(path)), None)


def _service_account() -> Credentials | None:
    host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT")
    if not host or not port or not (SERVICE_ACCOUNT / "token").exists():
        return None
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    cluster = _Cluster(f"https://{address}", certificate_authority="ca.crt")
    return Credentials(cluster, _User(token_file="token"), SERVICE_ACCOUNT)


def read_kubeconfig(path: Path) -> Credentials:
    documents = load_documents(read_input(path), str(path))
    try:
        config = msgspec.convert(documents[0] if documents else {}, _Kubeconfig)
        cluster, user = _current(config)
    except msgspec.ValidationError as error:
        raise InputError(str(error), remedy=_REMEDY, source=str(path)) from error
    except InputError as error:
        raise error.located(str(path)) from error
    return Credentials(cluster, user, path.absolute().parent)


def _current(config: _Kubeconfig) -> tuple[_Cluster, _User]:
    if not config.current_context:
        raise InputError("no current-context is set", remedy="choose one with `kubectl config use-context`")
    context = msgspec.convert(_named(config.contexts, config.current_context, "contexts").context, _Context)
    cluster = msgspec.convert(_named(config.clusters, context.cluster, "clusters").cluster, _Cluster)
    if not cluster.server.startswith(("https://", "http://")):
        raise InputError(f"the server {cluster.server!r} is not a URL", remedy="write https://HOST:PORT")
    if not context.user:
        return cluster, _User()
    user = msgspec.convert(_named(config.users, context.user, "users").user or {}, _User)
    if user.auth_provider:
        raise InputError(
            "auth-provider is not supported", remedy="use an exec plugin, a token or a certificate"
        )
    return cluster, user


def _named(entries: list[_Entry] | None, name: str, place: str) -> _Entry:
    for entry in entries or ():
        if entry.name == name:
            return entry
    raise InputError(f"there is no entry named {name!r}", remedy=_REMEDY, place=place)
