"""A CRI runtime that is ready and empty, and starts nothing. Admission comes before any pod's start."""

from typing import Any

from grpclib.const import Cardinality, Handler
from grpclib.encoding.base import CodecBase
from grpclib.server import Server, Stream

_SECOND_FIELD_TRUE = b"\x10\x01"
_FIRST_FIELD_ONE = b"\x08\x01"
_CGROUPFS_DRIVER = _ONE_BYTE_USED = _FIRST_FIELD_ONE


def _field(number: int, *parts: bytes) -> bytes:
    """A protobuf string or message of under 128 bytes. The product's schema has no need of these messages."""
    content = b"".join(parts)
    return bytes([number << 3 | 2, len(content)]) + content


def _true_condition(name: bytes) -> bytes:
    return _field(1, _field(1, name), _SECOND_FIELD_TRUE)


_FILE_SYSTEM = _field(2, _field(1, b"/var/lib")) + _field(3, _ONE_BYTE_USED)
_REPLIES = {
    "RuntimeService/Version": _field(1, b"0.1.0")
    + _field(2, b"idle")
    + _field(3, b"1.0.0")
    + _field(4, b"v1"),
    "RuntimeService/Status": _field(1, _true_condition(b"RuntimeReady"), _true_condition(b"NetworkReady")),
    "RuntimeService/RuntimeConfig": _field(1, _CGROUPFS_DRIVER),
    "RuntimeService/ListPodSandbox": b"",
    "RuntimeService/ListContainers": b"",
    "ImageService/ListImages": b"",
    "ImageService/ImageFsInfo": _field(1, _FILE_SYSTEM) + _field(2, _FILE_SYSTEM),
}


class _Verbatim(CodecBase):
    __content_subtype__ = "proto"

    def encode(self, message: bytes, message_type: Any) -> bytes:
        return message

    def decode(self, data: bytes, message_type: Any) -> bytes:
        return data


class _Service:
    def __mapping__(self) -> dict[str, Handler]:
        return {f"/runtime.v1.{method}": _always(reply) for method, reply in _REPLIES.items()}


def _always(reply: bytes) -> Handler:
    async def answer(stream: Stream[bytes, bytes]) -> None:
        await stream.recv_message()
        await stream.send_message(reply)

    return Handler(answer, Cardinality.UNARY_UNARY, bytes, bytes)


async def serve_idle_runtime(socket_path: str) -> Server:
    server = Server([_Service()], codec=_Verbatim())
    await server.start(path=socket_path)
    return server
