"""Writes Hugging Face folders, a block at a time: a model in its publisher's layout, or an adapter for peft."""

import json
import shutil
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from forge.config import snapshot
from forge.config.model import INCOMPLETE, ModelSpec, read_model_config, weights_checksum
from forge.config.paths import following
from forge.config.schema import LoraConfig
from forge.errors import InputError, RunError
from forge.models import lora, side_files
from forge.models.layout import Layout
from forge.models.loading import MTP_KEYS, by_block, give_weights, load_hf_config, model_class, stored_scale, weights_of
from forge.models.stored import stored_tensors
from forge.observability import notice

FILE_BYTES = 5 << 30
_SENSITIVE = ("e_score_correction_bias", "expert_bias", "A_log", "dt_bias")
Weights = Iterable[tuple[str, Tensor]]


def skeleton(spec: ModelSpec, **changes: Any) -> Any:
    """The published model on the meta device, with all its towers."""
    config = load_hf_config(replace(spec, fixed_rope=False))
    for part in (config, config.get_text_config()):
        part.update(changes)
    with torch.device("meta"):
        model = model_class(config, spec.trust_remote_code)._from_config(config, dtype=torch.float32)
    model.tie_weights()
    return model.float()


def chosen_dtype(asked: str, computed: str, config: LoraConfig) -> str:
    """Settles an `export_dtype` of `auto`, for a run that has computed in the dtype `computed`.

    A run in bfloat16 trains and evaluates its master weights as they round. What rounding hides never met the loss, and
    can make a far worse model. An adapter is different: the trainer applies all of it, and rounding would undo most.
    """
    return asked if asked != "auto" else "float32" if config.rank else computed


class ModelExport:
    """Joins a run's weights with the starting model's other tensors, and writes them as that model is stored."""

    def __init__(
        self, spec: ModelSpec, given: Collection[str], checksum: str | None, dtype: str, **changes: Any
    ) -> None:
        """`given` names the run's weights. `checksum` is that of the starting weights, if it is known.

        `dtype` is a value of `export_dtype` other than `auto`, and `changes` are made to the config.
        """
        self._spec, self._changes, self._model = spec, changes, skeleton(spec, **changes)
        self._absent = weights_of(self._model).keys() - set(given)
        self._stored, self._fault = _starting_tensors(spec, checksum)
        self._layout = Layout(self._model, self._stored, {name: one.shape for name, one in self._stored.items()})
        self._added: set[str] = set()
        buffers = dict(self._model.named_buffers())
        self._sensitive = {*_SENSITIVE, *buffers, *(self._model._keep_in_fp32_modules_strict or ())}
        sizes: Counter[torch.dtype] = Counter()
        for tensor in self._stored.values():
            sizes[tensor.dtype if isinstance(tensor, Tensor) else torch.bfloat16] += torch.Size(tensor.shape).numel()
        declared = load_hf_config(spec).dtype or torch.float32
        self._published = max(filter(lambda one: one.is_floating_point, sizes), key=sizes.__getitem__, default=declared)
        self._dtype = self._published if dtype == "published" else getattr(torch, dtype)

    @property
    def gap(self) -> str | None:
        """What the export would lack, and why."""
        if self._spec.random_seed is not None:
            return None
        lacking = self._absent - self._layout.held
        parts = sorted({".".join(name.split(".")[:2]) for name in lacking})
        if self._fault and any(map(read_model_config(self._spec.folder).get, MTP_KEYS)):
            parts.append("the multi-token prediction layers")
        cause = self._fault or f"the weights in {self._spec.folder} do not hold them"
        return f"untrained tensors ({', '.join(parts)}) cannot be carried over, as {cause}" if parts else None

    def write(self, weights: Weights, template: str | None, folder: Path, with_tokenizer: bool = True) -> None:
        """`weights` are whole and in the model's order. They are written even if there is a `gap`."""
        with writing(folder) as folder:
            blocks = map(self._converted, chain(by_block(weights), by_block(self._drawn())))
            _save_weights(chain(blocks, self._carried()), folder)
            dtype = str(self._dtype).removeprefix("torch.")
            side_files.save_configs(self._model, self._spec, dtype, self._changes, folder)
            side_files.save_processor_and_licence(self._spec, folder)
            if with_tokenizer:
                side_files.save_tokenizer(self._spec, template, folder)
            if self.gap:
                (folder / INCOMPLETE).write_text(
                    "Untrained tensors of the starting model are missing from this export.\n"
                )
                notice(f"the export is incomplete: it has every trained weight, but {self.gap}")
            elif self._fault:
                notice(
                    f"the export names its tensors as transformers does, which the publisher may not, as {self._fault}"
                )

    def left_to_the_files(self, frozen: Weights) -> Weights:
        """Zeros in place of the weights that the starting files hold, to which `write` adds the stored values.

        A run that computes in 16 bits holds them rounded, and the files may have them in another layout.
        """
        for block in by_block(frozen):
            names = self._layout.as_stored({name: held.to("meta") for name, held in block.items()}).keys()
            if are_stored := names <= self._stored.keys():
                self._added |= names
            # Adding -0.0 changes no bit, not even the sign of a zero.
            yield from ((name, torch.full_like(held, -0.0) if are_stored else held) for name, held in block.items())

    def _converted(self, block: dict[str, Tensor]) -> dict[str, Tensor]:
        tensors, seen = self._layout.as_stored(block), set()
        for name, tensor in tensors.items():
            value = tensor if (scale := stored_scale(self._model.config, name)) == 1 else tensor * scale
            value = value + self._stored[name][...] if name in self._added else value
            # safetensors refuses tied tensors that share their memory.
            tensors[name] = value.to(self._type_of(name, value), copy=id(tensor) in seen)
            seen.add(id(tensor))
        return tensors

    def _carried(self) -> Iterator[dict[str, Tensor]]:
        """The stored tensors that the run has no value for. One that is not quantized never grows."""
        for name, stored in self._stored.items():
            if name not in self._layout.targets or self._layout.targets[name] in self._absent:
                tensor = stored[...]
                dtype = self._type_of(name, tensor)
                yield {name: tensor.to(dtype if dtype.itemsize < tensor.itemsize else tensor.dtype, copy=True)}

    def _drawn(self) -> Weights:
        """With `init=random`, the towers that the run left out or froze."""
        drawn: dict[str, Tensor] = {}
        if self._absent and self._spec.random_seed is not None:
            config = self._model.config
            give_weights(
                self._spec, config, torch.float32, lambda n, t: n in self._absent and drawn.update({n: t.clone()})
            )
        yield from drawn.items()

    def _type_of(self, name: str, tensor: Tensor) -> torch.dtype:
        """What the publisher of a 16-bit model keeps in float32 stays so. Without its files, transformers is asked."""
        stored = self._stored.get(name)
        if not tensor.is_floating_point():
            return stored.dtype if stored is not None else tensor.dtype
        if stored is not None and self._published.itemsize == 2:
            is_wide = isinstance(stored, Tensor) and stored.dtype == torch.float32
        else:
            is_wide = any(part in self._layout.targets.get(name, name) for part in self._sensitive)
        return torch.float32 if is_wide else self._dtype


def _starting_tensors(spec: ModelSpec, checksum: str | None) -> tuple[dict[str, Any], str | None]:
    """The starting model's stored tensors, or else why they cannot be used."""
    if spec.random_seed is not None:
        return {}, None
    try:
        tensors = stored_tensors(snapshot.model_folder(spec.folder))
        if checksum in (None, weights_checksum(spec.folder)):
            return tensors, None
        return {}, f"the weights in {spec.folder} have changed since the run began"
    except (InputError, OSError, SafetensorError) as error:
        return {}, str(error)


@contextmanager
def writing(folder: Path) -> Iterator[Path]:
    """The path to write a model to, which a rename of the run's folder does not affect."""
    try:
        folder.mkdir(exist_ok=True)
        with following(folder) as path:
            yield path
            # safetensors 0.8 writes by way of a temporary file, which only its owner may read, whatever the umask.
            (plain := path / ".mode").touch()
            for file in filter(Path.is_file, path.iterdir()):
                if file.stat().st_mode != plain.stat().st_mode:  # Some mounts have one mode, and refuse any chmod.
                    shutil.copymode(plain, file)
            plain.unlink()
    except Exception as error:
        # tokenizers reports a full disk as a bare Exception.
        if isinstance(error, OSError | SafetensorError) or "(os error " in str(error):
            raise RunError(f"{folder} cannot be written: {getattr(error, 'strerror', None) or error}") from None
        raise


def _save_weights(blocks: Iterable[dict[str, Tensor]], folder: Path) -> None:
    written: list[dict[str, int]] = []
    for tensors in _files(blocks):
        save_file(tensors, folder / f"part-{len(written)}", {"format": "pt"})
        written.append({name: tensor.nbytes for name, tensor in tensors.items()})
    if len(written) == 1:
        (folder / "part-0").rename(folder / "model.safetensors")
        return
    places: dict[str, str] = {}
    for index, sizes in enumerate(written):
        path = (folder / f"part-{index}").rename(folder / f"model-{index + 1:05}-of-{len(written):05}.safetensors")
        places |= dict.fromkeys(sizes, path.name)
    listing = {"metadata": {"total_size": sum(sum(sizes.values()) for sizes in written)}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(listing, indent=2))


def _files(blocks: Iterable[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    held: dict[str, Tensor] = {}
    size = 0
    for name, tensor in (item for block in blocks for item in block.items()):
        if held and size + tensor.nbytes > FILE_BYTES:
            yield held
            held, size = {}, 0
        held[name] = tensor.detach().contiguous()
        size += tensor.nbytes
    yield held


def with_adapters(weights: Weights, adapters: Mapping[str, Tensor], spec: ModelSpec, config: LoraConfig) -> Weights:
    """The starting `weights`, each with its adapter merged in, in float32. They have their plain names."""
    model = skeleton(spec)
    for name, tensor in weights:
        a, b = map(adapters.get, lora.factor_names(name))
        if a is not None and b is not None:
            tensor = lora.merged(model, name, tensor, 0, a, b, config)
        yield name, tensor


def save_adapter(
    adapters: Mapping[str, Tensor], spec: ModelSpec, config: LoraConfig, base: str, template: str | None, folder: Path
) -> None:
    """`base` is the name under which peft finds the starting model."""
    import peft

    model = skeleton(spec)
    settings = lora.peft_config(model, config)
    experts = [name.removesuffix("_lora_A") for name in adapters if name.endswith("_lora_A")]
    settings.target_parameters = experts or None
    layers = sorted(settings.target_modules)
    wrapped = peft.get_peft_model(model, settings)
    # peft 0.22 cuts 20 names or more to their ends, and as it loads would take `down_proj` for the routed experts' too.
    wrapped.active_peft_config.target_modules = layers
    # No folder holds random weights, and peft would put the adapter on the pretrained ones.
    wrapped.active_peft_config.base_model_name_or_path = base if spec.random_seed is None else "init=random"
    tensors = dict(adapters)
    # peft wraps a module of experts once for each of its weights, and has two matrices for all the experts.
    for path, wrapper in model.named_modules():
        if isinstance(wrapper, peft.tuners.lora.ParamWrapper):
            a, b = map(tensors.pop, lora.factor_names(lora.plain_name(f"{path}.{wrapper.parameter_name}")))
            tensors[f"{path}.lora_A.default.weight"] = a.flatten(0, 1)
            tensors[f"{path}.lora_B.default.weight"] = b.permute(1, 2, 0).flatten(1)
    if {name: t.shape for name, t in tensors.items()} != {name: t.shape for name, t in lora.adapters_of(model).items()}:
        raise RuntimeError(f"peft {peft.__version__} lays this adapter out in another way; export it merged")
    state = {f"base_model.model.{name}": tensor.contiguous() for name, tensor in tensors.items()}
    with writing(folder) as folder:
        wrapped.save_pretrained(str(folder), state_dict=state, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # A model card with nothing filled in.
        side_files.save_processor_and_licence(spec, folder)
        side_files.save_tokenizer(spec, template, folder)
