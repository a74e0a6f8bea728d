"""OpenAI's HTTP API in front of a model. It needs the extra `serve`."""

from halfbyte._serve.errors import log
from halfbyte._serve.server import check_settings, serve

__all__ = ["check_settings", "log", "serve"]
