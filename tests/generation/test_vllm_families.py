"""Each family's weights reach vLLM. Most tests run it in their own process, where a start takes seconds."""

import asyncio
import base64
import copy
import pickle
from contextlib import contextmanager
from importlib import metadata

import pytest
import torch
import transformers
from packaging.version import Version

from forge.errors import InputError
from forge.generation.engine import Request
from forge.generation.spec import EngineSpec
from forge.weights.buckets import Shard
from forge.weights.manifest import WeightsError
from forge.weights.shared_memory import SharedMemoryChannel
from tests import plain, tiny
from tests.families import FAMILIES, word_tokenizer
from tests.generation.serving import ON_GPU, Serving, logprobs_of, versions_of
from tests.generation.vllm_families import SIZES, dtype_for, kernels_at_hand, save_family, version_of
from tests.published import qwen3_vl_moe

pytestmark = pytest.mark.vllm

PROMPT = tuple(7 + index * index % 250 for index in range(40))
# Longer than the tokens for which vLLM caches one recurrent state of these models.
LONG_PROMPT = tuple(7 + index * index % 251 for index in range(700))
# vLLM caches the states of Mamba-2 with a Triton kernel.
HYBRIDS = ["qwen3_5", *["nemotron3_nano"] * ON_GPU]
LIMITS = {"float32": 1e-4, "bfloat16": 0.03}
# In bfloat16 rounding decides close choices of experts, which puts transformers itself up to 0.08 from its float32.
# So on a GPU every token of these takes all experts. Whole runs compare their choices with the trainer's.
ALL_EXPERTS = {"qwen3_5_moe": {"num_experts_per_tok": 8}, "gemma4_moe": {"top_k_experts": 8}} if ON_GPU else {}


def published(name, tmp_path, dtype):
    """A family's folder, and its publisher's class in plain transformers. In bfloat16 large weights round too much."""
    if name == "qwen3_vl_moe":
        return (folder := qwen3_vl_moe(tmp_path / "model")), plain.load(folder)
    settings = {"initializer_range": 0.04, **ALL_EXPERTS.get(name, {})} if dtype == "bfloat16" else {}
    twin = folder = save_family(name, tmp_path / "model", **settings)
    if FAMILIES[name].quantize:
        twin = save_family(name, tmp_path / "twin", quantized=False, **settings)
    torch.manual_seed(0)
    architecture = getattr(transformers, FAMILIES[name].architecture)
    return folder, architecture.from_pretrained(twin, dtype=torch.float32, **plain.EAGER).eval()


@torch.no_grad()
def move(model):
    for parameter in model.parameters():
        parameter.copy_((parameter + 0.03 * torch.randn_like(parameter)).bfloat16())


class InProcess:
    """vLLM with Forge's arguments and worker."""

    def __init__(self, llm, spec, model):
        self.llm, self.spec, self.model = llm, spec, model

    def sync(self):
        move(self.model)
        weights, channel = version_of(self.model, self.spec), SharedMemoryChannel(on_gpu=False)
        shards = [Shard(name, one, (0,) * one.ndim, tuple(one.shape), one.dtype) for name, one in weights.items()]
        message = base64.b64encode(pickle.dumps((self.spec, asyncio.run(channel.publish(0, 0, shards)))))
        self.llm.collective_rpc("check_forge_weights", args=(message,))
        self.llm.collective_rpc("load_forge_weights")
        self.llm.reset_prefix_cache()

    def assert_serves_the_model(self, prompt=PROMPT):
        """Returns how many of the prompt's tokens were cached."""
        from vllm import SamplingParams

        settings = SamplingParams(max_tokens=24, seed=0, logprobs=0, ignore_eos=True, detokenize=False)
        (result,) = self.llm.generate({"prompt_token_ids": list(prompt)}, settings, use_tqdm=False)
        (sample,) = result.outputs
        sampled = [step[token].logprob for token, step in zip(sample.token_ids, sample.logprobs, strict=True)]
        gaps = plain.logprobs(self.model, prompt, sample.token_ids) - torch.tensor(sampled)
        assert gaps.abs().mean() < LIMITS[self.spec.dtype]
        return result.num_cached_tokens


@pytest.fixture
def start(tmp_path, monkeypatch):
    from vllm import LLM

    from forge.generation.vllm.arguments import engine_arguments

    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")

    @contextmanager
    def start(name):
        folder, model = published(name, tmp_path, dtype_for(name))
        spec = tiny.spec(folder, dtype_for(name), max_tokens=1024)
        small = {"max_num_batched_tokens": 1024, "kv_cache_memory_bytes": 128 << 20, "enforce_eager": True}
        with engine_arguments(spec, EngineSpec("vllm", gpu_sharers=1), 4, small | kernels_at_hand(name)) as arguments:
            llm = LLM(**arguments)
        try:
            yield InProcess(llm, spec, model)
        finally:
            llm.llm_engine.engine_core.shutdown()

    return start


@pytest.mark.parametrize("name", [*SIZES, *["qwen3_vl_moe"] * (not ON_GPU)])
def test_every_version_of_a_family_is_served_as_its_publishers_class_computes_it(start, name):
    with start(name) as engine:
        for _ in range(2):
            engine.sync()
            engine.assert_serves_the_model()
        if name in HYBRIDS:
            assert not engine.assert_serves_the_model(LONG_PROMPT[1:])
            assert engine.assert_serves_the_model(LONG_PROMPT[1:])


@pytest.mark.parametrize(
    ("passed_over", "named"),
    [
        ("layers.1.self_attn.k_proj.weight", "layers.1.self_attn.qkv_proj.weight"),
        ("layers.1.mlp.experts.3.up_proj.weight", "layers.1.mlp.experts.*w13_weight"),
        ("layers.0.input_layernorm.weight", "layers.0.input_layernorm.weight"),
    ],
)
def test_a_weight_that_vllm_reports_as_loaded_and_passes_over_is_an_error(start, monkeypatch, passed_over, named):
    with start("moonlight" if "experts" in passed_over else "llama3_2") as engine:
        (model,) = engine.llm.apply_model(lambda model: model)

        def load_weights(weights, load=model.load_weights):
            load(item for item in weights if not item[0].endswith(passed_over))
            return {name for name, _ in model.named_parameters()}

        monkeypatch.setattr(model, "load_weights", load_weights)
        with pytest.raises(WeightsError, match=f"did not take all of model.{named} from .*policy.engine=torch"):
            engine.sync()


def test_a_family_that_vllm_cannot_serve_here_is_sent_to_the_other_engine(tmp_path):
    if ON_GPU and Version(metadata.version("vllm")) >= Version("0.32"):
        pytest.skip("this vLLM may serve it")
    with pytest.raises(InputError, match=r"cannot serve deepseek_v4 .*set policy.engine=torch"):
        Serving("vllm", FAMILIES["deepseek_v4"](tmp_path, word_tokenizer()))


@pytest.mark.actors
@pytest.mark.parametrize("name", HYBRIDS)
def test_a_hybrids_states_outlive_an_update_in_running_samples_and_not_in_the_prefix_cache(tmp_path, name):
    dtype, request = dtype_for(name), Request(LONG_PROMPT, 2, 200)
    folder, first = published(name, tmp_path, dtype)
    spec, models = tiny.spec(folder, dtype), {}

    async def send(model):
        models[await serving.send(version_of(model, spec))] = model

    async def swap_while_generating():
        running = serving.engine.generate(request)
        while not running.done():
            # Only the last norm changes, so the states stay exact and each version's log-probs can be checked.
            model = copy.deepcopy(first)
            *_, norm = (
                one for key, one in model.named_parameters() if key.endswith(("model.norm.weight", "norm_f.weight"))
            )
            norm.data = torch.randn_like(norm).bfloat16().float()
            await asyncio.sleep(0.1)
            await send(model)
        return running.result()

    settings = {"max_model_len": 1024} | kernels_at_hand(name)
    with Serving("vllm", folder, dtype=dtype, max_batch_size=4, engine_args=settings) as serving:
        serving.run(send(copy.deepcopy(first)))
        serving.generate(Request(LONG_PROMPT, 1, 1))
        move(first)
        serving.run(send(first))
        episodes = serving.run(swap_while_generating())
    for episode in episodes:
        versions = torch.tensor(versions_of(episode))
        assert len(versions.unique()) > 1
        for version in versions.unique().tolist():
            gaps = plain.logprobs(models[version], LONG_PROMPT, episode.token_ids) - logprobs_of(episode)
            assert gaps[versions == version].abs().mean() < LIMITS[dtype]
