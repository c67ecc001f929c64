"""Layers that mix tokens outside attention: what they keep apart, what they share, and how they are decoded."""

from collections import deque

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from forge.generation.embedded.decoders import BatchingDecoder, decoder_for
from forge.generation.embedded.sampling import Generation
from forge.generation.engine import Request
from forge.models import mixers, recurrence
from forge.models.causal_lm import CausalLM
from forge.models.loading import load_model
from forge.models.packing import MicroBatch, pack
from forge.models.recurrence import Recurrence, TokenTree
from tests import plain, published, tiny

_SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "pad_token_id": 0}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1, "eos_token_id": 2}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
# Beside those of `tests.families`: convolutions alone, Mamba-1, attention beside Mamba-2, and attention in chunks.
OTHERS = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_dt_rank": 4},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "llama4_text": {"attention_chunk_size": 16, "floor_scale": 16, "moe_layers": [], "intermediate_size_mlp": 64},
}
IN_PLACE = ("qwen3_5", "nemotron3_nano", "lfm2", "falcon_h1")
HYBRIDS = (*IN_PLACE, "deepseek_v4", "gemma4_e", "jamba", "llama4_text")
GROUPS = (*tiny.tree(), tiny.group(70, [75, 1, 20], 4))


def models(name, root, device="cpu", dtype=torch.float32):
    if name in OTHERS:
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **_SIZES | OTHERS[name])).save_pretrained(root)
        published.remember_long(folder := str(root))
    else:
        folder = published.write(name, root)[1]
    lm = CausalLM(load_model(tiny.spec(folder), dtype).to(device))
    lm.calibrate(512)
    return lm, published.load(folder)


def errors(lm, reference, groups=GROUPS):
    (microbatch,) = pack(groups, 8192)
    expected = torch.cat([plain.sample_logprobs(reference, member.sample) for member in microbatch.members])
    return (lm(microbatch)[0].cpu() - expected).abs()


@pytest.mark.parametrize("name", HYBRIDS)
def test_nothing_leaks_between_packed_sequences_whose_gates_decay_slowly(tmp_path, name):
    lm, reference = models(name, tmp_path)
    assert lm.packs and lm.mixers.any_alone == (name not in (*IN_PLACE, "gemma4_e"))
    assert errors(lm, reference).max() < 1e-4


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron3_nano"])
def test_a_state_that_runs_on_into_the_next_sequence_would_show_there(tmp_path, monkeypatch, name):
    lm, reference = models(name, tmp_path)
    groups = [tiny.group(60, [40], seed) for seed in range(2)]
    one_sequence = MicroBatch().add([0] * len(pack(groups, 8192)[0]), [[0]]).spans
    monkeypatch.setattr(mixers.PackedMixing, "scan", lambda _, inputs: TokenTree(one_sequence, lm.device).scan(inputs))
    # Sixty tokens on, in the response of the sequence that is packed second.
    assert errors(lm, reference, groups).view(2, -1).mean(1).max() > 1e-2


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron3_nano"])
def test_a_recurrence_that_forge_does_not_know_runs_on_each_sequence(tmp_path, monkeypatch, name):
    for function in ("torch_chunk_gated_delta_rule", "mamba2_chunk_scan"):
        monkeypatch.setitem(mixers._IN_PLACE, function, lambda _, own, *args, **kwargs: own(*args, **kwargs))
    lm, reference = models(name, tmp_path)
    assert lm.packs and lm.mixers.any_alone and errors(lm, reference).max() < 1e-4


@pytest.mark.parametrize("name", IN_PLACE)
def test_every_layer_computes_a_shared_prompt_once(tmp_path, name):
    (lm, _), tokens = models(name, tmp_path), []
    for layer in filter(lambda module: isinstance(module, torch.nn.Linear), lm.model.base_model.modules()):
        layer.register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0].shape[:-1].numel()))
    lm(MicroBatch().add(range(7, 47), [[first, 8, 9, 10] for first in range(20, 24)]))
    assert set(tokens) == {40 + 4 * 3}


@pytest.mark.parametrize("name", ["deepseek_v4", "llama4_text"])
def test_a_layer_that_runs_alone_takes_a_long_sequence_in_pieces(tmp_path, monkeypatch, name):
    monkeypatch.setattr(mixers, "_QUERIES_AT_ONCE", 37)
    lm, reference = models(name, tmp_path)
    (microbatch,) = pack(GROUPS[-1:], 8192)
    expected = torch.cat([plain.sample_logprobs(reference, member.sample) for member in microbatch.members])
    torch.testing.assert_close(actual := lm(microbatch)[0], expected, atol=1e-4, rtol=0)
    (actual.sum() + expected.sum()).backward()
    ours, theirs = (
        {key: one.grad for key, one in model.named_parameters() if one.grad is not None}
        for model in (lm.model, reference)
    )
    plain.assert_same_tensors(ours, theirs)


def test_a_model_whose_weights_are_recomputed_after_another_pass_keeps_its_own_spans(tmp_path):
    lm, _ = models("qwen3_5", tmp_path)
    lm(MicroBatch().add([7, 8], [[9]]))
    first, again = lm.mixers.mixing, lm.mixers.in_this_pass(lambda: lm.mixers.mixing)
    lm(MicroBatch().add([7], [[8, 9]]))
    assert lm.mixers.mixing is not first and again() is first


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", HYBRIDS)
@torch.no_grad()
def test_groups_are_decoded_together_as_they_come_and_go_and_are_preempted(tmp_path, name, device):
    lm, reference = models(name, tmp_path, device)
    rows, stops = [], frozenset(range(10, 13))
    requests = [Request((1, 8, 9, 14, 7)[: 2 + n] * (1 + n), 3, 30 + 25 * n, 9 * n, stop_ids=stops) for n in range(4)]
    requests += [Request((1, 20 + n), 1, 140) for n in range(3)]
    waiting = deque([Generation(request, index) for index in range(request.samples)] for request in requests)
    samples, decoder = [sample for group in waiting for sample in group], decoder_for(lm, 7, 330)
    assert isinstance(decoder, BatchingDecoder)
    while not all(sample.finished for sample in samples):
        decoder.step(waiting, version=0)
        rows.append(len(decoder._running))
    assert max(rows) > 3 and decoder.cache.capacity == 330
    for sample in samples:
        expected = plain.logprobs(reference, sample.request.prompt_ids, sample.token_ids)
        torch.testing.assert_close(torch.tensor(sample.logprobs), expected, atol=1e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", HYBRIDS[:-1])
def test_in_bfloat16_on_a_gpu_packing_rounds_little_more_than_transformers_does(tmp_path, name):
    lm, reference = models(name, tmp_path, "cuda", torch.bfloat16)
    groups = [*GROUPS, tiny.group(150, [200, 9], 5)]
    rounded = type(reference).from_pretrained(reference.name_or_path, dtype=torch.bfloat16, attn_implementation="eager")
    for parameter in rounded.parameters():  # transformers 5.17 keeps V4's norms in float32, and then fails.
        parameter.data = parameter.data.bfloat16()
    samples = [sample for group in groups for sample in group.samples]
    own = torch.cat([plain.sample_logprobs(rounded, one) - plain.sample_logprobs(reference, one) for one in samples])
    assert lm.packs and errors(lm, reference, groups).mean() < 1.5 * own.abs().mean()


@pytest.mark.gpu
@pytest.mark.parametrize("delta_rule", [True, False])
def test_fla_gives_the_outputs_and_gradients_of_the_exact_scan(delta_rule):
    if not recurrence.has_fla():
        pytest.skip("needs fla, and Triton 3.7.1")
    torch.manual_seed(0)
    (microbatch,) = pack([*GROUPS, tiny.group(150, [200, 9], 5)], 8192)
    shapes = [(2, 64), (2, 64), (4, 64), (4, 1), (4, 1)][: 4 + delta_rule]
    query, key, value, decay, *beta = (torch.randn(1, h, len(microbatch), d, device="cuda") for h, d in shapes)
    given = [query.bfloat16(), key.bfloat16(), value.bfloat16(), -decay.abs() / 50, *(one.sigmoid() for one in beta)]
    inputs, tree = Recurrence(*(one.requires_grad_() for one in given)), TokenTree(microbatch.spans, query.device)
    upstream, results = torch.randn_like(value.transpose(1, 2)), []
    for output in (tree.scan(inputs), tree.scan_to(inputs, ())[0]):
        results.append([output, *torch.autograd.grad((output * upstream).sum(), given)])
    for fast, exact in zip(*results, strict=True):
        assert 0 < (fast - exact).float().norm() < 0.02 * exact.float().norm()
