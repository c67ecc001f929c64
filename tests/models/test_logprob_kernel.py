import pytest
import torch

from forge.models import causal_lm
from forge.models.causal_lm import CausalLM
from forge.models.logprob_kernel import logprobs_and_entropy
from forge.models.packing import MicroBatch
from tests import plain

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


def in_float64(logits, targets, scale):
    distribution = torch.distributions.Categorical(logits=logits.double() * scale)
    return distribution.log_prob(targets), distribution.entropy()


def with_gradient(function, logits, targets, scale, weights):
    logits = logits.clone().requires_grad_()
    scores = torch.stack(function(logits, targets, scale)).double()
    return scores.detach(), torch.autograd.grad((scores * weights).sum(), logits)[0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("vocabulary", "scale"), [(7, 1.0), (8192, 0.125), (20_011, 1 / 0.7)])
def test_values_and_gradients_equal_float64(dtype, vocabulary, scale):
    torch.manual_seed(0)
    # Flat, ordinary and peaked rows; then ones whose largest logit rises in every tile, or is far from 0.
    logits = torch.randn(6, vocabulary) * torch.tensor([0, 3, 30, 1, 1, 1])[:, None]
    logits[3:] += torch.stack([torch.linspace(*ends, vocabulary) for ends in ((0, 9), (-200, -200), (200, 200))])
    targets = torch.tensor([0, vocabulary - 1, *logits[2:].argmax(-1)[:2], 3, 5])
    inputs = (logits.to(DEVICE, dtype), targets.to(DEVICE), scale, torch.randn(2, 6, device=DEVICE))
    (scores, gradient), (exact, exact_gradient) = (
        with_gradient(f, *inputs) for f in (logprobs_and_entropy, in_float64)
    )
    torch.testing.assert_close(scores, exact, atol=5e-5, rtol=1e-6)
    torch.testing.assert_close(gradient, exact_gradient, atol=1e-6, rtol=max(2e-4, torch.finfo(dtype).eps))


@pytest.mark.parametrize("dtype", DTYPES)
def test_masked_logits_and_the_padding_of_a_row_count_for_nothing(dtype):
    padded = torch.full((2, 20_000), -torch.inf, dtype=dtype, device=DEVICE)
    padded[0, 17_000:17_004], padded[1, 2], padded[:, 19_000:] = 1.5, -3, 50
    logprobs, entropy = logprobs_and_entropy(padded[:, :19_000], torch.tensor([17_001, 2], device=DEVICE))
    expected = torch.tensor([4.0, 1.0], device=DEVICE).log()
    torch.testing.assert_close((logprobs, entropy), (-expected, expected))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_logit_that_is_not_finite_shows_in_its_row(dtype, value):
    logits = torch.zeros(2, 9000, dtype=dtype, device=DEVICE)
    logits[1, 100] = value
    logprobs, _ = logprobs_and_entropy(logits, torch.zeros(2, dtype=torch.long, device=DEVICE))
    assert logprobs.isfinite().tolist() == [True, False]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_rank_may_have_no_targets(dtype):
    logits = torch.zeros(0, 9, dtype=dtype, device=DEVICE, requires_grad=True)
    logprobs_and_entropy(logits, torch.zeros(0, dtype=torch.long, device=DEVICE))[0].sum().backward()
    assert logits.grad.shape == (0, 9)


@pytest.mark.parametrize("dtype", DTYPES)
def test_logits_that_are_overwritten_become_their_gradient_and_serve_no_second_pass(dtype):
    torch.manual_seed(0)
    given = torch.randn(3, 20_011, dtype=dtype, device=DEVICE, requires_grad=True)
    targets, logits = torch.tensor([0, 9000, 20_010], device=DEVICE), given.clone()
    expected, loss = (sum(logprobs_and_entropy(one, targets, 2.0, one is logits)).sum() for one in (given, logits))
    loss.backward(retain_graph=True)
    assert torch.equal(given.grad, torch.autograd.grad(expected, given)[0]) and torch.equal(logits, given.grad)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(("entropy_gradient", "recomputed"), [(False, 0), (True, 0), (True, 1)])
def test_a_model_that_scales_its_logits_gets_the_same_scores_and_gradients(
    model_folder, monkeypatch, entropy_gradient, recomputed
):
    prompt, response, temperature = [1, 9, 20], [31, 8, 12, 5], 0.7
    model, lm = plain.load(model_folder("granite")), CausalLM(plain.load(model_folder("granite")).to(DEVICE))
    lm.calibrate(64)
    lm.scores_by_kernel, lm.recomputed_blocks, head, rows = True, recomputed, lm.model.get_output_embeddings(), []
    monkeypatch.setitem(causal_lm.CHUNK_LOGITS, DEVICE.type, 3 * head.out_features)
    head.register_forward_hook(lambda *call: rows.append(call[2].shape[-2]))
    logprobs, entropy = lm(MicroBatch().add(prompt, [response]), temperature, entropy_gradient)
    assert lm.transform.scale != 1 and entropy.requires_grad == entropy_gradient
    (logprobs + entropy).sum().backward()
    assert sorted(filter(None, rows)) == ([1, 1, 3, 3] if recomputed else [4])

    logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    exact, exact_entropy = in_float64(logits, torch.tensor(response), 1 / temperature)
    (exact + entropy_gradient * exact_entropy).sum().backward()
    torch.testing.assert_close((logprobs.cpu(), entropy.cpu()), (exact.float(), exact_entropy.float()))
    plain.assert_same_tensors(*({n: p.grad.cpu() for n, p in one.named_parameters()} for one in (lm.model, model)))


@pytest.mark.vllm
def test_vllm_takes_its_logprobs_from_the_kernel(monkeypatch):
    from vllm.v1.worker.gpu.sample import logprob

    from forge.generation.vllm import worker

    assert "compute_token_logprobs" in logprob.compute_topk_scores.__code__.co_names
    monkeypatch.setattr(logprob, "compute_token_logprobs", None)
    worker._use_own_logprob_kernel()
    logits, ids = torch.randn(3, 100, device=DEVICE), torch.tensor([[1], [50], [99]], device=DEVICE)
    torch.testing.assert_close(logprob.compute_token_logprobs(logits, ids), logits.log_softmax(-1).gather(1, ids))
