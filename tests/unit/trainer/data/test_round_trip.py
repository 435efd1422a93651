"""What goes into a template comes out. The oracle knows only each text's own word, and Transformers' rendering."""

import json
import os
import re
import zlib

import pytest

from slurmtune_trainer.data.examples import UnusableRowError
from slurmtune_trainer.data.tokenize.encoder import Encoder
from slurmtune_trainer.metrics.call_parsers import answer_text, choose_parser
from support.templates import OWN_TEMPLATES, TRL_TEMPLATES, WORD, conversation, shown, source_of, template_for

CONVERSATIONS = int(os.environ.get("CONVERSATIONS", "8"))
THINK_TAGS = re.compile(r"<think>.*</think>\s*", re.DOTALL)


def words(value):
    return set(WORD.findall(json.dumps(value)))


def said(message):
    return words([THINK_TAGS.sub("", message["content"]), message.get("tool_calls")])


def assert_trained_whole(template, encoder, chat, row):
    texts, thinking_is_dropped = shown(template, row), bool(encoder.warnings())
    turns = [turn for turn, one in enumerate(chat.messages) if one["role"] == "assistant" and one.get("weight") != 0]
    trained = WORD.findall("".join(part for text in texts for part in re.findall("⟦(.*?)⟧", text, re.DOTALL)))
    assert len(trained) == len(set(trained))
    assert set(trained) <= words([chat.messages[turn] for turn in turns])

    for turn in turns:
        message, history = chat.messages[turn], chat.messages[:turn]
        assert (said(message) if thinking_is_dropped else words(message)) <= set(trained)
        served = template.tokenizer.apply_chat_template(
            history, tools=chat.tools or None, add_generation_prompt=True, tokenize=False
        )
        assert words(chat.tools).union(*map(said, history)) <= words(served)
        # Think tags in earlier turns are moved to where the template reads thinking, and a clock never repeats.
        if not any("<think>" in one["content"] for one in history) and "%f" not in template.tokenizer.chat_template:
            assert any(is_trained_after(served, text) for text in texts)


def is_trained_after(prompt, text):
    marks = [mark.start() - number for number, mark in enumerate(re.finditer("[⟦⟧]", text))]
    spans = zip(marks[::2], marks[1::2], strict=True)
    return re.sub("[⟦⟧]", "", text).startswith(prompt) and any(start <= len(prompt) < end for start, end in spans)


def assert_scored(template, encoder, parse, chat, question):
    generated = question.reference.removesuffix(encoder.stop_token)
    parsed = parse(generated, question.tools)
    assert (parsed.calls, parsed.attempted) == (question.calls, bool(question.calls))
    assert question.answer.strip() == THINK_TAGS.sub("", chat.messages[chat.eval_turn()]["content"]).strip()
    if not question.calls:
        text = answer_text(question.reference, template.tokenizer, encoder.stop_token, question.prompt)
        assert text == question.answer.strip()


def run_through(folder, name, chats, **data):
    """Returns the conversations that are skipped, with the causes."""
    template, skipped = template_for(folder, source_of(name), has_thinking=True, **data), []
    encoder = Encoder(template, data.get("reasoning", "template"))
    parse = choose_parser(template.call_syntax, template.tokenizer, encoder.stop_token, [])
    for chat in chats:
        try:
            row = encoder.encode(chat)
        except UnusableRowError as cause:
            skipped.append((chat, str(cause)))
        else:
            assert_trained_whole(template, encoder, chat, row)
            assert_scored(template, encoder, parse, chat, row.question)
    return skipped


@pytest.mark.slow
@pytest.mark.parametrize("name", [*TRL_TEMPLATES, *OWN_TEMPLATES])
def test_a_conversation_is_trained_whole_or_skipped_with_advice_that_works(tmp_path, name):
    chats = [conversation(zlib.crc32(name.encode()) + number) for number in range(CONVERSATIONS)]
    skipped = run_through(tmp_path / "native", name, chats)
    assert [cause for _, cause in skipped if not cause.endswith("set data.toolFormat to json")] == []
    if skipped:
        assert run_through(tmp_path / "json", name, [chat for chat, _ in skipped], toolFormat="json") == []
