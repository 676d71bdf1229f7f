"""Unary gRPC calls over a Unix socket. The only module that knows grpclib."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from google.protobuf.message import DecodeError, Message
from grpclib.client import Channel, UnaryUnaryMethod
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
from h2.exceptions import H2Error

Reply = TypeVar("Reply", bound=Message)


class UnreachableError(Exception):
    """The server is absent, silent or broken."""


class RejectedError(UnreachableError):
    """The server answered this call with an error."""


class GrpcClient:
    """Looks for the socket and connects at the first call, and again after a failure."""

    def __init__(self, find_socket: Callable[[], Path], service: str) -> None:
        self._find_socket = find_socket
        self._service = service
        self._connected: tuple[Path, Channel] | None = None

    @property
    def socket(self) -> Path | None:
        """The one in use."""
        return self._connected[0] if self._connected else None

    async def call(self, method: str, request: Message, reply: type[Reply], timeout_s: float) -> Reply:
        if self._connected is None:
            socket = self._find_socket()
            self._connected = socket, Channel(path=str(socket))
        socket, channel = self._connected
        route = f"/{self._service}/{method}"
        try:
            async with asyncio.timeout(timeout_s):
                return await UnaryUnaryMethod(channel, route, type(request), reply)(request)
        except GRPCError as error:
            raise RejectedError(f"{socket}: {method}: {error.message or error.status.name}") from error
        except TimeoutError as error:
            raise UnreachableError(f"{socket}: no answer to {method}") from error
        except (OSError, StreamTerminatedError, ProtocolError, H2Error, DecodeError) as error:
            self.close()
            cause = error.strerror if isinstance(error, OSError) and error.strerror else error
            raise UnreachableError(f"{socket}: {cause}") from error

    def close(self) -> None:
        if self._connected:
            self._connected[1].close()
            self._connected = None
