"""Tokenizes a row of which only the prompt is needed. Its answer, if it has one, is the reference."""

from contextlib import suppress
from dataclasses import replace

from transformers import PreTrainedTokenizerBase

from slurmtune_trainer.data.examples import Conversation, Document, Example, Pair, TooLongError, UnusableRowError
from slurmtune_trainer.data.store import Row
from slurmtune_trainer.data.tokenize.encoder import Encoder
from slurmtune_trainer.data.tokenize.lengths import check_length


class PromptEncoder:
    def __init__(
        self, encoder: Encoder, tokenizer: PreTrainedTokenizerBase, max_length: int, context: int | None
    ) -> None:
        self._encoder, self._tokenizer, self._context = encoder, tokenizer, context
        self._max_length = min(max_length, context or max_length)
        self._long_references = 0

    def encode(self, example: Example) -> Row:
        """A prompt that is only somewhat longer than data.maxLength is returned, as by `Encoder.encode`."""
        if isinstance(example, Document):
            raise UnusableRowError("it is plain text, with no prompt; name the prompt's column in place of the text's")
        row = self._with_reference(example)
        assert row.question
        check_length(self._tokenizer, row.question.prompt, self._max_length)
        prompt = self._tokenizer.encode(row.question.prompt, add_special_tokens=False, verbose=False)
        if self._context and len(prompt) >= self._context:
            raise UnusableRowError(f"its prompt leaves no room for an answer in the model's {self._context} positions")
        self._long_references += bool(row.question.reference and not row.sequences and len(prompt) <= self._max_length)
        return replace(row, prompt=prompt)

    def _with_reference(self, example: Conversation | Pair) -> Row:
        conversation = example.continued(example.chosen) if isinstance(example, Pair) else example
        conversation.check_calls()
        if not conversation.is_answered:
            question = self._encoder.prompt_of(conversation)
            if not question.asked.strip() and any(turn["role"] == "user" for turn in conversation.messages):
                raise UnusableRowError("its prompt is empty")
            return Row([], replace(question, answer=""))
        with suppress(TooLongError):
            row = self._encoder.encode(example, self._max_length)
            if all(len(sequence.tokens) <= self._max_length for sequence in row.sequences + row.rejected):
                return row
        return Row([], self._encoder.question_of(conversation))

    def warnings(self) -> list[str]:
        """About the rows so far."""
        found = f"{self._long_references} rows are over {self._max_length} tokens with their answers"
        return [f"{found}. They are used, but do not count in loss and accuracy."] * bool(self._long_references)
