"""From OpenAI's messages and tools to those of a chat template."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from pydantic_core import from_json

from halfbyte._errors import ArgumentError
from halfbyte._serve.parameters import Function, Message, check_items
from halfbyte._text.messages import with_parts_joined

_TOOLS = """You can call these functions:
{functions}
To call one, write this, and wait for the result:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def template_tools(functions: Sequence[Function]) -> list[dict[str, Any]]:
    return [
        {"type": "function", "function": function.model_dump(exclude={"strict"})} for function in functions
    ]


def template_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    arguments = (call.function.arguments for message in messages for call in message.tool_calls)
    check_items("messages", "".join(arguments).encode())
    return [_message(f"messages[{index}]", message) for index, message in enumerate(messages)]


def with_tools_as_text(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that knows no tools: they, their calls and their results become plain messages."""
    plain: list[dict[str, Any]] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{_text(message)}\n</tool_response>" for message in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += map(_with_calls_as_text, run)
    if tools:
        before = f"{_text(plain.pop(0))}\n\n" if plain[0]["role"] == "system" else ""
        functions = "\n".join(_json(tool["function"]) for tool in tools)
        plain.insert(0, {"role": "system", "content": before + _TOOLS.format(functions=functions)})
    return plain


def _with_calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    if not (calls := message.get("tool_calls")):
        return message
    written = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in calls]
    return {"role": "assistant", "content": "\n".join([_text(message), *written]).lstrip()}


def _message(name: str, message: Message) -> dict[str, Any]:
    if message.content is None and message.role != "assistant":
        raise ArgumentError(f"{name}.content: expected a string or text parts, found none")
    if message.tool_calls and message.role != "assistant":
        raise ArgumentError(f"{name}.tool_calls: only the assistant calls tools")
    if message.role == "tool" and message.tool_call_id is None:
        raise ArgumentError(f"{name}.tool_call_id: a tool's message needs one")
    made = message.model_dump(include={"content", "name", "tool_call_id"}, exclude_none=True)
    made["role"] = "system" if message.role == "developer" else message.role
    made["content"] = made.get("content") or message.refusal or ""
    if reasoning := message.reasoning_content or message.reasoning:
        made["reasoning_content"] = reasoning
    for index, call in enumerate(message.tool_calls):
        try:
            arguments = from_json(call.function.arguments or "{}", cache_strings=False)
        except ValueError:
            arguments = None
        if not isinstance(arguments, dict):
            raise ArgumentError(f"{name}.tool_calls[{index}].function.arguments: expected a JSON object")
        function = {"name": call.function.name, "arguments": arguments}
        made.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return made


def _text(message: dict[str, Any]) -> str:
    return str(with_parts_joined(message)["content"])


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
