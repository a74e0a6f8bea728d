"""What a conversation may hold."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from halfbyte._errors import ArgumentError, UnsupportedError

Messages = Sequence[Mapping[str, Any]]

# Some templates build a control token from the role.
_ROLE = re.compile(r"[\w .-]+")


def check_messages(messages: object) -> None:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise ArgumentError(f"messages: expected a list of at least one message, found {messages!r:.60}")
    for index, message in enumerate(messages):
        name = f"messages[{index}]"
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise ArgumentError(f"{name}: expected a role and content, found {message!r:.60}")
        if not _ROLE.fullmatch(message["role"]):
            raise ArgumentError(f"{name}: expected a plain name as the role, found {message['role']!r:.60}")
        if has_parts(message):
            for part in message["content"]:
                _check_part(name, part)
        elif not isinstance(content := message.get("content"), str) and (
            content is not None or "tool_calls" not in message
        ):
            raise ArgumentError(f"{name}: expected a string or text parts as content, found {content!r:.60}")


def has_parts(message: Mapping[str, Any]) -> bool:
    return isinstance(message.get("content"), list | tuple)


def with_parts_joined(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if not has_parts(message):
        return message
    return {**message, "content": "\n".join(part["text"] for part in message["content"])}


def _check_part(name: str, part: object) -> None:
    if isinstance(part, Mapping) and part.get("type") not in (None, "text"):
        raise UnsupportedError(f"{name}: a part of type {part['type']!r:.60} is not supported, only text")
    if not (isinstance(part, Mapping) and part.get("type") and isinstance(part.get("text"), str)):
        raise ArgumentError(f"{name}: expected parts with a type and a text, found {part!r:.60}")
