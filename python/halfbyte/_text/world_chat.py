"""Conversations in the format that RWKV's World and G1 models were trained on."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from halfbyte._text.chat import check_messages
from halfbyte._text.streaming import ReplyStart
from halfbyte._text.tokenizer import Messages
from halfbyte._text.world import WorldTokenizer
from halfbyte.errors import ArgumentError

_ROLES = ("system", "user", "assistant")

# By `enable_thinking`: the end of the prompt, and what is added to and dropped from the start of the reply.
# The last ">" is left to the model, as it shares a token with what follows.
_THINKING = {None: ("", "", ""), True: (" <think", "<think", ""), False: (" <think></think", "", ">")}


class WorldText:
    """What `Tokenizer` is to a model with a `tokenizer.json`."""

    # A blank line alone would cut off a reply of several paragraphs.
    reply_stops = ("\n\nUser:", "\nUser:")

    def __init__(self, tokenizer: WorldTokenizer) -> None:
        self._tokenizer = tokenizer

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids)

    def encode_chat(self, messages: Messages, variables: Mapping[str, Any] | None) -> list[int]:
        check_messages(messages)
        turns = [_turn(index, message) for index, message in enumerate(messages)]
        return self.encode("\n\n".join([*turns, "Assistant:" + _thinking(variables)[0]]))

    def reply_start(self, variables: Mapping[str, Any] | None) -> ReplyStart | None:
        return ReplyStart(*_thinking(variables)[1:])


def _turn(index: int, message: Mapping[str, Any]) -> str:
    role, content = message["role"], message.get("content")
    if role not in _ROLES or not isinstance(content, str):
        raise ArgumentError(
            f"messages[{index}]: expected text from the system, user or assistant, found {message!r:.60}"
        )
    if role != "assistant":  # A blank line would begin a new turn.
        content = re.sub(r"(\r?\n)+", "\n", content)
    return f"{role.capitalize()}: {content.strip()}"


def _thinking(variables: Mapping[str, Any] | None) -> tuple[str, str, str]:
    for name in sorted((variables or {}).keys() - {"enable_thinking"}):
        raise ArgumentError(f"template_variables: RWKV's format has only enable_thinking, found {name!r}")
    wanted = (variables or {}).get("enable_thinking")
    return _THINKING[None if wanted is None else bool(wanted)]
