"""OpenAI's requests, as far as the transformers engine takes them. What it cannot honour is refused, not ignored."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from slurmtune_api.base import describe_error
from slurmtune_trainer.serve.front import RefusalError


class StreamOptions(BaseModel):
    include_usage: bool = False


class Request(BaseModel):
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
    def stop_texts(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))


_ONLY = {
    "n": 1,
    "logprobs": False,
    "echo": False,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "functions": [],
    "response_format": {"type": "text"},
}


def read_request(body: Any) -> Request:
    if not isinstance(body, dict):
        raise RefusalError("The body must be a JSON object.")
    given = {field: value for field, value in body.items() if value is not None}
    if isinstance(prompts := given.get("prompt"), list) and len(prompts) == 1:
        given["prompt"] = prompts[0]
    if field := next((field for field, only in _ONLY.items() if given.get(field, only) != only), None):
        raise RefusalError(f"The transformers engine does not support {field}. Leave it out, or use vllm.")
    try:
        return Request.model_validate(given)
    except ValidationError as error:
        raise RefusalError(describe_error(error.errors()[0])) from error
