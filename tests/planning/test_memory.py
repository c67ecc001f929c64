import gc
import json

import pytest
import torch.distributed as dist

from benchmarks import plan_memory
from benchmarks.fake_gpu import counting, fake_world
from benchmarks.shapes import MODELS
from forge.config.model import ModelSpec
from forge.models import attention_kernels, causal_lm
from forge.planning import activations
from forge.planning.memory import Compute, checkpoint_bytes, reference_memory, trainer_memory
from forge.planning.shape import read_shape
from forge.rl import PolicyObjective
from forge.training.reference import Reference
from forge.training.trainer import Trainer
from tests import families
from tests.ranks import on_ranks

SIZES = "max_req_tokens=16 max_res_tokens=48 group_size=5 trainer.max_tokens_per_microbatch=256"
RECOMPUTE, LORA = "trainer.activation_checkpointing=true", "trainer.lora.rank=4"


def measure(world, folder, dtype, overrides, role="trainer"):
    """The plan's peak over that of the real tensors, and the same of a checkpoint's bytes."""
    config = plan_memory.config_of([*SIZES.split(), *overrides.split(), f"actors.trainer.procs={world.size}"])
    shape = read_shape(spec := ModelSpec(folder, folder, dtype, config.batch_shape().longest, random_seed=0))
    batch, objective = plan_memory.full_batch(config, 1, shape.vocabulary), PolicyObjective(config)
    with counting() as live:
        made = Trainer(config, spec, world, objective) if role == "trainer" else Reference(config, spec, world)
        state = sum(shard.tensor.nbytes for shard in made.state() if shard.tensor.ndim) if role == "trainer" else 0
        gc.collect()
        live.peak = live.now
        made.train_step(batch) if role == "trainer" else made.score(batch.groups[:1])
    settings = config, shape, Compute(dtype, on_gpu=False)
    planned = trainer_memory(*settings) if role == "trainer" else reference_memory(*settings, world.size)
    return planned.peak / live.peak, checkpoint_bytes(config, shape) - sum(world.gather(state))


@pytest.mark.actors
@pytest.mark.parametrize(
    ("architecture", "dtype", "overrides"),
    [
        ("qwen3", "float32", ""),
        ("qwen3_moe", "bfloat16", f"{RECOMPUTE} trainer.optimizer.moments_dtype=bfloat16"),
        pytest.param("qwen3", "bfloat16", f"{LORA} loss.beta=0.1", marks=pytest.mark.large),
    ],
)
def test_the_plan_is_within_15_percent_of_a_real_steps_live_tensors(architecture, dtype, overrides, model_folder):
    ((ratio, checkpoint_error),) = on_ranks(1, measure, model_folder(architecture), dtype, overrides)
    assert ratio == pytest.approx(1, abs=0.15) and checkpoint_error == 0


@pytest.mark.large
@pytest.mark.actors
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_5", {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
        ("nemotron3_nano", {"mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 1}),
        ("deepseek_v4", {"head_dim": 128, "index_n_heads": 64}),
    ],
)
def test_the_plan_is_within_15_percent_where_mixers_take_most_of_the_memory(name, settings, tmp_path):
    folder = families.FAMILIES[name](tmp_path, families.word_tokenizer(), **settings)
    one_sequence = "prompts_per_step=1 group_size=1 max_res_tokens=496 trainer.max_tokens_per_microbatch=512"
    ((ratio, _),) = on_ranks(1, measure, folder, "bfloat16", one_sequence)
    assert ratio == pytest.approx(1, abs=0.15)


@pytest.mark.actors
def test_the_references_plan_is_within_15_percent_of_its_live_tensors(model_folder):
    ((ratio, _),) = on_ranks(1, measure, model_folder("qwen3"), "bfloat16", "", "reference")
    assert ratio == pytest.approx(1, abs=0.15)


@pytest.mark.large
@pytest.mark.actors
@pytest.mark.parametrize("overrides", ["", "trainer.parallelism.ep=2", f"trainer.parallelism.cp=2 {LORA}"])
def test_the_plan_is_within_15_percent_on_two_real_ranks(overrides, model_folder):
    ratios = [ratio for ratio, _ in on_ranks(2, measure, model_folder("qwen3_moe"), "bfloat16", overrides)]
    assert min(ratios) == pytest.approx(1, abs=0.15)  # Of the rank that holds most.


@pytest.mark.large
@pytest.mark.parametrize("name", ["moe-full-short", "moe-full-32k"])
def test_the_plan_is_within_15_percent_at_full_width_on_fake_tensors(name):
    ((planned, measured, _),) = on_ranks(1, on_fake_tensors, name)
    assert planned == pytest.approx(measured, rel=0.15)


@pytest.mark.actors
def test_experts_that_do_not_divide_among_their_shards_are_planned_as_the_fullest_rank_holds_them(model_folder):
    for planned, held in on_ranks(1, master_weights, model_folder("qwen3_moe"), [(2, 1), (6, 2), (16, 1)])[0]:
        assert planned == pytest.approx(held, rel=0.05)


def master_weights(_, folder, layouts):
    dist.destroy_process_group()
    results = []
    for ranks, ep in layouts:
        config = plan_memory.config_of([f"actors.trainer.procs={ranks}", f"trainer.parallelism.ep={ep}"])
        config.trainer.backend.experts = "torch_mm"
        with fake_world(ranks) as world, counting():
            spec = ModelSpec(folder, folder, "bfloat16", 64, random_seed=0)
            model = Trainer(config, spec, world, PolicyObjective(config)).lm.model
            held = sum(4 * parameter.to_local().numel() for parameter in model.parameters())
        results.append(
            (trainer_memory(config, read_shape(spec), Compute("bfloat16", True)).parts["master weights"], held)
        )
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return results


def on_fake_tensors(_, name):
    dist.destroy_process_group()
    try:
        return plan_memory.compare(plan_memory.ON_ONE_GPU[name], fake=True)
    finally:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("name", plan_memory.ON_ONE_GPU)
def test_the_plan_is_within_15_percent_on_a_gpu(name):
    ((planned, measured, _),) = on_ranks(1, on_a_gpu, name, gpu=True)
    assert planned == pytest.approx(measured, rel=0.15)


def on_a_gpu(_, name):
    return plan_memory.compare(plan_memory.ON_ONE_GPU[name], fake=False)


def test_the_plan_has_the_trainers_chunk_of_logits_and_widest_head_for_tree_attention():
    assert activations.TREE_WIDTH == attention_kernels.TREE_WIDTH
    assert activations.CHUNK_LOGITS == causal_lm.CHUNK_LOGITS


def test_the_plan_keeps_all_logits_unless_blocks_are_recomputed_and_copies_no_keys_for_tree_attention(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODELS["Qwen3-1.7B"]))
    shape = read_shape(ModelSpec(str(tmp_path), str(tmp_path), "bfloat16", 2304, random_seed=0))
    group = "max_req_tokens=2048 max_res_tokens=256 group_size=8 trainer.max_tokens_per_microbatch=4096"

    def parts(recomputed, tree_kernel):
        keys = [*group.split(), "trainer.compile=true", f"trainer.activation_checkpointing={recomputed}"]
        return trainer_memory(plan_memory.config_of(keys), shape, Compute("bfloat16", True, 1, tree_kernel)).parts

    assert parts("false", True)["logits"] == 8 * 256 * 151_936 * 2
    assert parts(1, True)["logits"] == 8 * activations.CHUNK_LOGITS["cuda"]
    copies = parts("false", False)["activations"] - parts("false", True)["activations"]
    assert copies == 28 * (8 * 2048) * 2 * 8 * 128 * 2
