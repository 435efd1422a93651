"""A conversation as tokens, with only its answers and their end tokens marked for training.

An answer is the difference between two renderings, so this needs no marks in the template.
"""

from dataclasses import dataclass, field
from os.path import commonprefix

from jinja2 import TemplateError

from slurmtune_trainer.data.conversation import Conversation, Json, UnusableRowError, calls_of
from slurmtune_trainer.data.store import Question, Row, Sequence
from slurmtune_trainer.data.template import Template
from slurmtune_trainer.errors import first_line


@dataclass
class _Text:
    text: str = ""
    answers: list[tuple[int, int]] = field(default_factory=list)


class Encoder:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._end_of_turn = template.end_of_turn()
        self.stop_token: str = self._end_of_turn or str(template.tokenizer.eos_token)

    def encode(self, conversation: Conversation) -> Row:
        turns = _trained_turns(conversation)
        # The first turn that calls a tool says most about the model; failing that, the last one.
        asked = next((turn for turn in turns if calls_of(conversation.messages[turn])), turns[-1])
        texts = [_Text()]
        for turn in turns:
            text, start = self._through(conversation, turn)
            # Some templates rewrite earlier turns. Each answer must follow the text that the model will really see.
            if not text.startswith(texts[-1].text):
                texts.append(_Text())
            texts[-1].text = text
            texts[-1].answers.append((start, len(text)))
            if turn == asked:
                calls = calls_of(conversation.messages[turn])
                question = Question(text[:start], text[start:], calls, conversation.tools)
        return Row([self._tokenise(text) for text in texts], question)

    def _through(self, conversation: Conversation, turn: int) -> tuple[str, int]:
        """The text up to the end token of that turn, and where its answer starts."""
        try:
            prompt = self._template.render(conversation.messages[:turn], conversation.tools, prompt=True)
            text = self._template.render(conversation.messages[: turn + 1], conversation.tools)
        except (TemplateError, TypeError) as error:
            raise UnusableRowError(f"the model's chat template refuses it ({first_line(error)})") from error
        start = len(prompt) if text.startswith(prompt) else _parting(prompt, text, conversation.messages[turn - 1])
        if not self._end_of_turn:
            return text.rstrip() + self.stop_token, start
        end = text.rfind(self._end_of_turn, start)
        # A call may end in a token of its own.
        return (text[: end + len(self._end_of_turn)] if end >= 0 else text.rstrip()), start

    def _tokenise(self, text: _Text) -> Sequence:
        encoded = self._template.tokenizer(
            text.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        trained = [
            any(first < end and start < last for first, last in text.answers)
            for start, end in encoded["offset_mapping"]
        ]
        return Sequence(encoded["input_ids"], [False, *trained[1:]])


def _parting(prompt: str, text: str, last_said: Json) -> int:
    """Where the answer starts, if the template opens one otherwise when it asks for it, as with <think>."""
    shared = commonprefix([prompt, text])  # noqa: RUF071 (these are texts, not paths)
    if last_said["content"].strip() in prompt and last_said["content"].strip() not in shared:
        raise UnusableRowError("the model's chat template renders its prompt otherwise once it has an answer")
    return max(shared.rfind(mark) for mark in " \n>]") + 1  # never inside a tag


def _trained_turns(conversation: Conversation) -> list[int]:
    offered = {tool["function"]["name"] for tool in conversation.tools}
    if any(call["name"] not in offered for message in conversation.messages for call in calls_of(message)):
        raise UnusableRowError("it calls a tool that it does not offer")
    turns = [turn for turn, message in enumerate(conversation.messages) if turn and _is_trained(message)]
    if not any(message["content"].strip() for message in conversation.messages if message["role"] != "assistant"):
        raise UnusableRowError("its prompt is empty")
    if not turns:
        raise UnusableRowError("it has no assistant answer after a prompt")
    return turns


def _is_trained(message: Json) -> bool:
    has_answer = bool(message["content"].strip() or calls_of(message))
    return message["role"] == "assistant" and message.get("weight") != 0 and has_answer
