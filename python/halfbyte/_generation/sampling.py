"""The keywords that every generating method takes."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from numpy.typing import ArrayLike

from halfbyte import _core
from halfbyte._arguments import INT32_MAX, as_list, check_mapping, real_number, token_ids, whole_number
from halfbyte._errors import ArgumentError
from halfbyte._models.rwkv_state import RwkvState

# From the tokens generated so far to those that may come next, or to None for all.
TokenMask = Callable[[list[int]], ArrayLike | None]

_MOST_TOKENS = 2**63 - 1
REAL_OPTIONS = (
    "temperature",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "penalty_decay",
    "repetition_penalty",
)


class SamplingOptions(TypedDict, total=False):
    """The optional fields of `Sampling`."""

    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    stop: str | Sequence[str]
    stop_tokens: Sequence[int]
    ignore_eos: bool
    presence_penalty: float
    frequency_penalty: float
    penalty_decay: float
    repetition_penalty: float
    logit_bias: Mapping[int, float] | None
    token_mask: TokenMask | None
    logprobs: int | None
    prompt_logprobs: int | None
    state: RwkvState | None


@dataclass(frozen=True)
class Sampling:
    max_tokens: int | None
    temperature: float
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_tokens: Sequence[int] = ()
    ignore_eos: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    penalty_decay: float = 1.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    token_mask: TokenMask | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    state: RwkvState | None = None

    @staticmethod
    def of(
        max_tokens: int | None,
        temperature: float | None,
        options: Mapping[str, Any],
        defaults: Mapping[str, Any],
    ) -> "Sampling":
        """A call's arguments over the `defaults`. A cut, such as `top_k`, asks for sampling."""
        for name in sorted(options.keys() - SamplingOptions.__annotations__.keys()):
            known = ", ".join(["max_tokens", "temperature", *SamplingOptions.__annotations__])
            raise ArgumentError(f"{name}: no such option; there are {known}")
        if temperature is None:
            cut = (
                whole_number("top_k", options.get("top_k", 0), 0) > 0
                or real_number("top_p", options.get("top_p", 1)) < 1
                or real_number("min_p", options.get("min_p", 0)) > 0
            )
            temperature = defaults.get("temperature") or float(cut)
        return Sampling(max_tokens, **{**defaults, **options, "temperature": temperature})

    def stop_strings(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else as_list("stop", self.stop, "strings")
        for stop in stops:
            if not isinstance(stop, str) or not stop:
                raise ArgumentError(f"stop: expected strings that are not empty, found {stop!r}")
        return [str(stop) for stop in stops]

    def requests(
        self,
        prompts: list[list[int]],
        end_tokens: list[int],
        vocabulary_size: int,
        state: _core.RwkvState | None,
    ) -> list[_core.Request]:
        """Prompt i draws with the seed `seed + i`."""
        seed = secrets.randbits(64) if self.seed is None else whole_number("seed", self.seed, 0, 2**64 - 1)
        common = self._request(end_tokens, vocabulary_size)
        common.state = state
        requests = [_core.Request(common) for _ in prompts]
        for index, (request, prompt) in enumerate(zip(requests, prompts, strict=True)):
            request.prompt = prompt
            request.seed = (seed + index) % 2**64
        return requests

    def _request(self, end_tokens: list[int], vocabulary_size: int) -> _core.Request:
        request = _core.Request()
        most = _MOST_TOKENS if self.max_tokens is None else self.max_tokens
        request.max_tokens = whole_number("max_tokens", most, 0, _MOST_TOKENS)
        request.top_k = whole_number("top_k", self.top_k, 0, INT32_MAX)
        for name in REAL_OPTIONS:
            setattr(request, name, real_number(name, getattr(self, name)))
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(self, name)) is not None:
                setattr(request, name, whole_number(name, count, 0, _core.MAX_TOP_LOGPROBS))
        stop_tokens = token_ids("stop_tokens", self.stop_tokens, vocabulary_size)
        request.stop_tokens = stop_tokens if self.ignore_eos else stop_tokens + end_tokens
        if self.logit_bias is not None:
            check_mapping("logit_bias", self.logit_bias)
            tokens = token_ids("logit_bias", list(self.logit_bias), vocabulary_size)
            biases = [real_number("logit_bias", bias) for bias in self.logit_bias.values()]
            request.logit_bias = dict(zip(tokens, biases, strict=True))
        if self.token_mask is not None and not callable(self.token_mask):
            raise ArgumentError(f"token_mask: expected a function, found {type(self.token_mask).__name__}")
        return request
