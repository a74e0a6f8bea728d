"""How models write their reasoning and their tool calls. The chat template's text tells which way it is."""

from dataclasses import dataclass
from typing import Any

import regex

from halfbyte._text import channels
from halfbyte._text.tokenizer import Tokenizer
from halfbyte._text.world_chat import WorldText


@dataclass(frozen=True)
class JsonCalls:
    """Calls as objects such as `{"name": "f", "arguments": {}}`, with the text around them."""

    marker: str  # Begins the calls, and no plain text has it. Without one, they begin the reply.
    before: str
    between: str | None  # None if a reply has one call at most.
    after: str
    arguments_key: str = "arguments"


@dataclass(frozen=True)
class CallFormat:
    field: dict[str, Any]  # Of a response template, as Transformers defines them.
    json: JsonCalls | None = None  # A grammar can be written only for these.


def _named(arguments: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": "{name}", "arguments": arguments}}


def _listed(marker: str) -> CallFormat:
    return CallFormat({"open_pattern": rf"\s*{regex.escape(marker)}"}, JsonCalls(marker, "[", ", ", "]"))


TAGGED = CallFormat(
    {"open_pattern": r"\s*<tool_call>", "close_pattern": r"(?<=\}\s*)</tool_call>\s*"},
    JsonCalls("<tool_call>", "\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"),
)

# For a model that must call a tool, but whose own format is not JSON.
BARE_CALLS = JsonCalls("", "[", ", ", "]")

_NEXT_MESSAGE = f"(?:{regex.escape(channels.NEXT)})?"

# Whatever is neither reasoning nor a call is content, less the markers around it.
_CHANNELS: dict[str, Any] = {
    "start_anchor_pattern": r"\A",
    "fields": {
        "reasoning": {"open_pattern": _NEXT_MESSAGE + regex.escape(channels.ANALYSIS), "close": channels.END},
        "content": {
            "close_pattern": rf"<\|end\|>|{_NEXT_MESSAGE}<\|channel\|>(?:final|commentary)"
            r"(?: ?<\|constrain\|>\w+)?<\|message\|>"
        },
    },
}

# The markers around the reasoning: the first whose key is in the template, or else <think>.
_THINKING = {
    channels.FINAL: (channels.ANALYSIS, channels.END),  # gpt-oss
    "<channel|>": ("<|channel>thought", "<channel|>"),  # Gemma 4
    "[THINK]": ("[THINK]", "[/THINK]"),  # Mistral
}

# The first whose key is in the template.
_CALL_FORMATS = {
    channels.FINAL: CallFormat(  # gpt-oss, which names the function before or after the channel
        {
            "open_pattern": rf"{_NEXT_MESSAGE}(?:<\|channel\|>\w+)? to=functions\.(?P<name>[\w.-]+)"
            r"(?:<\|channel\|>\w+)? ?(?:<\|constrain\|> ?)?\w*<\|message\|>",
            "close": [channels.CALL, channels.END],
            "content": "json",
            "transform": _named("{content}"),
        }
    ),
    "<|tool_call>": CallFormat(  # Gemma 4
        {
            "open_pattern": r"\s*<\|tool_call>call:(?P<name>[\w.-]+)",
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            "transform": _named("{content}"),
        }
    ),
    "<parameter=": CallFormat(  # Qwen3-Coder
        {
            "open_pattern": r"\s*<tool_call>\s*<function=(?P<name>[\w.-]+)>",
            "close_pattern": r"</function>\s*</tool_call>\s*",
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"},
            "transform": _named("{content}"),
        }
    ),
    "<tool_call>": TAGGED,  # Qwen, Hermes
    "[ARGS]": CallFormat(  # Mistral, from version 11 of its tokenizer
        {
            "open_pattern": r"\s*\[TOOL_CALLS\](?P<name>[\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            "content": "json",
            "transform": _named("{content}"),
        }
    ),
    "[TOOL_CALLS]": _listed("[TOOL_CALLS]"),  # Mistral
    "<|tool_call|>": _listed("<|tool_call|>"),  # Granite 3
    "<|python_tag|>": CallFormat(  # Llama 3.1
        {"open_pattern": r"\A\s*(?:<\|python_tag\|>|(?=\{))"}, JsonCalls("", "", None, "", "parameters")
    ),
}
_CALL_FORMATS['"parameters": dictionary'] = _CALL_FORMATS["<|python_tag|>"]  # Llama 3.2


class ReplyFormat:
    def __init__(self, tokenizer: Tokenizer | WorldText) -> None:
        self.source = source = tokenizer.template_source if isinstance(tokenizer, Tokenizer) else ""
        self.own_template = tokenizer.response_template if isinstance(tokenizer, Tokenizer) else None
        self.thinking = next(
            (pair for key, pair in _THINKING.items() if key in source), ("<think>", "</think>")
        )
        self.has_channels = channels.has_channels(source)
        # What a model writes after its reasoning, and what before any answer.
        self.headers = (channels.NEXT, channels.FINAL) if self.has_channels else ("", "")
        self.reasons = self.has_channels or any(marker in source for marker in self.thinking)
        self.switches_thinking = isinstance(tokenizer, WorldText) or "enable_thinking" in source

        known = next((calls for key, calls in _CALL_FORMATS.items() if key in source), None)
        if known is None and (own := (self.own_template or {}).get("fields", {}).get("tool_calls")):
            known = CallFormat(own)
        # Where the template has no tools, or calls that nothing here can read, the server describes them.
        self.template_has_tools = known is not None and "tools" in source
        self.calls = known if known and self.template_has_tools else TAGGED

    def response_template(self, calls: bool, guided: bool) -> dict[str, Any]:
        """For Transformers' `ResponseParser`. A `guided` reply follows a grammar of ours."""
        template = self.own_template
        if self.has_channels and (template is None or guided):
            template = _CHANNELS
        elif template is None or guided:
            opening, closing = map(regex.escape, self.thinking)
            reasoning = {"open_pattern": rf"\A\s*{opening}\s*", "close_pattern": rf"\s*{closing}\s*"}
            template = {"start_anchor_pattern": r"\A", "fields": {"reasoning": reasoning, "content": {}}}
        fields = {name: field for name, field in template["fields"].items() if name != "tool_calls"}
        if calls:
            own = template["fields"].get("tool_calls") if self.template_has_tools else None
            fields["tool_calls"] = own or self.calls.field
        return {**template, "fields": {name: {**field, "optional": True} for name, field in fields.items()}}
