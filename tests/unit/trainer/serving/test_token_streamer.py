"""The transformers engine with several requests at once. test_serving.py reaches it through HTTP."""

import asyncio
import threading
from contextlib import aclosing

import pytest
import torch

from slurmtune_api.job_spec import JobSpec
from slurmtune_api.recipe import Lora, Recipe
from slurmtune_trainer.engine import graphs
from slurmtune_trainer.engine.continuous_batching import Decoder
from slurmtune_trainer.modeling.loading import load_base
from slurmtune_trainer.modeling.lora import add_adapter, lora_config
from slurmtune_trainer.serving import token_streamer
from slurmtune_trainer.serving.catalog import Catalog, ServedModel
from slurmtune_trainer.serving.chat_codec import ApiRequest, ChatCodec
from slurmtune_trainer.serving.token_streamer import TokenStreamer
from support.graphs import record_on_a_cpu

pytestmark = pytest.mark.slow
SETTINGS = [{"temperature": 0}, {"seed": 1}, {"seed": -2, "temperature": 0.7, "top_p": 0.8}]
ASKED = [(name, [20 + n] * (3 + 4 * n), SETTINGS[n]) for n in range(3) for name in ("base", "lora", "dora")]


class Server:
    def __init__(self, model, folder):
        recipe = Recipe.model_validate({"model": {"source": str(model)}, "datasets": [{"source": "unused"}]})
        adapters = {"base": None, "lora": str(folder / "lora"), "dora": str(folder / "dora")}
        for seed, name in enumerate(["lora", "dora"]):
            base = load_base(str(model), recipe, torch.device("cpu"))
            lora = Lora(overrides={"use_dora": name == "dora"})
            tuned = add_adapter(base, lora_config(base, lora), seed)
            for weight in (weight for key, weight in tuned.named_parameters() if "lora_B" in key):
                torch.nn.init.normal_(weight, std=0.3)
            tuned.save_pretrained(adapters[name])
        served = [
            ServedModel(name=name, adapter=adapter, tokenizer=str(model), stop_token="<|im_end|>", call_syntax="json")
            for name, adapter in adapters.items()
        ]
        spec = JobSpec(job="test", stage="serve", recipe=recipe, directory="", scratch="", cache="", gpus=0)
        self.streamer = TokenStreamer(Catalog(model=str(model), recipe=recipe, size_bytes=0, served=served), spec)
        self.streamer.stops = lambda _: [0]
        self.codecs = {one.name: ChatCodec(one, False) for one in served}

    def stream(self, name, prompt, settings, limit=10):
        return self.streamer.tokens(self.codecs[name], prompt, limit, ApiRequest(model=name, **settings))

    async def answer(self, *asked, **options):
        return [token async for token in self.stream(*asked, **options)]

    def at_once(self, asked):
        """All have arrived before the first begins."""

        async def gather():
            self.streamer._thread.submit((arrived := threading.Event()).wait)
            tasks = [asyncio.create_task(self.answer(*one)) for one in asked]
            await asyncio.sleep(0)
            arrived.set()
            return await asyncio.gather(*tasks, return_exceptions=True)

        return asyncio.run(gather())


@pytest.fixture(scope="module")
def server(tmp_path_factory, model):
    return Server(model, tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module")
def alone(server):
    """By Transformers' generate, as for a model that cannot be packed."""
    used = (engine := server.streamer._engine).optimizations
    engine.configure([])
    found = server.at_once(ASKED)
    server.streamer._thread.submit(engine.configure, used).result()
    assert len(set(map(tuple, found))) == len(ASKED)
    return found


@pytest.fixture
def batch_sizes(monkeypatch):
    sizes, real = [], Decoder.decode
    monkeypatch.setattr(Decoder, "decode", lambda decoder: sizes.append(len(decoder._rows)) or real(decoder))
    return sizes


@pytest.mark.parametrize("graphed", [False, True], ids=["eager", "graphed"])
def test_requests_to_several_adapters_run_together_and_get_their_own_answers(
    server, alone, batch_sizes, monkeypatch, graphed
):
    engine = server.streamer._engine
    monkeypatch.setattr(graphs, "record", record_on_a_cpu)
    monkeypatch.setattr(engine, "optimizations", engine.optimizations + ["decodeGraph"] * graphed)
    monkeypatch.setattr(token_streamer, "_DECODES_PER_TURN", 1)
    assert server.at_once(ASKED) == alone
    assert max(batch_sizes) == 3 and ("decodeGraph" in engine.optimizations) == graphed


def test_requests_beyond_the_limit_wait_their_turn(server, alone, batch_sizes, monkeypatch):
    monkeypatch.setattr(token_streamer, "_MAX_REQUESTS", 2)
    assert server.at_once(ASKED[::3]) == alone[::3]
    assert max(batch_sizes) == 2


def test_a_request_joins_a_running_batch_and_a_closed_one_leaves_it(server, alone, batch_sizes, monkeypatch):
    monkeypatch.setattr(server.streamer, "stops", lambda _: [])

    async def join():
        async with aclosing(server.stream(*ASKED[0], limit=100_000)) as endless:
            await anext(endless)
            return await server.answer(*ASKED[3], limit=len(alone[3]))

    assert asyncio.run(join()) == alone[3]
    server.streamer._thread.submit(lambda: None).result()
    assert max(batch_sizes) == 2 and not server.streamer._batches


def test_a_request_that_runs_out_of_memory_fails_alone(server, alone, monkeypatch):
    real = Decoder.decode

    def decode(decoder):
        if any(row.request.prompt == ASKED[3][1] and len(row.request.answer) > 2 for row in decoder._rows):
            raise torch.OutOfMemoryError("no room")
        return real(decoder)

    monkeypatch.setattr(Decoder, "decode", decode)
    first, failed, last = server.at_once(ASKED[::3])
    assert [first, last] == [alone[0], alone[6]] and "no room" in str(failed)
