"""Copies of remote sources, for jobs with no network."""

import json
from functools import partial
from http.server import SimpleHTTPRequestHandler

import pytest

from slurmtune_api.recipe import Dataset
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.offline import copies_in, offline_variables
from slurmtune_trainer.data.sources import dataset as sources
from slurmtune_trainer.data.sources.dataset import copy_for_offline, rows_of, stamp_of
from support.hub import serving


@pytest.fixture
def url(tmp_path):
    (tmp_path / "served").mkdir()
    with serving(partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")) as address:
        yield address


def write(tmp_path, name, *texts):
    (tmp_path / "served" / name).write_text("".join(f"{json.dumps({'text': text})}\n" for text in texts))


def offline(tmp_path, call):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in offline_variables(str(tmp_path)).items():
            patch.setenv(name, value)
        return call()


def texts(tmp_path, dataset):
    return offline(tmp_path, lambda: [row["text"] for _, row in rows_of(dataset)])


def test_a_job_reads_the_last_fetch_and_never_a_damaged_copy(url, tmp_path):
    dataset, copies = Dataset(source=f"{url}/rows.jsonl?signature=hunter2"), copies_in(tmp_path)
    write(tmp_path, "rows.jsonl", "one", "two")
    with pytest.raises(InputError, match=r"rows\.jsonl is not in the cache.*slurmtune fetch"):
        texts(tmp_path, dataset)
    copy_for_offline(dataset, copies, print)
    stamp = offline(tmp_path, lambda: stamp_of(dataset))
    write(tmp_path, "rows.jsonl", "one", "two", "three")
    assert texts(tmp_path, dataset) == ["one", "two"]

    copy_for_offline(dataset, copies, print)
    assert texts(tmp_path, dataset) == ["one", "two", "three"]
    assert offline(tmp_path, lambda: stamp_of(dataset)) not in (stamp, None)
    (copy,), (index,) = copies.glob("*/*-*"), copies.glob("*/*.json")
    assert "hunter2" not in index.read_text()
    copy.write_text(copy.read_text().partition("\n")[0])
    with pytest.raises(InputError, match="slurmtune fetch"):
        texts(tmp_path, dataset)
    copy_for_offline(dataset, copies, print)
    assert texts(tmp_path, dataset) == ["one", "two", "three"]


def test_a_slice_fetches_only_the_files_that_it_reaches_and_more_rows_are_an_error(url, tmp_path, monkeypatch):
    def shards(_url, split):
        return [file for name in "abc" for file in http_files(f"{url}/{name}.jsonl", split)]

    http_files = sources.http_files
    monkeypatch.setattr(sources, "http_files", shards)
    monkeypatch.setattr(sources, "_SAMPLED_ROWS", 1)
    for name in "abc":
        write(tmp_path, f"{name}.jsonl", f"{name}1", f"{name}2")
    copy_for_offline(part := Dataset(source=url, split="train[1:3]"), copies_in(tmp_path), print)
    assert texts(tmp_path, part) == ["a2", "b1"]
    with pytest.raises(InputError, match=r"c\.jsonl is not in the cache"):
        texts(tmp_path, Dataset(source=url))
