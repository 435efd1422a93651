"""Named cases of what templates lose. test_round_trip.py has the rule behind them."""

from contextlib import suppress

import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from slurmtune_trainer.data.examples import Conversation, Document, Pair, UnusableRowError
from slurmtune_trainer.data.formats.tools import read_tools
from slurmtune_trainer.data.tokenize.chat_template import ChatTemplate
from slurmtune_trainer.data.tokenize.encoder import Encoder
from support.templates import byte_tokenizer, shown, source_of, template_for
from support.tiny import FORECAST

TOOLS = read_tools([FORECAST])


def user(text="Rain?"):
    return {"role": "user", "content": text}


def answer(text="No.", *cities, **fields):
    calls = [{"type": "function", "function": {"name": "forecast", "arguments": {"city": city}}} for city in cities]
    return {"role": "assistant", "content": text, **fields} | ({"tool_calls": calls} if calls else {})


SYSTEM, RESULT = {"role": "system", "content": "Be brief."}, {"role": "tool", "content": "dry"}
THOUGHTFUL, TAGGED = answer(reasoning_content="Blue sky."), answer("<think>\nBlue sky.\n</think>\n\nNo.")


@pytest.fixture
def encode(tmp_path):
    def encode(name, *messages, source=None, reasoning="template", **options):
        tools = TOOLS if any("tool_calls" in message for message in messages) else []
        has_thinking = any("reasoning_content" in one or "<think>" in one["content"] for one in messages)
        has_tools = bool(tools) or any(message["role"] == "tool" for message in messages)
        encode.template = template_for(
            tmp_path,
            source or source_of(name),
            has_tools=has_tools,
            has_thinking=has_thinking,
            reasoning=reasoning,
            **options,
        )
        encode.encoder = Encoder(encode.template, reasoning)
        return shown(encode.template, encode.encoder.encode(Conversation(list(messages), tools)))

    return encode


@pytest.mark.parametrize("message", [THOUGHTFUL, TAGGED], ids=["field", "tags"])
@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("deepseek_r1_distill", "<think>\n⟦Blue sky.\n</think>\n\nNo."),
        ("deepseekv3_v5", "<think>⟦Blue sky.\n</think>\n\nNo."),
        ("cuts_thinking", "<think>\n⟦Blue sky.\n</think>\n\nNo."),
        ("qwen3_5_nothink", "<think>\n⟦Blue sky.\n</think>\n\nNo."),
        ("gptoss", "⟦<|channel|>analysis<|message|>Blue sky.<|end|><|start|>assistant<|channel|>final<|message|>No."),
        ("gemma4_v7", "model\n⟦<|channel>thought\nBlue sky.<channel|>No."),
    ],
)
def test_thinking_is_trained_as_the_model_writes_it(encode, name, ending, message):
    (text,) = encode(name, user(), message)
    assert (ending in text, encode.encoder.warnings()) == (True, [])


def test_the_saved_template_turns_thinking_on_unless_told_otherwise(encode, tmp_path):
    encode("deepseekv3_v5", user(), THOUGHTFUL)
    encode.template.tokenizer.save_pretrained(tmp_path / "tuned")
    saved = AutoTokenizer.from_pretrained(tmp_path / "tuned")
    assert ChatTemplate(saved, {}).render([user()], prompt=True).endswith("><think>")
    assert ChatTemplate(saved, {"thinking": False}).render([user()], prompt=True).endswith("</think>")


@pytest.mark.parametrize(
    ("name", "options", "trained", "warning"),
    [
        ("qwen2_5", {}, "No.", "data.reasoning to inline"),
        ("gemma3", {}, "No.", "data.reasoning to inline"),
        ("qwen3", {"variables": {"enable_thinking": False}}, "No.", "chatTemplateKwargs"),
        ("qwen2_5", {"reasoning": "inline"}, TAGGED["content"], None),
        ("qwen3", {"reasoning": "inline"}, TAGGED["content"], None),
        ("qwen2_5", {"reasoning": "drop"}, "No.", None),
        ("qwen3", {"reasoning": "drop"}, "<think>\n\n</think>\n\nNo.", None),
    ],
)
def test_thinking_is_left_out_only_when_asked_or_with_a_warning(encode, name, options, trained, warning):
    (text,) = encode(name, user(), THOUGHTFUL, **options)
    assert text.endswith(f"⟦{trained}{encode.encoder.stop_token}⟧")
    assert [warning in one for one in encode.encoder.warnings()] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("name", "messages", "last"),
    [
        ("gemma4_v5", [user(), answer("Let me see.", "Oslo"), RESULT, answer()], "⟦No.<turn|>⟧"),
        ("gemma4_v5", [user(), RESULT, answer()], "dry\n</tool_response><turn|>\n<|turn>model\n⟦No.<turn|>⟧"),
        (
            "gptoss",
            [user(), answer("", "Oslo", reasoning_content="Look."), RESULT, answer()],
            "assistant⟦<|channel|>final<|message|>No.<|return|>⟧",
        ),
        ("lfm2_2_5_v2", [user(), THOUGHTFUL, user(), THOUGHTFUL], "\n⟦<think>Blue sky.</think>No.<|im_end|>⟧"),
        ("inkling", [user(), THOUGHTFUL], "No.<|end_message|><|content_model_end_sampling|>⟧"),
    ],
)
def test_each_answer_is_trained_alone_after_its_own_prompt(encode, name, messages, last):
    assert encode(name, *messages)[-1].endswith(last)


@pytest.mark.parametrize(
    ("name", "message", "lost"),
    [
        ("gptoss", answer("", "Oslo", "Oslo"), "one of several tool calls"),
        ("llama3_2", answer("a", "Oslo"), "the text beside a tool call"),
    ],
)
def test_a_loss_is_seen_though_the_text_is_there_by_accident(encode, name, message, lost):
    with pytest.raises(UnusableRowError, match=f"leaves out {lost}; set data.toolFormat to json"):
        encode(name, user(), message)


def test_a_short_message_that_is_dropped_is_not_found_in_the_templates_own_text(encode):
    forgetful = (
        "In 2024: {% for m in messages[-2:] %}<|{{ m.role }}|>{{ m.content }}<|eot|>{% endfor %}"
        "{{ '<|assistant|>' if add_generation_prompt }}"
    )
    with pytest.raises(UnusableRowError, match=r"leaves out a user's message; set model\.chatTemplate"):
        encode("", user("4"), answer("a"), user("4"), answer("a"), source=forgetful)


def test_a_loss_that_depends_on_the_text_is_seen(encode):
    cut = source_of("qwen2").replace("message['content']", "message['content'][:40]")
    assert encode("", user(), answer(), source=cut)
    with pytest.raises(UnusableRowError, match="leaves out a user's message"):
        encode("", user("Will it rain tomorrow, or the day after, in Oslo?"), answer(), source=cut)


@pytest.mark.parametrize(
    ("name", "messages", "is_as_released"),
    [
        ("qwen2_5", [SYSTEM, SYSTEM, user(), THOUGHTFUL], True),
        ("qwen3", [user(), TAGGED, user(), THOUGHTFUL], True),
        ("deepseek_r1_distill", [user(), TAGGED], True),
        ("llama3_2", [user(), answer("", "Oslo", "Lima")], True),
        ("gptoss", [user(), answer("", "Oslo", "Lima")], False),
        ("deepseek_r1_distill", [user(), answer()], False),
        ("deepseekv3_v5", [user(), TAGGED], False),
        ("gemma3", [SYSTEM, SYSTEM, user(), answer()], False),
    ],
)
def test_only_rows_that_differ_from_0_1_0_change_the_fingerprint(encode, name, messages, is_as_released):
    with suppress(UnusableRowError):
        encode(name, *messages)
    assert (encode.encoder.corrections is None) == is_as_released


def test_both_answers_of_a_pair_are_checked(tmp_path):
    encoder = Encoder(template_for(tmp_path, source_of("llama3_2")))
    with pytest.raises(UnusableRowError, match="text beside a tool call"):
        encoder.encode(Pair([user()], [answer("", "Oslo")], [answer("Perhaps.", "Lima")], TOOLS))
    assert encoder.corrections


def test_a_prompt_without_an_answer_is_the_prompt_of_training(tmp_path):
    template, messages = template_for(tmp_path, source_of("gemma3")), [SYSTEM, SYSTEM, user(), answer(), user("Sure?")]
    asked = Encoder(template).prompt_of(Conversation(messages, TOOLS))
    trained = Encoder(template).encode(Conversation([*messages, answer()], TOOLS)).question
    assert (asked.prompt, asked.asked, asked.answer) == (trained.prompt, "Sure?", None)


def test_text_that_has_its_start_token_gets_no_second():
    tokenizer = byte_tokenizer(source_of("llama3"))
    start = tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", start)])
    encoder = Encoder(ChatTemplate(tokenizer, {}))
    plain = encoder.as_text(Document("Rain?"))
    assert (plain.count(start), encoder.corrections) == (1, None)
    assert encoder.as_text(Document("<s>Rain?")) == plain
    assert encoder.corrections
