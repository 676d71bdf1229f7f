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

from cpuwarden.cluster.kubeconfig import Cluster, Plugin, User, read_kubeconfig

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_PLUGIN_TIMEOUT_S = 60


@dataclass(frozen=True)
class Credentials:
    """Certificates and tokens rotate, so their files are read when they are needed and never kept."""

    cluster: Cluster
    user: User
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
        return self.user.token and self.user.token.strip()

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

    async def _run_plugin(self, plugin: Plugin) -> str:
        request = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": {"interactive": False}}
        environment = os.environ | {variable.name: variable.value for variable in plugin.env or ()}
        try:
            process = await asyncio.create_subprocess_exec(
                self.folder / plugin.command if "/" in plugin.command else plugin.command,
                *plugin.args or (),
                env=environment | {"KUBERNETES_EXEC_INFO": json.dumps(request)},
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
            )
        except OSError as error:
            raise OSError(
                f"the credential plugin {plugin.command} cannot be run: {error.strerror}"
            ) from error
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
    if kubeconfig is None:
        return _service_account()
    return Credentials(*read_kubeconfig(kubeconfig), kubeconfig.absolute().parent)


def _service_account() -> Credentials | None:
    host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT")
    if not host or not port or not (SERVICE_ACCOUNT / "token").exists():
        return None
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    cluster = Cluster(f"https://{address}", certificate_authority="ca.crt")
    return Credentials(cluster, User(token_file="token"), SERVICE_ACCOUNT)
