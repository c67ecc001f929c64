"""Writes and reads a checkpoint's tensors, and exports them, in one process, as a Hugging Face folder.

Each has its global shape in the checkpoint, so any layout of ranks can load it. DCP's own planners would take split
experts for whole tensors, so these ones are told each block's place.
"""

import math
import pickle
import threading
import warnings
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from forge.config.model import ModelSpec, weights_checksum
from forge.config.paths import following, with_folder_names
from forge.config.schema import LoraConfig
from forge.errors import InputError, RunError
from forge.models import export, lora
from forge.models.loading import by_block, load_model, weights_of
from forge.observability import notice
from forge.training.checkpoint_format import INDEX, Checkpoint, Checksum, Damaged, find_damage
from forge.training.outputs import without_frozen_towers
from forge.training.world import World
from forge.weights.buckets import Shard, tile
from forge.weights.dcp import TensorReader

MODEL, OPTIMIZER = "model.", "optimizer."

_CHECKERS = 8
_NESTED = ".language_model."


# How long a rank waits for the slowest one's disk. A dead rank is noticed by other means.
_PATIENCE = timedelta(hours=6)

warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")


class Save:
    """One rank's part of one checkpoint. With `copy` it is taken aside, and training may go on."""

    def __init__(self, shards: Sequence[Shard], copy: bool) -> None:
        # A rank's empty block may start where another's full one does, and DCP would keep either.
        held = [shard for shard in shards if shard.tensor.numel() or not math.prod(shard.full_shape)]
        self.shards = {s.name: replace(s, tensor=s.tensor.to("cpu", copy=True)) if copy else s for s in held}
        self.abandoned = threading.Event()


class Writer:
    """Saves a rank's tensors. Its collectives have a group of their own, so they may run beside a step's."""

    def __init__(self, world: World) -> None:
        self._rank = world.rank
        self._group: Any = dist.new_group(backend="gloo", timeout=_PATIENCE) if world.size > 1 else None

    def write(self, save: Save, folder: Path) -> dict[str, Checksum]:
        """Collective, and if one rank cannot write, all raise. Returns the files that this rank wrote."""
        with ExitStack() as stack:
            with suppress(OSError):  # The planner reports a missing folder, to all ranks.
                folder = stack.enter_context(following(folder))
            return self._write(save, folder)

    def _write(self, save: Save, folder: Path) -> dict[str, Checksum]:
        # Copying ahead would use the trainer's GPU streams.
        writer = _FileWriter(folder, per_thread_copy_ahead=0)
        planner = _SavePlanner(save, folder)
        try:
            dcp.save({}, storage_writer=writer, planner=planner, process_group=self._group, no_dist=not self._group)
        except dcp.CheckpointException as error:
            raise RunError(with_folder_names(_cause(error))) from None
        finally:
            save.shards.clear()
        own = [*folder.glob(f"__{self._rank}_*"), *([folder / INDEX] if self._rank == 0 else [])]
        return {path.name: Checksum.of(path) for path in own}


def check(folder: Path, files: Mapping[str, Checksum], rank: int, ranks: int) -> str | None:
    """What is damaged in one rank's share of the files, if anything."""
    names = sorted(files.keys() - {INDEX})[rank::ranks]
    if damage := find_damage(folder, {name: files[name] for name in [INDEX, *names]}):
        return damage
    try:
        if rank == 0:
            _check_index(TensorReader(folder).read_metadata(), files)
    except (Damaged, pickle.UnpicklingError) as error:
        return str(error)
    return None


def _check_index(index: Any, files: Collection[str]) -> None:
    if unlisted := {stored.relative_path for stored in index.storage_data.values()} - set(files):
        raise Damaged(f"{min(unlisted)} has no checksum")
    for name, stored in index.state_dict_metadata.items():
        # DCP would leave a gap as it finds it, without a word.
        blocks = [(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in stored.chunks]
        if not (tile(tuple(stored.size), blocks) if stored.size else len(blocks) == 1):
            raise Damaged(f"{INDEX} lacks a part of {name}")


def load(folder: Path, shards: Sequence[Shard]) -> None:
    """Fill `shards` in place, with no collective. They must name all stored tensors, but for those never trained."""
    reader = CheckpointReader(folder)
    reader.require({shard.name: shard.full_shape for shard in shards})
    reader.fill(shards)


class CheckpointReader:
    """It migrates the checkpoints that release 0.1 wrote.

    They may have the names of a multimodal model's text-only class, or towers and adapters that got no gradient.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        index: Any = TensorReader(folder).read_metadata().state_dict_metadata
        self._shapes = {name: [*tensor.size] for name, tensor in index.items()}
        self._is_text_only = not any(_NESTED in name for name in index)

    def holds(self, name: str) -> bool:
        return self._stored_name(name) in self._shapes

    def require(self, shapes: Mapping[str, Sequence[int]], prefix: str = "") -> None:
        """Raise unless these are all the stored tensors that start with `prefix`."""
        needed = {self._stored_name(name): [*shape] for name, shape in shapes.items()}
        skipped = self._never_trained(needed)
        stored = {
            name: shape for name, shape in self._shapes.items() if name.startswith(prefix) and name not in skipped
        }
        for name in sorted(stored.keys() | needed.keys()):
            if stored.get(name) != needed.get(name):
                raise InputError(
                    f"{self._folder} does not fit the model: {name} is {stored.get(name, 'missing')} there, "
                    f"and {needed.get(name, 'missing')} in the model"
                )

    def fill(self, shards: Sequence[Shard]) -> None:
        planner = _LoadPlanner([replace(shard, name=self._stored_name(shard.name)) for shard in shards])
        try:
            dcp.load({}, storage_reader=TensorReader(self._folder), planner=planner, no_dist=True)
        except dcp.CheckpointException as error:
            raise RunError(f"{self._folder} cannot be loaded: {_cause(error)}") from None

    def _stored_name(self, name: str) -> str:
        return name.replace(_NESTED, ".", 1) if self._is_text_only else name

    def _never_trained(self, needed: Collection[str]) -> set[str]:
        """Towers and adapters that are not `needed`, with their moments, if the optimizer has stepped none of them."""
        spare = {
            name.removeprefix(MODEL)
            for name in self._shapes.keys() - needed
            if name.startswith(MODEL) and (lora.is_adapter(name) or not (self._is_text_only or _NESTED in name))
        }
        moments = {name for name in self._shapes if name.rpartition(".")[0].removeprefix(OPTIMIZER) in spare}
        counts = [Shard(name, torch.zeros(()), (), (), torch.float32) for name in moments if name.endswith(".step")]
        if counts:
            self.fill(counts)
        return set() if any(count.tensor for count in counts) else moments | {MODEL + name for name in spare}


class _FileWriter(dcp.FileSystemWriter):
    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            # `torch.save` hides a full disk behind "unexpected pos".
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, save: Save, folder: Path) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._save = save
        self._folder = folder

    def create_local_plan(self) -> dcp.SavePlan:
        self._go_on()
        if not self._folder.is_dir():
            raise RunError(f"{self._folder} is not there; every host of the trainer must see output_dir")
        items = []
        for name, shard in self._save.shards.items():
            properties = TensorProperties(shard.tensor.dtype)
            data = TensorWriteData(_chunk(shard), properties, torch.Size(shard.full_shape))
            items.append(dcp.WriteItem(MetadataIndex(name, shard.start), WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        self._go_on()
        return self._save.shards[write_item.index.fqn].tensor

    def _go_on(self) -> None:
        if self._save.abandoned.is_set():
            raise RunError("the save was abandoned")


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, shards: Sequence[Shard]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._shards = {shard.name: shard for shard in shards if shard.tensor.numel()}

    def create_local_plan(self) -> dcp.LoadPlan:
        index: Any = self.metadata
        return dcp.LoadPlan(
            [
                item
                for name, shard in self._shards.items()
                for item in create_read_items_for_chunk_list(name, index.state_dict_metadata[name], [_chunk(shard)])
            ]
        )

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._shards[index.fqn].tensor


def _chunk(shard: Shard) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(shard.start), shard.tensor.shape)


def _cause(error: dcp.CheckpointException) -> str:
    rank, (cause, _) = min(error.failures.items())
    return f"rank {rank}: {cause if isinstance(cause, OSError | RunError) else repr(cause)}"


def export_checkpoint(
    source: Checkpoint, spec: ModelSpec, config: LoraConfig, template: str | None, to: Path, dtype: str, accept: bool
) -> None:
    """Raises Damaged. With `accept`, untrained tensors come from the starting weights as they now are, if at all."""
    with ThreadPoolExecutor(_CHECKERS) as pool:
        found = pool.map(lambda n: check(source.path, source.tensor_files, n, _CHECKERS), range(_CHECKERS))
        for damage in filter(None, found):
            raise Damaged(damage)
    model, reader, checksum = export.skeleton(spec), CheckpointReader(source.path), source.state.inputs.get("weights")
    if config.rank:
        lora.add_adapters(model, config, torch.float32)
        adapters = dict(_read(reader, lora.adapters_of(model)))
        if config.export == "adapter" and not spec.is_merged:
            export.save_adapter(adapters, spec, config, source.state.config["model"], template, to)
            return
        source.state.require_weights(weights_checksum(spec.folder), spec.folder)
        given = without_frozen_towers(model := load_model(spec, torch.float32).requires_grad_(False), weights_of(model))
        weights = export.with_adapters(given.items(), adapters, spec, config)
    else:
        given = {name: tensor for name, tensor in weights_of(model).items() if reader.holds(MODEL + name)}
        given |= without_frozen_towers(model.requires_grad_(False), weights_of(model))
        weights = _read(reader, given)
    computed = source.state.dtype or source.state.config.get("trainer", {}).get("dtype", "auto")
    if (dtype := export.chosen_dtype(dtype, computed, config)) == "auto":
        notice("this checkpoint does not note its dtype; if the trainer had a GPU, export it with --dtype bfloat16")
        dtype = "float32"
    whole = export.ModelExport(spec, given, None if accept else checksum, dtype)
    # Release 0.1 noted no checksum, and its checkpoints export without the starting weights.
    if whole.gap and checksum and not accept:
        raise InputError(
            f"{whole.gap}. Put the starting weights back (from the hub: hf download), or export with what is there "
            "now: --accept-changes"
        )
    whole.write(weights, template, to)


def _read(reader: CheckpointReader, like: Mapping[str, Tensor]) -> export.Weights:
    reader.require({MODEL + name: tuple(tensor.shape) for name, tensor in like.items()}, MODEL)
    for block in by_block(like.items()):
        whole = {name: torch.empty_like(tensor, device="cpu") for name, tensor in block.items()}
        reader.fill([Shard(MODEL + n, t, (0,) * t.ndim, tuple(t.shape), t.dtype) for n, t in whole.items()])
        yield from whole.items()
