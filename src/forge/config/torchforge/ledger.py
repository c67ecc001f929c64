"""Keeps account of torchforge's keys, so that each ends up mapped, ignored for a reason or refused.

The tables hold the keys that give a file away, their spellings over time, and those that need no translation.
"""

import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from functools import reduce
from operator import getitem
from typing import Any, NoReturn, cast, get_origin

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from forge.config.stored import references_in, shown
from forge.errors import InputError, suggest

# Forge has none of these, and none is a Forge key that has slipped out of its section.
_MARKS = (
    "off_by_n",
    "local_batch_size",
    "dataset.data_split",
    "replay_buffer.batch_size",
    "trainer.training",
    "ref_model.model.flavor",
    "actors.compute_advantages",
    "services.compute_advantages",
    "compute_advantages.service",
)
_MARKS_NEEDED = 3

# Applied in order, they give every revision's key the one name that the rules use.
_SPELLINGS = (
    (r"^(services\.)?generator\.", r"\1policy."),
    (r"^policy\.engine_config\.", "policy.engine_args."),
    (r"^policy\.sampling_config\.", "policy.sampling_params."),
    (r"^(\w+)\.(service|process_config)\.", r"services.\1."),
    (r"^services\.(trainer|dataset|replay_buffer|compute_advantages)\.", r"actors.\1."),
    (r"^actors\.(ref_model|reward_actor)\.", r"services.\1."),
    (r"\.(procs|hosts)_per_replica$", r".\1"),
    (r"^batch_size$", "local_batch_size"),
    (r"^replay_buffer\.local_batch_size$", "replay_buffer.batch_size"),
    (r"\.local_local_batch_size$", ".local_batch_size"),
    (r"^trainer\.learning_rate$", "trainer.optimizer.lr"),
    (r"^(launcher|scheduler|provisioner\.launcher_config\.launcher)$", "provisioner.launcher"),
    (r"^provisioner\.slurm_args\.", "provisioner."),
    (r"^provisioner\.(memMB|memory_mb)$", "provisioner.mem"),
    (r"^provisioner\.cpus?(_per_task)?$", "provisioner.cpus"),
)

# Keys that cannot change what is learned, each pattern with the reason that Forge does without it.
_HARMLESS = {
    r"(rollout|training)_threads": "max_policy_age decides how many prompts are in flight",
    r"actors\.compute_advantages\..*": "the controller computes advantages",
    r"(trainer|ref_model)\.model\.(name|flavor)": "the model's config.json gives the architecture",
    r"(trainer|ref_model)\.training\.seq_len": "sequences are packed, not padded",
    r"compile|(trainer|ref_model)\.compile\..*": "trainer.compile.enable decides for every role",
    r"ref_model\.parallelism\..*": "the reference is sharded with FSDP2 over its ranks",
    r"ref_model\.checkpoint\..*": "the reference loads the starting model",
    r"trainer\.checkpoint\.(async_mode|last_save_\w+|export_dtype)": (
        "checkpoints are written in the background, and model/ is a Hugging Face folder"
    ),
    r"(trainer|policy)\.(use_dcp\w*|dcp_path|checkpoint_path|use_vllm_builtin_load|prefetch_weights\w*)"
    r"|policy\.n_fetcher_procs|trainer\.vllm_tp_DEPRECATED": "weight_sync decides how weights move",
    r"metric_logging\.\w+\.(logging_mode|reduce_across_ranks|(per_rank_)?share_run(_id)?)": (
        "metrics are always reduced over ranks"
    ),
    r"replay_buffer\.(max_buffer_size|seed)": "each group is sampled for one step, and trained in it",
    r"policy\.sampling_params\.logprobs": "log-probs are always kept",
    r"policy\.sampling_params\.(detokenize|output_kind|prompt_logprobs)": "the policy returns token ids",
    r"(trainer|ref_model)\.(job|metrics|profiling|memory_estimation)\..*": "they are for torchtitan's own reports",
    r"(trainer|ref_model)\.quantize\..*": "they take effect only through model.converters",
    r"trainer\.training\.dataset(_path)?": "prompts come from dataset",
    r"ref_model\.(optimizer\..*|lr_scheduler\..*|training\.(steps|local_batch_size))": "the reference is not trained",
    r"job_name|(actors|services)\.\w+\.scheduler": "the launcher names and places its own jobs",
    r"(trainer|ref_model)\.(comm\..*|training\.gc_\w+)|trainer\.optimizer\.implementation"
    r"|trainer\.activation_checkpoint\.\w+"
    r"|trainer\.parallelism\.(disable_loss_parallel|enable_\w+|pipeline_parallel_\w+|context_parallel_rotate_method)": (
        "they tune torchtitan's speed"
    ),
}

# Keys that Forge lacks, with the value at which they do nothing.
_NEUTRAL = {
    "policy.sampling_params.min_p": 0,
    "policy.sampling_params.min_tokens": 0,
    "policy.sampling_params.presence_penalty": 0,
    "policy.sampling_params.frequency_penalty": 0,
    "policy.sampling_params.repetition_penalty": 1,
    "policy.sampling_params.guided_decoding": False,
    "trainer.training.global_batch_size": -1,
    "trainer.training.mixed_precision_reduce": "float32",
    "trainer.optimizer.early_step_in_backward": False,
}


def is_torchforge(tree: dict[str, Any]) -> bool:
    """Whether a file is torchforge's. That takes several marks, so a slip in a Forge file is still reported as one."""

    def has(key: str) -> bool:
        node: Any = tree
        for part in key.split("."):
            if not isinstance(node, dict) or part not in node:
                return False
            node = node[part]
        return True

    return sum(map(has, _MARKS)) >= _MARKS_NEEDED


def usual_name(key: str) -> str:
    for pattern, replacement in _SPELLINGS:
        key = re.sub(pattern, replacement, key)
    return key


def is_neutral(key: str, value: Any) -> bool:
    return key in _NEUTRAL and value == _NEUTRAL[key]


def why_harmless(key: str) -> str | None:
    return next((why for pattern, why in _HARMLESS.items() if re.fullmatch(pattern, key)), None)


Tree = dict[str, Any]

OmegaConf.register_resolver("sum", lambda *terms: sum(terms), replace=True)
OmegaConf.register_resolver("not", lambda value: not value, replace=True)


class Ledger:
    """Keys go by their `usual_name`, and messages spell them as the user did."""

    def __init__(self, layers: Sequence[tuple[str, Tree]], forge_keys: Mapping[str, Any]) -> None:
        self.tree: Tree = {}
        self._file = layers[0][0]
        self._forge_keys = forge_keys
        self._merged: Any = OmegaConf.create()
        for origin, tree in layers:
            try:
                self._merged = OmegaConf.merge(self._merged, tree)
            except (OmegaConfBaseException, TypeError) as error:
                raise InputError(f"{origin}: {str(error).splitlines()[0]}") from None
        self._raw = cast(Tree, OmegaConf.to_container(self._merged))
        self._references = references_in(self._raw)
        self._in_file = {path[:end] for path in _leaves(layers[0][1]) for end in range(1, len(path) + 1)}
        present = set(_leaves(self._raw))
        # Of two spellings of a key, the later layer's stays.
        found = [(path, origin, tree) for origin, tree in layers for path in _leaves(tree) if path in present]
        self._paths = {usual_name(_dotted(path)): path for path, _, _ in found}
        self._overrides = {usual_name(_dotted(path)): origin for path, origin, tree in found if not is_torchforge(tree)}
        self._open = dict.fromkeys(self._paths)
        self._asked: set[str] = set()
        self._mapped: list[str] = []
        self._kept: list[str] = []
        self._ignored: dict[str, list[str]] = {}
        self._warnings: list[str] = []

    def __contains__(self, key: str) -> bool:
        self._asked.add(key)
        return key in self._paths

    def under(self, section: str) -> list[str]:
        """The keys in it that no rule has dealt with."""
        return [key for key in self._open if key.startswith(f"{section}.")]

    def is_override(self, key: str) -> bool:
        """Whether the command line set it, or a Forge file that inherits from torchforge's."""
        return key in self._overrides

    def get(self, key: str, default: Any = None) -> Any:
        if key not in self:
            return default
        try:
            value = reduce(getitem, self._paths[key], self._merged)
            return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        except OmegaConfBaseException as error:
            self.refuse(f"{self.name(key)}: {str(error).splitlines()[0]}")

    def count(self, key: str, default: int = 1) -> int:
        if not re.fullmatch(r"[1-9][0-9]*", value := str(self.get(key, default))):
            self.refuse(f"{self.show(key)} must be a whole number above 0")
        return int(value)

    def resolves(self, key: str) -> bool:
        try:
            self.get(key)
        except InputError:
            return False
        return True

    def name(self, key: str) -> str:
        return _dotted(self._paths[key])

    def show(self, key: str) -> str:
        return f"{self.name(key)}={self.get(key)}"

    def choose(self, *keys: str) -> str:
        """Pick among keys that should agree: an overridden one, Forge's first, or else the first. Warn of the rest."""
        overridden = sorted(filter(self.is_override, keys), key=lambda key: key not in self._forge_keys)
        given = [key for key in dict.fromkeys([*overridden, *keys]) if key in self]
        for key in given[1:]:
            if self.get(key) == self.get(given[0]):
                self._open.pop(key, None)
            else:
                self.warn(f"{self.show(key)} is not used, as {self.show(given[0])}", key)
        return given[0] if given else keys[0]

    def put(self, target: str, value: Any, *sources: str, note: str = "") -> None:
        """Set Forge's key `target` from `sources`, unless the user has set it by that name."""
        given = [key for key in sources if key in self]
        if target in self and target not in sources:
            self.ignore(f"{target} is set", *given)
            return
        self._settle(given)
        if source := next((key for key in given if self.resolves(key) and self.get(key) == value), None):
            value = self._references.get(self._paths[source], value)
        *sections, last = target.split(".")
        reduce(lambda tree, section: tree.setdefault(section, {}), sections, self.tree)[last] = value
        origin = ", ".join(name for key in given if (name := self.name(key)) != target)
        remarks = "; ".join(filter(None, (origin and f"from {origin}", note or ("" if given else "as in torchforge"))))
        if remarks:
            self._mapped.append(f"{target}={value}  ({remarks})")
        else:
            self._kept.append(shown(f"{target}={value}"))

    def copy(self, target: str, *keys: str, default: Any = None) -> None:
        if (key := self.choose(*keys)) in self or default is not None:
            self.put(target, self.get(key, default), key)

    def ignore(self, why: str, *keys: str) -> None:
        if names := [self.name(key) for key in keys if key in self and key in self._open]:
            self._ignored.setdefault(why, []).extend(names)
        self._settle(keys)

    def warn(self, text: str, *keys: str) -> None:
        self._warnings.append(text)
        self._settle(keys)

    def refuse(self, text: str) -> NoReturn:
        raise InputError(f"{self._file}: {text}") from None

    def close(self) -> None:
        """Deal with the keys that no rule took."""
        unknown = []
        for key in list(self._open):
            raw = reduce(getitem, self._paths[key], self._raw)
            if why := why_harmless(key):
                self.ignore(why, key)
            elif self._is_forges(key):
                # What does not resolve here may refer to one of Forge's own keys.
                self.put(key, self.get(key) if self.resolves(key) else raw, key)
            elif re.search(rf"\$\{{{re.escape(self.name(key))}\}}", str(self._raw)):
                self.ignore("only other keys refer to them", key)
            elif raw in (None, {}, []) and self._paths[key] in self._in_file:
                self.ignore("they are empty", key)
            elif is_neutral(key, raw):
                self.ignore("these values have no effect", key)
            elif self.is_override(key):
                known = {*self._forge_keys, *self._asked, *self._paths} - self._overrides.keys()
                hint = suggest(key, known)
                hint = hint if hint.startswith("did") else "it is neither Forge's nor this file's"
                raise InputError(f"{self._overrides[key]}: unknown key {self.name(key)}; {hint}")
            elif key.startswith(("provisioner.", "actors.", "services.")):
                self.warn(f"{self.name(key)} is not applied, so roles may be placed otherwise", key)
            else:
                unknown.append(self.name(key))
        if unknown:
            self.refuse(
                f"Forge cannot apply {', '.join(unknown)}, which may change what is learned; "
                f"to train without, add {' '.join(f'{name}=null' for name in unknown)}"
            )

    def report(self) -> str:
        def wrapped(text: str) -> str:
            return textwrap.fill(text, 120, initial_indent="  ", subsequent_indent="      ", break_long_words=False)

        ignored = [f"{', '.join(names)}  ({why})" for why, names in self._ignored.items()]
        lines = [f"{self._file} is a torchforge file.", "Mapped:", *map(wrapped, sorted(self._mapped))]
        lines += ["Kept under the same name:", wrapped(", ".join(sorted(self._kept)))] if self._kept else []
        lines += ["Ignored:", *map(wrapped, ignored)] if ignored else []
        return "\n".join([*lines, *(f"warning: {text}" for text in self._warnings)])

    def _is_forges(self, key: str) -> bool:
        kinds = self._forge_keys
        if is_dataclass(kinds.get(key)) and self.get(key) is None and not self.is_override(key):
            return False
        return key in kinds or any(key.startswith(f"{name}.") and get_origin(kinds[name]) is dict for name in kinds)

    def _settle(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._open.pop(key, None)


def _leaves(tree: Tree, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, (*path, key))
        else:
            yield (*path, key)


def _dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))
