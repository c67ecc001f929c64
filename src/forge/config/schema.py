"""Every config key, with its default, its meaning, the values that it allows, and whether a resume may change it.

Keys that change only speed, memory or rounding default to `auto`, which `forge.planning.tuning` settles.
"""

import math
import re
from dataclasses import dataclass, fields, replace
from operator import attrgetter
from types import NoneType
from typing import Any, TypeVar

from forge.config.keys import AUTO, NOT_NEGATIVE, POSITIVE, REQUIRED, Rule, auto, given, key, keys_with, validate
from forge.errors import InputError, suggest

_SHARE = Rule("from 0 to 1", lambda value: 0 <= value <= 1)
_POSITIVE_SHARE = Rule("above 0 and at most 1", lambda value: 0 < value <= 1)
_SEVERAL = Rule("at least 2", lambda value: value >= 2)
_BETAS = Rule(
    "two numbers from 0 to below 1",
    lambda pair: len(pair) == 2 and all(isinstance(beta, float) and 0 <= beta < 1 for beta in pair),
)
_ONE_HOST = {"hosts": Rule("null or 1, for each replica", lambda hosts: hosts == 1)}
_ONE_PROCESS = {"procs": Rule("1, as this role has no ranks", lambda procs: procs == 1), **_ONE_HOST}
_SET_FOR_EACH_RANK = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "CUDA_VISIBLE_DEVICES", "MASTER_ADDR"}
_NAME = r"\w[\w-]*"
REASONING_GYM = "reasoning_gym"
"""The prefix of a path, before its colon, and the reward that such data has by default."""
VERIFIERS_PREFIX, _VERIFIERS_AGENT = "verifiers:", "forge.environments.verifiers_env.agent:play"
EXPORT_DTYPES = ("auto", "bfloat16", "float32", "published")


@dataclass
class DatasetConfig:
    path: str = key(REQUIRED, path=True)
    """A JSON Lines, JSON, CSV, TSV or Parquet file, a folder, a hub data set, or a task such as `task:last_word`."""
    split: str = "train"
    """The part of a folder, a hub data set or a bundled task to use. A file is used whole."""
    subset: str | None = None
    """Which of a hub data set's configurations to use, as `main` of `openai/gsm8k`."""
    revision: str | None = None
    """A hub data set's branch, tag or commit. A commit keeps it the same on resume."""
    streaming: bool = False
    """Read rows as the run needs them, not all at load. Only the first 10,000 are then checked at load."""
    prompt_key: str | None = None
    """The column of prompts, each text or chat messages. Default: by the layout, such as prompt or messages."""
    target_key: str | None = None
    """The column that rewards get whole as `target`. Default: by the layout. `a.b` is `b` within the column `a`."""
    system_prompt: str | None = None
    """Put before every prompt that has no system message of its own."""
    shuffle: bool = True
    """Visit the rows in a new seeded order each epoch."""
    options: dict[str, Any] = key(dict)
    """A `reasoning_gym:` generator's keys, with `size` and `seed`; or a `verifiers:` `[env]` block, with `select`."""

    @property
    def is_reasoning_gym(self) -> bool:
        return self.path.startswith(f"{REASONING_GYM}:")


@dataclass
class SourceConfig(DatasetConfig):
    """Data with its rewards: a source of a mixture, all of `dataset`, whose name is empty, or a held-out set."""

    name: str = ""
    """For metrics and rollouts/."""
    weight: float = key(1.0, POSITIVE)
    """Its share of the prompts is this, over the sum of the weights."""
    rewards: list[Any] = key(list, code=True)
    """In place of the top-level ones."""


@dataclass
class MixtureConfig(DatasetConfig):
    sources: list[Any] = key(list, each=SourceConfig)
    """In place of `path`: data sets to mix, each with its `name`, `path` and those of the keys above that differ."""

    def source(self, **own: Any) -> SourceConfig:
        return SourceConfig(**{one.name: getattr(self, one.name) for one in fields(DatasetConfig)} | own)

    def check(self) -> None:
        taken = {"sample", "evaluate_response"}  # Metrics have these where they have a source's name.
        for index, own in enumerate(self.sources):
            where = f"dataset.sources[{index}]"
            for name in (name for name in ("name", "path") if not (own or {}).get(name)):
                raise InputError(f"the config must set {where}.{name}")
            if own["name"] in taken or not re.fullmatch(_NAME, own["name"]):
                raise InputError(f"{where}.name={own['name']!r} is taken, or has more than letters, digits, _ and -")
            if not POSITIVE.holds(weight := own.get("weight", 1)):
                raise InputError(f"{where}.weight={weight} must be {POSITIVE.expected}")
            taken.add(own["name"])


@dataclass
class EvalSetConfig:
    path: str | None = key(None, path=True)
    """Held-out prompts, which are read as `dataset` is. Default: none."""
    split: str = "test"
    """The part of a folder, a hub data set or a bundled task to use."""
    subset: str | None = None
    """This and `revision` default to those of `dataset` if the path is the same."""
    revision: str | None = None
    prompt_key: str | None = None
    """This and `target_key` default to those of `dataset`."""
    target_key: str | None = None
    options: dict[str, Any] = key(dict)
    """If the path is that of `dataset`, each takes the place of that one's option of the same name."""
    source: str | None = None
    """The one of `dataset.sources` whose keys and rewards it takes. Default: the only one with the same path."""
    rewards: list[Any] | None = key(None, code=True)
    """In place of those of training."""
    every: int = key(10, NOT_NEGATIVE)
    """Steps between evaluations, which also run before the first step and after the last. 0: only those."""
    max_prompts: Any = auto(int, NoneType, kept=True)
    """Use this many prompts from the top of the file; null is all. `auto` is all, or on resume what the run had."""
    samples: int = key(1, POSITIVE)
    """Episodes for each prompt. One is greedy, and more are sampled."""
    temperature: float | None = key(None, Rule("0, or at least 0.01", lambda t: t == 0 or 0.01 <= t < math.inf))
    """Applies where `samples` is above 1. Default: that of `policy.sampling_params`."""
    pass_threshold: float = key(1.0, Rule("finite", math.isfinite))
    """For pass@k, an episode passes if its reward is at least this, and nothing in it failed."""
    pass_reward: str | None = None
    """The name of the reward whose own value is put to `pass_threshold`. Default: the weighted sum of all."""


@dataclass
class EvalConfig(EvalSetConfig):
    sets: dict[str, Any] = key(dict, each=EvalSetConfig)
    """More held-out sets by name, each with its `path` and those of the keys above that differ. null drops one."""

    @property
    def names(self) -> list[str]:
        """The names of the held-out sets. That of `path` is empty."""
        return [""] * bool(self.path) + [name for name, own in self.sets.items() if own is not None]

    def of(self, name: str) -> EvalSetConfig:
        shared = {one.name: getattr(self, one.name) for one in fields(EvalSetConfig)}
        return EvalSetConfig(**shared | self.sets.get(name, {}))

    def check(self) -> None:
        for name in (name for name, own in self.sets.items() if own is not None):
            if not re.fullmatch(_NAME, name):
                raise InputError(f"eval.sets has the name {name!r}; use letters, digits, _ and -")
            if not self.sets[name].get("path"):
                raise InputError(f"the config must set eval.sets.{name}.path")
            try:
                validate(self.of(name))
            except InputError as error:
                raise InputError(f"eval.sets.{name}.{error}") from None


@dataclass
class EnvironmentConfig:
    tools: list[str] = key(list, code=True)
    """Functions that the model may call: `calculator`, `file.py:function`, `module:function`, or methods of `fn`."""
    fn: str | None = key(None, code=True)
    """A class that follows `forge.environments.Environment`, as `file.py:Class` or `module:Class`."""
    max_turns: int = key(4, POSITIVE)
    """Of the model. `max_res_tokens` bounds them together with all that is said between them."""
    timeout_s: float = key(30.0, POSITIVE, may_change=True)
    """One call of a tool, or of an environment's method, is ended after this long."""
    workers: int | None = key(None, POSITIVE, may_change=True)
    """Processes for them or for the agent, in each replica of `services.environment`. Default: as many as wait."""
    max_episodes: int | None = key(None, POSITIVE, may_change=True)
    """The most episodes, an agent's too, that are under way at once in the whole run. Default: no limit."""

    @property
    def in_use(self) -> bool:
        return bool(self.tools or self.fn)


# Each loss's own settings, from its paper.
LOSSES: dict[str, dict[str, Any]] = {
    "grpo": {"clip_low": 0.2, "clip_high": 0.2, "average": "episodes", "advantage_scale": "group"},
    "dapo": {"clip_low": 0.2, "clip_high": 0.28, "average": "tokens", "advantage_scale": "group"},
    "dr_grpo": {"clip_low": 0.2, "clip_high": 0.2, "average": "max_length", "advantage_scale": "none"},
    "gspo": {"clip_low": 3e-4, "clip_high": 4e-4, "average": "episodes", "advantage_scale": "group"},
    "cispo": {"clip_low": 1.0, "clip_high": 4.0, "average": "tokens", "advantage_scale": "group"},
}
_QUANTIZED_IMPORTANCE_WEIGHT = 2.0


@dataclass
class LossConfig:
    type: str = key("dapo", code=True)
    """`grpo`, `dapo`, `dr_grpo`, `gspo`, `cispo`, `file.py:function` or `module:function`."""
    beta: float = key(0.0, NOT_NEGATIVE)
    """The weight of the KL to the starting model. 0 starts no reference."""
    clip_low: float | None = key(None, _SHARE)
    """The ratio to the sampler is clipped below at 1 - clip_low. This and the next three default to the type's own."""
    clip_high: float | None = key(None, NOT_NEGATIVE)
    """And above at 1 + clip_high."""
    average: str | None = key(None, ("episodes", "max_length", "tokens"))
    """Over the step's `tokens`; over `episodes`, each the mean of its tokens; or as if all had the `max_length`."""
    advantage_scale: str | None = key(None, ("batch", "group", "none"))
    """Divide advantages by the rewards' standard deviation in their `group`, in the step's `batch`, or by `none`."""
    advantage: str = key("mean", code=True)
    """The baseline: the group's `mean` reward, that of the other episodes (`rloo`), or your `file.py:function`."""
    off_policy_mask_threshold: float | None = key(None, NOT_NEGATIVE)
    """An episode with a negative advantage is masked if the mean KL from its sampler is above this."""
    max_importance_weight: float | None = key(None, Rule("null, or at least 1", lambda value: 1 <= value < math.inf))
    """Weight each token by its ratio to the sampler, truncated here, in place of clipping.

    Default: none, or 2 with `policy.quantization` for a loss that would clip and has no range of your own.
    """
    entropy_bonus: float = key(0.0, NOT_NEGATIVE)
    """The weight of the mean entropy, which is taken off the loss."""
    mask_truncated: bool = False
    """Truncated answers carry no loss. Their rewards still count in their group's mean."""

    @property
    def is_custom(self) -> bool:
        return ":" in self.type

    def resolved(self) -> "LossConfig":
        """With the type's own setting for each null. A user's loss has dapo's. Only the `mean` baseline is scaled."""
        own = LOSSES.get(self.type, LOSSES["dapo"]).copy()
        own.update({} if self.advantage == "mean" else {"advantage_scale": "none"})
        return replace(self, **{name: value for name, value in own.items() if getattr(self, name) is None})

    def check(self) -> None:
        for name, choices in {"type": LOSSES, "advantage": ("mean", "rloo")}.items():
            if ":" not in (value := getattr(self, name)) and value not in choices:
                raise InputError(
                    f"loss.{name}={value} is not known; {suggest(value, choices)} (your own is file.py:function)"
                )
        for name in ("clip_low", "clip_high"):
            if self.max_importance_weight is not None and getattr(self, name) is not None:
                raise InputError(
                    f"loss.max_importance_weight takes the place of clipping; set it or loss.{name} to null"
                )
        if ":" in self.advantage and self.advantage_scale not in (None, "none"):
            raise InputError("loss.advantage_scale does not apply to your own loss.advantage; scale them there")


@dataclass
class DynamicSamplingConfig:
    enabled: bool = False
    """Replace a group whose rewards are all alike by one for another prompt."""
    max_tries: int = key(8, _SEVERAL)
    """Prompts for one slot. The last one's group is kept, whatever its rewards."""
    max_idle_steps: int = key(3, POSITIVE, may_change=True)
    """This many steps in a row in which no slot finds a signal stop the run."""


@dataclass
class SamplingConfig:
    # vLLM raises lower temperatures to 0.01, which the trainer would not know of.
    temperature: float = key(1.0, Rule("at least 0.01", lambda value: 0.01 <= value < math.inf))
    """Applies to the sampler's, the trainer's and the reference's log-probs alike."""
    top_p: float = key(1.0, _POSITIVE_SHARE)
    """Sample from the smallest set of tokens with this much probability. The trainer's log-probs follow it."""
    top_k: int = key(0, NOT_NEGATIVE)
    """Sample from this many tokens; 0 is all. It applies before `top_p`, and the trainer follows it too."""
    stop: list[str] = key(list, Rule("a list of strings that are not empty", all))
    """A turn also ends with the token that completes one of these strings, which stays in the response."""
    ignore_eos: bool = False
    """Always generate `max_res_tokens`, for benchmarks."""


@dataclass
class PolicyConfig:
    engine: str = key("auto", ("auto", "torch", "vllm"), may_change=True)
    """`vllm` or `torch`. `auto` is vllm where it is installed and the policy has a GPU."""
    sampling_params: SamplingConfig = key(SamplingConfig)
    quantization: str | None = key(None, ("fp8",))
    """`fp8` samples with weights and activations in FP8, on vLLM. The loss corrects for it by importance weights."""
    engine_args: dict[str, Any] = key(dict, may_change=True)
    """Handed to vLLM's `AsyncEngineArgs`."""
    max_batch_size: Any = auto(int)
    """The most sequences that a replica decodes at once."""
    pause_for_training: Any = auto(bool)
    """Draw no tokens while the trainer takes a step. It saves time only where the two share a GPU."""


@dataclass
class ReferenceConfig:
    groups_per_call: Any = auto(int)
    """The most groups that a replica scores together, of those that are waiting for it."""


@dataclass
class OptimizerConfig:
    lr: float = key(1.0e-6, NOT_NEGATIVE, may_change=True)
    """AdamW's peak learning rate."""
    betas: list[float] = key(lambda: [0.9, 0.999], _BETAS)
    eps: float = key(1.0e-8, POSITIVE)
    weight_decay: float = key(0.0, NOT_NEGATIVE)
    max_grad_norm: float | None = key(1.0, POSITIVE)
    """Clip the whole gradient to this norm; null does not clip."""
    warmup_steps: int = key(0, NOT_NEGATIVE, may_change=True)
    """The rate rises linearly and reaches `lr` at this step."""
    decay: str = key("constant", ("constant", "cosine", "linear"), may_change=True)
    """After warm-up: `constant`, `linear` or `cosine`."""
    decay_ratio: float = key(1.0, _POSITIVE_SHARE, may_change=True)
    """A decay takes at most this share of the run's steps, at its end. Until then the rate stays at `lr`."""
    min_lr_ratio: float = key(0.0, _SHARE, may_change=True)
    """The share of `lr` that a decay approaches at the end of the run."""
    moments_dtype: str = key(AUTO, ("auto", "bfloat16", "float32"), may_change=True)
    """`float32`, or `bfloat16`, which halves AdamW's state and rounds at random, so that small changes add up."""


@dataclass
class ParallelismConfig:
    ep: int = key(1, POSITIVE)
    """Split each layer's experts over this many ranks. With more ranks, FSDP2 shards each part further."""
    cp: int = key(1, POSITIVE)
    """Split each micro-batch's tokens over this many ranks, for sequences that are too long for one."""
    dp_replicate: int = key(1, POSITIVE)
    """Keep this many copies of the model, each sharded over its own share of the ranks."""


@dataclass
class LoraConfig:
    rank: int = key(0, NOT_NEGATIVE)
    """Of the adapters, which are then all that is trained. 0 trains every weight."""
    alpha: float | None = key(None, POSITIVE)
    """An adapter's output is scaled by alpha / rank. Default: twice the rank."""
    target_modules: list[str] = key(list)
    """The linear layers that get one, by the ends of their names. Default: those of the language model's blocks."""
    experts: bool = False
    """Give each routed expert adapters too."""
    sync: str = key("auto", ("adapter", "auto", "merged"), may_change=True)
    """What the policy is sent: the `adapter`, or `merged` weights. `auto` is the adapter if the engine takes it."""
    share_base: Any = auto(bool)
    """The trainer and the policy compute with one copy of the frozen weights. `auto` is true wherever they can."""
    export: str = key("adapter", ("adapter", "merged"), may_change=True)
    """What the run's model/ holds: the `adapter`, or `merged` weights."""


@dataclass
class OffloadConfig:
    state: Any = auto(bool)
    """Keep master weights, gradients and moments in the host's memory, and take the optimizer's step there."""
    activations: Any = auto(bool)
    """Keep the input of each block that is recomputed in the host's memory until the backward pass."""


@dataclass
class BackendConfig:
    dispatcher: str = key("auto", ("auto", "deepep", "fused", "hybridep", "torch"))
    """How tokens reach their experts: `torch`, `fused`, `deepep` or `hybridep`. `auto` tries `fused` on GPUs."""
    fp8_dispatch: bool = False
    """Round tokens to FP8 on their way to the experts, with a scale for each 128 channels. Needs `fused`."""
    low_latency: bool = False
    """Size buffers for the worst routing, so that no layer waits for the host. Needs `fused`, within one host."""
    dispatch_timeout_s: float = key(600.0, POSITIVE)
    """Fail, naming the rank, when a peer keeps an exchange of tokens waiting for this long."""
    experts: str = key("auto", ("auto", "torch", "torch_mm"))
    """`torch` loops over experts and `torch_mm` is a grouped GEMM, which `auto` is for bfloat16 on Hopper or later."""


@dataclass
class TrainerConfig:
    optimizer: OptimizerConfig = key(OptimizerConfig)
    dtype: str = key("auto", ("auto", "bfloat16", "float32"), may_change=True)
    """All roles compute in `float32` or `bfloat16`; `auto` is bfloat16 on a GPU. Master weights are float32."""
    compile: Any = auto(bool)
    """Compile the model, on a GPU for the policy too: a slower start, then faster steps in less memory."""
    max_tokens_per_microbatch: Any = auto(int)
    """For each rank. Bounds activation memory and never changes the gradient. A longer sequence goes alone."""
    activation_checkpointing: Any = auto(bool, int, allowed=NOT_NEGATIVE)
    """Recompute blocks in the backward pass, to save memory: true (all), false (none), or how many of them.

    With a number, a sequence that is longer than a micro-batch recomputes more, in proportion to its length.
    """
    reshard_after_forward: Any = auto(bool)
    """Free each block's gathered weights after its forward pass. false keeps them, and saves gathering them again."""
    reshard_experts_after_forward: Any = auto(bool)
    """The same for experts that `ep` has split and FSDP2 shards further."""
    defer_fsdp_grad_sync: Any = auto(bool)
    """Reduce gradients only after a step's last micro-batch. Until then each rank holds them whole, in float32."""
    offload: OffloadConfig = key(OffloadConfig)
    lora: LoraConfig = key(LoraConfig)
    router_replay: bool = False
    """Send each token to the experts that the sampler used for it. The router still gets its gradient."""
    parallelism: ParallelismConfig = key(ParallelismConfig, may_change=True)
    backend: BackendConfig = key(BackendConfig, may_change=True)

    def resolved(self) -> "TrainerConfig":
        """With a plain value for each `auto` of speed or memory that no plan has settled."""
        return replace(
            self,
            compile=given(self.compile, False),
            max_tokens_per_microbatch=given(self.max_tokens_per_microbatch, 8192),
            activation_checkpointing=given(self.activation_checkpointing, self.offload.activations is True),
            reshard_after_forward=given(self.reshard_after_forward, True),
            reshard_experts_after_forward=given(self.reshard_experts_after_forward, True),
            defer_fsdp_grad_sync=given(self.defer_fsdp_grad_sync, False),
            offload=OffloadConfig(given(self.offload.state, False), given(self.offload.activations, False)),
            optimizer=replace(self.optimizer, moments_dtype=given(self.optimizer.moments_dtype, "float32")),
        )

    def check(self) -> None:
        for name in ("fp8_dispatch", "low_latency"):
            if getattr(self.backend, name) and self.backend.dispatcher != "fused":
                raise InputError(f"trainer.backend.{name}=true needs trainer.backend.dispatcher=fused")
        if self.offload.activations is True and self.activation_checkpointing is False:
            raise InputError("trainer.offload.activations=true needs trainer.activation_checkpointing=true")

    def recomputed_blocks(self, blocks: int, tokens: int) -> int:
        """How many of a model's `blocks` are recomputed in a pass of `tokens` on one rank."""
        if isinstance(asked := self.activation_checkpointing, bool):
            return blocks * asked
        budget = self.max_tokens_per_microbatch
        return blocks - max(0, blocks - asked) * budget // max(tokens, budget)


@dataclass
class WeightSyncConfig:
    transport: str = key("auto", ("auto", "dcp", "shared_memory", "torchstore"))
    """`shared_memory`, `torchstore` or `dcp`. `auto` is shared memory on one host, and TorchStore between hosts."""
    delta: bool = False
    """Send only what has changed since the last version, losslessly. For links that are slower than a CPU."""


@dataclass
class CheckpointConfig:
    every: int = key(100, NOT_NEGATIVE)
    """Steps between checkpoints, which are also written when a run stops or ends. 0: only then."""
    every_minutes: float = key(15.0, NOT_NEGATIVE)
    """Also save after the first step that ends this long after the last checkpoint. 0: never by the clock."""
    keep: int = key(2, NOT_NEGATIVE)
    """How many of the newest stay on the disk. 0 writes none at all."""
    best: str | None = None
    """A metric of evaluation, such as `eval/avg_reward`. The checkpoint with its best value stays too."""


@dataclass
class SlurmJobConfig:
    partition: str | None = None
    """This and the next three default to the cluster's own, and do not apply inside an allocation."""
    account: str | None = None
    qos: str | None = None
    time: str | None = None
    """The limit, such as "4:00:00" or "2-00:00:00". In a YAML file it needs the quotes."""
    gpus_per_node: str | None = None
    """A count, or a type and a count, such as h100:8."""
    cpus_per_node: int | None = None
    """With null a mesh takes whole nodes. With a number, meshes may share one."""
    memory: str | None = None
    """For each node, such as 200G. Default: all of a whole node, or else the cluster's default."""
    container_image: str | None = None
    """Workers run in it, through the pyxis plug-in."""
    container_mounts: list[str] = key(list)
    """Each is SOURCE:TARGET."""
    flags: list[str] = key(list)
    """More for `sbatch`, each as --name or --name=value."""


@dataclass
class SlurmConfig(SlurmJobConfig):
    meshes: dict[str, Any] = key(dict)
    """A mesh's name, with those of the keys above that differ for it."""
    margin_s: float | None = key(None, POSITIVE)
    """The run stops with a checkpoint this long before a time limit. Default: a tenth of the limit, at most 600."""
    requeue: bool = False
    """A run that has stopped for a time limit, with a new checkpoint, is queued again and resumes."""


@dataclass
class MastConfig:
    scheduler: str = "mast_conda"
    """As TorchX names it."""
    scheduler_args: dict[str, Any] = key(dict)
    """Those that `torchx runopts` lists for it."""
    image: str = ""
    named_resource: str | None = None
    """A kind of host that TorchX knows, in place of the next three."""
    cpus: int | None = key(None, POSITIVE)
    """For each host. This and the next two default to TorchX's own."""
    gpus: int | None = key(None, NOT_NEGATIVE)
    memory_mb: int | None = key(None, POSITIVE)


@dataclass
class ProvisionerConfig:
    launcher: str = "local"
    """Where hosts come from: `local` (every role runs here), `attach`, `slurm`, `mast`, or a plug-in's name."""
    workers: dict[str, Any] = key(dict)
    """For `attach`: each mesh's name, with a list of the `host[:port]` of its workers."""
    slurm: SlurmConfig = key(SlurmConfig)
    mast: MastConfig = key(MastConfig)
    options: dict[str, Any] = key(dict)
    """For a plug-in launcher."""
    transport: str = key("tls", ("tcp", "tls"))
    """Between hosts: mutual `tls`, or plain `tcp`, over which anyone who can connect can run code."""
    authority: str = "~/.config/forge/authority.pem"
    """The secret that hosts need for TLS. Forge makes it if it is missing."""
    worker_wait_s: float = key(300.0, POSITIVE)
    """A worker that a scheduler started exits if the run has not reached it in this time."""
    env: dict[str, str] = key(dict, secret=True)
    """Environment variables for every process of the run. Their values are never stored or shown."""

    def check(self) -> None:
        for name, text in self.env.items():
            if name in _SET_FOR_EACH_RANK or not re.fullmatch(r"[A-Za-z_]\w*", name):
                raise InputError(f"provisioner.env.{name} is not a variable that a config may set for every process")
            if not isinstance(text, str) or "\0" in text:
                raise InputError(f"provisioner.env.{name} must be plain text; put it in quotes")


@dataclass
class RecoveryConfig:
    max_restarts: int = key(5, NOT_NEGATIVE)
    """How often one replica is restarted before the run fails. 0 fails it at the first death."""
    window_s: float = key(3600.0, POSITIVE)
    """A failure no longer counts once it is this old and the run has finished the step in which it came."""
    backoff_s: float = key(2.0, NOT_NEGATIVE)
    """A first restart comes at once. The second that counts waits this long, and each later one twice as long."""
    max_skipped_steps: int = key(5, POSITIVE)
    """A step whose loss or gradient is not finite is skipped, and this many in a row stop the run."""


@dataclass
class ActorConfig:
    procs: int = key(1, POSITIVE)
    """Ranks on each host. For the policy this is the tensor-parallel size."""
    hosts: int | None = key(None, POSITIVE)
    """Hosts for each replica, from the launcher. With null it runs on its mesh's hosts, or else the controller's."""
    with_gpus: Any = key("auto", Rule("true, false or auto", lambda value: isinstance(value, bool)))
    """true, false or `auto`: GPUs for the roles that hold a model, where there are any."""
    mesh_name: str | None = key(None, Rule("letters, digits, _ and -", lambda name: bool(re.fullmatch(_NAME, name))))
    """Roles with one name share hosts. Default: the role's name."""
    threads: int | None = key(None, POSITIVE)
    """CPU threads for each rank. Default: the role's share of the cores."""

    @property
    def ranks(self) -> int:
        """Of one replica, on all of its hosts."""
        return self.procs * (self.hosts or 1)


@dataclass
class ServiceConfig(ActorConfig):
    num_replicas: int = key(1, POSITIVE)
    """Copies of the role; each call goes to the least loaded."""
    replicas_per_host: int = key(1, POSITIVE)
    """How many of them share the same hosts."""


@dataclass
class OfflineServicesConfig:
    ref_model: ServiceConfig = key(ServiceConfig)


@dataclass
class ServicesConfig(OfflineServicesConfig):
    policy: ServiceConfig = key(ServiceConfig, _ONE_HOST)
    reward_actor: ServiceConfig = key(ServiceConfig, _ONE_PROCESS)
    reward_model: ServiceConfig = key(ServiceConfig, _ONE_PROCESS)
    environment: ServiceConfig = key(ServiceConfig, _ONE_PROCESS)


@dataclass
class ActorsConfig:
    trainer: ActorConfig = key(ActorConfig)
    replay_buffer: ActorConfig = key(ActorConfig, _ONE_PROCESS)
    dataset: ActorConfig = key(ActorConfig, _ONE_PROCESS)


@dataclass(frozen=True)
class BatchShape:
    """The most that a step can hold, which the plan makes room for."""

    groups: int
    samples: int
    """In a group."""
    prompt_tokens: int
    """The tokens that a group's samples share."""
    response_tokens: int
    packed: bool = False
    """A row may hold any number of groups, as a pack of `forge data prepare` does."""

    @property
    def longest(self) -> int:
        return self.prompt_tokens + self.response_tokens

    @property
    def group_tokens(self) -> int:
        return self.prompt_tokens + self.samples * self.response_tokens


@dataclass(frozen=True)
class FrozenModel:
    """A role that gives each token that carries loss its log-prob under a model that is not trained."""

    value: str
    """The log-probs' name in `Sample.values`."""
    model: str | None = None
    """A name or a folder. Default: the starting model."""


REFERENCE = FrozenModel("ref_logprobs")


@dataclass
class TrainingConfig:
    """The keys of every algorithm. An algorithm's schema adds its own, and its methods declare what it needs."""

    model: str = key(REQUIRED, path=True)
    """A Hugging Face name, or a folder that `from_pretrained` loads."""
    init: str = key("pretrained", ("pretrained", "random"))
    """Or `random`: seeded weights from the model's config alone, for benchmarks."""
    tokenizer: str | None = key(None, path=True)
    """A name or a folder. Default: the model's."""
    trust_remote_code: bool = key(False, may_change=True)
    """Run the Python files that come with a tokenizer, or with a model for which transformers has no class."""
    chat_template: str | None = key(None, path=True)
    """A Jinja file. Default: the tokenizer's."""
    chat_template_kwargs: dict[str, Any] = key(dict)
    """Variables for the chat template, such as `enable_thinking`. A row's column of this name overrides them."""
    image_processor_kwargs: dict[str, Any] = key(dict)
    """Settings of the model's image processor, such as `do_image_splitting` or `size`. The export keeps them."""
    output_dir: str | None = key(None, may_change=True)
    """The run's folder. Default: runs/ and the config file's name."""
    accept_changes: str | None = key(None, may_change=True)
    """Resume although the user's code or the data has changed. The refusal gives the value, which fits that change."""
    seed: int = key(0, NOT_NEGATIVE)
    """Decides the data order, every sample and random weights."""
    steps: int = key(20, POSITIVE, may_change=True)
    """Batches to train on. Each makes a new version of the weights."""
    epochs: float | None = key(None, POSITIVE, may_change=True)
    """Passes over the data, in place of `steps`. In a mixture, one has as many prompts as all sources have rows."""
    updates_per_batch: int = key(1, POSITIVE)
    """Optimizer steps on each batch, each on its share of the groups."""
    stall_timeout_s: float = key(3600.0, POSITIVE, may_change=True)
    """Fail, naming the calls that have not returned, when start-up or one step takes longer."""
    dataset: MixtureConfig = key(MixtureConfig)
    eval: EvalConfig = key(EvalConfig, may_change=True)
    trainer: TrainerConfig = key(TrainerConfig)
    recovery: RecoveryConfig = key(RecoveryConfig, may_change=True)
    checkpoint: CheckpointConfig = key(CheckpointConfig, may_change=True)
    export_dtype: str = key("auto", EXPORT_DTYPES, may_change=True)
    """The type of exported whole weights. `auto` is `trainer.dtype`, and float32 for merged LoRA."""
    metric_logging: dict[str, Any] = key(lambda: {"console": {}}, may_change=True)
    """`console`, `tensorboard` and `wandb`, each with its options; false turns one off."""
    gates: list[str] = key(list, may_change=True)
    """What `forge check` tests when it is given no gate, such as `last(eval/avg_reward) > 0.5`."""
    provisioner: ProvisionerConfig = key(ProvisionerConfig, may_change=True)
    reference: ReferenceConfig = key(ReferenceConfig)
    actors: ActorsConfig = key(ActorsConfig, may_change=True)
    services: OfflineServicesConfig = key(OfflineServicesConfig, may_change=True)

    @property
    def online(self) -> "Config | None":
        """This config, if the run has a policy to sample from."""
        return None

    @property
    def trains(self) -> bool:
        """False in `forge eval` and `forge try`, which give the trainer no processes."""
        return bool(self.actors.trainer.procs)

    @property
    def reads_dataset(self) -> bool:
        """False in `forge eval`, which reads only the held-out sets."""
        return self.trains or not self.eval.names

    def data_sources(self) -> list[SourceConfig]:
        """All the data that the run reads: what it trains on, and then each held-out set."""
        return self.training_sources() * self.reads_dataset + [*map(self.eval_source, self.eval.names)]

    def training_sources(self) -> list[SourceConfig]:
        """The sources of the mixture, or else `dataset` alone, each with all of its keys and its rewards."""
        data, shared = self.dataset, self.online.rewards if self.online else []
        if not data.sources:
            return [data.source(rewards=shared or [REASONING_GYM] * data.is_reasoning_gym)]
        return [
            data.source(**{"rewards": [REASONING_GYM] if data.source(**own).is_reasoning_gym else shared} | own)
            for own in data.sources
        ]

    def eval_source(self, name: str) -> SourceConfig:
        """A held-out set, which is read and scored as its training data is, but for the keys that it gives."""
        held_out, sources = self.eval.of(name), self.training_sources()
        unmixed = self.dataset.source(rewards=self.online.rewards if self.online else [])
        kin = [
            one for one in sources if (one.name == held_out.source if held_out.source else one.path == held_out.path)
        ]
        if held_out.source and not kin:
            hint = suggest(held_out.source, [one.name for one in sources if one.name])
            where = f"eval.sets.{name}" if "source" in self.eval.sets.get(name, {}) else "eval"
            raise InputError(f"{where}.source={held_out.source} is none of dataset.sources; {hint}")
        base = kin[0] if len(kin) == 1 else unmixed
        if held_out.path != base.path:
            base = replace(base, subset=None, revision=None, options={})
        keys = ("path", "split", "subset", "revision", "prompt_key", "target_key", "rewards")
        own = {key: value for key in keys if (value := getattr(held_out, key)) is not None}
        options = {key: value for key, value in base.options.items() if key != "size"} | held_out.options
        streaming = base.streaming and type(held_out.max_prompts) is int  # Otherwise all of it is read.
        source = replace(base, name=f"eval/{name}", streaming=streaming, options=options, **own)
        are_for_other_data = sources[0].path and not base.is_reasoning_gym
        if source.is_reasoning_gym and "rewards" not in own and (are_for_other_data or not base.rewards):
            return replace(source, rewards=[REASONING_GYM])
        return source

    @property
    def needs_reference(self) -> bool:
        """Whether the objective reads `ref_logprobs`."""
        return False

    def batch_shape(self) -> BatchShape:
        raise NotImplementedError(f"{type(self).__name__} must define batch_shape")

    def frozen_models(self) -> dict[str, FrozenModel]:
        """By the name of their role. With LoRA the trainer is its own reference, as it holds the starting weights."""
        return {"ref_model": REFERENCE} if self.needs_reference and not self.trainer.lora.rank else {}

    def roles(self) -> dict[str, ActorConfig]:
        """The roles that this run starts, by name: those of `actors` and `services` that it has a use for."""
        used = {"ref_model": "ref_model" in self.frozen_models(), "replay_buffer": self.online}
        used |= {} if self.trains else dict.fromkeys(("trainer", "replay_buffer", *self.frozen_models()), False)
        return {role: one for role, one in (vars(self.actors) | vars(self.services)).items() if used.get(role, True)}

    def model_roles(self) -> list[str]:
        """The roles that hold a model, in the order in which they are given GPUs."""
        return [role for role in ("trainer", "policy", *self.frozen_models(), "reward_model") if role in self.roles()]

    def user_code(self) -> list[str]:
        """Each `file.py:name` and `module:name` that the config gives."""
        values = [attrgetter(name)(self) for name in keys_with(self, "code")]
        values += [source.rewards for source in self.data_sources()]
        entries = (entry for value in values for entry in (value if isinstance(value, list) else [value]))
        names = (str(entry.get("fn") if isinstance(entry, dict) else entry) for entry in entries)
        paths = "\n".join(source.path for source in self.training_sources())
        tasksets = re.findall(rf"(?m)^{VERIFIERS_PREFIX}(?:.*/)?([\w-]+)", paths)
        modules = [f"{one.replace('-', '_').lower()}:" for one in tasksets]
        return [name for name in dict.fromkeys([*names, *modules]) if ":" in name]

    def check(self) -> None:
        """Refuse values that do not go together. Each section's `check` is called too, after each key's rule."""
        if self.updates_per_batch > (groups := self.batch_shape().groups):
            raise InputError(f"updates_per_batch={self.updates_per_batch} must be at most a step's {groups} groups")
        if self.epochs and any(source.streaming for source in self.training_sources()):
            raise InputError("epochs needs the number of rows, which dataset.streaming=true does not give; set steps")
        meshes = set()
        for section in ("actors", "services"):
            for role, settings in vars(getattr(self, section)).items():
                meshes.add(settings.mesh_name or role)
                if self.provisioner.launcher == "local" and (hosts := settings.hosts) not in (None, 1):
                    raise InputError(f"{section}.{role}.hosts={hosts} must be null or 1 with the local launcher")
        for name in self.provisioner.slurm.meshes.keys() - meshes:
            raise InputError(f"provisioner.slurm.meshes.{name} is the mesh of no role; {suggest(name, meshes)}")


SameConfig = TypeVar("SameConfig", bound=TrainingConfig)


@dataclass
class OfflineConfig(TrainingConfig):
    """The keys of an algorithm that trains on the sequences of a data set."""

    max_sequence_tokens: int = key(2048, _SEVERAL)
    """Rows with a longer sequence after templating are counted and skipped at load."""

    def check(self) -> None:
        if self.trainer.router_replay:
            raise InputError("trainer.router_replay=true follows a sampler's experts, and this run has no sampler")
        if self.dataset.streaming:
            raise InputError(
                "dataset.streaming=true is not for a run that tokenises every row at load; "
                "set it to false. For SFT, forge data prepare does that once"
            )
        if self.dataset.sources:
            raise InputError("dataset.sources is for a run that samples; join the data, and name it as dataset.path")
        super().check()


@dataclass
class Config(TrainingConfig):
    """The keys of an algorithm that samples from its policy."""

    prompts_per_step: int = key(4, POSITIVE)
    group_size: int = key(4, POSITIVE)
    """Episodes sampled for each prompt."""
    max_req_tokens: Any = auto(int, may_change=False, kept=True)
    """Training prompts longer than this after templating are counted and skipped. `auto` takes in the longest."""
    max_res_tokens: Any = auto(int, may_change=False, kept=True)
    """Responses are truncated here, and still trained unless `loss.mask_truncated` is set.

    `auto` is 1,024 for each turn, or 8,192 for a model that reasons, within the model's context.
    """
    max_idle_steps: int | None = key(30, POSITIVE, may_change=True)
    """This many steps in a row with nothing to learn from stop the run; null never does."""
    max_policy_age: int = key(1, NOT_NEGATIVE)
    """How many versions the sampler may lag the trainer. 0 is on-policy; with more it samples ahead."""
    rewards: list[Any] = key(REQUIRED, code=True)
    """Built-in names, `file.py:function`, `module:function`, or `{fn, weight, name, options, on_failure}`; summed.

    A reward model has `model`, a name or a folder, in place of `fn`. Data with rewards of its own needs none here.
    """
    reward_timeout_s: float = key(30.0, POSITIVE, may_change=True)
    """One call of a reward is ended after this long, and has then failed."""
    reward_concurrency: int = key(512, POSITIVE, may_change=True)
    """The most calls of one reward that are under way at once, in each replica. Waiting for a turn is not timed."""
    agent: str | None = key(None, code=True)
    """Your own agent, as `file.py:function` or `module:function`. It calls the policy through the OpenAI API."""
    agent_max_calls: int = key(100, POSITIVE)
    """The most completions that the agent gets in an episode."""
    agent_timeout_s: float = key(600.0, POSITIVE, may_change=True)
    """An agent is ended, and has failed, once it has spent this long on anything but waiting for the policy."""
    tool_parser: str | None = key(None, code=True)
    """Your own reader of tool calls, as `file.py:function` or `module:function`. Default: by the chat template."""
    rollout: str | None = key(None, code=True)
    """Your own `Rollout`, as `file.py:function` or `module:function`. Default: one turn, or the `environment`'s."""
    environment: EnvironmentConfig = key(EnvironmentConfig)
    loss: LossConfig = key(LossConfig)
    dynamic_sampling: DynamicSamplingConfig = key(DynamicSamplingConfig)
    policy: PolicyConfig = key(PolicyConfig)
    weight_sync: WeightSyncConfig = key(WeightSyncConfig, may_change=True)
    services: ServicesConfig = key(ServicesConfig, may_change=True)

    def __post_init__(self) -> None:
        if any(path.startswith(VERIFIERS_PREFIX) for path in self._data_paths()):
            self.agent = self.agent or _VERIFIERS_AGENT

    def loss_for_sampler(self) -> LossConfig:
        """`loss` with the default that follows from `policy.quantization`, which a stored config must not hold.

        A clip would take FP8's rounding for a step of the policy. CISPO's ratio is a truncated weight already.
        """
        loss = self.loss
        is_chosen = any(value is not None for value in (loss.max_importance_weight, loss.clip_low, loss.clip_high))
        if not self.policy.quantization or is_chosen or loss.is_custom or loss.type == "cispo":
            return loss
        return replace(loss, max_importance_weight=_QUANTIZED_IMPORTANCE_WEIGHT)

    def _data_paths(self) -> list[str]:
        """`forge eval` may have no `dataset.path`. This runs before sources and sets have been checked."""
        entries = (*self.dataset.sources, *self.eval.sets.values())
        paths = [own.get("path") for own in entries if isinstance(own, dict)]
        return [str(path) for path in (self.dataset.path, self.eval.path, *paths) if path]

    @property
    def online(self) -> "Config":
        return self

    @property
    def needs_reference(self) -> bool:
        return bool(self.loss.beta)

    def batch_shape(self) -> BatchShape:
        return BatchShape(self.prompts_per_step, self.group_size, self.max_req_tokens, self.max_res_tokens)

    def roles(self) -> dict[str, ActorConfig]:
        rewards = [entry for source in self.data_sources() for entry in source.rewards]
        used: dict[str, Any] = {"reward_actor": rewards, "environment": self.environment.in_use or self.agent}
        used["reward_model"] = any(isinstance(entry, dict) and "model" in entry for entry in rewards)
        return {role: settings for role, settings in super().roles().items() if used.get(role, True)}

    def check(self) -> None:
        if self.dynamic_sampling.enabled and self.group_size == 1:
            raise InputError("dynamic_sampling.enabled=true needs a group_size above 1, as one episode has no signal")
        played = [path for path in self._data_paths() if path.startswith(VERIFIERS_PREFIX)]
        has_other_player = self.agent != _VERIFIERS_AGENT or self.rollout or self.environment.in_use
        if played and (has_other_player or played != self._data_paths()):
            raise InputError(
                f"{played[0]} plays and scores its own episodes, so all of the data, held-out sets too, must be "
                "such an environment, with no agent, rollout, environment.fn or environment.tools"
            )
        ways = {"rollout": self.rollout, "agent": self.agent, "environment.tools or .fn": self.environment.in_use}
        if len(asked_for := [name for name, value in ways.items() if value]) > 1:
            raise InputError(f"{asked_for[0]} takes the place of the turns of {asked_for[1]}; set one")
        if self.tool_parser and not (self.agent or self.environment.tools):
            raise InputError("tool_parser reads the calls of environment.tools or of an agent, and there is neither")
        if self.policy.quantization and self.loss.type == "gspo" and not self.loss_for_sampler().max_importance_weight:
            raise InputError(
                "policy.quantization=fp8 moves an episode's ratio by more than GSPO's range, so it needs importance "
                "weights; set loss.clip_low and loss.clip_high to null"
            )
        self._check_rewards()
        super().check()

    def _check_rewards(self) -> None:
        """A schema whose `rewards` have a default trains without any."""
        are_required = self.__dataclass_fields__["rewards"].default == REQUIRED
        # `forge eval` may be given no training data.
        for source in (one for one in self.training_sources() if one.path and not one.rewards):
            own = f", or rewards for the source {source.name}" * bool(source.name)
            if are_required:
                raise InputError(f"the config must set rewards{own}, to a list of at least one reward")
            if self.dynamic_sampling.enabled:
                raise InputError(f"dynamic_sampling needs rewards to score the answers with; set rewards{own}")
        for name in (name for name in self.eval.names if not self.eval_source(name).rewards):
            where = f"eval.sets.{name}" if name else "eval"
            ways = f"rewards or {where}.rewards" + f", or name {where}.source" * bool(self.dataset.sources)
            raise InputError(f"{where}.path needs rewards to score the answers with; set {ways}")
