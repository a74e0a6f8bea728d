"""Takes a reply apart as it comes, into reasoning, content and tool calls."""

import json
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from halfbyte._text.library import response_parser

_REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_JSON = json.JSONDecoder(parse_constant=_refuse_constant)


class ReplyParser:
    """A call that cannot be read, or that names no tool of the request, is content."""

    def __init__(
        self,
        template: dict[str, Any],
        prefix: str,
        tools: Sequence[Any],
        only_calls: bool,
        only_content: bool,
    ) -> None:
        """
        Args:
            template: A response template of Transformers.
            prefix: The end of the prompt.
            tools: As the chat template gets them.
            only_calls: What follows the reasoning is calls in JSON, whatever text surrounds them.
            only_content: What follows the reasoning is content, which then bypasses the template.
        """
        self._parser = response_parser()(template, prefix=prefix, tools=list(tools))
        self._names = {tool["function"]["name"] for tool in tools}
        self._only_calls = only_calls
        self._only_content = only_content
        self._unshown = ""  # The model's own text since the last that was passed on.
        self._latest = ""  # The last piece. A region is known to have closed only once more text follows.
        self._held: list[str] = []

        # Their reader empties these.
        self.reasoning = ""
        self.content = ""
        self.calls: list[dict[str, Any]] = []

    def push(self, text: str, last: bool) -> None:
        self._unshown += text
        self._latest = text.lstrip()
        try:
            if self._parser and text:
                self._take(self._parser.feed(text))
            if self._parser and last:
                self._take(self._parser.finalize()[1])
                if self._only_calls and self._held:
                    self._unshown = "".join(self._held)
                    self._add_calls(self._unshown)
            if self._only_content and self.content and self._parser:
                self._parser, self._unshown = None, ""
        except (ValueError, RecursionError):
            self._parser = None
        if not self._parser:
            self.content += self._unshown
            self._unshown = ""

    def _take(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            kind, field = event["type"], event["field"]
            if kind == "region_close" and field == "tool_calls":
                self._add_calls(event["value"])
                self._unshown = self._latest
            elif kind == "region_close" and field in _REASONING_FIELDS:
                self._unshown = self._latest
            elif kind == "region_chunk" and field != "tool_calls":
                text = event["text"]
                self._unshown = self._unshown.partition(text)[2]
                if field in _REASONING_FIELDS:
                    self.reasoning += text
                elif self._only_calls:
                    self._held.append(text)
                elif field == "content":
                    self.content += text

    def _add_calls(self, found: object) -> None:
        items = list(_objects(found)) if isinstance(found, str) else found
        calls = [self._call(item) for item in (items if isinstance(items, list) else [items])]
        if not calls:
            raise ValueError("no call")
        self.calls += calls

    def _call(self, item: Any) -> dict[str, Any]:
        if isinstance(item, dict) and isinstance(item.get("function"), dict):
            item = item["function"]
        if not isinstance(item, dict) or not isinstance(name := item.get("name"), str):
            raise ValueError("no call")
        arguments = item.get("arguments", item.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = _JSON.decode(arguments)
        if name not in self._names or not isinstance(arguments, dict):
            raise ValueError("no call")
        return {
            "id": secrets.token_hex(5)[:9],  # Mistral's templates take no other length.
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
        }


def _objects(text: str) -> Iterator[Any]:
    """The outermost JSON objects in a text."""
    end = 0
    while (start := text.find("{", end)) >= 0:
        found, end = _JSON.raw_decode(text, start)
        yield found
