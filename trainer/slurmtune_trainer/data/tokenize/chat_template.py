"""The chat template that a run trains with. It is saved with the adapter, so serving renders the same text."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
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
from slurmtune_trainer.data.tokenize.added_tokens import add_tokens, make_special
from slurmtune_trainer.data.tokenize.thinking import MARKS, THINK_TAGS, Marks, prefill_of
from slurmtune_trainer.hub.model_files import ModelFiles

_PLAIN = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message['role'] | capitalize ~ ':\\n' ~ message['content'] }}"
    "{{ eos_token ~ '\\n' if message['role'] == 'assistant' else '\\n\\n' }}"
    "{% endfor %}{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)
_SYNTAX = re.compile(r"\{%- set call_syntax = '(\w+)' -%\}")
_TOOL_PREAMBLE = re.compile(rf"{_SYNTAX.pattern}.*?\{{%- set tools = none -%\}}\s*", re.DOTALL)
# Gives each message another field. The blanks are its name, its value, and when.
_SET_FIELD = """\
{{%- set rewritten = namespace(turns=[]) -%}}
{{%- for message in messages -%}}
    {{%- set rewritten.turns = rewritten.turns + [dict(message, {0}={1}) if {2} else message] -%}}
{{%- endfor -%}}
{{%- set messages = rewritten.turns -%}}
"""
_AS_PARTS = _SET_FIELD.format(
    "content", "[{'type': 'text', 'text': message['content']}]", "message['content'] is string"
)
_AS_THINKING = _SET_FIELD.format("thinking", "message['reasoning_content']", "message['reasoning_content']")
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_PROBE, _THOUGHT = "probe7f3a", "thought7f3a"
_QUESTION = {"role": "user", "content": "?"}
_ANSWER = {"role": "assistant", "content": _PROBE}
_THOUGHTFUL_ANSWER = _ANSWER | {"reasoning_content": _THOUGHT}

TEMPLATE_ERRORS = (TemplateError, TypeError)


@dataclass(frozen=True)
class ChatTemplate:
    tokenizer: PreTrainedTokenizerBase
    variables: Json
    call_syntax: CallSyntax = "native"
    source: str | None = None
    """Jinja to render with, in place of the tokenizer's."""
    released_source: str | None = None
    """The template as 0.1.0 would have made it, if that differs."""

    def render(self, messages: list[Json], tools: list[Json] | None = None, *, prompt: bool = False) -> str:
        options: Json = {"chat_template": self.source} | self.variables
        text = self.tokenizer.apply_chat_template(
            messages, tools=[*tools] if tools else None, add_generation_prompt=prompt, tokenize=False, **options
        )
        assert isinstance(text, str)
        return text

    def try_render(self, messages: list[Json], tools: list[Json] | None = None, *, prompt: bool = False) -> str:
        """Empty if the template refuses."""
        try:
            return self.render(messages, tools, prompt=prompt)
        except TEMPLATE_ERRORS:
            return ""

    def renders_probe(self, messages: list[Json], tools: list[Json] | None = None) -> bool:
        """Whether the probe word is in the rendered text. Many templates silently drop what they do not know."""
        return _PROBE in self.try_render(messages, tools, prompt=True)

    def source_with(self, jinja: str) -> str:
        """The template with `jinja` before the model's own part, and so after tools.jinja."""
        source = str(self.tokenizer.chat_template)
        start = found.end() if (found := _TOOL_PREAMBLE.match(source)) else 0
        # The comment keeps the last tag of `jinja` from trimming the model's own white space.
        return f"{source[:start]}{jinja}{{#- slurmtune added the lines above. #}}\n{source[start:]}"

    def after_answer(self) -> str:
        return self.render([_QUESTION, _ANSWER]).rpartition(_PROBE)[2]

    def end_tokens(self) -> list[str]:
        """The special tokens after an answer, in order."""
        after = self.after_answer()
        found = [one for one in self.tokenizer.get_added_vocab() if one.strip() and one in after]
        whole = [one for one in found if not any(one in other for other in found if other != one)]
        return sorted(whole, key=after.index)

    def end_of_turn(self) -> str | None:
        """The first special token after an answer, but not one that also ends its thinking."""
        inside = self.try_render([_QUESTION, _THOUGHTFUL_ANSWER]).partition(_THOUGHT)[2].partition(_PROBE)[0]
        return min(self.end_tokens(), key=lambda token: token in inside, default=None)

    def reads_thinking_field(self) -> bool:
        return _THOUGHT in self.try_render([_QUESTION, _THOUGHTFUL_ANSWER])

    def reads_think_tags(self) -> bool:
        """Whether it takes think tags in an answer's text for the thinking field."""
        tagged = _ANSWER | {"content": THINK_TAGS.around(_THOUGHT) + _PROBE}
        return self.try_render([_QUESTION, tagged]) == self.try_render([_QUESTION, _THOUGHTFUL_ANSWER])

    def thinking_marks(self) -> Marks | None:
        """A template that only cuts thinking out, or only opens it, still names the model's marks."""
        source = str(self.tokenizer.chat_template)
        return next((marks for marks in MARKS if marks.opening in source or marks.closing in source), None)


def training_template(files: ModelFiles, recipe: Recipe, has_tools: bool, has_thinking: bool = False) -> ChatTemplate:
    """`has_tools` and `has_thinking` say what the rows hold."""
    template = _for_tools(files, recipe, has_tools)
    if files.add_tokens and (end := template.end_of_turn()) in files.add_tokens:
        make_special(template.tokenizer, str(end))
    released = template.released_source or str(template.tokenizer.chat_template)
    reasoning = recipe.data.reasoning
    if has_thinking and (
        reasoning == "template" or (reasoning == "inline" and template.thinking_marks() == THINK_TAGS)
    ):
        _allow_thinking(template)
    return replace(template, released_source=None if released == template.tokenizer.chat_template else released)


def _allow_thinking(template: ChatTemplate) -> None:
    """Turns a hybrid model's thinking on by default, unless chatTemplateKwargs has chosen."""
    prompt = template.render([_QUESTION], prompt=True)
    if template.reads_thinking_field() and not prefill_of(prompt).is_closed:
        return
    switches = [switch for switch in _THINKING_SWITCHES if switch in str(template.tokenizer.chat_template)]
    for switch in [] if template.variables.keys() & switches else switches:
        source = template.source_with(f"{{%- set {switch} = {switch} | default(true) -%}}\n")
        if replace(template, source=source).try_render([_QUESTION], prompt=True) not in ("", prompt):
            template.tokenizer.chat_template = source
            break
    # tools.jinja passes thinking on under only one of its names.
    aliased = replace(template, source=template.source_with(_AS_THINKING))
    if switches and not template.reads_thinking_field() and aliased.reads_thinking_field():
        template.tokenizer.chat_template = aliased.source


def tokenizer_of(files: ModelFiles, model: BaseModelSpec) -> PreTrainedTokenizerBase:
    """With its new tokens."""
    add_tokens(tokenizer := _tokenizer(files.tokenizer, model), files.add_tokens)
    return tokenizer


def _for_tools(files: ModelFiles, recipe: Recipe, has_tools: bool) -> ChatTemplate:
    tokenizer = tokenizer_of(files, recipe.model)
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
    # Some vision models' templates read only content that is a list of typed parts.
    if not own.renders_probe([_QUESTION | {"content": _PROBE}]):
        own = replace(own, released_source=str(tokenizer.chat_template))
        tokenizer.chat_template = own.source_with(_AS_PARTS)
    try:
        own.end_of_turn()
    except TEMPLATE_ERRORS as error:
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
    return replace(own, call_syntax=syntax)
