"""One served name: how a request becomes its tokens, and its text an answer with calls. Both are as in scoring."""

import re
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from slurmtune_trainer.data.conversation import Conversation, Json, MalformedRowError, TooLongError, UnusableRowError
from slurmtune_trainer.data.encode import Encoder
from slurmtune_trainer.data.lengths import check_length
from slurmtune_trainer.data.messages import read_messages, turn
from slurmtune_trainer.data.template import Template
from slurmtune_trainer.data.tools import read_tools
from slurmtune_trainer.errors import first_line
from slurmtune_trainer.evaluate.calls import Reader
from slurmtune_trainer.evaluate.readers import choose_reader
from slurmtune_trainer.serve.front import RefusalError
from slurmtune_trainer.serve.menu import Served
from slurmtune_trainer.serve.requests import Request

_MAY_OPEN_A_CALL = re.compile(r"<(?!/?think>)|[\[{]")


class Voice:
    def __init__(self, served: Served, trust_remote_code: bool) -> None:
        self.served = served
        self.tokenizer = AutoTokenizer.from_pretrained(served.tokenizer, trust_remote_code=trust_remote_code)
        self._read = self._reader()

    def prompt(self, request: Request, tools: list[Json], max_tokens: int | None) -> list[int]:
        """Raises TooLongError for one far over `max_tokens`."""
        if max_tokens and len(request.messages) > max_tokens:  # rendering that many would itself take long
            raise TooLongError(len(request.messages))
        text = self._chat(request, tools) if request.prompt is None else request.prompt
        check_length(self.tokenizer, text, max_tokens)
        return list(self.tokenizer.encode(text, add_special_tokens=request.prompt is not None))

    def _chat(self, request: Request, tools: list[Json]) -> str:
        template = Template(self.tokenizer, self.served.template_variables | _variables(request))
        try:
            text = template.render(read_messages(request.messages, "messages"), tools, prompt=True)
            text.encode()  # JSON within a string, such as a call's arguments, can hide a lone surrogate
        except (MalformedRowError, TemplateError, TypeError, ValueError, RecursionError) as error:
            raise RefusalError(f"The messages cannot be used: {first_line(error)}.") from error
        return text

    def answer(self, text: str, tools: list[Json]) -> tuple[str, list[Json]]:
        """The content and the calls. A call that does not parse as it stands stays in the content."""
        calls = self._read(text, tools).calls if tools and self._read else []
        if not (calls and all(map(_is_call, calls))):
            return text, []
        return text.partition("<tool_call>")[0] if "<tool_call>" in text else before_any_call(text), calls

    def _reader(self) -> Reader | None:
        tools = read_tools({"name": "add", "parameters": {"count": {"type": "int"}, "unit": {"type": "str"}}})
        call = {"name": "add", "arguments": {"count": 2, "unit": "kg"}}
        answer = turn("assistant", "") | {"tool_calls": [{"type": "function", "id": "call00001", "function": call}]}
        encoder = Encoder(Template(self.tokenizer, self.served.template_variables))
        try:
            question = encoder.encode(Conversation([turn("user", "Add it."), answer], tools)).question
        except UnusableRowError:
            question = None
        return choose_reader(
            self.served.call_syntax, self.tokenizer, encoder.stop_token, [question] if question else []
        )


def tools_of(request: Request) -> list[Json]:
    try:
        return read_tools(request.tools) if request.tool_choice == "auto" else []
    except MalformedRowError as error:
        raise RefusalError(f"The tools cannot be used: {error}.") from error


def before_any_call(text: str) -> str:
    return _MAY_OPEN_A_CALL.split(text, maxsplit=1)[0]


def _variables(request: Request) -> Json:
    """Switches such as enable_thinking. A template of the client's own would be code that runs here."""
    if "chat_template" in request.chat_template_kwargs:
        raise RefusalError("chat_template_kwargs cannot replace the template.")
    return request.chat_template_kwargs


def _is_call(call: Any) -> bool:
    is_whole = isinstance(call, dict) and call.keys() == {"name", "arguments"}
    return is_whole and isinstance(call["name"], str) and isinstance(call["arguments"], dict)
