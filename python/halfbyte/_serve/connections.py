"""The limits of a connection, which uvicorn does not have."""

import asyncio
import socket

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from halfbyte._serve import limits


def drop_silent_peers(listener: socket.socket) -> None:
    """The kernel then ends each connection whose peer has stopped reading, or has gone without a word."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * limits.SEND_SECONDS))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, limits.IDLE_SECONDS)


class Connection(HttpToolsProtocol):
    """Closes once a request's headers are too long or too late."""

    _unfinished_bytes = 0
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unfinished_bytes += len(data)
        super().data_received(data)
        if self._unfinished_bytes > limits.HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"a request's headers may have {limits.HEADER_BYTES} bytes")
        elif self.cycle is None or self.cycle.response_complete:
            self._await_headers()

    def on_headers_complete(self) -> None:
        self._unfinished_bytes = 0
        self._stop_waiting()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unfinished_bytes = 0
        super().on_body(body)

    def _await_headers(self) -> None:
        self._deadline = self._deadline or self.loop.call_later(limits.IDLE_SECONDS, self.transport.close)

    def _stop_waiting(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = None
