"""`forge export`: a checkpoint as a Hugging Face folder. It takes no lock, so the run may be live."""

import os
import shutil
import sys
import tempfile
from argparse import Namespace
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from forge.config.input_files import PROCESSOR_FILES, ModelFiles
from forge.config.model import ModelSpec, find_model, find_tokenizer, is_adapter
from forge.config.paths import expanded
from forge.config.schema import EXPORT_DTYPES, LoraConfig, TrainingConfig
from forge.config.stored import resolved
from forge.errors import InputError, RunError
from forge.observability.console import printable
from forge.observability.run_files import read_config
from forge.training import checkpoint_format as disk
from forge.training.best_checkpoint import best_step


def register(subcommands: Any) -> None:
    parser = subcommands.add_parser("export", help="write a checkpoint as a Hugging Face folder")
    parser.add_argument("folder", metavar="RUN", help="a run's output_dir")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--step", type=int, metavar="N", help="default: the newest whole checkpoint")
    which.add_argument("--best", action="store_true", help="the best checkpoint by the run's checkpoint.best")
    parser.add_argument("--output", metavar="DIR", help="a new or empty folder; default: RUN/exports/step_N")
    parser.add_argument("--merge", action="store_true", help="of a LoRA run: whole weights, and not only the adapter")
    parser.add_argument("--dtype", choices=EXPORT_DTYPES, help="of whole weights; default: the run's export_dtype")
    parser.add_argument("--accept-changes", action="store_true", help="use a starting model whose files have changed")
    parser.add_argument("--push", metavar="REPO", help="upload it, with a model card, to the Hugging Face hub")
    parser.add_argument("--public", action="store_true", help="with --push: the repository may be public")
    parser.set_defaults(run=export)


def export(arguments: Namespace) -> int:
    if not (run := expanded(arguments.folder)).is_dir():
        raise InputError(f"{arguments.folder} is not a folder")
    output = expanded(arguments.output) if arguments.output else None
    if arguments.push is None:
        if arguments.public:
            raise InputError("--public is for --push REPO")
        _export_chosen(run, output, arguments)
        return 0

    from forge.cli import hub

    hub.check_name(arguments.push)
    # Beside the checkpoints, as the system's temporary folder may be too small.
    with tempfile.TemporaryDirectory(prefix=".push-", dir=run if os.access(run, os.W_OK) else None) as spare:
        state = _export_chosen(run, output := output or Path(spare, "model"), arguments)
        url = hub.push(output, arguments.push, arguments.public, state, run)
    print(printable(f"Step {state.step} pushed to {url}"))
    return 0


def _best(run: Path, steps: Collection[int]) -> int:
    if not (metric := resolved(read_config(run), TrainingConfig).get("checkpoint", {}).get("best")):
        raise InputError(f"--best needs a run with checkpoint.best, and the config of {run} has none; give --step")
    if (step := best_step(run, metric, steps)) is None:
        raise InputError(f"no checkpoint of {run} is of a step with a value of {metric}; give --step")
    return step


def _export_chosen(run: Path, folder: Path | None, arguments: Namespace) -> disk.State:
    tried: set[int] = set()
    while True:
        found = disk.steps_in(run / disk.FOLDER)
        asked = _best(run, found) if arguments.best and found else arguments.step
        step = max(found.keys() - tried, default=None) if asked is None else asked
        if step not in found:
            if asked is None or not found:
                raise InputError(f"{run} has no {'whole ' if tried else ''}checkpoint in {disk.FOLDER}/")
            raise InputError(f"{run} has no checkpoint of step {step}; choose from {', '.join(map(str, found))}")
        output = folder or run / "exports" / f"step_{step}"
        try:
            source = disk.open_checkpoint(found[step])
            _export(source, output.resolve(), arguments.merge, arguments.dtype, arguments.accept_changes)
        except (disk.Damaged, InputError, RunError, OSError) as error:
            if not found[step].exists():
                continue  # A live run has removed it meanwhile, and so has a newer one.
            if isinstance(error, OSError):
                raise InputError(f"{output} cannot be written: {error.strerror}") from None
            if not isinstance(error, disk.Damaged):
                raise
            message = f"the checkpoint of step {step} is damaged: {error}"
            if asked is not None:
                raise InputError(message) from None
            print(printable(f"warning: {message}"), file=sys.stderr)
            tried.add(step)
        else:
            if arguments.output or not arguments.push:
                print(printable(f"Step {step} exported to {output}"))
            return source.state


def _export(source: disk.Checkpoint, output: Path, merge: bool, dtype: str | None, accept_changes: bool) -> None:
    from forge.run.inputs import InputDigests  # `forge.run` imports Monarch, which the other commands do without.

    config = resolved(source.state.config, TrainingConfig)
    source = replace(source, state=replace(source.state, config=config))
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{output} already exists; choose another --output, or delete it")
    stored = config.get("trainer", {}).get("lora", {})
    lora = LoraConfig(**stored | {"export": "merged" if merge else "adapter"})
    spec, template = _inputs(source.state, with_weights=merge and bool(lora.rank))
    if dtype not in (None, "auto", "float32") and lora.rank and not merge and not spec.is_merged:
        raise InputError(f"--dtype {dtype} is for whole weights, and an adapter is always float32; add --merge")
    dtype = dtype or config.get("export_dtype", "auto")
    earlier = InputDigests.parse(source.state.digests)
    had_images = any(Path(path).name in PROCESSOR_FILES for path in earlier.model or ())
    files = ModelFiles.of(spec.folder, spec.tokenizer_folder, not template, spec.trust_remote_code, had_images)
    changes = InputDigests(model=files.digests).changes_since(earlier)
    if changes and not accept_changes:
        raise InputError(
            f"step {source.state.step} was trained with another config, tokenizer or chat template: "
            f"{'; '.join(changes)}. Change that back, or export with the change: --accept-changes"
        )

    from transformers.utils.logging import disable_progress_bar

    from forge.training.checkpoint import export_checkpoint

    disable_progress_bar()
    partial = output.with_name(f".{output.name}.{os.getpid()}.partial")
    partial.mkdir(parents=True)
    try:
        with tempfile.NamedTemporaryFile(suffix=".jinja") as kept:
            if source.state.chat_template is not None:
                Path(template := kept.name).write_bytes(source.state.chat_template.encode())
            export_checkpoint(source, spec, lora, template, partial, dtype, accept_changes)
        partial.rename(output)  # It refuses a folder that has been filled meanwhile.
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _inputs(state: disk.State, with_weights: bool) -> tuple[ModelSpec, str | None]:
    """The files that the run used. On another machine they are looked for by the config's names."""

    def found(key: str) -> Any:
        path = state.inputs[key]
        return path if path and os.path.exists(path) else state.config[key]

    seed = state.config["seed"] if state.config.get("init") == "random" else None
    trusted = state.config.get("trust_remote_code", False)
    # An adapter whose merged model is gone is merged again, since that has a config of its own.
    model = find_model(found("model"), seed is None and (with_weights or is_adapter(found("model"))), trusted)
    tokenizer = find_tokenizer(found("tokenizer") or state.config["model"])
    spec = ModelSpec(model, tokenizer, random_seed=seed, trust_remote_code=trusted)
    return replace(spec, image_processor_kwargs=state.config.get("image_processor_kwargs", {})), found("chat_template")
