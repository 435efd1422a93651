"""Tokenizes an example, with a loss mask that covers only the assistant's answers and their end tokens."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from slurmtune_api.base import digest
from slurmtune_trainer.data.examples import Conversation, Document, Example, Pair, UnusableRowError, calls_of
from slurmtune_trainer.data.store import EvalPrompt, Row, TokenSequence
from slurmtune_trainer.data.tokenize.answers import AnswerRenderer
from slurmtune_trainer.data.tokenize.chat_template import TEMPLATE_ERRORS, ChatTemplate
from slurmtune_trainer.data.tokenize.lengths import check_length, check_prefix
from slurmtune_trainer.data.tokenize.released import released_answers
from slurmtune_trainer.data.tokenize.thinking import Reasoning, split_answer

# Not a digest of the tokens, which change every day under a template that prints the date.
_CORRECTIONS = digest({"encoder": 2})


@dataclass
class _Text:
    text: str = ""
    answers: list[tuple[int, int]] = field(default_factory=list)


class Encoder:
    def __init__(self, template: ChatTemplate, reasoning: Reasoning = "template") -> None:
        self._template, self._renderer = template, AnswerRenderer(template, reasoning)
        self._released = replace(template, source=template.released_source or str(template.tokenizer.chat_template))
        self._end_of_turn = template.end_of_turn()
        self.stop_token: str = self._end_of_turn or str(template.tokenizer.eos_token)
        self.corrections: str | None = None
        """None while every example so far has come out as in 0.1.0. Otherwise a part for the data's digest."""

    def warnings(self) -> list[str]:
        """About the examples so far."""
        return sorted(self._renderer.warnings)

    def encode(self, example: Example, max_length: int | None = None) -> Row:
        """Raises TooLongError for a row far over `max_length`. One that is only somewhat longer is returned."""
        if isinstance(example, Document):
            check_length(self._template.tokenizer, example.text, max_length)
            return Row([train_on_all(self.as_text(example))])
        if isinstance(example, Conversation):
            example.check_calls()
            return self._compared([example], max_length)
        if example.chosen == example.rejected:
            raise UnusableRowError("its chosen and its rejected answer are the same")
        chosen = example.continued(example.chosen)
        chosen.check_calls()  # the rejected answer may well call a tool that is not on offer
        return self._compared([chosen, example.continued(example.rejected)], max_length)

    def as_text(self, example: Example) -> list[int]:
        """The whole example as one sequence with its end token, for packing."""
        if not isinstance(example, Document):
            conversation = example.continued(example.chosen) if isinstance(example, Pair) else example
            return self._compared([conversation], None).sequences[-1].tokens
        if not example.text.strip():
            raise UnusableRowError("its text is empty")
        tokenizer = self._template.tokenizer
        tokens: list[int] = tokenizer(example.text, verbose=False)["input_ids"]
        # A text that has been through a chat template may have the tokens that the tokenizer adds.
        start, end = tokenizer.bos_token_id, tokenizer.eos_token_id
        if tokens[:2] == [start, start]:
            tokens, self.corrections = tokens[1:], _CORRECTIONS
        if tokens[-2:] == [end, end]:
            tokens, self.corrections = tokens[:-1], _CORRECTIONS
        return tokens if tokens[-1] == end else [*tokens, end]

    def prompt_of(self, conversation: Conversation) -> EvalPrompt:
        """The prompt for the answer that the conversation ends with, or lacks. It has no reference."""
        messages = conversation.messages
        messages = messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages
        if not any(message["content"].strip() for message in messages):
            raise UnusableRowError("its prompt is empty")
        prompt = self._renderer.prompt(self._renderer.arranged(Conversation(messages, conversation.tools)))
        return EvalPrompt(prompt, "", [], conversation.tools, _asked(conversation, len(messages)))

    def question_of(self, conversation: Conversation) -> EvalPrompt:
        """The question that `encode` gives, with no tokens and so at any length."""
        conversation = self._renderer.arranged(conversation)
        turn = conversation.eval_turn()
        ((prompt, rendered),) = self._renderer.answers(conversation, [turn])
        return _question(conversation, turn, prompt, self._ended(rendered, self._end_of_turn))

    def _compared(self, sides: list[Conversation], max_length: int | None) -> Row:
        """Encodes a conversation, or a pair's two, and notes whether 0.1.0 would have trained anything else."""
        departures, row = self._renderer.departures, None
        try:
            row = _row(sides, self._conversation, max_length)
        finally:
            if not self.corrections and (self._renderer.departures > departures or self._always_departs):
                self._compare(sides, row, max_length)
        return row

    def _compare(self, sides: list[Conversation], row: Row | None, max_length: int | None) -> None:
        try:
            released = _row(sides, self._as_released, max_length)
        except UnusableRowError:
            released = None
        if _learned(row, max_length) != _learned(released, max_length):
            self.corrections = _CORRECTIONS

    @cached_property
    def _always_departs(self) -> bool:
        return bool(self._template.released_source) or self._released_end != self._end_of_turn

    @cached_property
    def _released_end(self) -> str | None:
        try:
            return next(iter(self._released.end_tokens()), None)
        except TEMPLATE_ERRORS:
            return None

    def _as_released(self, conversation: Conversation, max_length: int | None) -> Row:
        answers = released_answers(self._released, conversation, conversation.trained_turns())
        ended = ((prompt, self._ended(answer, self._released_end)) for prompt, answer in answers)
        return Row(self._sequences(ended, max_length))

    def _conversation(self, conversation: Conversation, max_length: int | None) -> Row:
        conversation = self._renderer.arranged(conversation)
        turns, eval_turn = conversation.trained_turns(), conversation.eval_turn()
        if max_length:
            self._check_first_turns(conversation, turns, max_length)
        questions = []

        def answers() -> Iterable[tuple[str, str]]:
            for turn, (prompt, rendered) in zip(turns, self._renderer.answers(conversation, turns), strict=True):
                answer = self._ended(rendered, self._end_of_turn)
                if turn == eval_turn:
                    questions.append(_question(conversation, turn, prompt, answer))
                yield prompt, answer

        return Row(self._sequences(answers(), max_length), questions[0])

    def _check_first_turns(self, conversation: Conversation, turns: list[int], max_length: int) -> None:
        """Each answer is rendered with all before it, which takes quadratic time. So look ahead in doubling steps."""
        count = 32
        while count < len(turns):
            prompt = self._renderer.unchecked_prompt(conversation, turns[count])
            check_length(self._template.tokenizer, prompt, max_length)
            check_prefix(self._template.tokenizer, prompt, max_length)
            count *= 2

    def _ended(self, answer: str, end_of_turn: str | None) -> str:
        """Up to its end token."""
        if not end_of_turn:
            return answer.rstrip() + str(self._template.tokenizer.eos_token)
        before, end, _ = answer.rpartition(end_of_turn)
        return before + end if end else answer.rstrip()  # a call may end in a token of its own

    def _sequences(self, answers: Iterable[tuple[str, str]], max_length: int | None) -> list[TokenSequence]:
        texts = [_Text()]
        for prompt, answer in answers:
            check_length(self._template.tokenizer, text := prompt + answer, max_length)
            # Some templates rewrite earlier turns. Each answer must follow the text that the model will really see.
            if not text.startswith(texts[-1].text):
                texts.append(_Text())
            texts[-1].text = text
            texts[-1].answers.append((len(prompt), len(text)))
        return [self._tokenize(text) for text in texts]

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


def _row(sides: list[Conversation], encode: Callable[[Conversation, int | None], Row], max_length: int | None) -> Row:
    chosen, *rejected = (encode(side, max_length) for side in sides)
    return replace(chosen, rejected=rejected[0].sequences) if rejected else chosen


def _learned(row: Row | None, max_length: int | None) -> list[TokenSequence]:
    """Nothing for a row that is skipped."""
    sequences = row.sequences + row.rejected if row else []
    return [] if max_length and any(len(one.tokens) > max_length for one in sequences) else sequences


def _question(conversation: Conversation, turn: int, prompt: str, answer: str) -> EvalPrompt:
    message, asked = conversation.messages[turn], _asked(conversation, turn)
    return EvalPrompt(prompt, answer, calls_of(message), conversation.tools, asked, split_answer(message)[1])


def _asked(conversation: Conversation, turn: int) -> str:
    return next((one["content"] for one in reversed(conversation.messages[:turn]) if one["role"] == "user"), "")
