"""/v1/chat/completions."""

from collections.abc import Callable
from typing import Any

from halfbyte import _core
from halfbyte._errors import ArgumentError, CheckpointError, UnsupportedError
from halfbyte._generation.reader import Reader
from halfbyte._generation.sampling import TokenMask
from halfbyte._serve import conversation, limits
from halfbyte._serve.answers import LOWEST_LOGPROB, Answer, Choice
from halfbyte._serve.errors import check_total
from halfbyte._serve.formats import BARE_CALLS, ReplyFormat
from halfbyte._serve.grammars import Grammar, Reasoning
from halfbyte._serve.parameters import ChatParameters, Function, NamedTool, parse
from halfbyte._serve.replies import ReplyParser
from halfbyte._serve.served import ServedModel
from halfbyte._text.streaming import ReplyStart
from halfbyte._text.tokenizer import Tokenizer

_PROMPT_END = 64  # Tokens, which are enough for what a template writes of the reply.


def start(served: ServedModel, body: bytes, reserve: Callable[[int], None]) -> Answer:
    """`reserve` is told the number of choices before any costly work, and may refuse them."""
    parameters = parse(ChatParameters, body)
    served.check_name(parameters.model)
    if served.reply_format is None:
        raise UnsupportedError("messages: this model has no chat template; use /v1/completions")
    if parameters.top_logprobs and not parameters.logprobs:
        raise ArgumentError("top_logprobs: needs logprobs to be true")
    lengths = {parameters.max_tokens, parameters.max_completion_tokens} - {None}
    if len(lengths) > 1:
        raise ArgumentError("max_tokens: differs from max_completion_tokens; give only one")
    max_tokens = lengths.pop() if lengths else None
    reserve(parameters.n)

    chat = _Chat(served, served.reply_format, parameters)
    served.check_length("messages", chat.prompt, max_tokens)
    check_total("messages", "prompt tokens", parameters.n * len(chat.prompt), limits.PROMPT_TOKENS)
    masks = chat.masks()
    choices = [_Reply(chat, guided=masks is not None) for _ in range(parameters.n)]

    # A checkpoint that does not ask for sampling has OpenAI's temperature. JSON must repeat its punctuation.
    defaults = {
        name: value
        for name, value in served.parts.chat_defaults.read().items()
        if value and not (masks and "penalty" in name)
    }
    logprobs = parameters.top_logprobs if parameters.logprobs else None
    reader = served.start(choices, parameters, defaults, masks, max_tokens=max_tokens, logprobs=logprobs)
    laborious = masks is not None or parameters.logprobs
    return Answer("chat.completion", served.name, parameters, choices, reader, laborious)


class _Chat:
    """What the replies to one request share."""

    def __init__(self, served: ServedModel, reply_format: ReplyFormat, parameters: ChatParameters) -> None:
        self.served = served
        self.parameters = parameters
        self.tokenizer = served.tokenizer("messages")
        self._format = reply_format
        self._functions = _callable_functions(parameters)
        self._must_call = parameters.tool_choice not in ("none", "auto")
        # Naming one tool leaves the prompt as it is, so that its prefix can be reused.
        offered = [tool.function for tool in parameters.tools] if self._functions else []
        self._tools = conversation.template_tools(offered)
        self.variables = _template_variables(reply_format, parameters)
        self.prompt = self._encode()
        self._prompt_end = ""
        if isinstance(self.tokenizer, Tokenizer):
            end = self.prompt[-_PROMPT_END:]
            self._prompt_end = self.tokenizer.backend.decode(end, skip_special_tokens=False)

    def masks(self) -> list[TokenMask] | None:
        parameters, style = self.parameters, self._format.calls.json
        schema = None if self._must_call else parameters.json_schema()
        if schema is None and not self._must_call and not any(each.strict for each in self._functions):
            return None
        grammar = Grammar(self.served.vocabulary, "tools" if schema is None else "response_format")
        answers = [] if schema is None else [grammar.json(schema)]
        if self._functions:
            if style is None and not self._must_call:
                raise UnsupportedError(
                    "tool_choice: this model's calls are not JSON, so with strict tools or a "
                    "response_format it must be required, none or a function"
                )
            several = parameters.parallel_tool_calls and not isinstance(parameters.tool_choice, NamedTool)
            text = schema is None and not self._must_call
            answers.append(grammar.calls(style or BARE_CALLS, self._functions, several, text))
        reply = grammar.reply(
            " | ".join(answers), self._format.thinking, self._format.headers, self._reasoning()
        )
        if not isinstance(self.tokenizer, Tokenizer) and self.variables.get("enable_thinking") is not None:
            reply = f'">" {reply}'  # RWKV's prompt leaves the end of its last tag to the model.
        return grammar.masks(reply, parameters.n, self.served.model.vocabulary_size)

    def parser(self, guided: bool) -> ReplyParser:
        template = self._format.response_template(bool(self._functions) and not self._must_call, guided)
        own = self._format.own_template and not guided
        if own:
            prefix = self._prompt_end
        else:
            prefix = self._format.thinking[0] if self._prompt_ends_with(self._format.thinking[0]) else ""
        only_content = not (own or self._tools or self._format.has_channels)
        return ReplyParser(template, prefix, self._tools, self._must_call, only_content)

    def _encode(self) -> list[int]:
        messages, variables = conversation.template_messages(self.parameters.messages), self.variables
        if not self._format.template_has_tools:
            messages = conversation.with_tools_as_text(messages, self._tools)
        elif self._tools:
            variables = {**variables, "tools": self._tools}
        try:
            return self.tokenizer.encode_chat(messages, variables, self.served.longest_prompt)
        except CheckpointError as error:  # Templates fail on messages that their authors did not foresee.
            cause = str(error).replace(str(self.served.parts.path), self.served.name)
            raise ArgumentError(f"messages: {cause}") from None

    def _reasoning(self) -> Reasoning:
        opening, closing = self._format.thinking
        if not isinstance(self.tokenizer, Tokenizer):
            return "begun" if self.variables.get("enable_thinking") else "never"
        if self._prompt_ends_with(opening):
            return "begun"
        return "optional" if self._format.reasons and not self._prompt_ends_with(closing) else "never"

    def _prompt_ends_with(self, marker: str) -> bool:
        return self._prompt_end.rstrip().endswith(marker)


def _callable_functions(parameters: ChatParameters) -> list[Function]:
    functions = {tool.function.name: tool.function for tool in parameters.tools}
    choice = parameters.tool_choice
    if len(functions) < len(parameters.tools):
        raise ArgumentError("tools: two functions have the same name")
    if isinstance(choice, NamedTool):
        if choice.function.name not in functions:
            raise ArgumentError(f"tool_choice: tools has no function {choice.function.name!r:.100}")
        return [functions[choice.function.name]]
    if choice == "required" and not functions:
        raise ArgumentError("tool_choice: required needs tools")
    return [] if choice == "none" else list(functions.values())


def _template_variables(reply_format: ReplyFormat, parameters: ChatParameters) -> dict[str, Any]:
    given, effort = parameters.chat_template_kwargs, parameters.reasoning_effort
    if "tools" in given:
        raise ArgumentError("chat_template_kwargs.tools: use the parameter tools")
    if effort is None:
        return given
    variables: dict[str, Any] = {}
    if "reasoning_effort" in reply_format.source:
        variables["reasoning_effort"] = effort
    if reply_format.switches_thinking:
        variables["enable_thinking"] = effort != "none"
    if not variables and (effort != "none" or reply_format.reasons):
        raise UnsupportedError("reasoning_effort: this model's chat template has no such setting")
    return {**variables, **given}


class _Reply(Choice):
    def __init__(self, chat: _Chat, guided: bool) -> None:
        tokenizer, parameters = chat.tokenizer, chat.parameters
        stops = [*parameters.stop, *tokenizer.reply_stops]
        # A grammar allows white space at the start, as some tokenizers need it.
        start = tokenizer.reply_start(chat.variables) or (ReplyStart("", "") if guided else None)
        super().__init__(chat.prompt, tokenizer.decoder(None, stops), stops, start)
        self._parser = chat.parser(guided)
        self._parameters = parameters
        self._vocabulary = chat.served.vocabulary
        self._calls_taken = 0
        self._reasoning_length = 0

    def push(self, token: int, finish: _core.Finish) -> list[Any]:
        parser = self._parser
        parser.push("".join(super().push(token, finish)), self.finish_reason is not None)
        if len(parser.reasoning) > self._reasoning_length:
            self._reasoning_length, self.reasoning_tokens = len(parser.reasoning), len(self.tokens)
        if parser.calls and not self._parameters.parallel_tool_calls:
            del parser.calls[1:]
            self.finish_reason = "stop"
        if finish is _core.Finish.stop and self.logprobs:
            self.logprobs.pop()
        return []

    def opening(self) -> dict[str, Any]:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}

    def take(self, reader: Reader, index: int, streaming: bool) -> dict[str, Any] | None:
        message = self._delta() if streaming else self._message()
        parameters = self._parameters
        by_token = (parameters.logprobs or parameters.return_token_ids) and len(self.tokens) > self._taken
        if not (message or by_token or self.finish_reason):
            return None
        tokens, scores = self._new_tokens()
        called = self.finish_reason == "stop" and self._calls_taken
        fields: dict[str, Any] = {
            "index": index,
            "delta" if streaming else "message": message,
            "logprobs": None,
            "finish_reason": "tool_calls" if called else self.finish_reason,
        }
        if parameters.logprobs:
            content = [
                {**self._logprob(token, logprob), "top_logprobs": [self._logprob(*each) for each in top]}
                for token, logprob, top in scores
            ]
            fields["logprobs"] = {"content": content, "refusal": None}
        if parameters.return_token_ids:
            fields["token_ids"] = tokens
        return fields

    def _delta(self) -> dict[str, Any]:
        parser = self._parser
        delta: dict[str, Any] = {}
        if parser.reasoning:
            delta["reasoning_content"], parser.reasoning, self._reasoning_length = parser.reasoning, "", 0
        if parser.content:
            delta["content"], parser.content = parser.content, ""
        if parser.calls:
            numbered = enumerate(parser.calls, self._calls_taken)
            delta["tool_calls"] = [{"index": number, **call} for number, call in numbered]
            self._calls_taken += len(parser.calls)
            parser.calls = []
        return delta

    def _message(self) -> dict[str, Any]:
        parser = self._parser
        message: dict[str, Any] = {"role": "assistant", "content": parser.content, "refusal": None}
        if parser.reasoning:
            message["reasoning_content"] = parser.reasoning
        if parser.calls:
            message |= {"content": parser.content or None, "tool_calls": parser.calls}
            self._calls_taken = len(parser.calls)
        return message

    def _logprob(self, token: int, logprob: float) -> dict[str, Any]:
        return {
            "token": self._vocabulary.token_name(token),
            "logprob": max(logprob, LOWEST_LOGPROB),
            "bytes": list(self._vocabulary.token_bytes(token)) or None,
        }
