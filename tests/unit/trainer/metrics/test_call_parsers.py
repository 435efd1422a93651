"""Generated text that no reference shows. data/test_round_trip.py parses the references of every template."""

import random

import pytest

from slurmtune_trainer.data.formats.tools import read_tools
from slurmtune_trainer.metrics.call_parsers import choose_parser, thinking_and_text
from slurmtune_trainer.metrics.call_syntaxes import PARSERS
from slurmtune_trainer.metrics.tool_calls import judge
from slurmtune_trainer.serving.catalog import ServedModel
from slurmtune_trainer.serving.chat_codec import ApiRequest, ChatCodec
from support.templates import byte_tokenizer, source_of
from support.tiny import FORECAST

TOOLS = read_tools([FORECAST])
CALL = {"name": "forecast", "arguments": {"city": "7", "days": 2}}
JSON = '{"city": "7", "days": 2}'
CALLS = {
    "mistral_medium_3_5": f"[TOOL_CALLS]forecast[ARGS]{JSON}",
    "olmo3_instruct": '<function_calls>forecast(city="7", days=2)</function_calls>',
    "llama4_python": '[forecast(city="7", days="2")]',
    "llama3_2": f'<|python_tag|>{{"name": "forecast", "parameters": {JSON}}}',
    "gptoss": f"<|channel|>commentary to=functions.forecast <|constrain|>json<|message|>{JSON}",
    "gemma4_v5": '<|tool_call>call:forecast{city:<|"|>7<|"|>,days:2}<tool_call|>',
    "glm5": "<tool_call>forecast<arg_key>city</arg_key><arg_value>7</arg_value>"
    "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>",
}


def codec_of(folder, name):
    byte_tokenizer(source_of(name)).save_pretrained(folder)
    return ChatCodec(ServedModel(name=name, tokenizer=str(folder), call_syntax="native", stop_token="</s>"), False)


@pytest.mark.parametrize(("name", "text"), CALLS.items())
def test_an_endpoint_reads_a_whole_call_and_no_other(tmp_path, name, text):
    codec = codec_of(tmp_path, name)
    assert codec.answer(text, TOOLS) == ("", [CALL])
    assert codec.answer(text[:-1], TOOLS) == (text[:-1], [])
    assert codec.answer(f"<think>{text}</think>No.", TOOLS)[1] == []


def test_an_endpoint_keeps_a_result_that_the_template_would_drop(tmp_path):
    messages = [{"role": "user", "content": "Rain?"}, {"role": "tool", "content": "dry"}]
    codec = codec_of(tmp_path, "gemma4_v5")
    assert "dry" in codec.tokenizer.decode(codec.prompt(ApiRequest(model="any", messages=messages), [], None))


def test_damaged_calls_never_raise():
    pick = random.Random(0)
    for _ in range(300):
        text, other = pick.choices(list(CALLS.values()), k=2)
        damaged = text[: pick.randrange(len(text))] + pick.choice(["", '"', "\\", "\\U99999999"])
        damaged += other[pick.randrange(len(other)) :]
        for parse in PARSERS.values():
            parsed = parse(damaged, TOOLS)
            assert parsed.attempted or not judge(parsed, [CALL], TOOLS)["validCalls"]


def test_a_syntax_that_no_parser_knows_is_not_scored():
    source = source_of("granite").replace("<|tool_call|>{{ calls | tojson }}", "CALL {{ calls[0].values() | list }}")
    assert choose_parser("native", byte_tokenizer(source), "<|eot|>", []) is None


@pytest.mark.parametrize(
    ("name", "prompt", "text", "thinking", "said"),
    [
        ("qwen3", "", "<think>\nHm.\n</think>\n\nNo.<|im_end|>", "Hm.", "No."),
        ("qwen3", "", "No.</s>", "", "No."),
        ("qwen3", "", "<|dry|><|endoftext|>", "", "<|dry|>"),
        ("qwen3", "", "<think>\nIt may be 4", "It may be 4", ""),
        ("qwen3", "<think>\n", "It may be 4", "It may be 4", ""),
        ("qwen3", "<think>\n", "Hm.\n</think>\n\nNo.", "Hm.", "No."),
        ("gptoss", "", "<|channel|>analysis<|message|>It may be 4", "It may be 4", ""),
        ("gptoss", "", "<|channel|>analysis<|message|>Hm.<|end|>" + CALLS["gptoss"] + "<|call|>", "Hm.", ""),
        ("gptoss", "", "No.<|return|>", "", "No."),
    ],
)
def test_an_answers_text_has_no_thinking_and_no_end_token(name, prompt, text, thinking, said):
    tokenizer = byte_tokenizer(source_of(name))
    tokenizer.add_tokens(["<|dry|>", "<|endoftext|>"], special_tokens=True)
    assert thinking_and_text(text, tokenizer, "<|im_end|>", prompt) == (thinking, said)
