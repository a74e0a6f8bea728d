"""Who may use the server."""

import hmac
import ipaddress
import re
from collections.abc import Sequence

from starlette.datastructures import Headers

from halfbyte._errors import ArgumentError
from halfbyte._serve.errors import ApiError

_HOST = re.compile(r"\[(.*)\](?::\d+)?|([^:]*)(?::\d+)?")


class Guard:
    def __init__(self, api_key: str | None, origins: Sequence[str], loopback: bool) -> None:
        if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
            raise ArgumentError("api_key: expected visible ASCII characters without spaces, and at least one")
        for origin in origins:
            if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
                raise ArgumentError(f"origin: expected one such as http://localhost:3000, found {origin!r}")
        self.origins = list(origins)
        self._key = api_key and api_key.encode()
        self._checks_host = loopback and api_key is None

    def check(self, headers: Headers) -> None:
        # The server has no pages, so every page that a browser names is another site's.
        if "origin" in headers and headers["origin"] not in self.origins:
            raise ApiError(403, "web pages may not use this server, unless --allow-origin names their site")
        # A site can point its own name at this machine, and a browser then sends no origin with a GET.
        if self._checks_host and not _is_local(headers.get("host", "localhost")):
            raise ApiError(403, "without --api-key, this server answers only as localhost or by its address")
        if self._key:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode(), self._key):
                message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
                raise ApiError(401, message, "invalid_api_key", {"www-authenticate": "Bearer"})


def _is_local(host: str) -> bool:
    """Whether it is a name that no site can have, or an address."""
    parts = _HOST.fullmatch(host.lower())
    name = (parts[1] or parts[2] or "") if parts else ""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return True
