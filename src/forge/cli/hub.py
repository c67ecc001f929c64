"""Uploads an export to the Hugging Face hub, with a model card."""

import re
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import HfApi
from huggingface_hub.utils import validate_repo_id

from forge.config.in_memory import flattened
from forge.config.model import INCOMPLETE
from forge.config.schema import TrainingConfig
from forge.config.stored import resolved
from forge.errors import InputError, RunError
from forge.observability.run_files import read_steps
from forge.training.checkpoint_format import State

# An earlier upload of another kind or size would change what is loaded. A * would match into folders too.
_REPLACED = [
    "model.safetensors",
    "model-?????-of-?????.safetensors",
    "model.safetensors.index.json",
    "adapter_model.safetensors",
    "adapter_config.json",
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "chat_template.json",
    INCOMPLETE,
]
_SETTINGS = (
    "seed",
    "prompts_per_step",
    "rows_per_step",
    "group_size",
    "max_res_tokens",
    "loss.beta",
    "trainer.optimizer.lr",
    "trainer.lora.rank",
)
_FIGURE = re.compile(r"eval/([\w-]+/)?(avg_reward|avg_loss|pass@\d+|accuracy)")


def check_name(repo: str) -> None:
    try:
        validate_repo_id(repo)
    except ValueError:
        raise InputError(f"--push {repo} is not the name of a repository, such as me/my-model") from None


def push(folder: Path, repo: str, public: bool, state: State, run: Path) -> str:
    """Add a model card to the export in `folder`, and upload both. Returns the repository's URL."""
    is_adapter = (folder / "adapter_config.json").exists()
    if is_adapter and not _base_on_hub(resolved(state.config, TrainingConfig), state):
        raise InputError("the adapter's starting model is not on the hub, so no one could load it; push with --merge")
    row = next((row for row in read_steps(run) if row["step"] == state.step), {})
    (folder / "README.md").write_text(model_card(repo, state, row, is_adapter), encoding="utf-8")
    api = HfApi()
    try:
        url = api.create_repo(repo, private=not public, exist_ok=True)
        if not public and not api.model_info(url.repo_id).private:
            raise InputError(f"{url.repo_id} exists and is public; add --public to push to it")
        message = f"Upload step {state.step}"
        api.upload_folder(repo_id=url.repo_id, folder_path=folder, commit_message=message, delete_patterns=_REPLACED)
    except InputError:
        raise
    except Exception as error:  # The hub raises its own errors and those of its HTTP library.
        refused = getattr(getattr(error, "response", None), "status_code", None) in (401, 403)
        hint = "; log in with `hf auth login`, or set HF_TOKEN to a token that may write there" * refused
        raise RunError(f"the upload to {repo} failed: {' '.join(str(error).split())}{hint}") from None
    return str(url)


def model_card(repo: str, state: State, row: dict[str, Any], is_adapter: bool) -> str:
    """Of the config it holds only numbers and a name on the hub, so never a path, a prompt or a secret.

    `row` has the metrics of the checkpoint's step.
    """
    base = _base_on_hub(state.config, state)
    header = {"library_name": "peft" if is_adapter else "transformers", "pipeline_tag": "text-generation"}
    header |= {"base_model": base} if base else {}
    numbers = {key: value for key, value in flattened(state.config) if isinstance(value, int | float)}
    settings = [f"| `{key}` | {numbers[key]} |" for key in _SETTINGS if key in numbers]
    figures = [
        f"| `{key}` | {_number(value)} | {_number(row.get(f'{key}_stderr'))} |"
        for key, value in row.items()
        if _FIGURE.fullmatch(key)
    ]
    parts = [
        f"---\n{yaml.safe_dump(header | {'tags': ['forge']})}---",
        f"# {repo.rpartition('/')[2]}",
        f"{'A LoRA adapter' if is_adapter else 'A model'} trained with Forge{f' from `{base}`' if base else ''}. "
        f"These are the weights of step {state.step}.",
        *_section("Training", "| Key | Value |\n|---|---|", settings),
        *_section("Held-out results", "| Metric | Value | Standard error |\n|---|---|---|", figures),
    ]
    return "\n\n".join(parts) + "\n"


def _section(title: str, head: str, rows: list[str]) -> list[str]:
    return [f"## {title}", "\n".join([head, *rows])] if rows else []


def _number(value: Any) -> str:
    return f"{value:.4f}" if isinstance(value, int | float) else ""


def _base_on_hub(config: dict[str, Any], state: State) -> str | None:
    """The config's `model`, if the run started from that name's weights on the hub. A folder's name can look alike."""
    cached = f"models--{config['model'].replace('/', '--')}" in Path(state.inputs["model"] or "").parts
    return config["model"] if cached and config.get("init") != "random" else None
