import pytest
import torch

from forge.training.logprob_kernel import logprobs_and_entropy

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
    with DEVICE:
        # Flat, ordinary and peaked rows; then ones whose largest logit rises in every tile, or is far from 0.
        logits = torch.randn(6, vocabulary) * torch.tensor([0, 3, 30, 1, 1, 1])[:, None]
        logits[3:] += torch.stack([torch.linspace(*ends, vocabulary) for ends in ((0, 9), (-200, -200), (200, 200))])
        targets = torch.tensor([0, vocabulary - 1, *logits[2:].argmax(-1)[:2], 3, 5])
        inputs = (logits.to(dtype), targets, scale, torch.randn(2, 6))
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
