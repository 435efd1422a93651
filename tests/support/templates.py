"""Chat templates with tokenizers to match, and generated conversations to run through them."""

import random
import re
from importlib.resources import files
from itertools import count, groupby

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from slurmtune_api.recipe import Recipe
from slurmtune_trainer.data.examples import Conversation
from slurmtune_trainer.data.tokenize.chat_template import training_template
from slurmtune_trainer.hub.model_files import ModelFiles
from support.tiny import chat_template

TRL_TEMPLATES = sorted(
    path.name.removesuffix(".jinja")
    for path in files("trl").joinpath("chat_templates").iterdir()
    if path.name.endswith(".jinja") and not path.name.endswith("_training.jinja")
)


def _with_calls(calls):
    """A small template that writes a message's calls by the Jinja in `calls`."""
    return (
        "{{ '<|tools|>' ~ tools | tojson ~ '<|eot|>' if tools }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% if m.tool_calls %}{% set calls = m.tool_calls | map(attribute='function') | list %}"
        f"{calls}{{% endif %}}<|eot|>{{% endfor %}}{{{{ '<|assistant|>' if add_generation_prompt }}}}"
    )


def _each(call):
    return _with_calls(f"{{% for c in calls %}}{call}{{% endfor %}}")


# Model-written, after the call syntaxes of families that TRL has no template for.
OWN_TEMPLATES = {
    "llama4_json": _with_calls(
        "<|python_start|><|python_end|>"
        "{% for c in calls %}{{ {'name': c.name, 'parameters': c.arguments} | tojson }}{% endfor %}"
    ),
    "llama4_python": _with_calls(
        "{{ '\\n' if m.content }}[{% for c in calls %}{{ c.name }}({% for key, value in c.arguments.items() %}"
        '{{ key }}="{{ value }}"{{ ", " if not loop.last }}{% endfor %}){{ ", " if not loop.last }}{% endfor %}]'
    ),
    "mistral_list": _with_calls("[TOOL_CALLS] {{ calls | tojson }}"),
    "mistral_ids": _each("[TOOL_CALLS]{{ c.name }}[CALL_ID]a1b2c3d4e[ARGS]{{ c.arguments | tojson }}"),
    "granite": _with_calls("<|tool_call|>{{ calls | tojson }}"),
    "command": _with_calls(
        "<|START_ACTION|>[{% for c in calls %}"
        "{{ {'tool_call_id': loop.index, 'tool_name': c.name, 'parameters': c.arguments} | tojson }}"
        "{{ ',' if not loop.last }}{% endfor %}]<|END_ACTION|>"
    ),
    "kimi": _each(
        "<|tool_call_begin|>functions.{{ c.name }}:{{ loop.index0 }}<|tool_call_argument_begin|>"
        "{{ c.arguments | tojson }}<|tool_call_end|>"
    ),
    "minimax": _each(
        '<invoke name="{{ c.name }}">{% for key, value in c.arguments.items() %}'
        '<parameter name="{{ key }}">{{ value if value is string else value | tojson }}</parameter>'
        "{% endfor %}</invoke>"
    ),
    "cuts_thinking": (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content.split('</think>')[-1] }}<|eot|>{% endfor %}"
        "{{ '<|assistant|><think>\\n' if add_generation_prompt }}"
    ),
    # The time changes between any two renderings, as the date does at midnight.
    "clock": "{{ strftime_now('%Y %f') }}" + _each("<tool_call>{{ c | tojson }}</tool_call>"),
    "escapes": _each("<tool_call>{{ c | tojson }}</tool_call>").replace(
        "{{ m.content }}", "{{ m.content if m.role == 'assistant' else m.content | tojson(ensure_ascii=true) | e }}"
    ),
}
_SPECIAL = re.compile(r"<[|｜][^<>\s'\"{}]+>|<\w+\|>|<(?:start|end)_of_\w+>|</s>|</assistant>")  # noqa: RUF001


def source_of(name):
    return OWN_TEMPLATES.get(name) or chat_template(name)


def byte_tokenizer(source):
    """One token for each byte, so that a mask can end anywhere, and one for each of the template's marks."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({character: number for number, character in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    core.add_special_tokens(sorted(set(_SPECIAL.findall(source))))
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=source)


def template_for(folder, source, *, has_tools=True, has_thinking=False, variables=None, **data):
    byte_tokenizer(source).save_pretrained(folder)
    model = {"source": str(folder), "chatTemplateKwargs": variables or {}}
    recipe = Recipe(model=model, datasets=[{"source": "/d"}], data=data)
    return training_template(ModelFiles(folder, folder), recipe, has_tools, has_thinking)


def shown(template, row):
    """Each sequence as text, with ⟦ ⟧ around what is trained."""

    def runs(sequence):
        for trained, pairs in groupby(zip(sequence.tokens, sequence.trained, strict=True), key=lambda pair: pair[1]):
            text = template.tokenizer.decode([token for token, _ in pairs])
            yield f"⟦{text}⟧" if trained else text

    return ["".join(runs(sequence)) for sequence in row.sequences]


WORD = re.compile(r"w\d+w")
_ODD_TEXTS = ["{}", "{}", " {} \n", 'It\'s "{}"', "{}\n\tC:\\new & <b>", "Zürich 北京 🙂 {}", "```\n{}\n```"]


def conversation(seed):
    """Every text in it holds a WORD that no other has."""
    pick, numbers = random.Random(seed), count()

    def text():
        return pick.choice(_ODD_TEXTS).format(f"w{next(numbers)}w")

    def say(role):
        return {"role": role, "content": text()}

    def maybe(chance, make):
        return [make()] if pick.random() < chance else []

    values = {
        "string": lambda: text().strip(),
        "integer": lambda: pick.randint(-5, 5),
        "boolean": lambda: pick.random() < 0.5,
        "array": lambda: [text().strip(), 2.5, True],
        "object": lambda: {"inner": {"list": [1, "7"], "text": text().strip()}},
    }

    def tool(name):
        properties = {f"a_{kind}": {"type": kind, "description": text()} for kind in pick.sample(sorted(values), 3)}
        parameters = {"type": "object", "properties": properties}
        return {"type": "function", "function": {"name": name, "description": text(), "parameters": parameters}}

    def call():
        function = pick.choice(tools)["function"]
        schemas = list(function["parameters"]["properties"].items())[: pick.randint(0, 3)]
        arguments = {key: values[schema["type"]]() for key, schema in schemas}
        made = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        return made | ({"id": f"{next(numbers):09}"} if has_ids else {})

    def answer(calls=()):
        message = {"role": "assistant", "content": text() if not calls or pick.random() < 0.3 else ""}
        if thinking == "field" and pick.random() < 0.8:
            message["reasoning_content"] = text()
        elif thinking == "tags" and pick.random() < 0.8:
            message["content"] = f"<think>\n{text()}\n</think>\n\n{message['content']}"
        return message | ({"tool_calls": calls} if calls else {}) | ({"weight": 0} if pick.random() < 0.1 else {})

    tools = [tool(name) for name in ("look_up", "maps.route-to")[: pick.choice([0, 1, 1, 2])]]
    thinking, has_ids, odd = pick.choice([None, "field", "field", "tags"]), pick.random() < 0.5, pick.choice([0, 0.25])
    messages = maybe(0.5, lambda: say("system")) + maybe(2 * odd, lambda: say("system"))
    messages += maybe(odd / 2, lambda: say("assistant") | {"weight": 0})
    for _ in range(pick.randint(1, 3)):
        messages += [say("user"), *maybe(odd, lambda: say(pick.choice(["user", "system", "tool"])))]
        while tools and pick.random() < 0.45:
            calls = [call() for _ in range(pick.choice([1, 1, 2]))]
            messages.append(answer(calls))
            messages += [say("tool") | ({"tool_call_id": one["id"]} if has_ids else {}) for one in calls]
        messages += [answer(), *maybe(odd / 2, answer)]
    messages[-1].pop("weight", None)
    return Conversation(messages, tools)
