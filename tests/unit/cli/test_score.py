import json
import re
import socket
import sys

import pytest

from slurmtune_cli import server as client
from slurmtune_cli.main import main
from support.chat_server import chat_server, refuses, says
from support.tiny import FORECAST, write_jsonl, xlam_rows

KEY = "sk-not-a-real-key"
OSLO = {"name": "forecast", "arguments": {"city": "Oslo", "days": 0}}
TAGGED = f"<tool_call>{json.dumps(OSLO)}</tool_call>"


@pytest.fixture
def server():
    with chat_server() as server:
        yield server


@pytest.fixture
def score(server, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(client, "BACKOFF_SECONDS", (0, 0))
    monkeypatch.setenv("OPENAI_API_KEY", KEY)

    def score(source, answer, *options, status=0, prints=False):
        """The result, if there is one, and what went to standard error."""
        server.answer = answer if callable(answer) else lambda _: answer
        command = ["score", source, "--url", server.url, "--model", "tuned", "-o", "json", *options]
        monkeypatch.setattr(sys, "argv", ["slurmtune", *map(str, command)])
        ended, (out, err) = main(), capsys.readouterr()
        assert (ended, bool(out)) == (status, status == 0 or prints), err
        assert KEY not in out + err
        return json.loads(out or "null"), err

    return score


@pytest.fixture
def oslo(tmp_path):
    return write_jsonl(tmp_path / "oslo.jsonl", xlam_rows(1))


def wire(call):
    return {"type": "function", "function": call | {"arguments": json.dumps(call["arguments"])}}


def sends(arguments, name="forecast"):
    return says({"function": {"name": name, "arguments": arguments}})


def test_the_result_has_a_runs_metrics(score, server, xlam):
    result, err = score(xlam, says(wire(OSLO)), "--prompts", 4, "--max-new-tokens", 50)
    assert result == {
        "headline": "calls 25%",
        "validCalls": 1,
        "exactCalls": 0.25,
        "prompts": 4,
        "samples": {"validCalls": 4, "exactCalls": 4},
        "intervals": {"validCalls": [0.5101, 1], "exactCalls": [0.0456, 0.6994]},
        "cappedAnswers": 0,
    }
    assert {(r["model"], r["temperature"], r["max_tokens"]) for r in server.requests} == {("tuned", 0, 50)}
    assert (server.key, err) == (f"Bearer {KEY}", "")


ANSWERS = {
    "arguments as an object": (sends(OSLO["arguments"]), 1, ""),
    "fenced arguments": (sends('```json\n{"city": "Oslo"}\n```'), 0, ""),
    "Python's quotes": (sends("{'city': 'Oslo'}"), 0, ""),
    "arguments encoded twice": (sends(json.dumps('{"city": "Oslo"}')), 0, ""),
    "a number as text": (sends('{"city": "Oslo", "days": "0"}'), 0, ""),
    "an invented tool": (sends('{"city": "Oslo"}', "weather"), 0, ""),
    "a broken call left over": (says(wire(OSLO), content="<tool_call>{"), 0, ""),
    "tags in content": (says(content=TAGGED), 1, "tool parser"),
    "a list in content": (says(content=json.dumps([OSLO])), 1, "tool parser"),
    "fenced tags in content": (says(content=f"```\n{TAGGED}\n```"), 0, "tool parser"),
    "cut off": (says(content="Let me", finish="length"), 0, "--max-new-tokens"),
}


@pytest.mark.parametrize(("answer", "right", "warning"), ANSWERS.values(), ids=ANSWERS)
def test_answers_are_judged_as_they_stand(score, oslo, answer, right, warning):
    result, err = score(oslo, answer)
    assert (result["validCalls"], result["exactCalls"]) == (right, right)
    assert result["cappedAnswers"] == ("--max" in warning)
    assert warning in err if warning else not err


def test_the_first_trained_call_is_asked_or_else_the_last_turn(score, server, tmp_path):
    def turn(role, content):
        return {"role": role, "content": content}

    call = {"role": "assistant", "tool_calls": [wire(OSLO)]}
    chat = [turn("user", "Hi"), turn("assistant", "Hello"), turn("user", "Well?")]
    used = [turn("user", "Oslo?"), call | {"weight": 0}, turn("tool", "Cold"), turn("user", "Again")]
    stray = call | {"tool_calls": [wire(OSLO | {"name": "weather"})]}
    talks = [[*used, call, turn("tool", "Cold"), turn("assistant", "Cold")], [*chat, chat[1]], [*chat, stray]]
    rows = [{"messages": chat[:2]}, *({"messages": messages, "tools": [FORECAST]} for messages in talks)]
    result, err = score(write_jsonl(tmp_path / "talks.jsonl", rows), says(wire(OSLO)), "--concurrency=1")
    assert (result["prompts"], result["exactCalls"], result["falseCalls"], result["exactMatch"]) == (3, 1, 1, 0)
    assert "tools" not in server.requests.pop(0)
    assert "line 4: skipped" in err
    (_, called, returned, last), plain = (request["messages"] for request in server.requests)
    assert (last, plain) == (used[-1], chat)
    assert "weight" not in called
    assert called["tool_calls"][0]["id"] == returned["tool_call_id"]
    assert json.loads(called["tool_calls"][0]["function"]["arguments"]) == OSLO["arguments"]


def test_a_request_is_rewritten_for_a_server_as_strict_as_openais(score, tmp_path):
    def answer(request):
        tools = [tool["function"] for tool in request["tools"]]
        if "max_tokens" in request:
            return refuses(400, "Use 'max_completion_tokens' with this model.")
        if len({tool["name"] for tool in tools if re.fullmatch(r"[\w-]{1,64}", tool["name"])}) < len(tools):
            return refuses(400, "Invalid name")
        return says(wire(OSLO | {"name": tools[0]["name"]}))

    tools = [FORECAST | {"name": name} for name in ("sky.now", "sky_now", "sky now", "s" * 70)]
    row = {"query": "Oslo?", "tools": tools, "answers": [OSLO | {"name": "sky.now"}]}
    assert score(write_jsonl(tmp_path / "dots.jsonl", [row]), answer)[0]["exactCalls"] == 1


def test_a_busy_server_is_retried(score, oslo):
    answers = iter([refuses(429, "Slow down"), refuses(503, "Loading"), says(wire(OSLO))])
    assert score(oslo, lambda _: next(answers))[0]["exactCalls"] == 1


FAILURES = {
    "down": (refuses(500, f"No room for {KEY}"), 1, r"line 3: .* failed 3 times \(HTTP 500: No room"),
    "no completion": ((200, {"choices": []}), 1, "line 3: .* sent no chat completion"),
    "broken off": (says(content="Let", finish="abort"), 1, "line 3: .* sent no chat completion"),
    "too long": (refuses(400, "Over this model's context"), 2, "line 3: the server refuses it .*context"),
}


@pytest.mark.parametrize(("failure", "status", "words"), FAILURES.values(), ids=FAILURES)
def test_one_failed_request_leaves_no_score(score, xlam, failure, status, words):
    def answer(request):
        return failure if "for 2 days" in request["messages"][0]["content"] else says(wire(OSLO))

    assert re.search(words, score(xlam, answer, "--prompts", 3, status=status)[1])


def test_a_wrong_model_or_key_is_named(score, server, xlam, monkeypatch):
    assert (
        "has no model base (Unknown). It lists tuned"
        in (score(xlam, refuses(404, "Unknown"), "--model", "base", status=2)[1])
    )
    assert "refuses the key" in score(xlam, refuses(401, f"Wrong: {KEY}"), status=2)[1]
    monkeypatch.delenv("OPENAI_API_KEY")
    assert "Set OPENAI_API_KEY" in score(xlam, refuses(401, "No key"), status=2)[1]
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\nmore")
    assert "characters that no key has" in score(xlam, None, status=2)[1]
    assert (len(server.requests), server.key) == (3, None)


def test_a_wrong_url_is_named(score, server, oslo):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        mistakes = {
            f"http://127.0.0.1:{deaf.getsockname()[1]}/v1/": "Cannot reach",
            server.url.removesuffix("/v1"): "end in /v1",
            server.url.removeprefix("http://"): "start with http",
            server.url.replace("/v1", "/api/v1"): "HTTP 404",
        }
        for url, words in mistakes.items():
            assert words in score(oslo, None, "--url", url, status=2)[1]


def test_data_that_cannot_be_scored_costs_no_request(score, server, texts, oslo, tmp_path):
    answers = write_jsonl(tmp_path / "answers.json", [{"id": "simple_0", "ground_truth": []}])
    assert "no row with a prompt" in score(texts, None, status=2)[1]
    assert "Give the file of questions" in score(answers, None, status=2)[1]
    assert "--answers is for BFCL" in score(oslo, None, "--answers", answers, status=2)[1]
    assert not server.requests


def table(folder, answers, **columns):
    rows = [{"prompt": f"Row {number}", "completion": answer} | columns for number, answer in enumerate(answers)]
    return write_jsonl(folder / "table.jsonl", rows)


def replies(*texts):
    return lambda request: says(content=texts[int(request["messages"][-1]["content"].split()[-1])])


def test_labels_get_the_metrics_of_a_classifier(score, tmp_path):
    rows = table(tmp_path, ["bug"] * 4 + ["refund"] * 2)
    result, err = score(rows, replies("bug", " bug\n", "<think>So.</think>bug", "refund", "refund", "Refund."))
    assert (result["headline"], result["exactMatch"], result["majority"], err) == ("exact 67%", 0.6667, 0.6667, "")
    assert result["macroF1"] == round((6 / 7 + 1 / 2) / 2, 4)
    assert result["confusion"] == {"bug": {"bug": 3, "refund": 1}, "refund": {"refund": 1, "(no label)": 1}}
    assert "the same answer to 6 of 6" in score(rows, says(content="bug"))[1]


def test_json_gets_validity_and_fields(score, tmp_path):
    rows = table(tmp_path, [json.dumps({"name": "Ada", "arguments": number}) for number in range(2)])
    result, _ = score(rows, replies('{"name": "Ada", "arguments": 7}', "{"))
    assert (result["validJson"], result["jsonFields"], result["exactMatch"]) == (0.5, 0.25, 0)
    assert "macroF1" not in result and "falseCalls" not in result


MANIFEST = """
kind: FineTuneRun
spec:
  evaluation:
    graders: [{name: answer, type: number, extract: '#### (.*)'}, {name: share, type: python, source: share.py}]
"""


def test_graders_come_from_a_manifest_and_from_options(score, tmp_path):
    rows = table(tmp_path, [f"{'Step by step. ' * 10}\n#### {number},000" for number in range(1, 5)], of=8)
    answer = replies("#### $1000", "#### 2000.0\nIn 3 steps", "3000", "#### 5")
    assert "Add a --grader" in score(rows, answer)[1]
    (folder := tmp_path / "project").mkdir()
    (folder / "run.yaml").write_text(MANIFEST)
    (folder / "share.py").write_text("def grade(sample, item): return 2 * bool(sample['output_text']) / item['of']")
    options = ["--grader=number", "--grader={type: regex, pattern: '#'}", "--graders", folder / "run.yaml"]
    result, _ = score(rows, answer, *options)
    assert result["graders"] == {"answer": 0.5, "share": 0.25, "number": 0.5, "regex": 0.75}
    assert (result["headline"], result["samples"]["answer"]) == ("answer 50%", 4)
    assert set(result["failedMarks"].values()) == {0}


def test_failed_marks_are_counted_and_too_many_fail_the_command(score, tmp_path):
    (tmp_path / "odd.py").write_text(
        "def grade(sample, item): return bool(sample['output_text']) / ('!' != sample['output_text'])"
    )
    rows, answer = table(tmp_path, map(str, range(10))), replies("!", *"123456789")
    result, err = score(rows, answer, "--grader=odd.py")
    assert (result["graders"], result["failedMarks"], result["samples"]["odd"]) == ({"odd": 1}, {"odd": 1}, 9)
    assert "odd failed on 1 of 10 answers" in err
    assert score(rows, answer, "--grader=odd.py", "--prompts=1", status=1, prints=True)[0]["headline"] == "odd unknown"


def test_with_a_grader_rows_need_no_answer(score, tmp_path):
    rows = write_jsonl(tmp_path / "asks.jsonl", [{"prompt": "Row 0", "gold": 4}, {"prompt": "Row 1", "gold": 5}])
    result, _ = score(rows, says(content="It is 4."), "--grader={type: number, reference: gold}")
    assert (result["headline"], result["samples"]) == ("number 50%", {"number": 2})


def test_a_judges_key_goes_only_to_the_judge(score, server, tmp_path, monkeypatch):
    with chat_server() as judge:
        judge.answer, rows = lambda _: says(content="Score: 0.5"), table(tmp_path, ["a"])
        option = f"--grader={{type: judge, url: '{judge.url}', model: m}}"
        assert score(rows, says(content="b"), option)[0]["headline"] == "judge 50%"
        assert (server.key, judge.key) == (None, f"Bearer {KEY}")
        assert "--key-variable" in score(rows, refuses(401, "No key"), option, status=2)[1]
        monkeypatch.setenv("OURS", "our-key")
        score(rows, says(content="c"), option, "--key-variable=OURS")
        assert (server.key, judge.key) == ("Bearer our-key", f"Bearer {KEY}")


WRONG_GRADERS = {
    "--grader=numbr": "or one of exact, contains",
    "--grader=regex": "needs pattern",
    "--grader={type: exact, ignore_case: true}": "unknown field",
    "--grader={type: exact, name: loss}": "a name of its own",
    "--grader={type": "not valid YAML",
    "--grader=missing.py": "cannot be read",
    "--grader=number": "no reference has a number",
    "--graders=missing.yaml": "cannot read",
    "--graders=table.jsonl": "has no graders",
}


@pytest.mark.parametrize(("option", "words"), WRONG_GRADERS.items(), ids=WRONG_GRADERS)
def test_a_wrong_grader_costs_no_request(score, server, tmp_path, option, words):
    assert words in score(table(tmp_path, ["a"]), None, option, status=2)[1]
    assert not server.requests


def test_bfcls_answers_may_lie_anywhere(score, tmp_path):
    question = {"id": "simple_0", "question": [[{"role": "user", "content": "Oslo?"}]], "function": [FORECAST]}
    truth = {"id": "simple_0", "ground_truth": [{"forecast": {"city": ["Christiania", "Oslo"], "days": ["", 0]}}]}
    questions, answers = write_jsonl(tmp_path / "q.json", [question]), write_jsonl(tmp_path / "a.json", [truth])
    assert score(questions, says(wire(OSLO)), "--answers", answers)[0]["exactCalls"] == 1


def chosen(value):
    """One of the answers that BFCL's ground truth accepts."""
    if isinstance(value, dict):
        given = {key: [choice for choice in choices if choice != ""] for key, choices in value.items()}
        return {key: chosen(choices[0]) for key, choices in given.items() if choices}
    return list(map(chosen, value)) if isinstance(value, list) else value


def spoiled(call):
    """With other values, of the same types where that is easy."""
    shifts = {str: "?", int: 12345, float: 12345}
    arguments = {key: v + shifts[type(v)] if type(v) in shifts else v for key, v in call["arguments"].items()}
    return call | {"arguments": {"nonsense": 1} if arguments == call["arguments"] else arguments}


def rows_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    ("kind", "rows", "against_own_schema"),
    [("simple_python", 400, 1), ("multiple", 200, 0), ("parallel", 200, 1), ("parallel_multiple", 200, 4)],
)
def test_bfcls_ground_truth_is_exact(score, public_data, kind, rows, against_own_schema):
    questions = public_data / f"bfcl/BFCL_v4_{kind}.json"
    truths = [row["ground_truth"] for row in rows_in(questions.parent / "possible_answer" / questions.name)]

    def answers(change):
        for truth in truths:
            calls = [{"name": name, "arguments": chosen(given)} for entry in truth for name, given in entry.items()]
            yield says(*map(wire, reversed([*calls[1:], change(calls[0])])))

    right, wrong = answers(lambda call: call), answers(spoiled)
    result, _ = score(questions, lambda _: next(right), "--concurrency", 1)
    assert (result["prompts"], result["exactCalls"]) == (rows, 1)
    assert result["validCalls"] == pytest.approx(1 - against_own_schema / rows)
    assert score(questions, lambda _: next(wrong), "--concurrency", 1, "--prompts", 25)[0]["exactCalls"] == 0


def test_bfcls_irrelevance_measures_false_calls(score, public_data):
    questions = public_data / "bfcl/BFCL_v4_irrelevance.json"
    result, _ = score(questions, says(content='[{"area": 25}]'))
    assert (result["falseCalls"], result["samples"]) == (0, {"falseCalls": 240})
    assert score(questions, says(wire(OSLO)), "--prompts", 10)[0]["falseCalls"] == 1


def test_a_manifests_rewards_come_first_and_rows_are_read_as_its_run_reads_them(score, server, tmp_path):
    (tmp_path / "brief.py").write_text(
        "def grade(sample, item):\n    return len(sample['output_text']) <= item['most']"
    )
    rewards = [{"name": "brief", "type": "python", "source": "brief.py", "weight": 2}]
    spec = {"evaluation": {"graders": [{"name": "polite", "type": "regex", "pattern": "please"}]}}
    (tmp_path / "run.yaml").write_text(json.dumps({"spec": spec | {"rft": {"rewards": rewards}}}))
    turns = [{"role": role, "content": "Hi."} for role in ("user", "assistant", "user")]
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"messages": turns, "most": most} for most in (1, 9)])
    result, _ = score(rows, says(content="Yes."), "--graders", "run.yaml")
    assert (result["headline"], result["graders"]) == ("brief 50%", {"brief": 0.5, "polite": 0})
    assert [request["messages"] for request in server.requests] == [turns, turns]
