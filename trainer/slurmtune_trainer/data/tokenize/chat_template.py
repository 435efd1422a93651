"""The chat template that a run trains with. It is saved with the adapter, so serving renders the same text."""

import re
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from trl.chat_template_utils import add_response_schema, get_training_chat_template, supports_tool_calling

from slurmtune_api.recipe import BaseModelSpec, Recipe
from slurmtune_trainer.core.errors import InputError, first_line
from slurmtune_trainer.data.examples import Json
from slurmtune_trainer.data.store import CallSyntax
from slurmtune_trainer.hub.model_files import ModelFiles

_PLAIN = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message['role'] | capitalize ~ ':\\n' ~ message['content'] }}"
    "{{ eos_token ~ '\\n' if message['role'] == 'assistant' else '\\n\\n' }}"
    "{% endfor %}{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)
_SYNTAX = re.compile(r"\{%- set call_syntax = '(\w+)' -%\}")
_PROBE = "probe7f3a"
_QUESTION = {"role": "user", "content": "?"}


@dataclass(frozen=True)
class ChatTemplate:
    tokenizer: PreTrainedTokenizerBase
    variables: Json
    call_syntax: CallSyntax = "native"

    def render(self, messages: list[Json], tools: list[Json] | None = None, *, prompt: bool = False) -> str:
        text = self.tokenizer.apply_chat_template(
            messages, tools=[*tools] if tools else None, add_generation_prompt=prompt, tokenize=False, **self.variables
        )
        assert isinstance(text, str)
        return text

    def renders_probe(self, messages: list[Json], tools: list[Json] | None = None) -> bool:
        """Whether the probe word is in the rendered text. Many templates silently drop what they do not know."""
        try:
            return _PROBE in self.render(messages, tools, prompt=True)
        except TemplateError:
            return False

    def end_of_turn(self) -> str | None:
        """The first special token after an answer."""
        after = self.render([_QUESTION, {"role": "assistant", "content": _PROBE}]).rpartition(_PROBE)[2]
        special = [token for token in self.tokenizer.get_added_vocab() if token.strip() and token in after]
        return min(special, key=after.index, default=None)


def training_template(files: ModelFiles, recipe: Recipe, has_tools: bool) -> ChatTemplate:
    tokenizer = _tokenizer(files.tokenizer, recipe.model)
    if files.template:
        tokenizer.chat_template, tokenizer.response_template = _load_template(files.template, recipe.model), None
    if inherited := _SYNTAX.match(str(tokenizer.chat_template)):  # from an earlier run
        syntax: CallSyntax = "json" if inherited[1] == "json" else "hermes"
        return ChatTemplate(tokenizer, recipe.model.chat_template_kwargs, syntax)
    if isinstance(named := tokenizer.chat_template, dict):
        tokenizer.chat_template = named.get("tool_use") if has_tools and "tool_use" in named else named["default"]
    tokenizer.chat_template = tokenizer.chat_template or _PLAIN
    if not getattr(tokenizer, "response_template", None):
        with suppress(ValueError):  # TRL knows no parser for this template
            add_response_schema(tokenizer)
    with suppress(ValueError):  # nor a prefix-preserving variant for training
        tokenizer.chat_template = get_training_chat_template(tokenizer) or tokenizer.chat_template

    own = ChatTemplate(tokenizer, recipe.model.chat_template_kwargs)
    try:
        own.end_of_turn()
    except (TemplateError, TypeError) as error:
        raise InputError(
            "InvalidModel", f"The chat template fails on a plain chat: {first_line(error)}. Check chatTemplateKwargs."
        ) from error
    # Also with an answer, because some of Mistral's templates show it only when a question comes last.
    opening = [{"role": "system", "content": _PROBE}, _QUESTION]
    answered = [*opening, {"role": "assistant", "content": "!"}]
    has_system_role = own.renders_probe(opening) and own.renders_probe(answered)
    if has_tools and recipe.data.tool_format == "json":
        return _with_tool_preamble(own, "json", has_system_role)
    if (has_tools and not _renders_tools(own)) or not has_system_role:
        return _with_tool_preamble(own, "hermes", has_system_role)
    return own


def _load_template(path: Path, model: BaseModelSpec) -> Any:
    try:
        template = path.read_text("utf-8-sig") if path.is_file() else _tokenizer(path, model).chat_template
    except UnicodeDecodeError as error:
        raise InputError("InvalidModel", f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if not template or "messages" not in str(template):
        raise InputError("InvalidModel", f"model.chatTemplate: {model.chat_template} holds no chat template.")
    return template


def _tokenizer(folder: Path, model: BaseModelSpec) -> PreTrainedTokenizerBase:
    source = model.tokenizer or model.source
    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=model.trust_remote_code
        )
    except (ValueError, OSError) as error:
        raise InputError("InvalidModel", f"The tokenizer of {source} does not load: {first_line(error)}") from error
    # With no tokenizer files, Transformers may build an empty tokenizer and say nothing.
    if not (tokenizer.is_fast and tokenizer.eos_token and tokenizer.encode(_PROBE, add_special_tokens=False)):
        raise InputError("InvalidModel", f"{source} needs a tokenizer.json with an end token. Or set model.tokenizer.")
    return tokenizer


def _renders_tools(template: ChatTemplate) -> bool:
    function = {"name": _PROBE, "description": "A tool.", "parameters": {"type": "object", "properties": {}}}
    offered = template.renders_probe([_QUESTION], [{"type": "function", "function": function}])
    return offered and supports_tool_calling(template.tokenizer)


def _with_tool_preamble(own: ChatTemplate, syntax: CallSyntax, has_system_role: bool) -> ChatTemplate:
    settings = f"{{%- set call_syntax = '{syntax}' -%}}{{%- set has_system_role = {has_system_role} -%}}\n"
    preamble = files("slurmtune_trainer.data.tokenize").joinpath("tools.jinja").read_text(encoding="utf-8")
    own.tokenizer.chat_template = f"{settings}{preamble}{own.tokenizer.chat_template}"
    own.tokenizer.response_template = None  # it would parse the syntax that was just replaced
    return ChatTemplate(own.tokenizer, own.variables, syntax)
