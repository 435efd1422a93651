"""How 0.1.0 found an answer. It is kept only to tell whether a recipe's rows, and so its fingerprint, are the same."""

from collections.abc import Iterator

from slurmtune_trainer.data.examples import Conversation, UnusableRowError
from slurmtune_trainer.data.formats.prompts import common_prefix
from slurmtune_trainer.data.tokenize.answers import end_of_last_tag
from slurmtune_trainer.data.tokenize.chat_template import TEMPLATE_ERRORS, ChatTemplate


def released_answers(template: ChatTemplate, conversation: Conversation, turns: list[int]) -> Iterator[tuple[str, str]]:
    """The prompt and the answer of each of those turns."""
    for turn in turns:
        try:
            prompt = template.render(conversation.messages[:turn], conversation.tools, prompt=True)
            text = template.render(conversation.messages[: turn + 1], conversation.tools)
        except TEMPLATE_ERRORS as error:
            raise UnusableRowError from error
        if not text.startswith(prompt):
            shared, last = common_prefix(prompt, text), conversation.messages[turn - 1]["content"].strip()
            if last in prompt and last not in shared:
                raise UnusableRowError
            prompt = text[: end_of_last_tag(shared)]
        yield prompt, text[len(prompt) :]
