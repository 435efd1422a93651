import json
import os
import subprocess
import sys
import traceback
from http.server import BaseHTTPRequestHandler

import pytest

from slurmtune_api.recipe import Dataset
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.data.sources.dataset import examples_of, stamp_of
from support.hub import hub_handler, serving


def texts(source, **fields):
    return [example.text for _, example in examples_of(Dataset(source=str(source), **fields))]


@pytest.mark.parametrize(
    ("names", "pattern", "split", "expected"),
    [
        ("b.txt a.txt README.txt .hidden.txt notes.md", "", "train", "a.txt b.txt"),
        ("my_train.txt dev.txt test.txt", "", "validation", "dev.txt"),
        ("train/test1.txt test/a.txt", "", "train", "train/test1.txt"),
        ("a/1.txt b/2.txt b/3.csv", "**/*.txt", "train[1:]", "b/2.txt"),
    ],
)
def test_folders_and_globs_give_their_files_in_order(tmp_path, names, pattern, split, expected):
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert texts(tmp_path / pattern, split=split) == expected.split()


@pytest.mark.parametrize("pattern", ["", "**", "**/*.txt"])
def test_links_give_each_file_once_and_a_pipe_is_passed_over(tmp_path, pattern):
    for name in ("data/a.txt", "data/old/b.txt", "elsewhere/c.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name[-5])
    links = {"current": ".", "same": ".", "old/up": "..", "top": "..", "previous": "old", "z.txt": "a.txt"}
    for name, target in (links | {"shared": "../elsewhere", "shared/back": "../data", "knot": "knot"}).items():
        (tmp_path / "data" / name).symlink_to(target)
    os.mkfifo(tmp_path / "data/pipe.txt")
    assert texts(tmp_path / "data" / pattern) == ["a", "b", "c"]


def test_a_link_may_name_a_split_and_a_broken_one_is_not_passed_over(tmp_path):
    (tmp_path / "batch").mkdir()
    (tmp_path / "batch/a.txt").write_text("a")
    (tmp_path / "train").symlink_to("batch")
    assert texts(tmp_path) == ["a"]
    for target, words in [("gone", "link to nothing"), ("b.txt", "in a circle")]:
        (link := tmp_path / "batch/b.txt").symlink_to(target)
        with pytest.raises(StageError, match=words):
            texts(tmp_path)
        link.unlink()


def test_the_stamp_follows_the_files(tmp_path):
    dataset, stamps = Dataset(source=str(tmp_path)), set()
    for name, text in [("a.txt", "a"), ("a.txt", "ab"), ("b.txt", "a")]:
        (tmp_path / name).write_text(text)
        stamps |= {stamp_of(dataset), stamp_of(dataset)}
    assert len(stamps) == 3


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.partition("?")[0]
        allowed = self.headers["Authorization"] and self.path.endswith("?key=secret")
        self.send_response({"/gone.txt": 404, "/busy.txt": 503}.get(name, 200) if allowed else 403)
        self.send_header("Content-Length", "9" if name == "/cut.txt" else "4")
        self.send_header("ETag", "1")
        self.end_headers()
        self.wfile.write(b"a\nb\n")

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def url():
    with serving(Files) as address:
        yield address.replace("://", "://me:secret@") + "/{}?key=secret"


def test_a_url_is_read_and_stamped(url):
    assert texts(url.format("d.txt")) == ["a", "b"]
    assert stamp_of(Dataset(source=url.format("d.txt")))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gone.txt", "does not exist"),
        ("busy.txt", "HTTP 503"),
        ("cut.txt", "without sending complete"),
        ("d.json", "line 1"),
    ],
)
def test_a_failure_shows_no_part_of_a_url_that_is_private(url, name, words):
    with pytest.raises(StageError, match=words) as raised:
        texts(url.format(name))
    assert "secret" not in "".join(traceback.format_exception(raised.value))


def test_the_hub_is_stamped_and_only_the_shards_reached_are_downloaded(tmp_path):
    shards = {f"train-{n}.jsonl": json.dumps({"text": f"shard {n}"}).encode() for n in range(3)}
    script = """
from slurmtune_api.recipe import Dataset
from slurmtune_trainer.data.sources.dataset import examples_of, stamp_of
assert stamp_of(Dataset(source="org/rows"))
print(next(examples_of(Dataset(source="org/rows")))[0])
"""
    others = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    with serving(hub_handler({"org/rows": shards}, {})) as address:
        env = others | {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path)}
        assert subprocess.check_output([sys.executable, "-c", script], env=env) == b"org/rows/train-0.jsonl, line 1\n"
    assert [path.name for path in tmp_path.rglob("train-*.jsonl")] == ["train-0.jsonl"]
