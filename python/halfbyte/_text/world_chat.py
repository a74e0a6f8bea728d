"""Conversations in the format that RWKV's World and G1 models were trained on."""

import codecs
import re
from collections.abc import Mapping, Sequence
from typing import Any

from halfbyte._errors import ArgumentError
from halfbyte._text.messages import Messages, check_messages, with_parts_joined
from halfbyte._text.pieces import encode_text
from halfbyte._text.streaming import Decoder, ReplyStart
from halfbyte._text.world import WorldTokenizer

_ROLES = ("system", "user", "assistant")

# By `enable_thinking`: the end of the prompt, and what is added to and dropped from the start of the reply.
# The last ">" is left to the model, as it shares a token with what follows.
_THINKING = {None: ("", "", ""), True: (" <think", "<think", ""), False: (" <think></think", "", ">")}


class WorldText:
    """What `Tokenizer` is to a model with a `tokenizer.json`."""

    # A blank line alone would cut off a reply of several paragraphs.
    reply_stops = ("\n\nUser:", "\nUser:")
    has_chat_template = True

    def __init__(self, tokenizer: WorldTokenizer) -> None:
        self._tokenizer = tokenizer

    @property
    def backend(self) -> WorldTokenizer:
        return self._tokenizer

    def encode(self, text: str, context: int | None = None) -> list[int]:
        return encode_text(self._tokenizer.encode, text, context)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids)

    def decoder(self, prompt: Sequence[int] | None, stops: Sequence[str]) -> Decoder:
        """A token's bytes do not depend on what precedes it, and no token is special."""
        return _Characters(self._tokenizer)

    def encode_chat(
        self, messages: Messages, variables: Mapping[str, Any] | None, context: int | None = None
    ) -> list[int]:
        check_messages(messages)
        turns = [_turn(index, with_parts_joined(message)) for index, message in enumerate(messages)]
        return self.encode("\n\n".join([*turns, "Assistant:" + _thinking(variables)[0]]), context)

    def reply_start(self, variables: Mapping[str, Any] | None) -> ReplyStart | None:
        return ReplyStart(*_thinking(variables)[1:])


class _Characters:
    def __init__(self, tokenizer: WorldTokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        return self._decoder.decode(self._tokenizer.decode_bytes([token]))

    def flush(self) -> str:
        return ""


def _turn(index: int, message: Mapping[str, Any]) -> str:
    role, content = message["role"], message.get("content")
    if role not in _ROLES or not isinstance(content, str):
        raise ArgumentError(
            f"messages[{index}]: expected text from the system, user or assistant, found {message!r:.60}"
        )
    # A blank line would begin a new turn. A reply keeps those that no role follows.
    content = re.sub(
        r"(?:\r?\n)+(System:|User:|Assistant:)?",
        lambda ends: ends[0] if role == "assistant" and not ends[1] else f"\n{ends[1] or ''}",
        content,
    )
    return f"{role.capitalize()}: {content.strip()}"


def _thinking(variables: Mapping[str, Any] | None) -> tuple[str, str, str]:
    for name in sorted((variables or {}).keys() - {"enable_thinking"}):
        raise ArgumentError(f"template_variables: RWKV's format has only enable_thinking, found {name!r}")
    wanted = (variables or {}).get("enable_thinking")
    return _THINKING[None if wanted is None else bool(wanted)]
