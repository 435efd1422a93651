"""The vLLM engine: its venv, its command line, and the reverse proxy to it.

vLLM listens only on a Unix socket in a private folder. Its own --api-key would leave some routes open, so is not used.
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
from slurmtune_api.job_spec import KEY_VARIABLE, JobSpec
from slurmtune_trainer.core.errors import InputError, StageError
from slurmtune_trainer.launcher import venvs
from slurmtune_trainer.runtime.reporter import Reporter
from slurmtune_trainer.serving.catalog import Catalog, ServedModel
from slurmtune_trainer.serving.gateway import Handler, RequestError, is_upload, read_body
from slurmtune_trainer.serving.vllm_adapters import adapter_options, unfit

REQUIREMENT = "vllm==0.35.0"
_NAME_FLAGS = ("--served-model-name", "--lora-modules")
_RESERVED = ("--host", "--port", "--uds", "--api-key", "--config", "--grpc", "--headless", *_NAME_FLAGS)
# vLLM's tool-call parser for each marker in a chat template. The first match wins.
_PARSERS = {
    "<arg_key>": "glm45",
    "<function=": "qwen3_coder",
    "<|tool_call>": "gemma4",
    "<|channel|>": "openai",
    "[TOOL_CALLS]": "mistral",
    "<function_calls>": "olmo3",
    "<|tool_call_start|>": "lfm2",
    "```json": "deepseek_v3",
    "tool▁calls▁begin": "deepseek_v31",
    "Environment: ipython": "llama3_json",
    "<tool_call>": "hermes",
}


def program(spec: JobSpec, set_activity: Callable[[str], None]) -> list[str]:
    """The command that starts vLLM, in a venv of its own, since vLLM pins another torch than the trainer."""
    if not (python := spec.runtime.vllm_python):
        link = venvs.link_for(spec.cache, [REQUIREMENT])
        if not venvs.is_intact(link):
            set_activity("building vLLM's environment, which later endpoints will share")
            venvs.ensure(link, partial(venvs.install, [[REQUIREMENT]]))
        python = str(link / "bin/python")
    elif not Path(python).exists():
        raise InputError("PackageMissing", f"There is no {python}. Correct the profile's runtime.vllmPython.")
    return [python, "-m", "vllm.entrypoints.cli.main", "serve"]


def options(catalog: Catalog, spec: JobSpec, model_type: str) -> list[str]:
    assert spec.serving
    first, given = catalog.served[0], spec.serving.engine_args
    _check_engine_args(given)
    if other := next((one for one in catalog.served if _rendering(one) != _rendering(first)), None):
        raise unfit(f"{first.name} and {other.name} have different chat templates, and vLLM has one. Part them")
    own = {
        "--tokenizer": first.tokenizer,
        "--tokenizer-mode": "hf",
        "--generation-config": first.tokenizer,
        "--chat-template": f"{first.tokenizer}/chat_template.jinja",
        "--chat-template-content-format": "string",
        "--default-chat-template-kwargs": json.dumps(first.template_variables),
        "--max-model-len": "auto",  # or it would not start unless its cache held the model's whole context
        "--tensor-parallel-size": str(spec.hardware.gpus),
        "--tool-call-parser": _parser(first),
    }
    chosen = [catalog.model, "--served-model-name", *(one.name for one in catalog.served if not one.adapter)]
    chosen += [part for pair in own.items() for part in pair] + ["--enable-auto-tool-choice"]
    chosen += ["--trust-remote-code"] * catalog.recipe.model.trust_remote_code
    return [*chosen, *adapter_options([one for one in catalog.served if one.adapter], model_type), *given]


def check_prompt(model_type: str, *, is_as_published: bool) -> None:
    """vLLM writes gpt-oss's prompts with OpenAI's Harmony library, whatever template it is given."""
    if model_type == "gpt_oss" and not is_as_published:
        cause = "vLLM ignores the chat template of gpt-oss, so a tuned one would not get the prompts of its training."
        raise InputError("EngineUnfit", f"{cause} Set engine to transformers.")


def _check_engine_args(arguments: list[str]) -> None:
    for argument in arguments:
        flag = argument.partition("=")[0].partition(".")[0].replace("_", "-")
        # vLLM takes any abbreviation that is unique.
        if flag.startswith("--") and any(ours.startswith(flag) for ours in _RESERVED):
            raise InputError("InvalidEngineArgs", f"{flag} is slurmtune's own to set. Take it out of engineArgs.")


def _rendering(served: ServedModel) -> tuple[object, ...]:
    return _template(served), served.template_variables, served.stop_token


def _template(served: ServedModel) -> str:
    return Path(served.tokenizer, "chat_template.jinja").read_text(encoding="utf-8")


def _parser(served: ServedModel) -> str:
    if served.call_syntax != "native":
        return "hermes" if served.call_syntax == "hermes" else "xlam"
    return next((parser for mark, parser in _PARSERS.items() if mark in _template(served)), "hermes")


@asynccontextmanager
async def running(catalog: Catalog, spec: JobSpec, reporter: Reporter) -> AsyncIterator[Handler]:
    with tempfile.TemporaryDirectory() as folder:
        socket = f"{folder}/vllm"
        process = await asyncio.create_subprocess_exec(*catalog.vllm, "--uds", socket, env=_environment(catalog, spec))
        connector, timeout = aiohttp.UnixConnector(socket, limit=0), aiohttp.ClientTimeout()
        owner, ended = asyncio.current_task(), asyncio.create_task(process.wait())
        ended.add_done_callback(lambda _: ended.cancelled() or (owner and owner.cancel()))
        try:
            async with aiohttp.ClientSession("http://vllm", connector=connector, timeout=timeout) as session:
                with reporter.slow_io(catalog.size_bytes):
                    await _until_healthy(session)
                yield partial(_proxy, session)
        except asyncio.CancelledError:
            raise _exit_error(process.returncode) from None
        finally:
            ended.cancel()
            with suppress(ProcessLookupError):
                process.terminate()


def _environment(catalog: Catalog, spec: JobSpec) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in (KEY_VARIABLE, "PYTHONPATH")}
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_CACHE_ROOT": f"{spec.cache}/vllm"}
    return defaults | inherited | {"PATH": f"{Path(catalog.vllm[0]).parent}:{os.environ['PATH']}"}  # for its compilers


def _exit_error(code: int | None) -> StageError:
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


async def _proxy(session: aiohttp.ClientSession, request: web.Request) -> web.StreamResponse:
    body = await read_body(request)
    headers = {"Content-Type": request.headers["Content-Type"] if is_upload(request) else "application/json"}
    try:
        reply = await session.request(request.method, request.rel_url, data=body or None, headers=headers)
    except aiohttp.ClientError as error:
        raise RequestError("The engine does not answer.", 503) from error
    async with reply:
        kind = {"Content-Type": reply.headers.get("Content-Type", "text/plain")}
        await (response := web.StreamResponse(status=reply.status, headers=kind)).prepare(request)
        async for chunk in reply.content.iter_any():
            await response.write(chunk)
    return response
