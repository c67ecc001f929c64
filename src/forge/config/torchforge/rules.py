"""Translates a torchforge file: where it puts each role, how it splits the model, and what it says about learning.

The rules include what its `main.py` and torchtitan 0.2 fix or assume.
"""

import math
import re

from forge.config.paths import expanded
from forge.config.torchforge.ledger import Ledger

_MODEL_ROLES = ("actors.trainer", "services.policy", "services.ref_model")
_LIGHT_ROLES = ("actors.dataset", "actors.replay_buffer", "services.reward_actor")
_DEGREE = "trainer.parallelism.{}_degree".format

SYSTEM_PROMPT = (
    "Reason inside <think> and </think>. Then give the result alone inside <answer> and </answer>, "
    "as only that is graded."
)
_ENDLESS = 1_000_000
_SUBSET_AND_REVISION = ("dataset.subset", "dataset.revision")


def data_parallel_ranks(file: Ledger) -> int:
    """How many ranks would get episodes of their own in torchforge."""
    copies, shard = file.count(_DEGREE("data_parallel_replicate")), _DEGREE("data_parallel_shard")
    if file.get(shard, -1) != -1:
        return copies * file.count(shard)
    others = math.prod(file.count(_DEGREE(f"{kind}_parallel")) for kind in ("tensor", "pipeline", "context"))
    return max(1, _trainer_ranks(file) // others)


def _trainer_ranks(file: Ledger) -> int:
    hosts = "actors.trainer.hosts"
    return file.count("actors.trainer.procs") * (file.count(hosts) if file.get(hosts) else 1)


def _trainer(file: Ledger) -> None:
    for ours, theirs in (("dp_replicate", "data_parallel_replicate"), ("cp", "context_parallel")):
        file.copy(f"trainer.parallelism.{ours}", _DEGREE(theirs))
    file.copy("trainer.parallelism.ep", _DEGREE("expert_parallel"))
    for key in (_DEGREE(f"{kind}_parallel") for kind in ("tensor", "pipeline", "expert_tensor")):
        if file.count(key) > 1:
            file.warn(
                f"{file.show(key)} becomes FSDP sharding over the trainer's {_trainer_ranks(file)} rank(s); "
                "the batch and the gradient stay the same",
                key,
            )
        file.ignore("FSDP2 shards over all the ranks that are left", key)
    file.ignore("FSDP2 shards over all the ranks that are left", _DEGREE("data_parallel_shard"))

    if (mode := "trainer.activation_checkpoint.mode") in file:
        file.put("trainer.activation_checkpointing", file.get(mode) != "none", mode, note="of whole blocks")
    if (reshard := "trainer.parallelism.fsdp_reshard_after_forward") in file:
        file.put("trainer.reshard_after_forward", file.get(reshard) != "never", reshard)
    file.copy("trainer.compile", "trainer.compile.enable")
    file.copy("trainer.offload.state", "trainer.training.enable_cpu_offload")


def _engine(file: Ledger) -> None:
    size = file.choose("policy.engine_args.tensor_parallel_size", "services.policy.procs")
    if size in file:
        file.put("services.policy.procs", file.count(size), size, "services.policy.procs")
    for key in ("policy.engine_args.pipeline_parallel_size", "policy.engine_args.data_parallel_size"):
        if file.count(key) > 1:
            file.refuse(f"{file.show(key)} is not supported; set it to 1, and raise services.policy.procs or replicas")
        file.ignore("a replica is one tensor-parallel engine", key)


def _roles(file: Ledger) -> None:
    known = (*_MODEL_ROLES, *_LIGHT_ROLES, "actors.compute_advantages")
    for key in (*file.under("actors"), *file.under("services")):
        if (role := key.rpartition(".")[0]) not in known and role.count(".") and not file.is_override(key):
            file.refuse(f"{role} is no role of torchforge's own GRPO, so this file needs another main.py")
    if file.count(replicas := "actors.trainer.num_replicas") > 1:
        file.refuse(f"{file.show(replicas)}, but a run has one trainer; raise its procs or hosts")
    file.ignore("a run has one of each actor", *(f"{role}.num_replicas" for role in known if role.startswith("actors")))

    for role in _MODEL_ROLES:
        if file.get(hosts := f"{role}.hosts") == 0:
            file.put(hosts, None, hosts)
        # On a launcher's hosts a missing GPU stays an error.
        if file.get(gpus := f"{role}.with_gpus") is True and not file.get(hosts) and not file.is_override(gpus):
            file.put(gpus, "auto", gpus, note="a GPU if there is one")
    for role in _LIGHT_ROLES:
        if not file.is_override(procs := f"{role}.procs"):
            file.ignore("these roles have no ranks", procs)


def _slurm(file: Ledger) -> None:
    if isinstance(file.get("provisioner.time"), int):
        file.refuse(f"{file.show('provisioner.time')} needs quotes, as YAML reads 4:00:00 as a number")
    for key in ("account", "qos", "partition", "time", "gpus_per_node"):
        file.copy(f"provisioner.slurm.{key}", f"provisioner.{key}")
    file.copy("provisioner.slurm.cpus_per_node", "provisioner.cpus")
    if memory := file.get("provisioner.mem"):
        file.put("provisioner.slurm.memory", f"{memory}M" if str(memory).isdigit() else memory, "provisioner.mem")


ROLE_RULES = (_trainer, _engine, _roles, _slurm)


def _model(file: Ledger) -> None:
    """torchforge names the model for each role. Forge has one, so they must agree."""

    def plain(key: str) -> str:
        return re.sub(r"^(hf://)+", "", str(file.get(key))).rstrip("/")

    keys = ["policy.engine_args.model"]
    for role in ("trainer", "ref_model"):
        keys += [f"{role}.checkpoint.initial_load_path", f"{role}.model.hf_assets_path", f"{role}.model_name"]
    file.ignore("they are empty", *(key for key in keys if not file.get(key)))
    keys = [key for key in keys if file.get(key)]
    if file.is_override("model") or not keys:
        if not file.get("model"):
            file.refuse("the config must set model")
        model = plain("model")
    else:
        model = plain(keys[0])
        if other := next((key for key in keys if plain(key) != model), None):
            file.refuse(f"{file.show(keys[0])} and {file.show(other)}, but all roles start from one model; set model=")
        start = "trainer.checkpoint.initial_load_path"
        if file.get(start) and file.get("trainer.checkpoint.initial_load_in_hf") is False:
            file.refuse(f"{file.show(start)} is in torchtitan's format; set model= to a Hugging Face folder")
    for key in filter(file.__contains__, ["model", *keys]):
        if plain(key) != model:
            file.warn(f"{file.show(key)} is not used: every role starts from {model}", key)
    file.ignore("every role starts from model", *keys, "trainer.checkpoint.initial_load_in_hf")
    file.put("model", model, "model", note="for every role")

    tokenizer = file.choose("dataset.model", "dataset.tokenizer")
    if file.get(tokenizer) and plain(tokenizer) not in (model, plain("model")):
        file.put("tokenizer", plain(tokenizer), tokenizer)
    file.ignore("the model's tokenizer is used", tokenizer)
    own, used = "policy.engine_args.tokenizer", file.tree.get("tokenizer") and plain(tokenizer)
    if file.get(own) and plain(own) != (used or model) and "tokenizer" not in file:
        file.refuse(f"{file.show(own)}, but the data has that of {used or model}; set tokenizer= for every role")
    file.ignore("every role has one tokenizer", own)


def _data(file: Ledger) -> None:
    file.copy("dataset.split", "dataset.data_split")
    if path := file.get("dataset.path"):
        file.put("dataset.path", path := re.sub(r"^hf://(datasets/)?", "hub:", str(path)), "dataset.path")
        if path.startswith("task:") or expanded(path).is_file():
            file.ignore("dataset.path has no subsets", "dataset.revision")
    if "dataset.revision" in file.under("dataset") and not all(map(file.is_override, _SUBSET_AND_REVISION)):
        # torchforge hands it to `load_dataset` in the place of the subset's name.
        file.put("dataset.subset", file.get("dataset.revision"), "dataset.revision")
    file.put("dataset.system_prompt", SYSTEM_PROMPT, note="asks for torchforge's tags, in other words")
    file.put("rewards", [{"fn": f"torchforge_{name}", "name": name, "weight": 0.5} for name in ("math", "thinking")])


def _batch(file: Ledger) -> None:
    group = file.choose("policy.sampling_params.n", "group_size")
    file.put("group_size", size := file.count(group), group, "group_size")
    length = file.choose("policy.sampling_params.max_tokens", "max_res_tokens")
    if length in file:
        file.put("max_res_tokens", file.count(length), length, "max_res_tokens")

    batch = file.choose("replay_buffer.batch_size", "local_batch_size", "trainer.training.local_batch_size")
    dp_size, ranks = "replay_buffer.dp_size", data_parallel_ranks(file)
    # It often refers to the shard degree, whose -1 stands for all ranks.
    each, shares = file.count(batch, 8), ranks if file.get(dp_size, -1) == -1 else file.count(dp_size)
    prompts = math.ceil(each * shares / size)
    file.put("prompts_per_step", prompts, batch, dp_size, note=f"{each} episodes x {shares} ranks / groups of {size}")
    if "prompts_per_step" not in file:
        if prompts * size != each * shares:
            file.warn(f"a step trains whole groups, so {prompts * size} episodes and not the file's {each * shares}")
        if shares != ranks:
            file.warn(f"the batch follows {file.show(dp_size)}, though the degrees give {ranks} data-parallel ranks")

    age = file.choose("replay_buffer.max_policy_age", "off_by_n")
    if file.get(age) is not None or "max_policy_age" in file:
        file.copy("max_policy_age", age)
    else:
        file.warn("the file does not limit a sample's age; Forge's max_policy_age=1 applies", age)
    if file.get(reuse := "replay_buffer.max_resample_count", 0) != 0:
        file.refuse(f"{file.show(reuse)}, but Forge trains each episode once; set it to 0")
    file.ignore("each episode is trained once", reuse)


def _sampling(file: Ledger) -> None:
    if file.get(top_k := "policy.sampling_params.top_k") == -1:
        file.put(top_k, 0, top_k, note="all tokens")
    if file.get(temperature := "policy.sampling_params.temperature", 1) != 1:
        file.warn(f"{file.show(temperature)} also scales the trainer's log-probs; torchforge's trainer takes them at 1")
    file.copy("seed", "trainer.training.seed", "policy.sampling_params.seed", "dataset.seed")


def _loss(file: Ledger) -> None:
    file.put("loss.type", "grpo")
    file.put("loss.beta", 0.1)
    file.warn(
        f"no file names its loss: this run has loss.type={file.get('loss.type', 'grpo')} and "
        f"loss.beta={file.get('loss.beta', 0.1)}, so compare your main.py. Forge also weights each token by its "
        "clipped ratio to the sampler, which torchforge's simple loss takes as 1"
    )


def _optimizer(file: Ledger) -> None:
    if str(file.get(name := "trainer.optimizer.name", "AdamW")).lower() != "adamw":
        file.refuse(f"{file.show(name)}, but Forge has only AdamW; without weight_decay it equals Adam")
    file.ignore("the optimizer is always AdamW", name)
    if "trainer.model_name" in file:
        file.warn("the file is older than torchforge's use of torchtitan, whose defaults apply all the same")
    first, second = "trainer.optimizer.beta1", "trainer.optimizer.beta2"
    file.put("trainer.optimizer.betas", [file.get(first, 0.9), file.get(second, 0.95)], first, second)
    file.copy("trainer.optimizer.lr", "trainer.optimizer.lr", default=8e-4)
    file.copy("trainer.optimizer.weight_decay", "trainer.optimizer.weight_decay", default=0.1)
    if file.get(norm := "trainer.training.max_norm") is not None and "trainer.optimizer.max_grad_norm" not in file:
        file.warn(
            f"{file.show(norm)} clips the gradient here, while torchforge's trainer never applies it; "
            "trainer.optimizer.max_grad_norm=null trains as it does"
        )
    file.put("trainer.optimizer.max_grad_norm", file.get(norm), norm)

    steps = "trainer.training.steps"
    if file.get("epochs"):
        file.ignore("epochs is set", steps)
    elif file.get(steps) in (None, 0, -1):
        file.put("steps", _ENDLESS, steps, note="for a run without end")
    else:
        file.put("steps", file.count(steps), steps)
    file.copy("trainer.optimizer.warmup_steps", "trainer.lr_scheduler.warmup_steps", default=200)
    file.copy("trainer.optimizer.min_lr_ratio", "trainer.lr_scheduler.min_lr_factor")
    kind, ratio = "trainer.lr_scheduler.decay_type", "trainer.lr_scheduler.decay_ratio"
    file.put("trainer.optimizer.decay", "constant" if file.get(ratio) == 0 else file.get(kind, "linear"), kind, ratio)
    if file.get(ratio):
        file.put("trainer.optimizer.decay_ratio", file.get(ratio), ratio)


def _precision(file: Ledger) -> None:
    stored, mixed = "trainer.training.dtype", "trainer.training.mixed_precision_param"
    dtype = file.get(mixed, file.get(stored, "auto"))
    file.put("trainer.dtype", dtype, stored, mixed, note="every role computes in it")
    if file.get(stored) == "bfloat16" and "trainer.dtype" not in file:
        file.warn(
            f"{file.show(stored)}: Forge keeps master weights and moments in float32, so small updates are not "
            "rounded away, and the trainer's state is about twice as large; forge plan says whether it fits"
        )
    for key in ("ref_model.training.dtype", "policy.engine_args.dtype"):
        if file.get(key, dtype) not in (dtype, "auto") and "trainer.dtype" not in file:
            file.warn(f"{file.show(key)} is not used: every role computes in trainer.dtype={dtype}", key)
        file.ignore("every role follows trainer.dtype", key)


def _checkpoints(file: Ledger) -> None:
    enable, folder, keep = (f"trainer.checkpoint.{key}" for key in ("enable", "folder", "keep_latest_k"))
    file.copy("checkpoint.every", "trainer.checkpoint.interval")
    if file.get(enable) is False:
        file.put("checkpoint.keep", 0, enable, keep, note="none are written")
    elif keep in file:  # Its 0 keeps all, and Forge's none.
        file.put("checkpoint.keep", file.get(keep) or _ENDLESS, enable, keep)
    file.ignore("checkpoints are on by default", enable)

    if file.get(step := "trainer.checkpoint.load_step", -1) != -1:
        file.refuse(f"{file.show(step)}, but Forge cannot resume torchtitan's checkpoints; set it to -1 to start anew")
    file.ignore("a run resumes from its newest checkpoint", step)
    if "output_dir" in file:
        file.ignore("output_dir is set", folder)
    elif not file.resolves(folder):  # torchforge's MAST script supplies a key that it refers to.
        file.warn(f"{folder} refers to a key that is not set, so the run is written under runs/", folder)
    elif path := file.get(folder):
        if any(expanded(str(path)).glob("step-*")):
            file.refuse(
                f"{file.show(folder)} holds torchtitan's checkpoints, which Forge cannot resume; "
                "set output_dir to start anew, and model to go on from weights in Hugging Face's format"
            )
        file.put("output_dir", path, folder)


def _logging(file: Ledger) -> None:
    for sink in ("wandb", "tensorboard"):
        if options := file.under(section := f"metric_logging.{sink}"):
            file.put(section, {}, note="on; false turns it off")
        for key in options:
            if not file.resolves(key):
                file.warn(f"{key} is left out, as it refers to something that is not set", key)


LEARNING_RULES = (_model, _data, _batch, _sampling, _loss, _optimizer, _precision, _checkpoints, _logging)
