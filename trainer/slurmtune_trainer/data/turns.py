"""Which turns of a conversation are trained, and which one is asked when a model is scored."""

from slurmtune_trainer.data.conversation import Conversation, Json, UnusableRowError, calls_of


def asked_turn(conversation: Conversation) -> int:
    """The first turn that calls a tool says most about the model; failing that, the last one."""
    turns = trained_turns(conversation)
    return next((turn for turn in turns if calls_of(conversation.messages[turn])), turns[-1])


def check_calls(conversation: Conversation) -> None:
    offered = {tool["function"]["name"] for tool in conversation.tools}
    if any(call["name"] not in offered for message in conversation.messages for call in calls_of(message)):
        raise UnusableRowError("it calls a tool that it does not offer")


def trained_turns(conversation: Conversation) -> list[int]:
    turns = [turn for turn, message in enumerate(conversation.messages) if turn and _is_trained(message)]
    if not any(message["content"].strip() for message in conversation.messages if message["role"] != "assistant"):
        raise UnusableRowError("its prompt is empty")
    if not turns:
        raise UnusableRowError("it has no assistant answer after a prompt")
    return turns


def _is_trained(message: Json) -> bool:
    has_answer = bool(message["content"].strip() or calls_of(message))
    return message["role"] == "assistant" and message.get("weight") != 0 and has_answer
