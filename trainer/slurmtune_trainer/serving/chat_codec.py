"""Validates a request and encodes it as prompt tokens, and parses tool calls from the output, as evaluation does."""

import re
from typing import Annotated, Any, Literal

from jinja2 import TemplateError
from pydantic import BaseModel, Field, ValidationError
from transformers import AutoTokenizer

from slurmtune_api.base import describe_error
from slurmtune_trainer.core.errors import first_line
from slurmtune_trainer.data.examples import Json, MalformedRowError, TooLongError
from slurmtune_trainer.data.formats.messages import read_messages
from slurmtune_trainer.data.formats.tools import read_tools
from slurmtune_trainer.data.tokenize.chat_template import ChatTemplate
from slurmtune_trainer.data.tokenize.lengths import check_length
from slurmtune_trainer.data.tokenize.turn_repairs import repair_turns
from slurmtune_trainer.metrics.call_parsers import choose_parser, split_channels
from slurmtune_trainer.serving.catalog import ServedModel
from slurmtune_trainer.serving.gateway import RequestError

_MAY_OPEN_A_CALL = re.compile(r"<(?!/?think>)|\[(?!/?THINK\])|\{")


class StreamOptions(BaseModel):
    include_usage: bool = False


class ApiRequest(BaseModel):
    """The fields of OpenAI's API that the transformers engine supports. Those of `_DEFAULT_ONLY` are refused if set."""

    model: str
    prompt: str | None = None
    messages: list[dict[str, Any]] = []
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: str | Annotated[list[str], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def stop_strings(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))


_DEFAULT_ONLY = {
    "n": 1,
    "logprobs": False,
    "echo": False,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "functions": [],
    "response_format": {"type": "text"},
}


def read_request(body: Any) -> ApiRequest:
    if not isinstance(body, dict):
        raise RequestError("The body must be a JSON object.")
    given = {field: value for field, value in body.items() if value is not None}
    if isinstance(prompts := given.get("prompt"), list) and len(prompts) == 1:
        given["prompt"] = prompts[0]
    if field := next((field for field, only in _DEFAULT_ONLY.items() if given.get(field, only) != only), None):
        raise RequestError(f"The transformers engine does not support {field}. Leave it out, or use vllm.")
    try:
        return ApiRequest.model_validate(given)
    except ValidationError as error:
        raise RequestError(describe_error(error.errors()[0])) from error


class ChatCodec:
    def __init__(self, served: ServedModel, trust_remote_code: bool) -> None:
        self.served = served
        self.tokenizer = AutoTokenizer.from_pretrained(served.tokenizer, trust_remote_code=trust_remote_code)
        repair_turns(ChatTemplate(self.tokenizer, served.template_variables))
        self._parse_calls = choose_parser(
            served.call_syntax, self.tokenizer, served.stop_token, [], served.template_variables
        )

    def prompt(self, request: ApiRequest, tools: list[Json], max_tokens: int | None) -> list[int]:
        """Raises TooLongError for a prompt far over `max_tokens`."""
        if max_tokens and len(request.messages) > max_tokens:  # rendering that many would itself take long
            raise TooLongError(len(request.messages))
        text = self._chat(request, tools) if request.prompt is None else request.prompt
        check_length(self.tokenizer, text, max_tokens)
        return list(self.tokenizer.encode(text, add_special_tokens=request.prompt is not None))

    def _chat(self, request: ApiRequest, tools: list[Json]) -> str:
        template = ChatTemplate(self.tokenizer, self.served.template_variables | _variables(request))
        try:
            text = template.render(read_messages(request.messages, "messages"), tools, prompt=True)
            text.encode()  # JSON within a string, such as a call's arguments, can hide a lone surrogate
        except (MalformedRowError, TemplateError, TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"The messages cannot be used: {first_line(error)}.") from error
        return text

    def content(self, text: str) -> str:
        """The text so far, less the headers and other channels of a model that writes several messages."""
        return split_channels(text, self.tokenizer)[1]

    def answer(self, text: str, tools: list[Json]) -> tuple[str, list[Json]]:
        """The content and the calls. A call that does not parse as it stands stays in the content."""
        calls = self._parse_calls(text, tools).calls if tools and self._parse_calls else []
        content = self.content(text)
        if not (calls and all(map(_is_call, calls))):
            return content or text, []
        return content.partition("<tool_call>")[0] if "<tool_call>" in content else before_any_call(content), calls


def tools_of(request: ApiRequest) -> list[Json]:
    try:
        return read_tools(request.tools) if request.tool_choice == "auto" else []
    except MalformedRowError as error:
        raise RequestError(f"The tools cannot be used: {error}.") from error


def before_any_call(text: str) -> str:
    return _MAY_OPEN_A_CALL.split(text, maxsplit=1)[0]


def _variables(request: ApiRequest) -> Json:
    """Template variables, such as enable_thinking. A client's own template would be code that runs here."""
    if "chat_template" in request.chat_template_kwargs:
        raise RequestError("chat_template_kwargs cannot replace the template.")
    return request.chat_template_kwargs


def _is_call(call: Any) -> bool:
    is_intact = isinstance(call, dict) and call.keys() == {"name", "arguments"}
    return is_intact and isinstance(call["name"], str) and isinstance(call["arguments"], dict)
