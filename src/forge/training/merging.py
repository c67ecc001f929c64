"""Merges a peft adapter into its base model. `find_model` runs it as a program, and shows the last line of an error."""

import sys
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from forge.config.input_files import MERGED_FROM
from forge.config.model import ModelSpec
from forge.errors import InputError
from forge.models.export import ModelExport
from forge.models.loading import load_hf_config, load_model, weights_of
from forge.models.side_files import copy_tokenizer
from forge.models.towers import language_model_in
from forge.training.checkpoint_format import sync
from forge.training.optimizer import round_stochastically

_PROBE_TOKENS, _TOLERANCE = 32, 1e-3


@torch.no_grad()
def merge(adapter: str, base: str, folder: Path, digest: str, trust_remote_code: bool = False) -> None:
    """Write the merged model to `folder` in float32, and to its `bfloat16/` for runs that compute in that."""
    torch.manual_seed(0)
    spec = ModelSpec(base, base, fixed_rope=False, vision="trained", trust_remote_code=trust_remote_code)
    model = load_model(spec, torch.float32)
    wrapped = _adapted(model, adapter)
    tokens = torch.randint(wrapped.get_input_embeddings().weight.shape[0], (1, _PROBE_TOKENS))
    expected = _logprobs(wrapped, tokens)
    merged = _merge_untied(wrapped)
    model.set_output_embeddings(merged.get_output_embeddings())
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = merged.config.tie_word_embeddings
    # The median, since rounding may send one token to another expert.
    if not (gap := (_logprobs(model, tokens) - expected).abs().median()) < _TOLERANCE:
        raise InputError(f"peft's merge of it computes something else: log-probs differ by {gap:.2g}")

    _save(model, spec, "float32", folder)
    copy_tokenizer(Path(base), folder)
    # Most of an adapter's changes to a bfloat16 weight are below half its spacing, and a cast would undo them all.
    for parameter in model.parameters():
        parameter.data = round_stochastically(parameter.data, torch.default_generator).bfloat16()
    _save(model, spec, "bfloat16", folder / "bfloat16")
    (folder / MERGED_FROM).write_text(digest)
    for path in (*folder.rglob("*"), folder):
        sync(path)


def _adapted(model: Any, adapter: str) -> Any:
    weights = peft.load_peft_weights(adapter, "cpu")
    language_model = language_model_in(model.base_model)
    if language_model and any(name.startswith("base_model.model.model.layers.") for name in weights):
        # AutoModelForCausalLM gives only the language model of Qwen3.5 and others, so adapters have its names.
        with torch.device("meta"):
            alone = AutoModelForCausalLM.from_config(model.config.get_text_config())
        alone.model, alone.lm_head, model = language_model, model.get_output_embeddings(), alone
    # An adapter that was trained with added tokens holds the whole of its larger embedding.
    path = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    for name, tensor in weights.items():
        if name.replace(".base_layer.", ".").endswith(f".{path}.weight"):
            model.resize_token_embeddings(len(tensor), mean_resizing=False)
    return peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu", strict_adapter_check="error").eval()


def _merge_untied(wrapped: Any) -> Any:
    """peft 0.22 would merge an adapter of the head into an embedding that is tied to it too, and the reverse."""
    head = wrapped.get_output_embeddings()
    head = head.get_base_layer() if hasattr(head, "get_base_layer") else head
    if isinstance(head, nn.Linear):
        head.weight = nn.Parameter(head.weight.clone())
    config, tied = wrapped.config, getattr(wrapped.config, "tie_word_embeddings", False)
    model = wrapped.merge_and_unload()
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    config.tie_word_embeddings = tied and torch.equal(head.weight, embedding.weight)
    if config.tie_word_embeddings:
        head.weight = embedding.weight
    return model


def _logprobs(model: Any, tokens: Tensor) -> Tensor:
    return model(input_ids=tokens, use_cache=False).logits.log_softmax(-1)


def _save(model: Any, base: ModelSpec, dtype: str, folder: Path) -> None:
    """In the layout of the base model and with its other tensors, since a run's export takes those from here."""
    weights, published = weights_of(model), load_hf_config(base)
    changes: dict[str, Any] = {}
    if getattr(published, "tie_word_embeddings", False) and not model.config.tie_word_embeddings:
        changes["tie_word_embeddings"] = False
    if (size := model.config.get_text_config().vocab_size) != published.get_text_config().vocab_size:
        changes["vocab_size"] = size
    ModelExport(base, weights, None, dtype, **changes).write(weights.items(), None, folder, with_tokenizer=False)


if __name__ == "__main__":
    try:
        merge(sys.argv[1], sys.argv[2], Path(sys.argv[3]), sys.argv[4], "--trust-remote-code" in sys.argv[5:])
    except Exception as error:  # peft refuses with errors of any type, and may list every tensor.
        sys.exit(" ".join(str(error).split())[:500] or repr(error))
