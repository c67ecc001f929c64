"""Each family's weights reach vLLM. It runs in the tests' own process here, where a start takes seconds."""

import asyncio
import base64
import pickle
from contextlib import contextmanager

import pytest
import torch
import transformers

from forge.generation.spec import EngineSpec
from forge.models.loading import empty_model, weights_of
from forge.weights.buckets import Shard
from forge.weights.manifest import WeightsError
from forge.weights.shared_memory import SharedMemoryChannel
from tests import plain, tiny
from tests.families import FAMILIES
from tests.generation.serving import DTYPE, ON_GPU
from tests.generation.vllm_families import SIZES, save_family

pytestmark = pytest.mark.vllm
PROMPT = [7 + index * index % 250 for index in range(40)]


class InProcess:
    """vLLM with Forge's arguments and worker, beside the publisher's class in plain transformers."""

    def __init__(self, llm, spec, twin):
        self.llm, self.spec = llm, spec
        architecture = getattr(transformers, transformers.AutoConfig.from_pretrained(twin).architectures[0])
        self.model = architecture.from_pretrained(twin, dtype=torch.float32, **plain._EAGER).eval()

    @torch.no_grad()
    def sync(self):
        """Move every parameter at random, and send a version."""
        dtype, own, shards = getattr(torch, self.spec.dtype), weights_of(self.model), []
        for parameter in self.model.parameters():
            parameter.copy_((parameter + 0.03 * torch.randn_like(parameter)).to(dtype))
        for name, like in weights_of(empty_model(self.spec, torch.device("meta"))).items():
            shards.append(Shard(name, own[name].detach(), (0,) * like.ndim, tuple(like.shape), like.dtype))
        channel = SharedMemoryChannel(on_gpu=False)
        manifest = asyncio.run(channel.publish(0, 0, shards))
        self.llm.collective_rpc("check_forge_weights", args=(base64.b64encode(pickle.dumps((self.spec, manifest))),))
        self.llm.collective_rpc("load_forge_weights")
        self.llm.reset_prefix_cache()

    def gap(self):
        """The mean difference of sampled tokens' log-probs from plain transformers'."""
        from vllm import SamplingParams

        settings = SamplingParams(n=2, max_tokens=16, seed=0, logprobs=0, ignore_eos=True, detokenize=False)
        (result,) = self.llm.generate({"prompt_token_ids": PROMPT}, settings, use_tqdm=False)
        gaps = [
            plain.logprobs(self.model, PROMPT, one.token_ids)
            - torch.tensor([step[token].logprob for token, step in zip(one.token_ids, one.logprobs, strict=True)])
            for one in result.outputs
        ]
        return torch.cat(gaps).abs().mean().item()


@pytest.fixture
def start(tmp_path, monkeypatch):
    from vllm import LLM

    from forge.generation.vllm.arguments import engine_arguments

    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")

    @contextmanager
    def start(name, dtype=DTYPE, vision="unused", **engine_args):
        torch.manual_seed(0)
        twin = folder = save_family(name, tmp_path / "model")
        if FAMILIES[name].quantize:
            twin = save_family(name, tmp_path / "twin", quantized=False)
        spec = tiny.spec(folder, dtype, max_tokens=128, vision=vision)
        small = {"max_num_batched_tokens": 256, "kv_cache_memory_bytes": 128 << 20, "enforce_eager": True}
        with engine_arguments(spec, EngineSpec("vllm", gpu_sharers=1), 4, small | engine_args) as arguments:
            llm = LLM(**arguments)
        try:
            yield InProcess(llm, spec, twin)
        finally:
            llm.llm_engine.engine_core.shutdown()

    return start


@pytest.mark.parametrize("name", SIZES)
def test_every_version_of_a_family_is_served_as_its_publishers_class_computes_it(start, name):
    # vLLM's gated delta net has no kernels for float32.
    dtype = "bfloat16" if ON_GPU or name.startswith("qwen3_5") else "float32"
    with start(name, dtype) as engine:
        for _ in range(2):
            engine.sync()
            assert engine.gap() < (0.04 if dtype == "bfloat16" else 1e-4)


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
