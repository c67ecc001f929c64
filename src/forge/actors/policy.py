import time
from dataclasses import replace
from typing import Any

from forge.config import env, snapshot
from forge.config.model import ModelSpec, read_model_config
from forge.config.schema import Config
from forge.controller import ForgeActor, concurrent_endpoint
from forge.data.rows import Row
from forge.data.tokenizer import encode_prompt
from forge.errors import InputError
from forge.generation.engine import Request, all_of, chat_format_of
from forge.generation.spec import EngineSpec
from forge.observability import Reduce, Tracer, record_metric
from forge.observability.metrics import metric_scope
from forge.rl.types import Completion
from forge.rollouts.sampler import SamplerCall
from forge.weights import open_channel
from forge.weights.channel import ChannelSpec
from forge.weights.manifest import Manifest


class PolicyActor(ForgeActor):
    """Samples with the latest weights that it has been given, and turns text into ids and back."""

    def __init__(self, config: Config, spec: ModelSpec, engine: EngineSpec, channel: ChannelSpec) -> None:
        self._config = config
        self._spec = spec
        self._engine_spec = engine
        self._channel_spec = channel

    async def setup(self) -> None:
        self._chat = chat_format_of(self._config, self._spec)
        self._tokenizer = self._chat.tokenizer
        self._stop_ids, self._stop_strings = self._chat.stop_ids, self._chat.stop_strings
        self._channel = open_channel(self._channel_spec)
        # vLLM and its processes know nothing of the snapshot.
        folder, tokenizer_folder = map(snapshot.model_folder, (self._spec.folder, self._spec.tokenizer_folder))
        spec = replace(self._spec, folder=folder, tokenizer_folder=tokenizer_folder)
        self._engine = self._engine_spec.start(spec, self._config.policy)
        self._vocabulary = read_model_config(self._spec.folder).get("vocab_size") or len(self._tokenizer)

    async def teardown(self) -> None:
        await self._engine.close()

    @concurrent_endpoint
    async def generate(self, call: SamplerCall) -> list[Completion]:
        request = self._request(call)
        return self._with_text(request, await self._engine.generate(request))

    @concurrent_endpoint
    async def generate_together(self, calls: list[SamplerCall]) -> list[list[Completion]]:
        """They enter the engine together and in order."""
        requests = [*map(self._request, calls)]
        return [*map(self._with_text, requests, await all_of(map(self._engine.generate, requests)))]

    @concurrent_endpoint
    async def sample(self, request: Request) -> list[Completion]:
        """Straight from the engine, with no text and none of the config's sampling settings."""
        return await self._engine.generate(request)

    @concurrent_endpoint
    async def between_turns(
        self, turn_ids: tuple[int, ...], messages: list[dict[str, Any]], tools: Any, variables: dict[str, Any]
    ) -> tuple[int, ...]:
        """`tools` and `variables` are the row's own, so that the chat template is given what it was for the prompt."""
        return self._chat.between_turns(turn_ids, messages, **{**variables, "tools": tools})

    @concurrent_endpoint
    async def encode(self, text: str) -> tuple[int, ...]:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False))

    @concurrent_endpoint
    async def set_paused(self, paused: bool) -> None:
        await self._engine.set_paused(paused)

    @concurrent_endpoint
    async def fetch_weights(self, via: ChannelSpec, manifest: Manifest) -> Manifest:
        """Bring a version to this host, for all of its replicas."""
        with metric_scope(manifest.version):
            began = time.perf_counter()
            fetched = await self._channel.fetch(via, manifest)
            if not env.DISABLE_TIMERS.is_on:
                seconds = time.perf_counter() - began
                record_metric("policy_worker_perf/update/fetch/duration_avg_s", seconds)
                record_metric("policy_worker_perf/update/fetch/duration_max_s", seconds, Reduce.MAX)
            return fetched

    @concurrent_endpoint
    async def give_up_on(self, via: ChannelSpec) -> None:
        self._channel.give_up_on(via)

    @concurrent_endpoint
    async def update_weights(self, fetched: Manifest) -> None:
        with metric_scope(fetched.version), Tracer("policy_worker_perf/update") as tracer:
            paused = await self._engine.load_weights(fetched)
            tracer.step("load")
            record_metric("policy/update_weights/count_weight_updates", 1, Reduce.SUM)
            record_metric("policy/update_weights/paused_s", paused, Reduce.MAX)

    @concurrent_endpoint
    async def load_model(self) -> None:
        """Serve the weights in the model's own files, where there is no trainer to send any."""
        from forge.generation.stored_weights import load_stored_weights

        await load_stored_weights(self._engine, self._spec)

    def _request(self, call: SamplerCall) -> Request:
        config, sampling, ids = self._config, self._config.policy.sampling_params, call.prompt
        if isinstance(ids, Row):
            ids = encode_prompt(self._tokenizer, ids, None, None, config.chat_template_kwargs)
        if (room := self._spec.max_tokens - len(ids)) < 1:
            raise InputError(
                f"the rollout's prompt has {len(ids)} tokens, and a sequence at most {self._spec.max_tokens}; keep it "
                "below sampler.max_tokens, or raise max_req_tokens"
            )
        if config.rollout and not 0 <= min(ids) <= max(ids) < self._vocabulary:
            raise InputError(f"the rollout's prompt has an id that is none of the model's {self._vocabulary} tokens")
        stop_ids = frozenset() if sampling.ignore_eos else self._stop_ids
        stops = (*sampling.stop, *call.stop, *(() if sampling.ignore_eos else self._stop_strings))
        tokens = min(call.max_tokens, room)
        greedy = Request(ids, call.samples, tokens, 0, 0, stop_ids=stop_ids, stop_strings=stops, step=call.step)
        if not call.temperature:
            return greedy
        return replace(
            greedy,
            seed=call.seed,
            temperature=call.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            with_routing=config.trainer.router_replay,
        )

    def _with_text(self, request: Request, completions: list[Completion]) -> list[Completion]:
        opened = self._chat.open_reasoning(request.prompt_ids)
        return [replace(one, reply=self._chat.read(one.token_ids, opened)) for one in completions]
