"""Failures as OpenAI's error bodies."""

import logging
import re
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from halfbyte._errors import (
    ArgumentError,
    CheckpointError,
    DeviceError,
    Error,
    OutOfMemoryError,
    UnsupportedError,
)
from halfbyte._text.pieces import PromptTooLongError

log = logging.getLogger("halfbyte.serve")

_PARAMETER = re.compile(r"([a-z_][\w.\[\]]*): ")


class ApiError(Error):
    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """A message about a parameter begins with its name and a colon."""
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = headers

    def body(self) -> dict[str, Any]:
        kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        named = _PARAMETER.match(str(self))
        return {
            "error": {
                "message": str(self),
                "type": "server_error" if self.status >= 500 else kind,
                "param": named[1] if named and self.status < 500 else None,
                "code": self.code,
            }
        }


def check_total(parameter: str, what: str, total: int, limit: int) -> None:
    """`total` may be a count that stopped at the limit."""
    if total > limit:
        message = f"{parameter}: a request may have {limit} {what} in all, and this has at least {total}"
        raise ApiError(400, message)


def api_error(error: Exception) -> ApiError:
    """Logs the failures that are the server's own."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, PromptTooLongError):
        return ApiError(400, str(error), "context_length_exceeded")
    if isinstance(error, ArgumentError | UnsupportedError):
        return ApiError(400, str(error))
    if isinstance(error, CheckpointError | DeviceError | OutOfMemoryError) or type(error) is Error:
        log.error("a request failed: %s", error)
        return ApiError(503 if isinstance(error, OutOfMemoryError) else 500, str(error))
    # Another library's message may quote a prompt.
    frames = traceback.extract_tb(error.__traceback__)
    places = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in reversed(frames))
    log.error("a request failed: %s at %s", type(error).__name__, places)
    return ApiError(500, f"the server failed with a {type(error).__name__}")
