"""Merges a peft adapter into its base model. `find_model` runs it as a program, and shows the last line of an error."""

import shutil
import sys
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor, nn

from forge.config.input_files import MERGED_FROM
from forge.config.model import ModelSpec
from forge.errors import InputError
from forge.models.export import writing
from forge.models.loading import load_model
from forge.training.checkpoint_format import sync
from forge.training.optimizer import round_stochastically

_PROBE_TOKENS, _TOLERANCE = 32, 1e-3


@torch.no_grad()
def merge(adapter: str, base: str, folder: Path, digest: str, trust_remote_code: bool = False) -> None:
    """Write the merged model to `folder` in float32, and to its `bfloat16/` for runs that compute in that."""
    torch.manual_seed(0)
    wrapped = _load(
        adapter, ModelSpec(base, base, fixed_rope=False, vision="trained", trust_remote_code=trust_remote_code)
    )
    tokens = torch.randint(wrapped.get_input_embeddings().weight.shape[0], (1, _PROBE_TOKENS))
    expected = _logprobs(wrapped, tokens)
    model = _merge_untied(wrapped)
    # The median, since rounding may send one token to another expert.
    if not (gap := (_logprobs(model, tokens) - expected).abs().median()) < _TOLERANCE:
        raise InputError(f"peft's merge of it computes something else: log-probs differ by {gap:.2g}")

    _save(model, base, folder)
    # Most of an adapter's changes to a bfloat16 weight are below half its spacing, and a cast would undo them all.
    for parameter in model.parameters():
        parameter.data = round_stochastically(parameter.data, torch.default_generator).bfloat16()
    _save(model, base, folder / "bfloat16")
    (folder / MERGED_FROM).write_text(digest)
    for path in (*folder.rglob("*"), folder):
        sync(path)


def _load(adapter: str, base: ModelSpec) -> Any:
    model = load_model(base, torch.float32)
    # An adapter that was trained with added tokens holds the whole of its larger embedding.
    path = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    for name, tensor in peft.load_peft_weights(adapter, "cpu").items():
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


def _save(model: Any, base: str, folder: Path) -> None:
    with writing(folder) as path:
        model.save_pretrained(path)
        if (original := Path(base, "generation_config.json")).is_file():
            shutil.copyfile(original, path / original.name)


if __name__ == "__main__":
    try:
        merge(sys.argv[1], sys.argv[2], Path(sys.argv[3]), sys.argv[4], "--trust-remote-code" in sys.argv[5:])
    except Exception as error:  # peft refuses with errors of any type, and may list every tensor.
        sys.exit(" ".join(str(error).split())[:500] or repr(error))
