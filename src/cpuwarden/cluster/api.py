"""A small client for the API server: JSON in and out, one kind of error, and a deadline on every call."""

import asyncio
import os
import random
import socket
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Self

import aiohttp
import msgspec

from cpuwarden import __version__
from cpuwarden.cluster.credentials import Credentials

MERGE_PATCH = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"
_APPLY_PATCH = "application/apply-patch+yaml"

_TIMEOUT_S = 30.0
_CONNECT_TIMEOUT_S = 10.0
_WATCH_S = (240, 480)
_MOST_QUOTED = 120
# The kubelet replaces a projected token well before it expires, and client-go looks once a minute too.
_TOKEN_MAX_AGE_S = 60.0


class ApiError(Exception):
    """`status` is the HTTP status, or None where there was no answer and the outcome is unknown."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def final(self) -> bool:
        """The server turned the request down, so nothing was changed."""
        return self.status is not None and self.status < HTTPStatus.INTERNAL_SERVER_ERROR


class UnreachableError(ApiError):
    """There was no connection, so the request was never sent."""


class Status(msgspec.Struct):
    message: str = ""
    code: int | None = None


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Api:
    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._tls: ssl.SSLContext | None = None
        self._token: str | None = None
        self._token_expires_at = 0.0
        self._token_lock = asyncio.Lock()

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(socket_factory=_probing_socket),
            headers={"User-Agent": f"cpuwarden/{__version__}"},
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def get(self, path: str, params: Mapping[str, str] | None = None) -> bytearray:
        # A list of pods runs to megabytes. One growing buffer goes back to the system; many chunks do not.
        body = bytearray()
        async with self._open("GET", path, params) as response:
            async for chunk in response.content.iter_any():
                body += chunk
        return body

    async def send(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        content_type: str = "application/json",
        params: Mapping[str, str] | None = None,
    ) -> bytes:
        data = None if body is None else msgspec.json.encode(body)
        async with self._open(method, path, params, data, content_type) as response:
            return await response.read()

    async def apply(self, path: str, body: object, *, force: bool) -> None:
        """Create or update. Without `force`, fields that another writer owns give a conflict."""
        params = {"fieldManager": "cpuwarden", "force": str(force).lower()}
        await self.send("PATCH", path, body, content_type=_APPLY_PATCH, params=params)

    async def watch(self, path: str, params: Mapping[str, str]) -> AsyncGenerator[bytes, None]:
        """Yield each event's line. The server is told when to end, so a watch too can have a deadline."""
        seconds = random.randint(*_WATCH_S)
        query = {**params, "watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds)}
        async with self._open("GET", path, query, timeout_s=seconds + _TIMEOUT_S) as response:
            partial = b""
            async for chunk in response.content.iter_any():
                *lines, partial = (partial + chunk).split(b"\n")
                for line in lines:
                    yield line

    @asynccontextmanager
    async def _open(
        self,
        method: str,
        path: str,
        params: Mapping[str, str] | None,
        data: bytes | None = None,
        content_type: str = "application/json",
        timeout_s: float = _TIMEOUT_S,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        cluster = self._credentials.cluster
        tls, authorization = await self._identify()
        try:
            async with self._session.request(
                method,
                cluster.server.rstrip("/") + path,
                params=params,
                data=data,
                headers={"Content-Type": content_type, **authorization},
                ssl=tls,
                server_hostname=cluster.tls_server_name,
                proxy=cluster.proxy_url,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=timeout_s, sock_connect=_CONNECT_TIMEOUT_S),
            ) as response:
                if response.status == HTTPStatus.UNAUTHORIZED:
                    self._forget_credentials()
                    # A client certificate belongs to the connection, so the next call needs a new one.
                    response.close()
                    raise ApiError(f"{cluster.server} does not accept the credentials", response.status)
                if response.status >= HTTPStatus.MULTIPLE_CHOICES:
                    raise ApiError(_explain(await response.read(), response.status), response.status)
                yield response
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if isinstance(error, ssl.SSLError | aiohttp.ClientSSLError):
                self._forget_credentials()
            if isinstance(error, aiohttp.ClientConnectorError):
                problem = f"no connection to {cluster.server}: {_why_unreachable(error.os_error)}"
                raise UnreachableError(problem) from error
            raise ApiError(f"no answer from {cluster.server}: {str(error) or 'timed out'}") from error

    async def _identify(self) -> tuple[ssl.SSLContext, dict[str, str]]:
        async with self._token_lock:
            try:
                tls = self._tls = self._tls or self._credentials.tls_context()
                if time.monotonic() >= self._token_expires_at:
                    self._token = await self._credentials.fetch_token()
                    self._token_expires_at = time.monotonic() + _TOKEN_MAX_AGE_S
            except (OSError, ValueError) as error:
                problem = f"cannot load the certificates or the token: {str(error) or 'timed out'}"
                raise UnreachableError(problem) from error
        return tls, {"Authorization": f"Bearer {self._token}"} if self._token else {}

    def _forget_credentials(self) -> None:
        self._tls, self._token_expires_at = None, 0.0


def _probing_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A quiet watch and a server that has lost power look alike. Probes tell them apart in a minute."""
    family, kind, protocol, *_ = address
    connection = socket.socket(family, kind, protocol)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPIDLE, 30), (socket.TCP_KEEPINTVL, 10), (socket.TCP_KEEPCNT, 3)):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    return connection


def _why_unreachable(error: OSError) -> str:
    # asyncio words every failure to connect alike, and gives no words for one during the TLS handshake.
    if type(error) is OSError or isinstance(error, ConnectionError):
        return os.strerror(error.errno) if error.errno else str(error) or "closed during the TLS handshake"
    return str(error)


def _explain(body: bytes, status: int) -> str:
    try:
        return msgspec.json.decode(body, type=Status).message or f"HTTP status {status}"
    except (msgspec.DecodeError, UnicodeDecodeError):
        # Go's HTTP server and proxies answer in plain text.
        text = " ".join(body[:_MOST_QUOTED].decode(errors="replace").split())
        return f"HTTP status {status} ({text})" if text else f"HTTP status {status}"
