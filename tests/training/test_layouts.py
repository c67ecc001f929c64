"""Context parallelism, replicas and the memory options, against one padded batch of plain transformers."""

from itertools import product

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from forge.errors import InputError
from forge.models.loading import weights_of
from forge.observability import metrics
from forge.rl.types import Batch
from forge.training import checkpoint
from forge.training.reference import Reference
from tests import plain, tiny
from tests.ranks import on_ranks
from tests.trainers import Trainer, merged
from tests.training.test_trainer import ALONE, SETTINGS, every_case, expected_gradients

# Several micro-batches, of odd lengths.
SMALL = "trainer.max_tokens_per_microbatch=9"
OPTIONS = [
    ("trainer.defer_fsdp_grad_sync=true",),
    ("trainer.reshard_after_forward=false",),
    ("trainer.reshard_experts_after_forward=false",),
    ("trainer.optimizer.moments_dtype=bfloat16",),
    ("trainer.offload.state=true",),
    ("trainer.activation_checkpointing=true", "trainer.offload.activations=true"),
]
ALL_OPTIONS = sum(OPTIONS, ())
EACH_OPTION = [(), *OPTIONS, ALL_OPTIONS]


def layout(**degrees):
    return tuple(f"trainer.parallelism.{name}={degree}" for name, degree in degrees.items())


def check(ranks, cases, gpu=False):
    expected = {(folder, id(groups)): expected_gradients(folder, groups) for folder, groups, _ in cases}
    for (folder, groups, settings), actual in zip(cases, on_ranks(ranks, every_case, cases, gpu=gpu)[0], strict=True):
        print(folder, *settings)
        plain.assert_same_tensors(actual, expected[folder, id(groups)])


@pytest.mark.actors
@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_raw_gradients_on_two_ranks_equal_one_process_with_each_memory_option(model_folder, gpu):
    groups, folder = tiny.groups(), model_folder("qwen3_moe")
    layouts = [layout(cp=2), layout(cp=2, ep=2), layout(dp_replicate=2)]
    cases = [(folder, groups, (SMALL, *split, *options)) for split, options in product(layouts, EACH_OPTION)]
    # Tied heads, windows, soft caps, sinks, learned positions and latent attention.
    others = ("llama", "gemma2", "gpt_oss", "gpt2", "deepseek_v3")
    cases += [(model_folder(name), groups, layout(cp=2)) for name in others]
    # One input in all, so the second rank has only padding.
    cases.append((folder, [tiny.group(1, [1])], layout(cp=2, ep=2)))
    check(2, cases, gpu)


@pytest.mark.actors
def test_raw_gradients_equal_one_process_where_the_degrees_combine(model_folder):
    groups, folder = tiny.groups(), model_folder("qwen3_moe")
    layouts = [layout(cp=2, ep=2), layout(cp=2, ep=2, dp_replicate=2), layout(dp_replicate=2)]
    cases = [(folder, groups, (SMALL, *split, *options)) for split, options in product(layouts, [(), ALL_OPTIONS])]
    # Six heads on four ranks, in groups of three that share a key.
    cases.append((model_folder("gpt_oss", num_attention_heads=6), groups, layout(cp=4)))
    # One expert for two ranks to shard, so one of them holds none.
    cases.append((model_folder("mixtral", num_local_experts=2), groups, (*layout(ep=2), *ALL_OPTIONS)))
    check(4, cases)


@pytest.mark.large
@pytest.mark.actors
@pytest.mark.parametrize("split", [layout(cp=2, ep=2), layout(cp=2, dp_replicate=2), layout(ep=2, dp_replicate=2)])
def test_raw_gradients_equal_one_process_with_any_set_of_memory_options(model_folder, split):
    groups, folder = tiny.groups(), model_folder("deepseek_v3")
    sets = [sum(chosen, ()) for chosen in product(*[((), option) for option in OPTIONS])]
    # Each trainer leaves its process groups, whose threads slow all later ones down.
    for first in range(0, len(sets), 4):
        check(4, [(folder, groups, (SMALL, *split, *options)) for options in sets[first : first + 4]])


@pytest.mark.actors
@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_raw_gradients_on_one_rank_are_the_same_with_each_memory_option(model_folder, gpu):
    groups = tiny.groups()
    check(1, [(model_folder(), groups, (SMALL, *options)) for options in EACH_OPTION], gpu)


UPDATE = tuple(f"trainer.optimizer.{setting}" for setting in ("lr=0.01", "eps=1.0", "max_grad_norm=0.1"))


def train_save_and_score(world, folder, root):
    settings = (*SETTINGS, *UPDATE, SMALL, *ALL_OPTIONS, *layout(cp=2, ep=2, dp_replicate=2))
    trainer = Trainer(config := tiny.config(*settings), tiny.spec(folder), world)
    held_out = trainer.evaluate(Batch(0, tiny.groups()))
    trainer.train_step(Batch(1, tiny.groups()))
    recorded = metrics.drain()
    trainer.export(root / "model")
    checkpoint.Writer(world).write(checkpoint.Save(trainer.state(), copy=False), root)
    sent = sum(shard.tensor.numel() for shard in trainer.shards())
    state = [shard.tensor.clone() for shard in trainer.state()]
    return recorded, held_out, sent, state, Reference(config, tiny.spec(folder), world).score(tiny.groups())[0]


@pytest.mark.actors
def test_what_several_ranks_hold_or_compute_counts_once(model_folder, tmp_path):
    folder = model_folder("deepseek_v3")
    recorded, held_out, sent, states, scored = zip(*on_ranks(4, train_save_and_score, folder, tmp_path), strict=True)
    for others in recorded[1:]:
        recorded[0].merge(others)
    results, model, start = recorded[0].results(), plain.load(folder), plain.load(folder)
    loss, _ = plain.dapo_backward(model, tiny.groups(), temperature=0.7, beta=0.3)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).item()
    torch.optim.AdamW(model.parameters(), lr=0.01, eps=1.0, weight_decay=0).step()
    assert [results["rl_trainer/avg_grpo_loss"], results["rl_trainer/grad_norm"]] == pytest.approx([loss, norm], 1e-4)
    assert sum(sent) == sum(tensor.numel() for tensor in weights_of(model).values())
    assert all(map(torch.equal, states[0] + states[1], states[2] + states[3])), "the replicas have drifted apart"

    assert merged(held_out)["avg_loss"] == pytest.approx(loss, rel=1e-5)
    plain.assert_scored(start, [scored[3]], 0.7)

    def change(trained):
        return {name: (weights_of(trained)[name] - tensor).detach() for name, tensor in weights_of(start).items()}

    alone = Trainer(tiny.config(), tiny.spec(folder), ALONE)
    checkpoint.load(tmp_path, alone.state())
    for trained in (alone.lm.model, plain.load(tmp_path / "model")):
        plain.assert_same_tensors(change(trained), change(model), tolerance=0.02)


def refusals(world, folders):
    for folder, message in zip(folders, ["cannot be packed", "at most the model's 1 attention heads"], strict=True):
        with pytest.raises(InputError, match=message):
            Trainer(tiny.config(*layout(cp=2)), tiny.spec(folder), world).backward(tiny.groups())
    with pytest.raises(InputError, match="must divide the 2 ranks"):
        Trainer(tiny.config(*layout(cp=3)), tiny.spec(folders[1]), world)


class LiveBytes(TorchDispatchMode):
    """The most memory that the tensors made within it hold at once."""

    def __init__(self):
        super().__init__()
        self.peak, self._sizes = 0, {}

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if type(result) is torch.Tensor and not result.is_meta:
            storage = result.untyped_storage()
            self._sizes[torch.multiprocessing.reductions.StorageWeakRef(storage)] = storage.nbytes()
            self._sizes = {held: size for held, size in self._sizes.items() if not held.expired()}
            self.peak = max(self.peak, sum(self._sizes.values()))
        return result


def peak_while_loading(world, folders, deep):
    refusals(world, folders)
    peaks = []
    for seed in (None, 0):
        with LiveBytes() as live, pytest.MonkeyPatch.context() as patch:
            patch.setattr("forge.models.causal_lm.CausalLM.calibrate", lambda *_: None)
            Reference(tiny.config(), tiny.spec(deep, random_seed=seed), world)
        peaks.append(live.peak)
    return peaks


@pytest.mark.actors
def test_no_rank_holds_the_whole_model_as_it_loads_and_impossible_splits_are_refused(model_folder):
    refused = [model_folder("rwkv"), model_folder("qwen3", num_attention_heads=1, num_key_value_heads=1)]
    deep = model_folder("qwen3", num_hidden_layers=12)
    whole = sum(parameter.nbytes for parameter in plain.load(deep).parameters())
    for peaks in on_ranks(2, peak_while_loading, refused, deep):
        assert all(0.5 * whole < peak < 0.65 * whole for peak in peaks), (peaks, whole)
