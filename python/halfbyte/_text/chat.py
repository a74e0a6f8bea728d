"""Conversations as prompts. Transformers runs the template; the caller's strings stay text in it."""

import contextlib
import dataclasses
import inspect
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

from halfbyte._errors import ArgumentError, CheckpointError, Error
from halfbyte._text import channels
from halfbyte._text.messages import Messages, check_messages, has_parts, with_parts_joined
from halfbyte._text.pieces import encode_text

# The parameters of `apply_chat_template` that a template sees. The others would change how it is called.
_TEMPLATE_PARAMETERS = {"tools", "documents", "add_generation_prompt", "continue_final_message"}

# A template that prints a list of parts as it is spells the line end out.
_PROBE = "halfbyte\nprobe"


class ChatTemplate:
    """`apply_chat_template(sanitize_control_tokens=True)` would miss keys and tokens that span two parts, and
    hide the `</think>` of earlier replies from the template. So its two halves are called from here."""

    def __init__(self, tokenizer: Any, source: str, path: Path) -> None:
        self._tokenizer = tokenizer
        self._path = path
        self._has_channels = channels.has_channels(source)
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*parameters, "self", "messages", "conversations"} - _TEMPLATE_PARAMETERS

        turns = f"{tokenizer.bos_token} {tokenizer.eos_token}"
        for roles in (["user"], ["system", "user"]):
            with contextlib.suppress(Error):  # A template need not take a system message.
                turns += self._render([{"role": role, "content": "a"} for role in roles], {})
        source = turns + source
        controls = [
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.special
            or token.content in (tokenizer.chat_control_tokens or ())
            or (token.content.strip() and token.content in source)
        ]
        self._controls = _any_of(controls)
        self._turn_controls = _any_of(token for token in controls if token in turns)

    def encode(self, messages: Messages, variables: Mapping[str, Any], context: int | None) -> list[int]:
        check_messages(messages)
        for name in variables:
            if not isinstance(name, str) or name in self._reserved:
                raise ArgumentError(f"template_variables: {name!r:.60} is not a name that can be set")
        names = {
            "add_generation_prompt": not variables.get("continue_final_message"),
            **{name: _marked(value, self._controls) for name, value in variables.items()},
        }
        if self._has_channels:
            messages = [channels.for_template(message) for message in messages]
        if any(map(has_parts, messages)) and not self._takes_parts(messages, names):
            messages = [with_parts_joined(message) for message in messages]
        text = self._render([self._marked_message(message) for message in messages], names)
        if not text and all(message.get("content") for message in messages):
            raise CheckpointError(f"{self._path}: the chat template makes no text of the messages")
        return encode_text(self._encode_marked, text, context)

    def _encode_marked(self, text: str) -> list[int]:
        try:
            return list(encode_marked_chat(self._tokenizer, text))
        except ValueError as error:  # The vocabulary has no other way to spell the token.
            raise ArgumentError(f"messages: {error}") from None

    def _marked_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """An earlier reply keeps its markers for reasoning and tools, but cannot begin or end a turn."""
        own = self._turn_controls if message["role"] == "assistant" else self._controls
        marked = {
            key: _marked(value, self._controls if key == "tool_calls" else own)
            for key, value in message.items()
        }
        if has_parts(message):
            texts = [part["text"].strip() for part in message["content"]]
            if len(own.findall("".join(texts))) > sum(len(own.findall(text)) for text in texts):
                # An empty mark at the end of each part keeps it from forming a token with the next.
                marked["content"] = [
                    {**part, "text": mark_control_tokens(given["text"], re.compile(rf"{own.pattern}|\Z"))}
                    for part, given in zip(marked["content"], message["content"], strict=True)
                ]
        return marked

    def _takes_parts(self, messages: Messages, names: Mapping[str, Any]) -> bool:
        probes = [
            {**message, "content": [{"type": "text", "text": _PROBE}] * len(message["content"])}
            if has_parts(message)
            else message
            for message in messages
        ]
        parts = sum(len(message["content"]) for message in messages if has_parts(message))
        try:
            return self._render(probes, names).count(_PROBE) >= max(parts, 1)
        except Error:
            return False

    def _render(self, messages: Messages, names: Mapping[str, Any]) -> str:
        try:
            return str(self._tokenizer.apply_chat_template(list(messages), tokenize=False, **names))
        except Exception as error:  # A template's expressions can raise anything.
            cause = " ".join(str(error).split()) or type(error).__name__
            # These are what `raise_exception` gives, and Transformers' checks of the tools and documents.
            if type(error) in (TemplateError, ValueError):
                raise ArgumentError(f"messages: the model's chat template refuses them: {cause}") from None
            raise CheckpointError(f"{self._path}: the chat template failed: {cause}") from None


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _marked(value: Any, controls: re.Pattern[str]) -> Any:
    if callable(getattr(value, "model_dump", None)):  # Such as the tool calls of OpenAI's client.
        value = value.model_dump()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    if isinstance(value, Mapping):
        return {_marked(key, controls): _marked(item, controls) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_marked(item, controls) for item in value]
    return mark_control_tokens(value, controls)
