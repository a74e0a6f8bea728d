"""gpt-oss's replies, which are a series of messages on named channels."""

import re
from collections.abc import Mapping, Sized
from typing import Any

from halfbyte._errors import UnsupportedError
from halfbyte._text.messages import with_parts_joined

ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = "<|channel|>final<|message|>"
END = "<|end|>"
NEXT = "<|start|>assistant"
CALL = "<|call|>"


def has_channels(template: str) -> bool:
    return FINAL in template


def for_template(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """The template takes an earlier reply's reasoning as `thinking`, and no channels in its `content`."""
    if message["role"] != "assistant":
        return message
    content = with_parts_joined(message).get("content") or ""
    thinking = message.get("thinking") or message.get("reasoning_content") or ""
    if content.startswith((ANALYSIS, FINAL)):
        before, _, content = content.partition(FINAL)
        thinking = thinking or "\n".join(re.findall(r"(?s)<\|message\|>(.*?)(?:<\|end\|>|\Z)", before))
    if calls := message.get("tool_calls"):
        if isinstance(calls, Sized) and len(calls) > 1:  # The template would drop the others.
            raise UnsupportedError("messages: this model takes one tool call in a message, then its result")
        # Beside a call it takes only one of the two.
        thinking, content = "\n".join(filter(None, (thinking, content))), ""
    return {**message, "content": content, **({"thinking": thinking} if thinking else {})}
