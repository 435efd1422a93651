"""Converts examples to rows of OpenAI's fine-tuning format."""

import json
from itertools import chain, count

from slurmtune_trainer.data.examples import Conversation, Document, Example, Json


def to_openai(example: Example) -> Json:
    if isinstance(example, Document):
        return {"text": example.text}
    tools = {"tools": example.tools} if example.tools else {}
    if isinstance(example, Conversation):
        return {"messages": _with_ids(example.messages)} | tools
    # Each answer may hold the results of calls in the prompt.
    shared = len(example.prompt)
    chosen, rejected = (_with_ids(example.prompt + example.chosen), _with_ids(example.prompt + example.rejected))
    return {
        "input": {"messages": chosen[:shared]} | tools,
        "preferred_output": chosen[shared:],
        "non_preferred_output": rejected[shared:],
    }


def _with_ids(given: list[Json]) -> list[Json]:
    """Copies in which each call has an id and its arguments as text, and each result has the id of its call."""
    taken = {call.get("id") for message in given for call in message.get("tool_calls", [])}
    # Nine letters and digits, the only form that Mistral's templates take.
    new_ids = (name for number in count(1) if (name := f"call{number:05}") not in taken)
    messages = [dict(message) for message in given]
    pending: list[Json] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [_call(call, call.get("id") or next(new_ids)) for call in calls]
            pending = list(message["tool_calls"])
        elif message["role"] == "tool":
            answered: Json = _take_answered(pending, message) if pending else {"id": next(new_ids)}
            if answered["id"] not in taken:
                answered["id"] = message.get("tool_call_id", answered["id"])
            message.setdefault("tool_call_id", answered["id"])
    return messages


def _call(call: Json, its_id: str) -> Json:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {"id": its_id, "type": "function", "function": call["function"] | {"arguments": arguments}}


def _take_answered(pending: list[Json], result: Json) -> Json:
    """The call with the result's id, or else with its name, or else the first."""
    by_id = (index for index, call in enumerate(pending) if call["id"] == result.get("tool_call_id"))
    by_name = (index for index, call in enumerate(pending) if call["function"]["name"] == result.get("name"))
    return pending.pop(next(chain(by_id, by_name), 0))
