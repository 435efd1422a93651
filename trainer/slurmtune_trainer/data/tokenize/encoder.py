"""Tokenizes a conversation, with a loss mask that covers only the assistant's answers and their end tokens.

An answer is the difference between two renderings, so the template needs no `{% generation %}` tags.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field, replace

from jinja2 import TemplateError

from slurmtune_trainer.core.errors import first_line
from slurmtune_trainer.data.examples import Conversation, Document, Example, Json, Pair, UnusableRowError, calls_of
from slurmtune_trainer.data.formats.prompts import common_prefix
from slurmtune_trainer.data.store import EvalPrompt, Row, TokenSequence
from slurmtune_trainer.data.tokenize.chat_template import ChatTemplate
from slurmtune_trainer.data.tokenize.lengths import check_length, check_prefix


@dataclass
class _Text:
    text: str = ""
    answers: list[tuple[int, int]] = field(default_factory=list)


class Encoder:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._end_of_turn = template.end_of_turn()
        self.stop_token: str = self._end_of_turn or str(template.tokenizer.eos_token)

    def encode(self, example: Example, max_length: int | None = None) -> Row:
        """Raises TooLongError for a row far over `max_length`. One that is only somewhat longer is returned."""
        if isinstance(example, Document):
            check_length(self._template.tokenizer, example.text, max_length)
            return Row([train_on_all(self.as_text(example))])
        if isinstance(example, Conversation):
            example.check_calls()
            return self._conversation(example, max_length)
        if example.chosen == example.rejected:
            raise UnusableRowError("its chosen and its rejected answer are the same")
        # The rejected answer may well call a tool that is not on offer.
        rejected = self._conversation(example.continued(example.rejected), max_length)
        return replace(self.encode(example.continued(example.chosen), max_length), rejected=rejected.sequences)

    def as_text(self, example: Example) -> list[int]:
        """The whole example as one sequence with its end token, for packing."""
        if not isinstance(example, Document):
            conversation = example.continued(example.chosen) if isinstance(example, Pair) else example
            return self._conversation(conversation).sequences[-1].tokens
        if not example.text.strip():
            raise UnusableRowError("its text is empty")
        tokenizer = self._template.tokenizer
        tokens: list[int] = tokenizer(example.text, verbose=False)["input_ids"]
        end = tokenizer.eos_token_id
        return tokens if tokens[-1] == end else [*tokens, end]

    def _conversation(self, conversation: Conversation, max_length: int | None = None) -> Row:
        turns, eval_turn = conversation.trained_turns(), conversation.eval_turn()
        texts = [_Text()]
        if max_length:
            self._check_first_turns(conversation, turns, max_length)
        for turn in turns:
            text, start = self._render_until(conversation, turn)
            check_length(self._template.tokenizer, text, max_length)
            # Some templates rewrite earlier turns. Each answer must follow the text that the model will really see.
            if not text.startswith(texts[-1].text):
                texts.append(_Text())
            texts[-1].text = text
            texts[-1].answers.append((start, len(text)))
            if turn == eval_turn:
                calls = calls_of(conversation.messages[turn])
                asked = ["", *(one["content"] for one in conversation.messages[:turn] if one["role"] == "user")][-1]
                question = EvalPrompt(text[:start], text[start:], calls, conversation.tools, asked)
        return Row([self._tokenize(text) for text in texts], question)

    def _check_first_turns(self, conversation: Conversation, turns: list[int], max_length: int) -> None:
        """Each answer is rendered with all before it, which takes quadratic time. So look ahead in doubling steps."""
        count = 32
        while count < len(turns):
            text, _ = self._render_until(conversation, turns[count])
            check_length(self._template.tokenizer, text, max_length)
            check_prefix(self._template.tokenizer, text, max_length)
            count *= 2

    def _render_until(self, conversation: Conversation, turn: int) -> tuple[str, int]:
        """The text up to the end token of that turn, and where its answer starts."""
        try:
            prompt = self._template.render(conversation.messages[:turn], conversation.tools, prompt=True)
            text = self._template.render(conversation.messages[: turn + 1], conversation.tools)
        except (TemplateError, TypeError) as error:
            raise UnusableRowError(f"the model's chat template refuses it ({first_line(error)})") from error
        start = len(prompt) if text.startswith(prompt) else _answer_start(prompt, text, conversation.messages[turn - 1])
        if not self._end_of_turn:
            return text.rstrip() + self.stop_token, start
        end = text.rfind(self._end_of_turn, start)
        # A call may end in a token of its own.
        return (text[: end + len(self._end_of_turn)] if end >= 0 else text.rstrip()), start

    def _tokenize(self, text: _Text) -> TokenSequence:
        tokenizer = self._template.tokenizer
        encoded = tokenizer(text.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, ends = zip(*encoded["offset_mapping"], strict=True)
        trained = [False] * len(starts)
        for first, last in text.answers:
            begin, stop = max(1, bisect_right(ends, first)), bisect_left(starts, last)
            trained[begin:stop] = [True] * (stop - begin)
        return TokenSequence(encoded["input_ids"], trained)


def train_on_all(tokens: list[int]) -> TokenSequence:
    return TokenSequence(tokens, [False] + [True] * (len(tokens) - 1))


def _answer_start(prompt: str, text: str, last_message: Json) -> int:
    """Where the answer starts if the generation prompt is not a prefix of the text, as when it adds <think>."""
    shared = common_prefix(prompt, text)
    if last_message["content"].strip() in prompt and last_message["content"].strip() not in shared:
        raise UnusableRowError("the model's chat template renders its prompt otherwise once it has an answer")
    return max(shared.rfind(mark) for mark in " \n>]") + 1  # never inside a tag
