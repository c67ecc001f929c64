"""The independent reference: plain transformers in one process, with nothing of Forge's."""

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}


def load(folder):
    is_causal = type(AutoConfig.from_pretrained(folder, trust_remote_code=False)) in MODEL_FOR_CAUSAL_LM_MAPPING
    kind = AutoModelForCausalLM if is_causal else AutoModelForImageTextToText
    return kind.from_pretrained(folder, dtype=torch.float32, **EAGER).eval()


def distributions(model, prompt_ids, token_ids, temperature=1.0):
    """[tokens, vocabulary] log-probs at each sampled position, from one sequence alone."""
    with torch.no_grad():
        logits = model(torch.tensor([[*prompt_ids, *token_ids]]), use_cache=False).logits[0]
    return (logits[len(prompt_ids) - 1 : -1] / temperature).log_softmax(-1)


def logprobs(model, prompt_ids, token_ids, temperature=1.0):
    return distributions(model, prompt_ids, token_ids, temperature)[range(len(token_ids)), list(token_ids)]


def sample_logprobs(model, sample, temperature=1.0):
    """The log-probs of a sample's targets, from its sequence alone. They have a gradient."""
    ids = torch.tensor(sample.token_ids.tolist())
    logits = model(ids[None], use_cache=False).logits[0, :-1] / temperature
    return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0][torch.tensor(sample.loss_mask[1:].tolist())]


@torch.no_grad()
def scored(model, groups, name, temperature=1.0):
    """The groups with the log-probs of `model` as the value `name`."""
    return [
        group.with_values(name, [sample_logprobs(model, one, temperature).numpy() for one in group.samples])
        for group in groups
    ]


def on_policy(model, groups, temperature):
    """The groups as if `model` had sampled them, so that rounding moves no token across the edge of the clip."""
    return scored(model, groups, "logprobs", temperature)


def assert_scored(model, groups, temperature=1.0, atol=5e-5):
    """Each sample's `ref_logprobs` are those of `model`."""
    for sample in (sample for group in groups for sample in group.samples):
        expected = sample_logprobs(model, sample, temperature)
        torch.testing.assert_close(torch.tensor(sample.values["ref_logprobs"]), expected, atol=atol, rtol=0)


def dapo_backward(model, groups, temperature=1.0, beta=0.0):
    return backward(model, groups, "dapo", temperature, beta)


def papers_loss(kind, new, old, advantage, mask, kl, max_length, max_weight=None):
    """Each paper's objective on [episodes, width] tensors, with its own clip range. `kl` is added to each token."""
    weight = 1
    if max_weight:
        weight, old = torch.exp(new - old).clamp(max=max_weight).detach(), new.detach()
    lengths = mask.sum(1, keepdim=True).clamp(min=1)
    ratio = torch.exp(((new - old) * mask).sum(1, keepdim=True) / lengths if kind == "gspo" else new - old)
    if kind == "cispo":
        objective = ratio.clamp(max=5).detach() * advantage * new
    else:
        low, high = {"dapo": (0.2, 0.28), "gspo": (3e-4, 4e-4)}.get(kind, (0.2, 0.2))
        objective = torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)
    losses = (kl - weight * objective) * mask
    if kind in ("grpo", "gspo"):
        return (losses / lengths).sum(1).mean()
    return losses.sum() / (len(mask) * max_length if kind == "dr_grpo" else mask.sum())


def backward(
    model, groups, kind, temperature=1.0, beta=0.0, bonus=0.0, mask_truncated=False, max_length=16, max_weight=None
):
    """Differentiate a loss over one right-padded batch, a sample a row. Returns the loss and the gradients."""
    rows = [(sample, episode) for group in groups for episode in group.episodes for sample in episode.samples]
    width = max(len(sample) for sample, _ in rows)
    ids, attended = torch.zeros(2, len(rows), width, dtype=torch.long)
    sampled, old, reference, advantage = torch.zeros(4, len(rows), width)
    for row, (sample, episode) in enumerate(rows):
        ids[row, : len(sample)], attended[row, : len(sample)] = torch.tensor(sample.token_ids.tolist()), 1
        targets = (row, sample.loss_mask.nonzero()[0].tolist())
        sampled[targets] = float(not (mask_truncated and episode.truncated))
        advantage[targets] = torch.tensor(sample.values.get("advantages", episode.advantage), dtype=torch.float32)
        old[targets] = torch.tensor(sample.values["logprobs"].tolist())
        if beta:
            reference[targets] = torch.tensor(sample.values["ref_logprobs"].tolist())

    logits = model(ids, attention_mask=attended, use_cache=False).logits[:, :-1] / temperature
    entropy = torch.distributions.Categorical(logits=logits).entropy()
    new = logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    sampled, old, reference, advantage = (tensor[:, 1:] for tensor in (sampled, old, reference, advantage))
    kl = torch.exp(reference - new) - (reference - new) - 1
    loss = papers_loss(kind, new, old, advantage, sampled, beta * kl, max_length, max_weight)
    loss = loss - bonus * (entropy * sampled).sum() / sampled.sum()
    model.zero_grad()
    loss.backward()
    return loss.item(), {
        name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None
    }


def assert_same_tensors(actual, expected, tolerance=1e-4):
    """Each tensor is within `tolerance` of its own size, so a wrong scale cannot hide in small values."""
    assert actual.keys() == expected.keys()
    floor = 1e-3 * max(tensor.norm() for tensor in expected.values())
    for name, tensor in expected.items():
        error = (actual[name].cpu().float() - tensor).norm() / max(tensor.norm(), floor)
        assert error < tolerance, f"{name} is off by {error:.2g}"
