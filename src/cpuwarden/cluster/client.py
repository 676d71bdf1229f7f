"""Calls to the API server, with one kind of error and a deadline on each.

Bodies stay bytes, so that each reader decodes only the fields that it needs.
"""

import asyncio
import os
import random
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Self, TypeVar

import httpx2 as httpx
import msgspec
from lightkube import ConfigError
from lightkube.types import PatchType

from cpuwarden import __version__
from cpuwarden.cluster.credentials import Credentials
from cpuwarden.cluster.objects import Page, Status

FIELD_MANAGER = "cpuwarden"

_TIMEOUT_S = 30.0
_CONNECT_TIMEOUT_S = 10.0
_WATCH_S = (240, 480)
_LONGEST_RETRY_AFTER_S = 120
_MOST_QUOTED = 120
PAGE_SIZE = 500
# A quiet watch and a server that has lost power look alike. Probes tell them apart in a minute.
_PROBES = (
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3),
)

Remedies = Mapping[int | None, str]
"""What to tell the user, by HTTP status."""

_Answer = TypeVar("_Answer")


class ApiError(Exception):
    """`status` is the HTTP status, or None where there was no answer and the outcome is unknown."""

    def __init__(self, message: str, status: int | None = None, retry_after_s: float = 0) -> None:
        super().__init__(message)
        self.status, self.retry_after_s = status, retry_after_s

    @property
    def refused(self) -> bool:
        """The server turned the request down, so nothing was changed."""
        return self.status is not None and self.status < HTTPStatus.INTERNAL_SERVER_ERROR

    @property
    def lasting(self) -> bool:
        """The same request would be turned down again."""
        return self.refused and self.status not in (HTTPStatus.UNAUTHORIZED, HTTPStatus.TOO_MANY_REQUESTS)


class UnreachableError(ApiError):
    """There was no connection, so the request was never sent."""


def rule_to_add(verb: str, resource: str, group: str = "") -> str:
    rule = f'{{apiGroups: ["{group}"], resources: [{resource}], verbs: [{verb}]}}'
    return f"add this rule to a ClusterRole that is bound to that user: {rule}"


def decode(body: bytes | bytearray | msgspec.Raw, kind: type[_Answer]) -> _Answer:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(f"the answer is not what an API server sends: {error}") from error


async def if_found(call: Awaitable[_Answer]) -> _Answer | None:
    """None if the object, or its whole kind, does not exist."""
    try:
        return await call
    except ApiError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return None
        raise


class Api:
    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._auth = credentials.auth()
        self._http: httpx.AsyncClient | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """The next call connects again."""
        http, self._http = self._http, None
        if http:
            await http.aclose()

    async def get(self, path: str, params: Mapping[str, str] | None = None, accept: str = "*/*") -> bytearray:
        return await self.send("GET", path, params=params, accept=accept)

    async def send(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        patch: PatchType | None = None,
        params: Mapping[str, str] | None = None,
        accept: str = "*/*",
    ) -> bytearray:
        # A list of pods runs to megabytes. One growing buffer goes back to the system; many chunks do not.
        answer = bytearray()
        async with self._open(method, path, params, _TIMEOUT_S, body, patch, accept) as response:
            async for chunk in response.aiter_bytes():
                answer += chunk
        return answer

    async def apply(self, path: str, body: object, *, force: bool) -> None:
        """Create or update. Without `force`, fields that another writer owns give a conflict."""
        params = {"fieldManager": FIELD_MANAGER, "force": str(force).lower()}
        await self.send("PATCH", path, body, patch=PatchType.APPLY, params=params)

    async def pages(self, path: str, params: Mapping[str, str]) -> AsyncIterator[Page]:
        # With a version, a limit would mean exactly that version, and would bypass the server's cache.
        query = dict(params) if "resourceVersion" in params else {**params, "limit": str(PAGE_SIZE)}
        while True:
            yield (page := decode(await self.get(path, query), Page))
            if not page.metadata.next_page:
                return
            query["continue"] = page.metadata.next_page

    @asynccontextmanager
    async def watch(self, path: str, params: Mapping[str, str]) -> AsyncIterator[AsyncIterator[bytes]]:
        """The stream of events, in chunks. The server is told when to end, so it too can have a deadline."""
        seconds = random.randint(*_WATCH_S)
        query = {**params, "watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds)}
        async with self._open("GET", path, query, seconds + _TIMEOUT_S) as response:
            yield response.aiter_bytes()

    @asynccontextmanager
    async def _open(
        self,
        method: str,
        path: str,
        params: Mapping[str, str] | None,
        timeout_s: float,
        body: object = None,
        patch: PatchType | None = None,
        accept: str = "*/*",
    ) -> AsyncIterator[httpx.Response]:
        cluster = self._credentials.cluster
        try:
            request = self._connect().stream(
                method,
                path,
                params=params,
                content=None if body is None else msgspec.json.encode(body),
                headers={"Content-Type": patch.value if patch else "application/json", "Accept": accept},
                # The kubelet replaces a projected token long before the server would refuse the old one.
                auth=self._credentials.auth() if self._credentials.user.token_file else self._auth,
                extensions={"sni_hostname": cluster.tls_server_name},
            )
            async with asyncio.timeout(timeout_s), request as response:
                if response.is_success:
                    yield response
                    return
                await response.aread()
        except (httpx.HTTPError, ConfigError, OSError, UnicodeError) as error:
            cause = _root_cause(error)
            if isinstance(cause, ssl.SSLError):
                await self.close()
            raise _failure(cluster.server, error, cause) from error
        if response.status_code == HTTPStatus.UNAUTHORIZED:
            # A client certificate belongs to the connection, so a renewed one needs a new connection.
            await self.close()
            raise ApiError(f"{cluster.server} does not accept the credentials", response.status_code)
        raise _refusal(response)

    def _connect(self) -> httpx.AsyncClient:
        if self._http is None:
            cluster = self._credentials.cluster
            try:
                tls = self._credentials.tls_context()
            except OSError as error:
                raise UnreachableError(f"cannot load the certificates: {error}") from error
            self._http = httpx.AsyncClient(
                base_url=cluster.server,
                headers={"User-Agent": f"cpuwarden/{__version__}"},
                timeout=httpx.Timeout(None, connect=_CONNECT_TIMEOUT_S, pool=_CONNECT_TIMEOUT_S),
                trust_env=False,
                transport=httpx.AsyncHTTPTransport(
                    tls, proxy=cluster.proxy_url or None, socket_options=_PROBES
                ),
            )
        return self._http


def _root_cause(error: BaseException) -> BaseException:
    """Each layer of the HTTP client wraps the error of the one below, mostly with fewer words."""
    while not isinstance(error, ssl.SSLError) and (cause := error.__cause__ or error.__context__):
        error = cause.exceptions[0] if isinstance(cause, BaseExceptionGroup) else cause
    return error


def _failure(server: str, error: Exception, cause: BaseException) -> ApiError:
    if isinstance(error, httpx.LocalProtocolError | UnicodeError):
        # The library's words would quote the token.
        return UnreachableError("the token is empty, or is not one line of ASCII text")
    if isinstance(error, ConfigError) or (isinstance(error, OSError) and error.filename):
        return UnreachableError(f"cannot get a token: {error}")
    if isinstance(error, TimeoutError | httpx.TimeoutException):
        why = "timed out"
    elif (type(cause) is OSError or isinstance(cause, ConnectionError)) and cause.errno:
        why = os.strerror(cause.errno)
    else:
        why = str(cause) or "the connection was closed"
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.PoolTimeout | httpx.ProxyError):
        return UnreachableError(f"no connection to {server}: {why}")
    return ApiError(f"no answer from {server}: {why}")


def _refusal(response: httpx.Response) -> ApiError:
    message = f"HTTP status {response.status_code}"
    try:
        message = decode(response.content, Status).message or message
    except ApiError:
        # Go's HTTP server and proxies answer in plain text.
        if text := " ".join(response.text[:_MOST_QUOTED].split()):
            message += f" ({text})"
    wait = response.headers.get("Retry-After", "")
    wait_s = min(float(wait), _LONGEST_RETRY_AFTER_S) if wait.isdecimal() else 0
    return ApiError(message, response.status_code, wait_s)
