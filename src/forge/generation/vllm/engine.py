"""The engine on vLLM's `AsyncLLM`. Its core and workers are child processes of the policy's."""

import asyncio
import base64
import os
import pickle
import time
from collections.abc import Awaitable, Mapping
from itertools import count
from typing import Any, TypeVar

from pydantic import ValidationError
from vllm import AsyncEngineArgs, SamplingParams
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM

from forge.config.model import ModelSpec
from forge.errors import BrokenReplica, InputError, RunError
from forge.generation.engine import Request, require_recording, require_weights
from forge.generation.spec import EngineSpec
from forge.generation.vllm import TRY_TORCH, internals
from forge.generation.vllm.adapter import ADAPTER
from forge.generation.vllm.arguments import engine_arguments
from forge.generation.vllm.images import ImageInputs, vllm_prompt
from forge.generation.vllm.routing import layers_with_experts, with_routing
from forge.generation.vllm.scheduler import STOP_STRINGS, holding_logprobs, logprobs_of
from forge.images import images_of
from forge.rendezvous import offering_store
from forge.rl.types import Completion
from forge.weights.manifest import Manifest

T = TypeVar("T")
_LOOK_S = 0.5


class VllmEngine:
    def __init__(
        self, spec: ModelSpec, engine: EngineSpec, max_batch_size: int, engine_args: Mapping[str, Any]
    ) -> None:
        router_replay = engine.router_replay
        # A fork would copy Monarch's threads and locks in the middle of whatever they are doing.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
        if spec.dtype == "float32":  # Its attention then runs in Triton, which would round to TF32.
            os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")
        self._recorded = layers_with_experts(spec) if router_replay else []
        try:
            with (
                engine_arguments(spec, engine, max_batch_size, engine_args) as arguments,
                offering_store() as self._store,
            ):
                settings = AsyncEngineArgs(**holding_logprobs(arguments))
                # With a server's limits a large GPU prefills 8,192 tokens a pass, and without them 2,048.
                self._llm = AsyncLLM.from_engine_args(settings, usage_context=UsageContext.OPENAI_API_SERVER)
        except ValidationError as error:
            raise InputError(_refusal(error, router_replay)) from None
        except RuntimeError as error:
            raise RunError(f"vLLM did not start, and the policy's log says why; {TRY_TORCH}: {error}") from error
        self._spec = spec
        self._images = ImageInputs(spec, self._llm.renderer)
        self._version: int | None = None
        self._loads = 0
        self._paused = False
        self._ids = count()
        self._swapping = asyncio.Lock()
        # For each running request and each of its samples: every version, and the token from which it serves.
        self._versions: dict[str, list[list[tuple[int, int]]]] = {}

    def generate(self, request: Request) -> asyncio.Future[list[Completion]]:
        if not self._swapping.locked():
            require_weights(self._version)
        require_recording(request, bool(self._recorded))
        return asyncio.ensure_future(self._while_alive(self._generate(request)))

    async def _while_alive(self, work: Awaitable[T]) -> T:
        """vLLM's core and workers are processes of their own, so this one outlives them."""
        task = asyncio.ensure_future(work)
        try:
            # vLLM fails its requests when the core dies, but leaves other calls to it waiting for ever.
            while not (await asyncio.wait([task], timeout=_LOOK_S))[0]:
                if self._llm.errored:
                    raise self._llm.dead_error
            return task.result()
        except Exception as error:
            if self._llm.errored:
                raise BrokenReplica(f"vLLM's engine has died: {error}") from error
            raise
        finally:
            task.cancel()

    async def _generate(self, request: Request) -> list[Completion]:
        parameters = SamplingParams(
            n=request.samples if request.temperature else 1,  # vLLM refuses several greedy samples.
            max_tokens=request.max_tokens,
            seed=request.seed,
            temperature=request.temperature,
            top_p=request.top_p,
            top_k=request.top_k,
            ignore_eos=True,
            stop_token_ids=sorted(request.stop_ids),
            extra_args={
                STOP_STRINGS: [self._spec.tokenizer_folder, self._spec.trust_remote_code, *request.stop_strings]
            },
            logprobs=0,
            # With text or a message for every token, this process would be slower than the GPU.
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        name = str(next(self._ids))
        images = [await self._images.of(one.image) for one in images_of(request.prompt_ids)]
        async with self._swapping:
            version = require_weights(self._version)
            # No update clears the caches, so each load gets its own part of them: a version may come twice.
            prompt = vllm_prompt(request.prompt_ids, images, f"load-{self._loads}")
            adapter = ADAPTER if self._spec.synced_adapter else None
            outputs = await self._llm.add_request(name, prompt, parameters, lora_request=adapter, priority=request.step)
            versions = self._versions[name] = [[(version, 0)] for _ in range(parameters.n)]
        try:
            result = await outputs.get()
        finally:
            del self._versions[name]
        completions = [_completion(request.prompt_ids, output, versions[output.index]) for output in result.outputs]
        if request.with_routing:
            reported = [output.routed_experts for output in result.outputs]
            completions = with_routing(completions, reported, len(request.prompt_ids), self._recorded)
        return completions * (request.samples // len(completions))

    async def load_weights(self, manifest: Manifest) -> float:
        return await self._while_alive(self._load_weights(manifest))

    async def _load_weights(self, manifest: Manifest) -> float:
        # vLLM's RPC carries only plain data.
        message = base64.b64encode(pickle.dumps((self._spec, manifest))).decode()
        # Checked before the pause, so a version that is refused leaves the last one serving.
        checking = await self._llm.collective_rpc("check_forge_weights", args=(message,))
        async with self._swapping:
            began = time.perf_counter()
            await internals.pause(self._llm)
            # Should the load fail half-way, decoding stays paused until one succeeds.
            self._version = None
            await self._llm.collective_rpc("load_forge_weights")
            self._version = manifest.version
            self._loads += 1
            for name, index, drawn in await internals.tokens_drawn(self._llm):
                if name in self._versions:
                    self._versions[name][index].append((manifest.version, drawn))
            await self._resume()
            return time.perf_counter() - began + max(checking)

    async def set_paused(self, paused: bool) -> None:
        self._paused = paused
        async with self._swapping:
            await self._while_alive(internals.pause(self._llm) if self._paused else self._resume())

    async def _resume(self) -> None:
        if self._version is not None and not self._paused:
            await self._llm.resume_generation()

    async def close(self) -> None:
        self._llm.shutdown(timeout=0)


def _refusal(error: ValidationError, router_replay: bool) -> str:
    causes = "; ".join(": ".join([*map(str, cause["loc"]), cause["msg"]]) for cause in error.errors())
    if router_replay and current_platform.is_cpu():
        causes += " (on a CPU, trainer.router_replay needs triton-cpu, or else policy.engine=torch)"
    return f"vLLM refuses its settings: {causes}; {TRY_TORCH}"


def _completion(prompt_ids: tuple[int, ...], output: Any, versions: list[tuple[int, int]]) -> Completion:
    if output.finish_reason not in ("stop", "length"):
        raise RuntimeError(f"vLLM ended a request with the reason {output.finish_reason}")
    token_ids, logprobs = tuple(output.token_ids), logprobs_of(output)
    tags: list[int] = []
    for version, first in versions:
        tags[first:] = [version] * (len(token_ids) - first)
    return Completion.of(prompt_ids, token_ids, logprobs, tags, truncated=output.finish_reason == "length")
