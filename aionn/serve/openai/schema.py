"""The JSON of the routes' requests and answers. These types parse, check and describe it.

A field that is not here is refused, since it might be meant to change the answer.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

MOST_TEXTS = 2048
_MOST_PROMPTS = 64

_Positive = Annotated[int, Meta(ge=1)]
_Ignored = Annotated[Any, Meta(description="Ignored: it changes no answer.")]
_Lacking = Annotated[Any, Meta(description="Not supported, unless it has the value that changes nothing.")]
# The values of each that change nothing, beside null.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["n", "best_of", "repetition_penalty"], (1,)),
    **dict.fromkeys(["frequency_penalty", "presence_penalty", "top_logprobs", "echo"], (0,)),
    **dict.fromkeys(["logit_bias", "tools", "functions", "tool_calls", "suffix", "refusal"], ({}, [], "")),
    **dict.fromkeys(["audio", "function_call", "prediction", "reasoning_effort", "verbosity"], ()),
    "web_search_options": (),
    "logprobs": (False,),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}


class _Strict(Struct, kw_only=True, forbid_unknown_fields=True):
    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            value = getattr(self, name) if name in _NEUTRAL else None
            # Of completions, `logprobs=0` asks for those of the chosen tokens.
            if value is not None and (
                value not in _NEUTRAL[name] or (name == "logprobs" and value is not False)
            ):
                raise ValueError(f"this server does not support {name}. Leave it out")


class EmbeddingRequest(_Strict, kw_only=True):
    model: str
    input: str | Annotated[list[str], Meta(min_length=1, max_length=MOST_TEXTS)]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: _Positive | None = None
    prompt_name: str | None = None
    truncate: bool | None = None
    user: _Ignored = None


class Document(_Strict):
    text: str


class RerankRequest(_Strict, kw_only=True):
    model: str
    query: str
    documents: Annotated[list[str | Document], Meta(max_length=MOST_TEXTS)]
    top_n: _Positive | None = None
    return_documents: bool = False
    truncate: bool | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None


class GenerationRequest(_Strict, kw_only=True):
    model: str
    max_tokens: _Positive | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=0)] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: _Ignored = None
    n: _Lacking = None
    frequency_penalty: _Lacking = None
    presence_penalty: _Lacking = None
    repetition_penalty: _Lacking = None
    logit_bias: _Lacking = None
    logprobs: _Lacking = None


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: str | Annotated[list[str], Meta(min_length=1, max_length=_MOST_PROMPTS)]
    max_tokens: _Positive | None = 16
    best_of: _Lacking = None
    echo: _Lacking = None
    suffix: _Lacking = None


class TextPart(Struct):
    type: Literal["text"]
    text: str


class Message(_Strict, kw_only=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str | None = None
    tool_calls: _Lacking = None
    refusal: _Lacking = None
    # The client writes these when an answer is sent back as history.
    annotations: _Ignored = None
    parsed: _Ignored = None
    audio: _Lacking = None
    function_call: _Lacking = None


class ChatRequest(GenerationRequest, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MOST_TEXTS)]
    max_completion_tokens: _Positive | None = None
    tools: _Lacking = None
    functions: _Lacking = None
    tool_choice: _Lacking = None
    response_format: _Lacking = None
    modalities: _Lacking = None
    top_logprobs: _Lacking = None
    audio: _Lacking = None
    function_call: _Lacking = None
    prediction: _Lacking = None
    reasoning_effort: _Lacking = None
    verbosity: _Lacking = None
    web_search_options: _Lacking = None
    parallel_tool_calls: _Ignored = None
    metadata: _Ignored = None
    prompt_cache_key: _Ignored = None
    safety_identifier: _Ignored = None
    service_tier: _Ignored = None
    store: _Ignored = None


class Model(Struct):
    id: str
    created: int
    object: str = "model"
    owned_by: str = "aionn"


class Models(Struct):
    data: list[Model]
    object: str = "list"


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Embedding(Struct):
    index: int
    embedding: list[float | str] | str
    object: str = "embedding"


class Embeddings(Struct):
    model: str
    usage: Usage
    data: list[Embedding]
    object: str = "list"


class Ranked(Struct, omit_defaults=True):
    index: int
    relevance_score: float | str
    document: Document | None = None


class Ranking(Struct):
    """The best come first."""

    model: str
    results: list[Ranked]


class Completion(Struct):
    """With `stream`, the answer is server-sent events of these."""

    id: str
    object: str
    created: int
    model: str
    choices: list[dict[str, Any]]
    usage: Usage | None = None


class Problem(Struct):
    message: str
    type: str
    param: None = None
    code: str | None = None


class OpenAiFailure(Struct):
    error: Problem


def failure(status: int, message: str) -> OpenAiFailure:
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    kind = kinds.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return OpenAiFailure(Problem(message, kind, code="invalid_api_key" if status == 401 else None))
