"""Validates OpenAI's two request bodies and converts them to an `APIRequest`.

A field that is not listed here is rejected, so that nothing which would affect the output is ever ignored.
"""

from __future__ import annotations

import json
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

from pydantic import Field, ValidationError, field_validator

from edgeinfer.common.options import OPTION_TYPES, format_value
from edgeinfer.entrypoints.server import settings as limits
from edgeinfer.entrypoints.server.errors import APIError, MissingParameterError, UnsupportedParameterError
from edgeinfer.entrypoints.server.openai.schemas import (
    FailFastList,
    ImageURL,
    Message,
    ResponseFormat,
    StrictModel,
    Tool,
    convert_validation_error,
)
from edgeinfer.entrypoints.server.payloads import parse_embeddings
from edgeinfer.entrypoints.server.protocol import APIRequest, JsonObject, PromptInput

_RequestT = TypeVar("_RequestT", bound="BaseRequest")
_NonNegativeInt = Annotated[int, Field(ge=0)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_TopLogprobCount = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS)]
_StopString = Annotated[str, Field(min_length=1, max_length=limits.MAX_STOP_CHARACTERS)]

_CACHE_IDENTITY_FIELDS = {"cache_salt", "prompt_cache_key", "user", "safety_identifier"}
_LOW_DETAIL_OPTIONS = {"split_images": False, "max_pixels": 512 * 512}
_DEFAULT_COMPLETION_TOKENS = 16


class _UnsupportedField(NamedTuple):
    neutral_values: tuple[Any, ...] = ()  # These turn the feature off, so they are accepted.
    hint: str = "omit it"


class _StreamOptions(StrictModel):
    IGNORED_FIELDS = ("include_obfuscation", "continuous_usage_stats")

    include_usage: bool = False


class BaseRequest(StrictModel):
    """The fields of both routes. A field with the name of a generation option sets that option."""

    IGNORED_FIELDS = frozenset({
        "metadata", "store", "service_tier", "prediction", "prompt_cache_options", "prompt_cache_retention",
        # Fields of other servers.
        "id_slot", "timings_per_token", "return_progress", "keep_alive", "priority", "usage",
        "id", "request_id", "chat_id", "session_id",
    })  # fmt: skip
    UNSUPPORTED_FIELDS: ClassVar[dict[str, _UnsupportedField]] = {
        "audio": _UnsupportedField(),
        "moderation": _UnsupportedField(),
        "web_search_options": _UnsupportedField(),
        "suffix": _UnsupportedField(("",), "write the model's fill-in-the-middle tokens into the prompt"),
        "modalities": _UnsupportedField((["text"],), "request only text"),
        "verbosity": _UnsupportedField(("medium",), "ask for that length in a system message"),
        "functions": _UnsupportedField(([],), "use tools"),
        "function_call": _UnsupportedField(("none", "auto"), "use tool_choice"),
        # Fields of other servers.
        **dict.fromkeys(("typical_p", "tfs_z", "length_penalty"), _UnsupportedField((1,))),
        **dict.fromkeys(("mirostat", "top_a"), _UnsupportedField((0,))),
        **dict.fromkeys(("use_beam_search", "include_stop_str_in_output"), _UnsupportedField((False,))),
    }

    model: str = ""
    n: Annotated[int, Field(ge=1, le=128)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = None
    stop: Annotated[FailFastList[_StopString], Field(max_length=limits.MAX_STOP_STRINGS)] | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    # These only partition the cache, so any JSON value is accepted. Some clients send an object as `user`.
    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    # Extensions to OpenAI's API.
    cache_salt: str | None = None
    cache_prompt: bool = True
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    max_time: Annotated[float, Field(ge=0)] | None = None
    min_new_tokens: _NonNegativeInt | None = None
    min_tokens: _NonNegativeInt | None = None  # vLLM's name for min_new_tokens.
    min_length: _NonNegativeInt | None = None
    suppress_tokens: FailFastList[_NonNegativeInt] | None = None
    begin_suppress_tokens: FailFastList[_NonNegativeInt] | None = None
    no_repeat_ngram_size: _NonNegativeInt | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    speculate: bool | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _normalize_stop_strings(cls, value: Any) -> Any:
        strings = [value] if isinstance(value, str) else value
        return [string for string in strings if string != ""] if isinstance(strings, list) else strings

    @classmethod
    def validate_body(cls: type[_RequestT], body: JsonObject) -> _RequestT:
        for name, field in cls.UNSUPPORTED_FIELDS.items():
            if body.pop(name, None) not in (None, *field.neutral_values):
                raise UnsupportedParameterError(name, field.hint)
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            raise convert_validation_error(error, cls.model_fields.keys()) from None

    def _build_request(
        self, prompts: list[PromptInput], route_options: dict[str, Any], **request_fields: Any
    ) -> APIRequest:
        """`route_options` override the options that the fields name. A value of None removes the option."""
        options = self.model_dump(include=set(OPTION_TYPES) - {"cache_salt", "cache_prompt"}, exclude_none=True)
        options["schema"] = self.response_format.get_schema()
        options.setdefault("min_new_tokens", self.min_tokens)
        return APIRequest(
            prompts=prompts,
            options={name: value for name, value in (options | route_options).items() if value is not None},
            model_name=self.model,
            choices_per_prompt=self.n,
            stream=self.stream,
            cache_identity={name: getattr(self, name) for name in _CACHE_IDENTITY_FIELDS},
            cache_prompt=self.cache_prompt,
            response_options={"include_usage": self.stream_options.include_usage, **self._get_response_options()},
            **request_fields,
        )

    def _get_response_options(self) -> JsonObject:
        return {}


class ChatRequest(BaseRequest):
    UNSUPPORTED_FIELDS = BaseRequest.UNSUPPORTED_FIELDS | {
        "best_of": _UnsupportedField((1,), "use n"),
        "echo": _UnsupportedField((False,), "use /v1/completions"),
    }

    messages: Annotated[FailFastList[Message], Field(min_length=1)]
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: _TopLogprobCount = 0
    tools: FailFastList[Tool] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    # Extensions to OpenAI's API.
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None  # vLLM's clients send false along with continue_final_message.
    split_images: bool | None = None
    max_pixels: Annotated[int, Field(ge=1)] | None = None

    @field_validator("max_tokens", "max_completion_tokens", mode="before")
    @classmethod
    def _convert_unlimited(cls, value: Any) -> Any:
        return None if value == -1 else value  # As in llama.cpp.

    def to_api_request(self, max_images: int) -> APIRequest:
        if self.top_logprobs and not self.logprobs:
            raise APIError(400, "top_logprobs needs logprobs", hint="set logprobs to true", param="top_logprobs")
        if self.add_generation_prompt == bool(self.continue_final_message):
            reason = "add_generation_prompt must be the opposite of continue_final_message"
            raise APIError(400, reason, hint="omit it", param="add_generation_prompt")
        parts = [part for message in self.messages for part in message.content or ()]
        images = [part.image_url for part in parts if part.image_url]
        if len(images) > max_images:
            reason = f"the messages have {len(images)} images, over the limit of {max_images}"
            raise APIError(400, reason, hint="send fewer", param="messages", code="too_many_images")
        options = {
            "max_new_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
            **self._build_tool_options(),
            **self._build_image_options(images),
        }
        messages = [message.to_engine_message(f"messages[{index}]") for index, message in enumerate(self.messages)]
        return self._build_request(
            [PromptInput(messages)],
            options,
            reasoning_effort=self.reasoning_effort,
            has_images=bool(images),
            has_embeddings=any(part.type in ("embeddings", "prompt_embeds") for part in parts),
        )

    def _build_tool_options(self) -> dict[str, Any]:
        tools = [tool.model_dump(exclude_none=True) for tool in self.tools or ()]
        character_count = len(json.dumps(tools, ensure_ascii=False, separators=(",", ":")))
        if character_count > limits.MAX_TOOLS_CHARACTERS:
            reason = f"tools has {character_count} characters, over the limit of {limits.MAX_TOOLS_CHARACTERS}"
            raise APIError(400, reason, hint="send fewer", param="tools")
        match self.tool_choice:
            case None | "none" | "auto" | "required" | {"type": "function", "function": {"name": str()}}:
                return {"tools": tools or None, "tool_choice": self.tool_choice}
            case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}}:
                return {"tools": _select_allowed_tools(tools, allowed) or None, "tool_choice": mode}
        raise APIError(
            400,
            f"tool_choice is {format_value(self.tool_choice)}",
            hint="pass 'auto', 'none', 'required' or a function of tools",
            param="tool_choice",
        )

    def _build_image_options(self, images: list[ImageURL]) -> dict[str, Any]:
        is_low_detail = [image.detail == "low" for image in images]
        if not any(is_low_detail):
            return {}
        if not all(is_low_detail):
            raise UnsupportedParameterError("image_url.detail", "set 'low' on all images of a request or on none")
        return {name: value for name, value in _LOW_DETAIL_OPTIONS.items() if getattr(self, name) is None}


class CompletionRequest(BaseRequest):
    UNSUPPORTED_FIELDS = BaseRequest.UNSUPPORTED_FIELDS | {
        "continue_final_message": _UnsupportedField((False,), "use /v1/chat/completions"),
        "add_generation_prompt": _UnsupportedField((True,)),
    }

    prompt: str | list[Any] = ""
    max_tokens: _NonNegativeInt | None = None
    logprobs: _TopLogprobCount | None = None
    echo: bool = False
    best_of: int = 1
    # Extensions to OpenAI's API.
    prompt_embeds: FailFastList[str] | None = None
    attention_mask: list[Any] | None = None

    @field_validator("prompt_embeds", mode="before")
    @classmethod
    def _wrap_single_array(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    def to_api_request(self) -> APIRequest:
        if self.best_of not in (1, self.n):
            raise UnsupportedParameterError("best_of", "request n completions with logprobs, and choose among them")
        if self.max_tokens == 0 and not self.echo:
            reason = "max_tokens is 0, which leaves nothing to do"
            raise APIError(400, reason, hint="raise it or set echo", param="max_tokens")
        contents = self._parse_prompts()
        masks = self._split_attention_mask(len(contents))
        has_logprobs = self.logprobs is not None
        return self._build_request(
            [PromptInput(content, mask_options) for content, mask_options in zip(contents, masks, strict=True)],
            {"chat": False, "max_new_tokens": self.max_tokens, "attention_mask": None},
            fallback_options={"max_new_tokens": _DEFAULT_COMPLETION_TOKENS},
            has_embeddings=bool(self.prompt_embeds),
            # Without echo too, since `text_offset` counts from the start of the prompt.
            return_prompt_tokens=not self.prompt_embeds and (self.echo or has_logprobs),
            return_prompt_logprobs=self.echo and has_logprobs,
        )

    def _get_response_options(self) -> JsonObject:
        return {"echo": self.echo}

    def _parse_prompts(self) -> list[Any]:
        if self.prompt_embeds:
            if self.prompt or self.echo:
                param = "prompt" if self.prompt else "echo"
                raise UnsupportedParameterError(param, "omit it when you send prompt_embeds")
            return [parse_embeddings(text, "prompt_embeds") for text in self.prompt_embeds]
        if not self.prompt:
            raise MissingParameterError("prompt")
        if isinstance(self.prompt, str) or _is_integer_list(self.prompt):
            return [self.prompt]
        if all(isinstance(item, str) for item in self.prompt) or all(map(_is_integer_list, self.prompt)):
            return self.prompt
        hint = "pass a string, a list of token ids, or a list of either"
        raise APIError(400, f"prompt is {format_value(self.prompt)}", hint=hint, param="prompt")

    def _split_attention_mask(self, prompt_count: int) -> list[dict[str, Any]]:
        """Returns the `attention_mask` option of each prompt."""
        if self.attention_mask is None:
            return [{}] * prompt_count
        masks = [self.attention_mask] if _is_integer_list(self.attention_mask) else self.attention_mask
        if len(masks) != prompt_count or not all(map(_is_integer_list, masks)):
            raise APIError(
                400,
                f"attention_mask is {format_value(self.attention_mask)}",
                hint=f"pass a list of zeros and ones for each of the {prompt_count} prompts",
                param="attention_mask",
            )
        return [{"attention_mask": mask} for mask in masks]


def _select_allowed_tools(tools: list[JsonObject], allowed_tools: list[Any]) -> list[JsonObject]:
    functions = [tool.get("function") for tool in allowed_tools if isinstance(tool, dict)]
    allowed_names = {str(function.get("name")) for function in functions if isinstance(function, dict)}
    selected_tools = [tool for tool in tools if tool["function"]["name"] in allowed_names]
    if len(selected_tools) != len(allowed_tools):
        raise APIError(400, "tool_choice allows a tool that is not in tools", hint="add it", param="tool_choice")
    return selected_tools


def _is_integer_list(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)
