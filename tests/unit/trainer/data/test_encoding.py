import pytest
from transformers import AutoTokenizer

from slurmtune_api.recipe import Recipe
from slurmtune_trainer.data.examples import UnusableRowError
from slurmtune_trainer.data.formats.registry import to_example
from slurmtune_trainer.data.tokenize.chat_template import training_template
from slurmtune_trainer.data.tokenize.encoder import Encoder
from slurmtune_trainer.hub.model_files import ModelFiles
from slurmtune_trainer.metrics.call_parsers import choose_parser
from slurmtune_trainer.metrics.tool_calls import is_exact
from support.tiny import FORECAST, make_tokenizer

# Each family's template, its end-of-sequence token, and the token that ends an answer.
FAMILIES = {
    "smollm2": ("<|im_end|>", "<|im_end|>"),
    "qwen2_5": ("<|im_end|>", "<|im_end|>"),
    "qwen3": ("<|im_end|>", "<|im_end|>"),
    "qwen3_coder": ("<|im_end|>", "<|im_end|>"),
    "llama3_1": ("<|eot_id|>", "<|eot_id|>"),
    "gemma": ("</s>", "<end_of_turn>"),
    "phi3": ("<|endoftext|>", "<|end|>"),
    "mistral": ("</s>", "</s>"),
    None: ("</s>", "</s>"),
}
CALL = {"name": "forecast", "arguments": {"city": "Zürich", "days": 2}}
DIALOGUE = {
    "tools": [FORECAST],
    "messages": [
        {"role": "system", "content": "SYSTEM"},
        {"role": "user", "content": "QUESTION"},
        {"role": "assistant", "tool_calls": [CALL | {"id": "abcdefghi"}]},
        {"role": "tool", "content": "RESULT", "tool_call_id": "abcdefghi"},
        {"role": "assistant", "content": "FIRST"},
        {"role": "user", "content": "THANKS"},
        {"role": "assistant", "content": "SECOND"},
    ],
}


def template_of(folder, family, text=None, variables=None, **data):
    tokenizer = make_tokenizer(family, FAMILIES[family][0])
    tokenizer.chat_template = text or tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    model = {"source": str(folder), "chatTemplateKwargs": variables or {}}
    return training_template(
        ModelFiles(folder, folder), Recipe(model=model, datasets=[{"source": "/d"}], data=data), has_tools=True
    )


def split(template, row):
    """The text that is trained, and the text that is not."""
    pairs = [pair for sequence in row.sequences for pair in zip(sequence.tokens, sequence.trained, strict=True)]
    return [template.tokenizer.decode([token for token, mark in pairs if mark == wanted]) for wanted in (True, False)]


@pytest.mark.parametrize("tool_format", ["native", "json"])
@pytest.mark.parametrize("family", FAMILIES)
def test_only_answers_and_their_end_tokens_are_trained(tmp_path, family, tool_format):
    template = template_of(tmp_path, family, toolFormat=tool_format)
    encoder = Encoder(template)
    row = encoder.encode(to_example(DIALOGUE))
    trained, context = split(template, row)
    end = FAMILIES[family][1]

    assert encoder.stop_token == end
    assert [trained.count(text) for text in ("Zürich", f"FIRST{end}", f"SECOND{end}", end)] == [1, 1, 1, 3]
    assert trained.endswith(end)
    for word in ("SYSTEM", "QUESTION", "RESULT", "THANKS", FORECAST["description"]):
        assert word in context
        assert word not in trained

    read = choose_parser(template.call_syntax, template.tokenizer, end, [row.question])
    assert is_exact(read(row.question.reference.removesuffix(end), row.question.tools).calls, [CALL])


def test_the_saved_tokenizer_renders_tools_in_plain_transformers(tmp_path):
    template = template_of(tmp_path / "base", "smollm2")
    template.tokenizer.save_pretrained(tmp_path / "tuned")
    conversation = to_example(DIALOGUE)
    prompt = AutoTokenizer.from_pretrained(tmp_path / "tuned").apply_chat_template(
        conversation.messages[:2], tools=conversation.tools, add_generation_prompt=True, tokenize=False
    )
    assert prompt == Encoder(template).encode(conversation).question.prompt


def test_a_chat_without_tools_renders_as_the_model_always_has(tmp_path):
    chat = DIALOGUE["messages"][5:]
    assert template_of(tmp_path, "smollm2").render(chat) == make_tokenizer().apply_chat_template(chat, tokenize=False)


def test_a_template_that_rewrites_earlier_answers_gets_a_sequence_for_each(tmp_path):
    rewriting = (
        "{% for m in messages %}{{ m.role }}: {{ '(earlier) ' if m.role == 'assistant' and not loop.last }}"
        "{{ m.content }}<|im_end|>{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
    )
    template = template_of(tmp_path, "smollm2", rewriting)
    row = Encoder(template).encode(to_example({"messages": DIALOGUE["messages"][5:] * 2}))
    assert len(row.sequences) == 2
    assert split(template, row)[0].replace(" ", "") == "SECOND<|im_end|>" * 2


def test_a_system_prompt_that_the_template_would_drop_from_answered_turns_is_kept(tmp_path):
    late = (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
        "{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    template = template_of(tmp_path, "mistral", late)
    row = Encoder(template).encode(to_example({"system": "SYSTEM", "instruction": "Q", "output": "A"}))
    assert split(template, row) == ["A</s>", "[INST]SYSTEM\n\nQ[/INST]"]


def test_an_answer_closes_the_thinking_that_its_prompt_opens(tmp_path):
    thinks = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|im_end|>{% endfor %}"
        "{{ '<assistant><think>' if add_generation_prompt }}"
    )
    row = Encoder(template_of(tmp_path, "smollm2", thinks)).encode(to_example(DIALOGUE))
    assert row.question.prompt.endswith("<assistant><think>")
    assert row.question.reference.startswith("</think>\n\n<tool_call>")


@pytest.mark.parametrize(("thinking", "trained_from"), [(True, "<think>"), (False, "SECOND")])
def test_scoring_uses_the_thinking_mode_of_training(tmp_path, thinking, trained_from):
    template = template_of(tmp_path, "qwen3", variables={"enable_thinking": thinking})
    row = Encoder(template).encode(to_example({"messages": DIALOGUE["messages"][5:]}))
    assert row.question.reference == split(template, row)[0]
    assert row.question.reference.startswith(trained_from)


def test_a_message_of_weight_zero_is_context_only(tmp_path):
    template, (question, answer) = template_of(tmp_path, "smollm2"), DIALOGUE["messages"][5:]
    messages = [question, {"role": "assistant", "content": "WRONG", "weight": 0}, question, answer]
    assert split(template, Encoder(template).encode(to_example({"messages": messages})))[0] == "SECOND<|im_end|>"


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (DIALOGUE | {"tools": []}, "does not offer"),
        ({"instruction": None, "output": "A"}, "prompt is empty"),
        ({"instruction": "Hi", "output": " "}, "no assistant answer"),
    ],
)
def test_rows_with_nothing_to_learn(tmp_path, row, cause):
    with pytest.raises(UnusableRowError, match=cause):
        Encoder(template_of(tmp_path, "smollm2")).encode(to_example(row))
