"""Turns generated tokens into what graders are given. Rewards and scores both do it here, so that they agree."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from slurmtune_api.base import Json
from slurmtune_trainer.data.store import DataInfo, EvalPrompt
from slurmtune_trainer.metrics.call_parsers import answer_text, choose_parser
from slurmtune_trainer.metrics.questions import answer_record
from slurmtune_trainer.metrics.records import Answer


class AnswerReader:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, data: DataInfo, examples: Sequence[EvalPrompt], variables: Json
    ) -> None:
        """The references of `examples` help to choose the parser of calls. `variables` are the chat template's."""
        self._tokenizer, self._stop = tokenizer, data.stop_token
        self._parse = choose_parser(data.call_syntax, tokenizer, self._stop, examples, variables)

    def read(self, prompt: EvalPrompt, tokens: list[int], *, capped: bool = False) -> Answer:
        generated = str(self._tokenizer.decode(tokens)).removesuffix(self._stop)
        # Tokens from 0.1.0 have the reference only as the template writes it.
        is_raw = prompt.calls or prompt.answer is None
        text = generated if is_raw else answer_text(generated, self._tokenizer, self._stop, prompt.prompt)
        parsed = self._parse(generated, prompt.tools) if self._parse else None
        answer = answer_record(prompt, text, parsed, self._stop)
        answer.capped, answer.generated = capped, None if generated == text else generated
        return answer
