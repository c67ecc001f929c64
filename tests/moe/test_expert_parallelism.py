import asyncio
from dataclasses import replace

import pytest
import torch

from apps.grpo.main import ALGORITHM
from forge.config.model import ModelSpec, find_model
from forge.data.tokenizer import load_tokenizer
from forge.errors import InputError
from forge.models.loading import give_weights, load_hf_config, weights_of
from forge.moe import kernels
from forge.moe.layers import loading_own_experts
from forge.observability import metrics
from forge.rl.types import Batch
from forge.run.preflight import preflight
from forge.training.parallel import local
from forge.training.reference import Reference
from forge.weights.buckets import Reader
from forge.weights.manifest import Manifest
from forge.weights.shared_memory import SharedMemoryChannel
from tests import plain, tiny
from tests.moe.library import let_ranks_share_a_gpu, skip_without_the_library
from tests.ranks import on_ranks
from tests.trainers import Trainer
from tests.training.test_trainer import ALONE, SETTINGS, every_case, expected_gradients, gradients

LAYOUTS = [pytest.param(ranks, ep, marks=pytest.mark.actors) for ranks, ep in [(2, 2), (4, 4), (4, 2)]]


def fused_cases(model_folder, ep, groups):
    backend = (f"trainer.backend.{s}" for s in ("dispatcher=fused", "experts=torch_mm", "dispatch_timeout_s=120"))
    fused = (f"trainer.parallelism.ep={ep}", "trainer.activation_checkpointing=true", *backend)
    padded = (*fused, "trainer.backend.low_latency=true", "trainer.max_tokens_per_microbatch=64")
    return [(model_folder("qwen3_moe"), groups, fused), (model_folder("gpt_oss"), groups, padded)]


def check_gradients(ranks, cases, gpu=False):
    for (folder, groups, _), actual in zip(cases, on_ranks(ranks, every_case, cases, gpu=gpu)[0], strict=True):
        plain.assert_same_tensors(actual, expected_gradients(folder, groups))


@pytest.mark.parametrize(("ranks", "ep"), LAYOUTS)
def test_raw_gradients_equal_one_process(model_folder, ranks, ep):
    split = f"trainer.parallelism.ep={ep}"
    cases = [(model_folder(name), tiny.groups(), (split,)) for name in tiny.MOE]
    others = ("backend.experts=torch_mm", "max_tokens_per_microbatch=17", "activation_checkpointing=true")
    cases += [(model_folder(name), tiny.groups(), (split, *(f"trainer.{s}" for s in others))) for name in tiny.MOE[::3]]
    if kernels.interpreted():  # It is slow, so the kernels get less to do.
        cases += fused_cases(model_folder, ep, tiny.groups()[1:3])[: 2 if ranks == 2 else 1]
    # Two tokens in all: the other ranks have none, and at least half of the experts get none.
    cases.append((model_folder("granitemoe"), [tiny.group(2, [1], seed=5)], (split,)))
    check_gradients(ranks, cases)


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "ep"), LAYOUTS)
def test_raw_gradients_through_the_compiled_kernels_equal_one_process(model_folder, ranks, ep):
    check_gradients(ranks, fused_cases(model_folder, ep, tiny.groups()), gpu=True)


def step_sync_and_score(world, folder, ep, output):
    update = (f"trainer.optimizer.{setting}" for setting in ("lr=0.01", "eps=1.0", "max_grad_norm=0.1"))
    config = tiny.config(*SETTINGS, *update, f"trainer.parallelism.ep={ep}")
    trainer = Trainer(config, tiny.spec(folder), world)
    trainer.train_step(Batch(1, tiny.groups()))
    results = metrics.drain().results()
    trainer.export(output)

    channel = SharedMemoryChannel(on_gpu=False)
    manifest = Manifest.merge(world.gather(asyncio.run(channel.publish(1, world.rank, trainer.shards()))))
    reader = Reader({name: tensor.shape for name, tensor in weights_of(plain.load(folder)).items()})
    synced = {name: tensor.clone() for name, tensor in reader.tensors(manifest)}
    scored = Reference(config, tiny.spec(folder), world).score(tiny.groups())[0]
    return results, synced, scored


@pytest.mark.parametrize(("ranks", "ep"), LAYOUTS)
def test_clipping_sync_export_and_the_reference_see_whole_tensors(model_folder, tmp_path, ranks, ep):
    folder = model_folder("deepseek_v3")
    results, synced, scored = on_ranks(ranks, step_sync_and_score, folder, ep, tmp_path)[0]

    model, start = plain.load(folder), plain.load(folder)
    plain.dapo_backward(model, tiny.groups(), temperature=0.7, beta=0.3)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).item()
    torch.optim.AdamW(model.parameters(), lr=0.01, eps=1.0, weight_decay=0).step()
    assert norm > 0.1 and results["rl_trainer/grad_norm"] == pytest.approx(norm, rel=1e-4)
    assert 1 < results["moe/max_expert_load"] <= 4

    def change(weights):
        return {name: (weights[name] - tensor).detach() for name, tensor in weights_of(start).items()}

    for weights in (synced, weights_of(plain.load(tmp_path))):
        plain.assert_same_tensors(change(weights), change(weights_of(model)), tolerance=0.02)
    plain.assert_scored(start, [scored], 0.7)


def experts_as_read(world, folders):
    read = [{} for _ in folders]
    with loading_own_experts(torch.distributed.group.WORLD):
        for spec, tensors in zip(map(tiny.spec, folders), read, strict=True):
            give_weights(spec, load_hf_config(spec), torch.float32, tensors.__setitem__)
    return [local(tensors["model.layers.1.mlp.experts.gate_up_proj"]).clone() for tensors in read]


@pytest.mark.actors
def test_each_rank_reads_only_its_own_experts(model_folder):
    folders = [model_folder("qwen3_moe"), model_folder("gpt_oss")]  # Stored one by one, and stacked.
    for rank, loaded in enumerate(on_ranks(2, experts_as_read, folders)):
        for folder, own in zip(folders, loaded, strict=True):
            assert torch.equal(own, plain.load(folder).model.layers[1].mlp.experts.gate_up_proj.chunk(2)[rank])


def random_model_gradients(world, folder):
    trainer = Trainer(tiny.config(f"trainer.parallelism.ep={world.size}"), tiny.spec(folder, random_seed=3), world)
    trainer.train_step(Batch(1, tiny.groups()))
    return metrics.drain().results().get("rl_trainer/grad_norm")


@pytest.mark.actors
def test_random_weights_do_not_depend_on_the_split(model_folder):
    alone = random_model_gradients(ALONE, model_folder("mixtral"))
    assert on_ranks(2, random_model_gradients, model_folder("mixtral"))[0] == pytest.approx(alone, rel=1e-4)


def in_bfloat16(world, folder, groups, dispatcher):
    if dispatcher == "deepep":
        let_ranks_share_a_gpu()
    split = (f"trainer.parallelism.ep={world.size}", f"trainer.backend.dispatcher={dispatcher}")
    actual = gradients(world, folder, groups, *split, dtype="bfloat16")
    # On a GPU, `auto` would hide a fault of the kernels by leaving them.
    fallbacks = [text for text in metrics.drain().notices if "auto uses torch" in text]
    assert not fallbacks, fallbacks
    return actual


@pytest.mark.actors
@pytest.mark.parametrize(
    ("ranks", "dispatcher", "gpu"),
    [
        (2, "auto", False),
        *(pytest.param(n, name, True, marks=pytest.mark.gpu) for n in (1, 2) for name in ("auto", "hybridep")),
        pytest.param(2, "deepep", True, marks=pytest.mark.gpu),
    ],
)
def test_bfloat16_gradients_are_close(model_folder, ranks, dispatcher, gpu):
    skip_without_the_library(dispatcher, ranks)
    # Every token uses every expert, so rounding cannot change the routing.
    folder = model_folder(
        "mixtral", num_experts_per_tok=4, **({"hidden_size": 128} if dispatcher == "hybridep" else {})
    )
    groups = plain.on_policy(plain.load(folder), tiny.groups(), 0.7)
    actual = on_ranks(ranks, in_bfloat16, folder, groups, dispatcher, gpu=gpu)[0]
    plain.assert_same_tensors(actual, expected_gradients(folder, groups), tolerance=0.1)


def score(world, spec, group):
    return Reference(tiny.config("trainer.parallelism.ep=2"), spec, world).score([group])[0]


@pytest.mark.large
@pytest.mark.actors
def test_the_real_granite_gives_plain_logprobs_under_ep_2():
    folder = find_model("ibm-granite/granite-3.1-1b-a400m-instruct", with_weights=True)
    encode = load_tokenizer(folder).encode
    answers = (" Paris, which lies on the Seine.", " a matter that 7 out of 10 geographers dispute")
    prompt = encode("The capital of France is")
    group = replace(tiny.group(1, []), episodes=tuple(tiny.episode(prompt, encode(answer)) for answer in answers))
    scored, model = on_ranks(2, score, ModelSpec(folder, folder), group)[0], plain.load(folder)
    plain.assert_scored(model, [scored], atol=1e-4)


def test_a_split_that_does_not_divide_names_those_that_do(model_folder):
    config = tiny.config(f"model={model_folder('mixtral')}", "trainer.parallelism.ep=3", "actors.trainer.procs=6")
    with pytest.raises(InputError, match=r"ep=3 must divide the 4 experts .* try 1 or 2$"):
        preflight(config, ALGORITHM)
