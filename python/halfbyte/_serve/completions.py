"""/v1/completions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from halfbyte import _arguments, _core
from halfbyte._errors import ArgumentError, UnsupportedError
from halfbyte._generation.continuations import TokenLogprobs
from halfbyte._generation.reader import Reader
from halfbyte._serve import limits
from halfbyte._serve.answers import LOWEST_LOGPROB, Answer, Choice
from halfbyte._serve.errors import check_total
from halfbyte._serve.grammars import Grammar
from halfbyte._serve.parameters import CompletionParameters, parse
from halfbyte._serve.served import ServedModel
from halfbyte._text.streaming import Decoder

_DEFAULT_MAX_TOKENS = 16


class _Prompt(NamedTuple):
    ids: list[int]
    text: str  # Of token ids, only where the answer needs it.


def start(served: ServedModel, body: bytes, reserve: Callable[[int], None]) -> Answer:
    """`reserve` is told the number of choices before any costly work, and may refuse them."""
    parameters = parse(CompletionParameters, body)
    served.check_name(parameters.model)
    if parameters.best_of not in (None, parameters.n):
        raise UnsupportedError("best_of: is not supported, unless it equals n")
    if parameters.stop:
        served.tokenizer("stop")
    given = _listed(parameters.prompt)
    check_total("prompt", "choices", len(given) * parameters.n, limits.CHOICES)
    reserve(len(given) * parameters.n)

    max_tokens = _DEFAULT_MAX_TOKENS if parameters.max_tokens is None else parameters.max_tokens
    scored = parameters.logprobs if parameters.echo else None
    prompts, total = [], 0
    for each in given:
        prompts.append(_prompt(served, parameters, each, max_tokens))
        total += parameters.n * len(prompts[-1].ids)
        check_total("prompt", "prompt tokens", total, limits.PROMPT_TOKENS)
        if scored is not None:
            check_total("echo", "log-probabilities of prompts", total * (scored + 1), limits.PROMPT_LOGPROBS)

    choices = [_Completion(served, parameters, prompt) for prompt in prompts for _ in range(parameters.n)]
    masks = None
    if (schema := parameters.json_schema()) is not None:
        grammar = Grammar(served.vocabulary, "response_format")
        masks = grammar.masks(f"GAP? {grammar.json(schema)}", len(choices), served.model.vocabulary_size)
    options = {"max_tokens": max_tokens, "logprobs": parameters.logprobs, "prompt_logprobs": scored}
    reader = served.start(choices, parameters, {}, masks, **options)
    laborious = masks is not None or parameters.logprobs is not None
    return Answer("text_completion", served.name, parameters, choices, reader, laborious)


def _listed(prompt: object) -> list[Any]:
    if isinstance(prompt, str):
        return [prompt]
    if not isinstance(prompt, list) or not prompt:
        raise ArgumentError("prompt: expected a string, token ids or a list of those")
    return prompt if isinstance(prompt[0], str | list) else [prompt]


def _prompt(served: ServedModel, parameters: CompletionParameters, given: object, max_tokens: int) -> _Prompt:
    if isinstance(given, str):
        # Without any text, the model starts a new document.
        ids = served.tokenizer("prompt").encode(given, served.longest_prompt) or served.parts.end_tokens[:1]
        served.check_length("prompt", ids, max_tokens)
        return _Prompt(ids, given)
    if isinstance(given, list):
        served.check_length("prompt", given, max_tokens)
    ids = _arguments.token_ids("prompt", given, served.model.vocabulary_size)
    if served.parts.tokenizer and (parameters.echo or parameters.logprobs is not None):
        return _Prompt(ids, served.parts.tokenizer.decode(ids))
    return _Prompt(ids, "")


class _NoText:
    def push(self, token: int) -> str:
        return ""

    def flush(self) -> str:
        return ""


class _Completion(Choice):
    def __init__(self, served: ServedModel, parameters: CompletionParameters, prompt: _Prompt) -> None:
        self._tokenizer = served.parts.tokenizer
        self._stop_strings = parameters.stop
        super().__init__(prompt.ids, self._decoder(prompt.ids), parameters.stop)
        self._name = served.vocabulary.token_name
        self._shows_ids = parameters.return_token_ids or self._tokenizer is None
        self._text = prompt.text if parameters.echo else ""
        self._echoes = parameters.echo
        # A decoder of their own tells where each token's text begins.
        self._measure = None if parameters.logprobs is None else self._decoder(prompt.ids)
        self._offset = len(prompt.text)

    def push(self, token: int, finish: _core.Finish) -> list[Any]:
        for text in super().push(token, finish):
            self._text += text
        if finish is _core.Finish.stop and self.logprobs:
            self.logprobs.pop()
        return []

    def opening(self) -> None:
        return None

    def take(self, reader: Reader, index: int, streaming: bool) -> dict[str, Any] | None:
        shown = self._text or self._shows_ids or self._measure
        if not self.finish_reason and not (shown and len(self.tokens) > self._taken):
            return None
        tokens, scores = self._new_tokens()
        fields: dict[str, Any] = {
            "index": index,
            "text": self._text,
            "logprobs": None,
            "finish_reason": self.finish_reason,
        }
        self._text = ""
        if self._measure:
            logprobs = self._prompt_logprobs(reader, index) if self._echoes else _no_logprobs()
            self._offset = self._add_logprobs(logprobs, scores, self._measure, self._offset)
            fields["logprobs"], self._echoes = logprobs, False
        if self._shows_ids:
            fields["token_ids"] = tokens
        return fields

    def _decoder(self, before: Sequence[int]) -> Decoder:
        return self._tokenizer.decoder(before, self._stop_strings) if self._tokenizer else _NoText()

    def _prompt_logprobs(self, reader: Reader, index: int) -> dict[str, list[Any]]:
        """Nothing predicts the first token."""
        first, measure = self.prompt[0], self._decoder([])
        logprobs: dict[str, list[Any]] = {
            "tokens": [self._name(first)],
            "token_logprobs": [None],
            "top_logprobs": [None],
            "text_offset": [0],
        }
        self._add_logprobs(logprobs, reader.prompt_logprobs(index), measure, len(measure.push(first)))
        return logprobs

    def _add_logprobs(
        self, logprobs: dict[str, list[Any]], scores: list[TokenLogprobs], measure: Decoder, offset: int
    ) -> int:
        """Returns the offset behind the last token."""
        for token, logprob, top in scores:
            likeliest: dict[str, float] = {}
            for other, value in [*top, (token, logprob)]:
                likeliest.setdefault(self._name(other), max(value, LOWEST_LOGPROB))
            logprobs["tokens"].append(self._name(token))
            logprobs["token_logprobs"].append(max(logprob, LOWEST_LOGPROB))
            logprobs["top_logprobs"].append(likeliest)
            logprobs["text_offset"].append(offset)
            offset += len(measure.push(token))
        return offset


def _no_logprobs() -> dict[str, list[Any]]:
    return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
