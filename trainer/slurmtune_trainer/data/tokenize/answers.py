"""Renders one answer after the very prompt that the model gets for it when served, and checks that nothing is lost.

An answer is what a rendering with it adds to the prompt, so the template needs no `{% generation %}` tags. If that
rendering changes the prompt or loses part of the answer, the answer is rendered by itself and put after the prompt.
"""

import re
import textwrap
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache

from slurmtune_trainer.core.errors import first_line
from slurmtune_trainer.data.examples import Conversation, Json, UnusableRowError, calls_of
from slurmtune_trainer.data.formats.prompts import common_prefix
from slurmtune_trainer.data.tokenize import round_trip
from slurmtune_trainer.data.tokenize.chat_template import TEMPLATE_ERRORS, ChatTemplate
from slurmtune_trainer.data.tokenize.round_trip import Shape, lost_from_answer, lost_from_prompt, shapes_of
from slurmtune_trainer.data.tokenize.thinking import (
    CLOSING,
    MARKS,
    OPENING,
    THINK_TAGS,
    Reasoning,
    prefill_of,
    split_answer,
    without_thinking,
)
from slurmtune_trainer.data.tokenize.turn_repairs import is_regular, repair_turns

Way = Callable[[list[Json], list[Json], str], str | None]
"""Takes the messages up to an answer, the tools and the prompt. Returns the answer's text, or None if it cannot."""

_QUESTION = {"role": "user", "content": "question7f3a"}
_OPENS_THINKING = re.compile(rf"\s*(?:{OPENING})\s*")
_CLOSES_THINKING = re.compile(CLOSING)
_EMPTY_THINKING = re.compile(rf"\A\s*(?:(?:{OPENING})\s*(?:{CLOSING})?|{CLOSING})\s*")
_UNFIT = "the way does not apply"
_NO_WAY = (
    "The model has no way to write thinking, so the rows' thinking is not trained. "
    "Set data.reasoning to inline or drop."
)
_TURNED_OFF = (
    "The prompt turns thinking off, so the rows' thinking is not trained. "
    "Turn it on in model.chatTemplateKwargs, or set data.reasoning to drop."
)


class AnswerRenderer:
    def __init__(self, template: ChatTemplate, reasoning: Reasoning) -> None:
        self._template, self._reasoning = template, reasoning
        self._has_repairs = False
        self._rehearse = lru_cache(maxsize=4096)(self._lost_from_stand_in)
        self.warnings: set[str] = set()
        self.departures = 0
        """Counts the times that a row was not simply rendered as it stood."""

    def answers(self, conversation: Conversation, turns: list[int]) -> Iterator[tuple[str, str]]:
        """The prompt and the answer of each of those turns, in a conversation from `arranged`."""
        messages, tools = conversation.messages, conversation.tools
        shapes = tuple(shapes_of(messages))
        checked_text, checked_turns = "", 0
        for turn in turns:
            prompt = self.unchecked_prompt(conversation, turn)
            if checked_turns and prompt.startswith(checked_text):
                lost = lost_from_prompt(messages[checked_turns:turn], [], prompt[len(checked_text) :])
            else:
                lost = lost_from_prompt(messages[:turn], tools, prompt)
            if lost:
                raise self._left_out(lost, conversation)
            checked_text, checked_turns = prompt.removesuffix(prefill_of(prompt).text), turn
            yield prompt, self._answer(Conversation(messages[: turn + 1], tools), shapes[: turn + 1], prompt)

    def prompt(self, conversation: Conversation) -> str:
        """For the answer that would follow the whole conversation."""
        messages, tools = conversation.messages, conversation.tools
        prompt = self.unchecked_prompt(conversation, len(messages))
        lost = lost_from_prompt(messages, tools, prompt) or self._rehearse(
            None, tuple(shapes_of(messages)), bool(tools)
        )
        if lost:
            raise self._left_out(lost, conversation)
        return prompt

    def unchecked_prompt(self, conversation: Conversation, turn: int) -> str:
        try:
            return self._template.render(conversation.messages[:turn], conversation.tools, prompt=True)
        except TEMPLATE_ERRORS as error:
            raise self._refused(error, conversation) from error

    def arranged(self, conversation: Conversation) -> Conversation:
        """With its thinking where the template looks for it. Also repairs the template, if these turns call for it."""
        if not is_regular(conversation.messages):
            if not self._has_repairs:
                repair_turns(self._template)
                self._has_repairs = True
            self.departures += 1
        messages = [self._with_thinking_in_place(message) for message in conversation.messages]
        return Conversation(messages, conversation.tools)

    def _with_thinking_in_place(self, message: Json) -> Json:
        thinking, text = split_answer(message)
        has_field, has_tags = "reasoning_content" in message, text != message["content"]
        if not (has_field or has_tags):
            return message
        place = self._place_of_thinking
        if place == "nowhere" and self._reasoning == "template":
            if message.get("reasoning_content", "").strip():
                self.warnings.add(_NO_WAY)
            # Think tags stay, as text. The template does not read the field, so without it the row renders the same.
            return {key: value for key, value in message.items() if key != "reasoning_content"}
        if has_field != has_tags and place in ("either", "field" if has_field else "tags"):
            return message
        self.departures += 1
        if place == "nowhere" or not thinking:
            return without_thinking(message)
        if place == "field":
            return without_thinking(message) | {"reasoning_content": thinking}
        return without_thinking(message) | {"content": THINK_TAGS.around(thinking) + text}

    @cached_property
    def _place_of_thinking(self) -> str:
        """field, tags, either or nowhere."""
        template, marks = self._template, self._template.thinking_marks()
        if self._reasoning == "drop":
            return "nowhere"
        if self._reasoning == "inline" and marks != THINK_TAGS:
            return "tags"
        if template.reads_thinking_field():
            return "either" if template.reads_think_tags() else "field"
        # The marks of such a model are written by `_with_marks`.
        return "nowhere" if marks is None else "either" if marks == THINK_TAGS else "field"

    def _answer(self, conversation: Conversation, shapes: tuple[Shape, ...], prompt: str) -> str:
        """The last message's text."""
        messages, tools, shape = conversation.messages, conversation.tools, shapes[-1]
        has_thinking = shape.has_thinking_field or shape.has_think_tags
        if has_thinking and self._reasoning == "template" and prefill_of(prompt).is_closed:
            self.warnings.update([_TURNED_OFF] if split_answer(messages[-1])[0] else [])
            self.departures += 1
            messages = [*messages[:-1], without_thinking(messages[-1])]
            shapes = (*shapes[:-1], shape._replace(has_thinking_field=False, has_think_tags=False))
        failure = None
        for way in (self._in_place, self._by_itself, self._with_marks):
            try:
                if not (lost := self._rehearse(way, shapes, bool(tools))):
                    answer = way(messages, tools, prompt)
                    if answer is not None and not (lost := lost_from_answer(messages[-1], answer)):
                        return answer
                failure = failure or (self._left_out(lost, conversation) if lost and lost != _UNFIT else None)
            except TEMPLATE_ERRORS as error:
                failure = failure or self._refused(error, conversation)
            self.departures += 1
        raise failure or self._left_out("an answer", conversation)

    def _lost_from_stand_in(self, way: Way | None, shapes: tuple[Shape, ...], has_tools: bool) -> str | None:
        """With no `way`, all the messages are the prompt."""
        stand_in = round_trip.stand_in(shapes, has_tools)
        messages, tools = stand_in.messages, stand_in.tools
        earlier = messages[:-1] if way else messages
        try:
            prompt = self._template.render(earlier, tools, prompt=True)
            if (lost := lost_from_prompt(earlier, tools, prompt)) or not way:
                return lost
            answer = way(messages, tools, prompt)
        except TEMPLATE_ERRORS:
            return None  # it may object only to the stand-in's words, so the row itself has to show
        if answer is None or round_trip.repeats_earlier_turns(answer, len(earlier)):
            return _UNFIT
        return lost_from_answer(messages[-1], answer)

    def _in_place(self, messages: list[Json], tools: list[Json], prompt: str) -> str | None:
        text = self._template.render(messages, tools)
        return _if_it_continues(prompt, text[len(prompt) :]) if text.startswith(prompt) else None

    def _by_itself(self, messages: list[Json], _tools: list[Json], prompt: str) -> str | None:
        """As the template writes the answer to a lone question, less the thinking marks that `prompt` has."""
        answer, prefill = self._alone(messages[-1]), prefill_of(prompt)
        if prefill.is_open:
            answer = answer[opening.end() :] if (opening := _OPENS_THINKING.match(answer)) else answer
        elif (prefill.is_closed or prefill_of(self._header).text) and not split_answer(messages[-1])[0]:
            answer = _EMPTY_THINKING.sub("", answer)
        return _if_it_continues(prompt, answer)

    def _with_marks(self, messages: list[Json], _tools: list[Json], prompt: str) -> str | None:
        """We write the thinking, for a template that leaves it out, or that opens it and never closes it."""
        thinking, prefill = split_answer(messages[-1])[0], prefill_of(prompt)
        answer = _EMPTY_THINKING.sub("", self._alone(without_thinking(messages[-1])))
        if prefill.is_open:
            return next(marks for marks in MARKS if prefill.text.startswith(marks.opening)).close(thinking) + answer
        marks = THINK_TAGS if self._reasoning == "inline" else self._template.thinking_marks()
        return marks.around(thinking) + answer if marks and thinking else None

    def _alone(self, message: Json) -> str:
        text = self._template.render([_QUESTION, message]).partition(_QUESTION["content"])[2]
        header = self._header.removesuffix(prefill_of(self._header).text)
        return text[len(header) if text.startswith(header) else end_of_last_tag(common_prefix(header, text)) :]

    @cached_property
    def _header(self) -> str:
        """What a prompt has after the question. What comes before may hold today's date."""
        return self._template.render([_QUESTION], prompt=True).rpartition(_QUESTION["content"])[2]

    def _left_out(self, lost: str, conversation: Conversation) -> UnusableRowError:
        self.departures += 1
        advice = "set data.reasoning to drop" if lost == round_trip.THINKING else self._advice(conversation)
        return UnusableRowError(f"the model's chat template leaves out {lost}; {advice}")

    def _refused(self, error: Exception, conversation: Conversation) -> UnusableRowError:
        cause = textwrap.shorten(first_line(error), 100, placeholder=" ...")
        return UnusableRowError(f"the model's chat template refuses it ({cause}); {self._advice(conversation)}")

    def _advice(self, conversation: Conversation) -> str:
        uses_tools = conversation.tools or any(one["role"] == "tool" or calls_of(one) for one in conversation.messages)
        if uses_tools and self._template.call_syntax == "native":
            return "set data.toolFormat to json"
        return "set model.chatTemplate to one that takes such rows"


def end_of_last_tag(text: str) -> int:
    """Where to cut a text that may end inside a tag."""
    return max(text.rfind(mark) for mark in " \n>]") + 1


def _if_it_continues(prompt: str, answer: str) -> str | None:
    """Thinking that the prompt has opened must be closed, and not opened again."""
    is_unfit = prefill_of(prompt).is_open and (_OPENS_THINKING.match(answer) or not _CLOSES_THINKING.search(answer))
    return None if is_unfit else answer
