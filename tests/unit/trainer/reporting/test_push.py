import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest

from slurmtune_api.evaluation import HubTarget
from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import InputError, StageError
from slurmtune_trainer.reporting import push as pushing
from slurmtune_trainer.reporting.push import check_token, push
from support.hub import Account, hub_handler, pointing_at

ACCOUNTS = {
    "hf_write": Account("ada", orgs={"lab": "write", "club": "read"}),
    "hf_read": Account("ada", "read"),
    "hf_for_lab": Account("ada", "fineGrained", {"lab": "write"}, scopes=("lab",)),
    "hf_for_one": Account("ada", "fineGrained", scopes=("ada/old",)),
}
OLD_FILES = {"LICENSE": b"MIT", "model.safetensors": b"old"}


@pytest.fixture
def hub():
    with ExitStack() as servers:

        def serve(handler):
            servers.enter_context(pointing_at(handler, token="hf_write"))

        state = SimpleNamespace(repositories={"ada/old": dict(OLD_FILES), "bob/old": {}}, writes=[], serve=serve)
        state.handler = hub_handler(state.repositories, {}, ACCOUNTS, state.writes)
        serve(state.handler)
        yield state


def result(tmp_path, *names):
    (tmp_path / "result").mkdir()
    for name in ("README.md", *names):
        (tmp_path / "result" / name).write_text(name)
    return tmp_path / "result"


@pytest.mark.parametrize(
    ("token", "repo"),
    [("hf_write", "ada/new"), ("hf_write", "lab/new"), ("hf_for_lab", "lab/new"), ("hf_for_one", "ada/old")],
)
def test_a_token_that_passes_the_check_can_push(tmp_path, hub, monkeypatch, token, repo):
    monkeypatch.setenv("HF_TOKEN", token)
    check_token(HubTarget(repo=repo))
    assert not hub.writes
    push(result(tmp_path, "adapter_config.json"), HubTarget(repo=repo), "Tuned", lambda: None)
    assert hub.repositories[repo]["adapter_config.json"] == b"adapter_config.json"
    assert hub.writes == [("create", repo, "private")] * repo.endswith("new") + [("commit", repo, "Tuned")]


@pytest.mark.parametrize(
    ("token", "repo", "reason", "words"),
    [
        ("", "ada/new", "HubTokenMissing", "HF_TOKEN"),
        ("hf_expired", "ada/new", "HubTokenInvalid", "expired"),
        ("hf_wrïte", "ada/new", "HubTokenInvalid", "characters"),
        ("hf_read", "ada/new", "HubWriteDenied", "read token"),
        ("hf_read", "ada/old", "HubWriteDenied", "read token"),
        ("hf_write", "bob/new", "HubWriteDenied", "belongs to ada"),
        ("hf_write", "bob/old", "HubWriteDenied", "belongs to ada"),
        ("hf_write", "club/new", "HubWriteDenied", "only read in club"),
        ("hf_for_lab", "ada/new", "HubWriteDenied", "fine-grained"),
        ("hf_for_one", "ada/new", "HubWriteDenied", "fine-grained"),
        ("hf_write", "ada/a--b", "HubRefused", "no valid name"),
    ],
)
def test_the_token_check_predicts_a_refusal(tmp_path, hub, monkeypatch, token, repo, reason, words):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(InputError, match=words) as foretold:
        check_token(HubTarget(repo=repo))
    with pytest.raises(InputError) as refused:
        push(result(tmp_path), HubTarget(repo=repo), "Tuned", lambda: None)
    assert foretold.value.reason == refused.value.reason == reason
    assert "hf_" not in f"{foretold.value}{refused.value}"
    assert not hub.writes


@pytest.mark.parametrize(
    ("new", "kept"), [("model-00001-of-00002.safetensors", {"LICENSE"}), ("adapter_config.json", set(OLD_FILES))]
)
def test_only_a_model_replaces_older_weights(tmp_path, hub, new, kept):
    push(result(tmp_path, new), HubTarget(repo="ada/old"), "Tuned", lambda: None)
    assert set(hub.repositories["ada/old"]) == {"README.md", new, *kept}


def test_a_slow_push_keeps_sending_heartbeats(tmp_path, hub, monkeypatch):
    beats = threading.Semaphore(0)

    class Slow(hub.handler):
        def commit(self, *arguments):
            assert all(beats.acquire(timeout=30) for _ in range(20))
            super().commit(*arguments)

    hub.serve(Slow)
    monkeypatch.setattr(pushing, "HEARTBEAT_SECONDS", 0.01)
    push(result(tmp_path), HubTarget(repo="ada/new", private=False), "Tuned", beats.release)
    assert hub.writes == [("create", "ada/new", "public"), ("commit", "ada/new", "Tuned")]


@pytest.mark.parametrize("trouble", ["down", "hangs up", "silent"])
def test_network_trouble_is_retryable(tmp_path, hub, monkeypatch, trouble):
    over = threading.Event()

    class Troubled(BaseHTTPRequestHandler):
        def do_GET(self):
            if trouble == "down":
                self.send_error(503)
            elif trouble == "silent":
                over.wait()

        do_POST = do_GET  # noqa: N815

    hub.serve(Troubled)
    if trouble == "silent":
        monkeypatch.setattr(pushing, "TIMEOUT_SECONDS", 0.02)
        monkeypatch.setattr(pushing, "HEARTBEAT_SECONDS", 0.01)
    target = HubTarget(repo="ada/new")
    try:
        for action in (lambda: check_token(target), lambda: push(result(tmp_path), target, "Tuned", lambda: None)):
            with pytest.raises(StageError) as caught:
                action()
            assert (caught.value.code, caught.value.reason) == (Exit.CRASHED, "HubUnreachable")
    finally:
        over.set()
