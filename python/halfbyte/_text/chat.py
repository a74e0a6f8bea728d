"""Chat templates. They are code from a checkpoint, so they run in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from halfbyte.errors import ArgumentError, CheckpointError


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012, as the base class fixes its type

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    """Offers a template the names and filters that Transformers does."""

    def __init__(self, source: str, path: Path) -> None:
        self._path = path
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=_now)
        try:
            self._template = environment.from_string(source)
        except Exception as error:
            raise self._failure(error) from None

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        check_messages(messages)
        names = {"add_generation_prompt": True, "tools": None, "documents": None, **variables}
        try:
            text = self._template.render({**names, "messages": messages})
        except ArgumentError:
            raise
        except Exception as error:  # A template's expressions can raise anything.
            raise self._failure(error) from None
        if not text and all(message.get("content") for message in messages):
            raise CheckpointError(f"{self._path}: the chat template makes no text of the messages")
        return text

    def _failure(self, error: Exception) -> CheckpointError:
        return CheckpointError(f"{self._path}: the chat template failed: {_one_line(error)}")


def check_messages(messages: object) -> None:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise ArgumentError(f"messages: expected a list of at least one message, found {messages!r:.60}")
    for index, message in enumerate(messages):
        if not (
            isinstance(message, Mapping)
            and isinstance(message.get("role"), str)
            and (isinstance(message.get("content"), str) or "tool_calls" in message)
        ):
            raise ArgumentError(
                f"messages[{index}]: expected a role and a content string, found {message!r:.60}"
            )


def _one_line(text: object) -> str:
    return " ".join(str(text).split())


def _refuse(message: object) -> NoReturn:
    raise ArgumentError(f"messages: the model's chat template refuses them: {_one_line(message)}")


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, it does not escape HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
