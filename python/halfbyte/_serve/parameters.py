"""The bodies of requests. A null is the same as leaving a parameter out."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from halfbyte import _core
from halfbyte._errors import ArgumentError
from halfbyte._serve import limits
from halfbyte._serve.errors import ApiError

_Item = TypeVar("_Item")

# A long list of wrong items is not worth an error for each.
_List = Annotated[list[_Item], Field(fail_fast=True)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_TopCount = Annotated[int, Field(ge=0, le=_core.MAX_TOP_LOGPROBS)]
_Stop = Annotated[str, Field(min_length=1, max_length=limits.STOP_CHARACTERS)]
_TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None}


class _OpenObject(_Object):
    """Clients send back what they were given, with fields of their own that mean nothing to a model."""

    model_config = ConfigDict(extra="ignore")


class StreamOptions(_OpenObject):
    include_usage: bool = False


class JsonSchema(_Object):
    name: str = ""
    description: str = ""
    definition: dict[str, Any] = Field({}, alias="schema")
    strict: bool = True


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Parameters(_Object):
    """What both endpoints take."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: int = Field(1, ge=1, le=limits.CHOICES)
    max_tokens: int | None = Field(None, ge=0)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: _Share | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[_TokenKey, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=limits.BIASES
    )
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: _List[_Stop] = Field([], max_length=limits.STOPS)
    response_format: ResponseFormat | None = None
    user: str = ""

    # Beyond OpenAI's, under vLLM's names where it has them.
    top_k: int | None = Field(None, ge=-1)
    min_p: _Share | None = None
    repetition_penalty: float | None = None
    penalty_decay: _Share | None = None
    ignore_eos: bool = False
    stop_token_ids: _List[int] = Field([], max_length=limits.STOP_TOKENS)
    return_token_ids: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    def json_schema(self) -> dict[str, Any] | None:
        """What `response_format` asks for."""
        wanted = self.response_format or ResponseFormat(type="text")
        if (wanted.type == "json_schema") != (wanted.json_schema is not None):
            raise ArgumentError("response_format.json_schema: goes with the type json_schema, and no other")
        if wanted.json_schema:
            return wanted.json_schema.definition
        return {"type": "object"} if wanted.type == "json_object" else None


class CompletionParameters(Parameters):
    prompt: Any = ""
    echo: bool = False
    logprobs: _TopCount | None = None
    best_of: int | None = None
    suffix: Literal[""] = ""


class Function(_Object):
    name: str = Field(pattern=r"^[a-zA-Z0-9_.-]{1,128}$")
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False


class Tool(_Object):
    type: Literal["function"]
    function: Function


class _Name(_Object):
    name: str


class NamedTool(_Object):
    type: Literal["function"]
    function: _Name


class _CalledFunction(_OpenObject):
    name: str
    arguments: str


class ToolCall(_OpenObject):
    id: str
    type: Literal["function"] = "function"
    function: _CalledFunction


class _TextPart(_OpenObject):
    type: Literal["text"]
    text: str


class Message(_OpenObject):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: _List[_TextPart] | str | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: _List[ToolCall] = []
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None


class ChatParameters(Parameters):
    messages: _List[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: _TopCount = 0
    tools: _List[Tool] = Field([], max_length=limits.TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    modalities: _List[Literal["text"]] = []
    verbosity: Literal["medium"] = "medium"

    # These change no reply.
    metadata: Any = None
    prediction: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    store: Any = None


_Parameters = TypeVar("_Parameters", bound=Parameters)


def check_items(parameter: str, text: bytes, numbers: bool = True) -> None:
    """Counts the items of JSON's lists and objects without parsing it, which holds the GIL and takes up to a
    hundred bytes for each byte. Without `numbers`, a list of those counts as one."""
    most_quotes = 4 * limits.JSON_ITEMS  # Of a key and a value each.
    pieces = text.replace(rb"\\", b"").replace(rb"\"", b"").split(b'"', most_quotes + 4)
    structure = b"".join(pieces[::2])
    items = sum(map(structure.count, b",[{" if numbers else b":[{"))
    if max(items, len(pieces) // 4) > limits.JSON_ITEMS:
        raise ApiError(400, f"{parameter}: may have {limits.JSON_ITEMS} JSON items in all, and has more")


def parse(kind: type[_Parameters], body: bytes) -> _Parameters:
    check_items("body", body, numbers=kind is not CompletionParameters)
    try:
        given = from_json(body, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise ApiError(400, "the body must be a JSON object")
    if kind is CompletionParameters and "prompt" not in given:  # It is required, but may be null.
        raise ApiError(400, "prompt: this parameter is required", "missing_required_parameter")
    try:
        parameters = kind.model_validate(given)
    except ValidationError as error:
        raise _first_problem(error, given) from None
    if parameters.stream_options and not parameters.stream:
        raise ArgumentError("stream_options: needs stream to be true")
    return parameters


def _first_problem(error: ValidationError, given: Any) -> ApiError:
    def place(problem: Any) -> str:
        """Pydantic's own path also names the members of unions."""
        name, value = "", given
        for depth, key in enumerate(problem["loc"], 1):
            if isinstance(value, list) and isinstance(key, int):
                name, value = f"{name}[{key}]", value[key]
            elif isinstance(value, dict) and key in value:
                name, value = f"{name}.{key}", value[key]
            elif problem["type"] == "missing" and depth == len(problem["loc"]):
                name = f"{name}.{key}"
        return name[1:]

    # Of the members of a union, the one that got furthest is the one that was meant.
    problems = error.errors(include_url=False, include_input=False, include_context=False)[:8]
    first = place(problems[0])
    problem = max(problems, key=lambda found: place(found).startswith(first) and place(found) != first)
    name = place(problem)
    if problem["type"] in ("extra_forbidden", "none_required"):
        return ApiError(400, f"{name}: this parameter is not supported", "unsupported_parameter")
    if problem["type"] == "missing":
        return ApiError(400, f"{name}: this parameter is required", "missing_required_parameter")
    message = "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
    code = "invalid_type" if problem["type"].endswith("_type") else "invalid_value"
    return ApiError(400, f"{name}: {message[0].lower()}{message[1:]}", code)
