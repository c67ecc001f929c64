"""Puts a version's weights into vLLM's model, and makes sure that none of the model's own survives."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from transformers.core_model_loading import revert_weight_conversion

from forge.config.model import ModelSpec, read_model_config
from forge.config.weight_files import list_weights
from forge.generation.vllm import TRY_TORCH, internals
from forge.models.layout import Layout
from forge.models.loading import by_block, empty_model, weights_of
from forge.weights.buckets import Reader
from forge.weights.manifest import Manifest, WeightsError


class ModelLoader:
    """Runs in each of vLLM's workers."""

    def __init__(self, spec: ModelSpec, model: Any, vllm_config: Any) -> None:
        self._model = model
        self._vllm_config = vllm_config
        internals.unregister_configs()
        skeleton = empty_model(spec, torch.device("meta"))
        weights = weights_of(skeleton)
        self.reader = Reader({name: tensor.shape for name, tensor in weights.items()}, _staging_device(weights))
        # vLLM knows the publisher's names, which transformers changes as it loads some models.
        stored = list_weights(spec.weights_folder, read_model_config(spec.folder)) if spec.random_seed is None else {}
        self._layout = Layout(skeleton, stored or revert_weight_conversion(skeleton, weights))
        self._in_place = internals.loads_in_place(model, vllm_config)
        self._needed = _needed_tensors(model, weights)
        self._watched = True

    def load(self, manifest: Manifest) -> None:
        with nullcontext() if self._in_place else internals.reloading(self._model, self._vllm_config):
            writes = _Writes(self._model, self._needed) if self._watched else None
            with writes or nullcontext():
                self._model.load_weights(self._as_stored(self.reader.tensors(manifest)))
        if writes:
            if unset := writes.unset():
                raise WeightsError(
                    f"vLLM did not take all of {', '.join(unset[:8])} from version {manifest.version}, so it would "
                    f"serve another model; {TRY_TORCH}"
                )
            # Every version has the same names, and watching is slow.
            self._watched = writes.replayed
        wait_for_gpu()
        self.reader.finish(manifest)

    def _as_stored(self, tensors: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for block in by_block(tensors):
            for name, tensor in self._layout.as_stored(block).items():
                # All of vLLM 0.26's ranks but the first zero this tensor of gpt-oss, and they share its memory.
                yield name, tensor.clone() if name.endswith("down_proj_bias") else tensor


def _needed_tensors(model: nn.Module, sent: Iterable[str]) -> list[list[str]]:
    """The names of each parameter, and of each buffer that is named like a tensor that is sent. Tied ones share."""
    endings = {name.rpartition(".")[2] for name in sent}
    names = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, nn.Parameter) or name.rpartition(".")[2] in endings:
            names[id(tensor)].append(name)
    return list(names.values())


class _Writes(TorchFunctionMode):
    """Notes which parts of a model's tensors a load writes. The names that `load_weights` returns prove nothing.

    A reload also loses whatever is copied without a `weight_loader`, as gpt-oss's experts and DeepSeek-V4's sinks are
    in vLLM 0.26 to 0.36. Those copies are handed to it here.
    """

    def __init__(self, model: nn.Module, needed: list[list[str]]) -> None:
        super().__init__()
        self.replayed = False
        self._model = model
        # What vLLM derives from other weights, such as latent attention's, is absent during a reload.
        self._tensors = model.state_dict(keep_vars=True)
        self._needed = [present for names in needed if (present := [name for name in names if name in self._tensors])]
        self._names = {tensor.untyped_storage(): name for name, tensor in self._tensors.items()}
        self._parts: defaultdict[Any, dict[tuple[Any, ...], int]] = defaultdict(dict)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.copy_:
            self._note(args[0], args[1])
        elif func is Tensor.__setitem__:
            self._note(args[0][args[1]], args[2])
        elif func in (Tensor.fill_, Tensor.zero_):
            self._note(args[0], 0)
        return func(*args, **kwargs or {})

    def _note(self, part: Tensor, values: Tensor | float) -> None:
        storage = part.untyped_storage()
        # A number counts only as padding, after weights.
        if storage not in self._names or not (isinstance(values, Tensor) or self._parts[storage]):
            return
        self._parts[storage][part.shape, part.stride(), part.storage_offset()] = part.numel()
        # A reload calls each `weight_loader` under a dispatch mode, to count its elements.
        if part.is_meta and isinstance(values, Tensor) and not is_in_torch_dispatch_mode():
            layer, _, name = self._names[storage].rpartition(".")
            internals.replay_in_reload(self._model.get_submodule(layer), name, part, values)
            self.replayed = True

    def unset(self) -> Sequence[str]:
        """The needed tensors that were not written whole."""
        return [names[0] for names in self._needed if not any(map(self._is_set, names))]

    def _is_set(self, name: str) -> bool:
        tensor = self._tensors[name]
        written = sum(self._parts[tensor.untyped_storage()].values())
        return written >= internals.needed_elements(self._model, name, tensor)


def _staging_device(weights: dict[str, Tensor]) -> torch.device | None:
    """The GPU, if it has room for whole blocks: the last, this one, and their conversions. Else they stay put."""
    if not torch.cuda.is_initialized():
        return None
    largest = max(sum(tensor.nbytes for tensor in block.values()) for block in by_block(weights.items()))
    return torch.device("cuda", torch.cuda.current_device()) if 4 * largest < torch.cuda.mem_get_info()[0] else None


def wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
