"""Makes a template take turns in an order that it would drop or refuse, such as a second system message.

The repairs are Jinja and become part of the saved template, so that a served model gets the prompt that it learned.
They change nothing in a conversation that `is_regular`.
"""

from importlib.resources import files
from itertools import pairwise

from slurmtune_trainer.data.examples import Json, calls_of
from slurmtune_trainer.data.tokenize.chat_template import ChatTemplate

# Each repair in turns.jinja, with the orders of roles that show whether a template needs it.
_PROBES = {
    "repeated_system": ["system system user"],
    "repeated_user": ["user user"],
    "repeated_assistant": ["user assistant assistant user"],
    "late_system": ["system user assistant system user", "user system"],
    "result_without_call": ["user tool", "user assistant tool"],
    "greeting": ["assistant user"],
}
_REGULAR_STEPS = {("user", "assistant"), ("assistant", "user"), ("tool", "tool"), ("tool", "assistant")}


def is_regular(messages: list[Json]) -> bool:
    """Whether user and assistant alternate after at most one system message, and results follow calls."""
    turns = messages[1:] if messages[0]["role"] == "system" else messages
    return all(turn["role"] == "user" for turn in turns[:1]) and all(
        (one["role"], following["role"]) in _REGULAR_STEPS or (following["role"] == "tool" and calls_of(one))
        for one, following in pairwise(turns)
    )


def repair_turns(template: ChatTemplate) -> None:
    """Adds the repairs that it needs to the tokenizer's template."""
    needed = [name for name, orders in _PROBES.items() if not all(_renders(template, order) for order in orders)]
    if needed:
        repairs = files(__package__).joinpath("turns.jinja").read_text(encoding="utf-8")
        template.tokenizer.chat_template = template.source_with(f"{{%- set repairs = {needed} -%}}\n{repairs}")


def _renders(template: ChatTemplate, order: str) -> bool:
    messages = [{"role": role, "content": f"probe{number}x"} for number, role in enumerate(order.split())]
    prompt = template.try_render(messages, prompt=True)
    return all(message["content"] in prompt for message in messages)
