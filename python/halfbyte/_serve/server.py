"""The socket, and the process around the application."""

import contextlib
import gc
import ipaddress
import resource
import signal
import socket
import threading
from collections.abc import Iterator, Sequence

import uvicorn
import uvloop  # noqa: F401  # uvicorn would import it only after the model has loaded.
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from halfbyte import _arguments
from halfbyte._errors import ArgumentError
from halfbyte._model import Model
from halfbyte._serve import limits
from halfbyte._serve.app import App
from halfbyte._serve.connections import Connection, drop_silent_peers
from halfbyte._serve.errors import log
from halfbyte._serve.exchange import Service
from halfbyte._serve.guard import Guard
from halfbyte._serve.served import ServedModel

_BACKLOG = 2048


def serve(
    model: Model, name: str, host: str, port: int, api_key: str | None = None, *, origins: Sequence[str] = ()
) -> None:
    """Serves `model` as `name` until SIGTERM or Ctrl-C, and then lets the requests in progress finish.

    Args:
        origins: The sites whose pages may use it.
    """
    server = Server(model, name, host, port, api_key, origins)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # A full queue has more sockets than the usual limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
    gc.collect()
    gc.freeze()  # A search for garbage among Transformers' modules would pause every stream.
    with _stopping_on_sigterm(server):
        server.run()


def check_settings(host: str, port: int, api_key: str | None, origins: Sequence[str]) -> None:
    """Raises what `serve` would, for a caller that has yet to load its model."""
    Guard(api_key, origins, loopback=True)
    _listen(host, port).close()


class Server:
    """It listens as soon as it is made."""

    def __init__(
        self, model: Model, name: str, host: str, port: int, api_key: str | None, origins: Sequence[str]
    ) -> None:
        self._service = Service(ServedModel(model, name))
        self._socket = _listen(host, port)
        drop_silent_peers(self._socket)
        address, port = self._socket.getsockname()[:2]
        self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        loopback = ipaddress.ip_address(address).is_loopback
        app: ASGIApp = App(self._service, Guard(api_key, origins, loopback))
        if origins:
            app = CORSMiddleware(app, origins, allow_methods=["GET", "POST"], allow_headers=["*"])
        if not loopback and api_key is None:
            log.warning("anyone who can reach %s may use the model; --api-key prevents that", self.url)
        config = uvicorn.Config(
            app,
            loop="uvloop",
            http=Connection,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=limits.IDLE_SECONDS,
            timeout_graceful_shutdown=limits.DRAIN_SECONDS,
        )
        self._server = uvicorn.Server(config)

    def run(self) -> None:
        log.info("Serving %s at %s/v1", self._service.served.name, self.url)
        try:
            self._server.run([self._socket])
        finally:
            self._socket.close()
            self._service.close()

    def stop(self) -> None:
        """What SIGTERM does, from any thread."""
        self._server.should_exit = True


def _listen(host: str, port: int) -> socket.socket:
    _arguments.whole_number("port", port, 0, 65535)
    if not host:
        raise ArgumentError("host: expected an address or a name, found an empty string")
    try:
        # Of the addresses of a name such as localhost, every client tries that of IPv4.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise ArgumentError(f"cannot listen on {host} port {port}: {cause}") from None


@contextlib.contextmanager
def _stopping_on_sigterm(server: Server) -> Iterator[None]:
    """Once it has drained, uvicorn raises the signal again, which by default would kill the process."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    usual = signal.signal(signal.SIGTERM, lambda *_: server.stop())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, usual)
