import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from forge.errors import InputError
from forge.models import causal_lm
from forge.models.attention import Layer, PackedAttention
from forge.models.causal_lm import CausalLM
from forge.models.loading import load_model
from forge.models.packing import MicroBatch, pack
from forge.observability import metrics
from tests import plain, tiny


def calibrated(folder, device="cpu", dtype=torch.float32):
    lm = CausalLM(load_model(tiny.spec(folder), dtype)).to(device)
    lm.calibrate(512)
    return lm


def worst_error(lm, reference, groups, budget, temperature):
    errors = []
    for microbatch in pack(groups, budget):
        expected = [plain.sample_logprobs(reference, member.sample, temperature) for member in microbatch.members]
        errors.append((lm(microbatch, temperature)[0].cpu() - torch.cat(expected)).abs().max().item())
    return max(errors)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_a_sequence_scores_the_same_alone_packed_and_sharing_a_prefix(model_folder, architecture):
    lm, reference = calibrated(model_folder(architecture)), plain.load(model_folder(architecture))
    assert lm.packs == (architecture not in tiny.UNPACKABLE)
    assert any("one sequence a forward pass" in text for text in metrics.drain().notices) != lm.packs
    for budget, temperature in [(0, 0.5), (20, 1.0), (8192, 1.5)]:
        assert worst_error(lm, reference, tiny.groups(), budget if lm.packs else 0, temperature) < 5e-5


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["qwen3", "mistral", "gemma2"])
def test_packed_scores_hold_in_bfloat16_on_a_gpu(model_folder, architecture):
    lm = calibrated(model_folder(architecture), "cuda", torch.bfloat16)
    groups = [*tiny.groups(), tiny.group(150, [200, 1, 70], 4)]
    assert lm.packs
    assert worst_error(lm, plain.load(model_folder(architecture)), groups, 8192, 1.0) < 0.1


def test_the_trial_catches_a_model_that_mixes_tokens_outside_attention(model_folder):
    lm = CausalLM(load_model(tiny.spec(model_folder()), torch.float32))
    lm.model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output.cumsum(1))
    lm.calibrate(512)
    assert not lm.packs
    with pytest.raises(ValueError, match="one sequence"):
        lm(MicroBatch().add([1, 2], [[3, 4], [5, 6]]))


def test_logits_changed_in_an_unknown_way_are_refused(model_folder):
    lm = CausalLM(load_model(tiny.spec(model_folder()), torch.float32))
    lm.model.register_forward_hook(lambda module, inputs, output: setattr(output, "logits", output.logits.relu()))
    with pytest.raises(InputError, match="changes its logits"):
        lm.calibrate(512)


def test_entropy_is_that_of_the_tempered_distribution(model_folder):
    expected = plain.distributions(plain.load(model_folder()), [1, 9], [8, 7, 6], 0.7)
    _, entropy = calibrated(model_folder())(MicroBatch().add([1, 9], [[8, 7, 6]]), 0.7)
    torch.testing.assert_close(entropy, -(expected.exp() * expected).sum(-1))


def test_no_more_than_a_chunk_of_logits_ever_exists(model_folder, monkeypatch):
    lm, vocabulary, rows = calibrated(model_folder("qwen3")), 333, []
    lm.model.resize_token_embeddings(vocabulary, mean_resizing=False)
    monkeypatch.setitem(causal_lm.CHUNK_LOGITS, "cpu", 7 * vocabulary)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            # The head's weight, transposed, is [64, vocabulary].
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (vocabulary,) and len(result) != 64:
                rows.append(result.numel() // vocabulary)
            return result

    kept = []
    with Watch(), torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
        lm(pack(tiny.groups(), 8192)[0])[0].sum().backward()
    assert max(rows) == 7
    assert not [shape for shape in kept if shape[-1:] == (vocabulary,) and shape[0] != 64 and 0 not in shape]


def test_random_weights_depend_only_on_the_seed(model_folder):
    def weight(seed):
        torch.seed()
        return load_model(tiny.spec(model_folder(), random_seed=seed), torch.float32).lm_head.weight

    assert torch.equal(weight(1), weight(1)) and not torch.equal(weight(1), weight(2))


def test_a_model_that_sees_later_tokens_is_refused(tmp_path):
    sizes = {"hidden_size": 48, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 64}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert", "initializer_range": 0.2, **sizes}))
    with pytest.raises(InputError, match="lets a token see later ones"):
        CausalLM(load_model(tiny.spec(str(tmp_path), random_seed=0), torch.float32)).calibrate(512)


def test_a_model_that_is_no_causal_lm_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "t5"}))
    with pytest.raises(InputError, match="not a causal language model"):
        load_model(tiny.spec(str(tmp_path)), torch.float32)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_gradients_of_a_shared_prompt_are_added_in_float32(device):
    batch = MicroBatch().add([0], [[token, 0] for token in range(400)])
    query, key, value = (torch.zeros(1, 1, len(batch), 8, dtype=torch.bfloat16, device=device) for _ in range(3))
    output = PackedAttention(batch.spans, torch.device(device))(query, key, value.requires_grad_(), Layer(1.0))
    output.sum().backward()
    # Each episode gives half of its attention to the prompt. In bfloat16, 128 + 0.5 is 128.
    assert value.grad[0, 0, :, 0].tolist() == [201] + [0.5] * 400
