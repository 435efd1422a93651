"""vLLM as the engine: its environment and command, and the relay to it.

It listens only on a socket in a private folder. Its own key would leave some of its routes open, and is not used.
"""

import asyncio
import json
import os
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import aiohttp
from aiohttp import web

from slurmtune_api.exits import Exit
from slurmtune_api.order import KEY_VARIABLE, Order
from slurmtune_trainer.errors import InputError, StageError
from slurmtune_trainer.job import Job
from slurmtune_trainer.launcher import venv_manifest, venvs
from slurmtune_trainer.serve.bodies import is_upload, read_body
from slurmtune_trainer.serve.front import Engine, RefusalError
from slurmtune_trainer.serve.menu import Menu, Served

REQUIREMENT = "vllm==0.35.0"
_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_NAMES = ("--served-model-name", "--lora-modules")
_OURS_ALONE = ("--host", "--port", "--uds", "--api-key", "--config", "--grpc", "--headless", *_NAMES)
_UNSUPPORTED = {"use_dora": False, "modules_to_save": None, "bias": "none", "trainable_token_indices": None}
# By what a model's own template writes. The first that fits is taken.
_PARSERS = {
    "<arg_key>": "glm45",
    "<function=": "qwen3_coder",
    "<|tool_call>": "gemma4",
    "<|channel|>": "openai",
    "[TOOL_CALLS]": "mistral",
    "```json": "deepseek_v3",
    "tool▁calls▁begin": "deepseek_v31",
    "Environment: ipython": "llama3_json",
    "<tool_call>": "hermes",
}


def program(order: Order, busy: Callable[[str], None]) -> list[str]:
    """In an environment of its own, since vLLM pins another torch than the trainer."""
    if not (python := order.runtime.vllm_python):
        link = venvs.link_for(order.cache, [REQUIREMENT])
        if not venv_manifest.is_whole(link):
            busy("building vLLM's environment, which later endpoints will share")
            venvs.ensure(link, partial(venvs.install, [[REQUIREMENT]]))
        python = str(link / "bin/python")
    elif not Path(python).exists():
        raise InputError("PackageMissing", f"There is no {python}. Correct the profile's runtime.vllmPython.")
    return [python, "-m", "vllm.entrypoints.cli.main", "serve"]


def options(menu: Menu, order: Order) -> list[str]:
    assert order.serving
    first, given = menu.served[0], order.serving.engine_args
    _check_given(given)
    if other := next((one for one in menu.served if _rendering(one) != _rendering(first)), None):
        raise _unfit(f"{first.name} and {other.name} have different chat templates, and vLLM has one. Part them")
    own = {
        "--tokenizer": first.tokenizer,
        "--tokenizer-mode": "hf",
        "--generation-config": first.tokenizer,
        "--chat-template": f"{first.tokenizer}/chat_template.jinja",
        "--chat-template-content-format": "string",
        "--default-chat-template-kwargs": json.dumps(first.template_variables),
        "--tensor-parallel-size": str(order.hardware.gpus),
        "--tool-call-parser": _parser(first),
    }
    chosen = [menu.model, "--served-model-name", *(one.name for one in menu.served if not one.adapter)]
    chosen += [part for pair in own.items() for part in pair] + ["--enable-auto-tool-choice"]
    chosen += ["--trust-remote-code"] * menu.recipe.model.trust_remote_code
    return [*chosen, *_adapter_options([one for one in menu.served if one.adapter]), *given]


def _check_given(arguments: list[str]) -> None:
    for argument in arguments:
        flag = argument.partition("=")[0].partition(".")[0].replace("_", "-")
        # vLLM takes any abbreviation that is unique.
        if flag.startswith("--") and any(ours.startswith(flag) for ours in _OURS_ALONE):
            raise InputError("InvalidEngineArgs", f"{flag} is slurmtune's own to set. Take it out of engineArgs.")


def _rendering(served: Served) -> tuple[object, ...]:
    return _template(served), served.template_variables, served.stop_token


def _template(served: Served) -> str:
    return Path(served.tokenizer, "chat_template.jinja").read_text(encoding="utf-8")


def _parser(served: Served) -> str:
    if served.call_syntax != "native":
        return "hermes" if served.call_syntax == "hermes" else "xlam"
    return next((parser for mark, parser in _PARSERS.items() if mark in _template(served)), "hermes")


def _adapter_options(adapters: list[Served]) -> list[str]:
    if not adapters:
        return []
    rank, targets = 1, ""
    for served in adapters:
        config = json.loads(Path(str(served.adapter), "adapter_config.json").read_bytes())
        rank = max(rank, config["r"], *(config.get("rank_pattern") or {}).values())
        targets += str(config.get("target_modules"))
        odd = [field for field, plain in _UNSUPPORTED.items() if (config.get(field) or plain) != plain]
        if odd or rank > _RANKS[-1]:
            what = odd[0] if odd else f"rank {rank}"
            raise _unfit(f"vLLM cannot load {served.name}'s adapter, for its {what}. Serve its merged model by path")
    modules = [json.dumps({"name": served.name, "path": served.adapter}) for served in adapters]
    sizes = ["--max-loras", str(len(adapters)), "--max-lora-rank", str(min(size for size in _RANKS if size >= rank))]
    tables = ["--enable-lora-embedding-modules"] * ("embed_tokens" in targets or "lm_head" in targets)
    return ["--lora-modules", *modules, "--enable-lora", *sizes, *tables]


def _unfit(cause: str) -> InputError:
    return InputError("EngineUnfit", f"{cause}, or set engine to transformers.")


@asynccontextmanager
async def running(job: Job, menu: Menu) -> AsyncIterator[Engine]:
    with tempfile.TemporaryDirectory() as folder:
        socket = f"{folder}/vllm"
        process = await asyncio.create_subprocess_exec(*menu.vllm, "--uds", socket, env=_environment(job, menu))
        connector, timeout = aiohttp.UnixConnector(socket, limit=0), aiohttp.ClientTimeout()
        owner, ended = asyncio.current_task(), asyncio.create_task(process.wait())
        ended.add_done_callback(lambda _: ended.cancelled() or (owner and owner.cancel()))
        try:
            async with aiohttp.ClientSession("http://vllm", connector=connector, timeout=timeout) as session:
                with job.moving(menu.size_bytes):
                    await _until_healthy(session)
                yield partial(_relay, session)
        except asyncio.CancelledError:
            raise _ending(process.returncode) from None
        finally:
            ended.cancel()
            with suppress(ProcessLookupError):
                process.terminate()


def _environment(job: Job, menu: Menu) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in (KEY_VARIABLE, "PYTHONPATH")}
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_CACHE_ROOT": str(job.workspace.cache / "vllm")}
    return defaults | inherited | {"PATH": f"{Path(menu.vllm[0]).parent}:{os.environ['PATH']}"}  # for its compilers


def _ending(code: int | None) -> StageError:
    if code == 2:  # argparse's
        return InputError("InvalidEngineArgs", "vLLM refuses its options. The log says which: correct engineArgs.")
    return StageError(Exit.CRASHED, f"vLLM ended with exit code {code}. The log says why.", reason="EngineFailed")


async def _until_healthy(session: aiohttp.ClientSession) -> None:
    while True:
        with suppress(aiohttp.ClientError):
            async with session.get("/health") as reply:
                if reply.ok:
                    return
        await asyncio.sleep(0.5)


async def _relay(session: aiohttp.ClientSession, request: web.Request) -> web.StreamResponse:
    body = await read_body(request)
    headers = {"Content-Type": request.headers["Content-Type"] if is_upload(request) else "application/json"}
    try:
        reply = await session.request(request.method, request.rel_url, data=body or None, headers=headers)
    except aiohttp.ClientError as error:
        raise RefusalError("The engine does not answer.", 503) from error
    async with reply:
        kind = {"Content-Type": reply.headers.get("Content-Type", "text/plain")}
        await (response := web.StreamResponse(status=reply.status, headers=kind)).prepare(request)
        async for chunk in reply.content.iter_any():
            await response.write(chunk)
    return response
