"""The model behind the server, and the start of a request's generation."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from halfbyte._errors import OutOfMemoryError, UnsupportedError
from halfbyte._generation.continuations import Continuation
from halfbyte._generation.reader import Reader
from halfbyte._generation.sampling import REAL_OPTIONS, Sampling, TokenMask
from halfbyte._model import Model, ModelParts
from halfbyte._serve import limits
from halfbyte._serve.errors import ApiError, check_total
from halfbyte._serve.formats import ReplyFormat
from halfbyte._serve.parameters import Parameters
from halfbyte._serve.vocabulary import Vocabulary
from halfbyte._text.library import response_parser
from halfbyte._text.pieces import PromptTooLongError
from halfbyte._text.tokenizer import Tokenizer
from halfbyte._text.world_chat import WorldText

_SAMPLER_PARAMETERS = {*REAL_OPTIONS, "top_k", "ignore_eos"}


class ServedModel:
    def __init__(self, model: Model, name: str) -> None:
        self.model = model
        self.name = name
        self.created = int(time.time())
        self.parts = parts = ModelParts.of(model)
        self.vocabulary = Vocabulary(parts.tokenizer, model.vocabulary_size, parts.end_tokens)
        self.longest_prompt = min(model.max_context, limits.PROMPT_TOKENS)
        self.reply_format = None
        if parts.tokenizer and parts.tokenizer.has_chat_template:
            self.reply_format = ReplyFormat(parts.tokenizer)
            response_parser()  # An import in the first request would hold up the others.

    def tokenizer(self, parameter: str) -> Tokenizer | WorldText:
        if self.parts.tokenizer is None:
            raise UnsupportedError(f"{parameter}: this model has no tokenizer, so it takes only token ids")
        return self.parts.tokenizer

    def check_name(self, name: str | None) -> None:
        if name is not None and name != self.name:
            raise ApiError(404, f"model: this server has {self.name!r}, not {name!r:.100}", "model_not_found")

    def check_length(self, parameter: str, prompt: Sequence[int], max_tokens: int | None) -> None:
        wanted = 1 if max_tokens is None else max_tokens
        if len(prompt) + wanted > self.model.max_context:
            raise PromptTooLongError(
                f"{parameter}: this model's maximum context length is {self.model.max_context} tokens, "
                f"but the request has {len(prompt)} and asks for {wanted} more"
            )

    def start(
        self,
        choices: Sequence[Continuation],
        parameters: Parameters,
        defaults: Mapping[str, Any],
        masks: Sequence[TokenMask] | None,
        **fixed: Any,
    ) -> Reader:
        """`defaults` and `fixed` are fields of `Sampling`. The parameters take the place of the former."""
        if masks and parameters.ignore_eos:
            raise UnsupportedError("ignore_eos: a reply that follows a schema ends where the schema does")
        given = parameters.model_dump(include=_SAMPLER_PARAMETERS, exclude_none=True)
        options = {"temperature": 1.0, **defaults, **given, **fixed}
        if options["logprobs"] is not None and not parameters.stream:
            options["max_tokens"] = self._held_tokens(choices, options["logprobs"], options["max_tokens"])
        options["top_k"] = max(options.get("top_k", 0), 0)
        if options.get("top_p") == 0:  # The fewest tokens that can be kept are one.
            options |= {"top_p": 1.0, "temperature": 0.0}
        sampling = Sampling(
            seed=None if parameters.seed is None else parameters.seed % 2**64,
            stop_tokens=parameters.stop_token_ids,
            logit_bias={int(token): bias for token, bias in parameters.logit_bias.items()},
            **options,
        )
        try:
            return self.parts.start(choices, sampling, masks)
        except OutOfMemoryError as error:  # The cache could never hold it, so trying again is of no use.
            raise PromptTooLongError(f"prompt: {error}") from None

    def _held_tokens(self, choices: Sequence[Continuation], top: int, max_tokens: int | None) -> int | None:
        """`max_tokens` for an answer that keeps its log-probabilities until it ends."""
        each = len(choices) * (top + 1)
        if max_tokens is not None:
            what = "log-probabilities of replies that are not streamed"
            check_total("logprobs", what, each * max_tokens, limits.HELD_LOGPROBS)
            return max_tokens
        most = limits.HELD_LOGPROBS // each
        return most if most < self.parts.longest_reply else None
