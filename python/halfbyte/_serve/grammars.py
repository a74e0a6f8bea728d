"""Grammars for JSON and for tool calls, in llguidance's dialect of Lark, and the masks that follow them."""

import json
import re
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from llguidance import LLMatcher, LLParserLimits
from numpy.typing import NDArray

from halfbyte._errors import ArgumentError
from halfbyte._generation.sampling import TokenMask
from halfbyte._serve import limits
from halfbyte._serve.errors import check_total
from halfbyte._serve.formats import JsonCalls
from halfbyte._serve.parameters import Function
from halfbyte._serve.vocabulary import Vocabulary

# A model that may write any amount of white space can go on doing so for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_TERMINALS = ["TEXT: /(?s:.*)/", r"GAP: /[ \n]{1,2}/", r"NO_OBJECT: /[^{\s](?s:.*)/"]

# For the threads that compile. llguidance recurses along a chain of `$ref`s, and an overflow would end the
# process. Nested `anyOf`s take the most, 370 bytes for each of theirs. Only the used part takes memory.
STACK_BYTES = 1024 * limits.SCHEMA_BYTES

Reasoning = Literal["never", "optional", "begun"]


class Grammar:
    """Each method but `masks` returns an expression, and adds the rules that it refers to."""

    def __init__(self, vocabulary: Vocabulary, parameter: str) -> None:
        """Errors name `parameter`."""
        self._tokenizer = vocabulary.guidance(parameter)
        self._markers = vocabulary.markers
        self._parameter = parameter
        self._rules: list[str] = []
        self._schema_bytes = 0

    def literal(self, text: str) -> str:
        found = sorted((marker for marker in self._markers if marker in text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, found))})", text) if found else [text]
        return " ".join(
            f"<[{self._markers[part]}]>" if part in self._markers else json.dumps(part)
            for part in parts
            if part
        )

    def json(self, schema: dict[str, Any]) -> str:
        text = json.dumps({**schema, "x-guidance": _JSON_STYLE}, separators=(",", ":"))
        self._schema_bytes += len(text)
        check_total(self._parameter, "bytes of schemas", self._schema_bytes, limits.SCHEMA_BYTES)
        return self._rule(f"%json {text}")

    def calls(self, style: JsonCalls, functions: Sequence[Function], several: bool, text: bool) -> str:
        """With `text`, plain text may precede the calls or take their place."""
        call = self._rule(" | ".join(self._call(style, function) for function in functions))
        more = f"({self.literal(style.between)} {call})*" if several and style.between else ""
        calls = f"{self.literal(style.before)} {call} {more} {self.literal(style.after)}"
        if not text:
            return f"{self.literal(style.marker)} {calls}"
        return f"TEXT | {self._through(style.marker)} {calls}" if style.marker else f"NO_OBJECT | {calls}"

    def reply(
        self, answer: str, thinking: tuple[str, str], headers: tuple[str, str], reasoning: Reasoning
    ) -> str:
        """`thinking` and `headers` are those of a `ReplyFormat`."""
        answer = f"{self.literal(headers[1])} GAP? ({answer})"
        if reasoning == "never":
            return answer
        thought = f"{self._through(thinking[1])} {self.literal(headers[0])}"
        if reasoning == "optional":
            thought = f"({self.literal(thinking[0])} {thought})?"
        return f"{thought} {answer}"

    def masks(self, start: str, count: int, vocabulary_size: int) -> list[TokenMask]:
        """For `count` continuations that each follow the expression `start`."""
        source = "\n".join([f"start: {start}", *self._rules, *_TERMINALS])
        matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        _check(matcher, self._parameter)
        return [_Mask(matcher.deep_copy(), self._parameter, vocabulary_size) for _ in range(count)]

    def _call(self, style: JsonCalls, function: Function) -> str:
        head = f'{{"name": "{function.name}", "{style.arguments_key}": '
        return f'{json.dumps(head)} {self.json({"type": "object", **function.parameters})} "}}"'

    def _through(self, marker: str) -> str:
        """Any text up to the first `marker`, and that."""
        if marker in self._markers:
            return f"TEXT {self.literal(marker)}"
        return self._rule(f"TEXT {json.dumps(marker)}", "[lazy]")

    def _rule(self, body: str, attributes: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name


class _Mask:
    def __init__(self, matcher: LLMatcher, parameter: str, vocabulary_size: int) -> None:
        self._matcher = matcher
        self._parameter = parameter
        self._words = (vocabulary_size + 31) // 32

    def __call__(self, tokens: list[int]) -> NDArray[np.int32]:
        if tokens:
            self._matcher.consume_token(tokens[-1])
        mask = self._matcher.compute_bitmask()
        _check(self._matcher, self._parameter)
        return np.frombuffer(mask, np.int32, self._words)


def _check(matcher: LLMatcher, parameter: str) -> None:
    if matcher.is_error():
        first, *rest = matcher.get_error().splitlines()  # Most of the rest quotes the grammar.
        cause = " ".join([first, *(line for line in rest if line.startswith("error:"))])
        # Neither its place in our grammar nor an option of llguidance is of use to a client.
        cause = re.sub(r"^at \d+\(\d+\): |\. Enable 'coerce_one_of'.*", "", cause)
        raise ArgumentError(f"{parameter}: the schema cannot be followed: {cause}")
