"""Checks all that can be checked before a process starts, the cheapest first."""

import inspect
import math
import uuid
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from forge.cluster.hosts import Gpu, Host, torch_has_cuda, visible_gpus
from forge.cluster.launchers import load_launcher
from forge.config import env
from forge.config.model import (
    ModelSpec,
    find_model,
    find_tokenizer,
    has_vision_tower,
    read_model_config,
    runs_tokenizer_code,
    sends_adapter,
)
from forge.config.paths import expanded
from forge.config.schema import Config, TrainingConfig
from forge.config.user_code import check_function, load_callable
from forge.config.weight_files import list_weights
from forge.data.prompts import in_a_worker
from forge.data.tokenizer import read_chat_template, require_same_vocabulary
from forge.errors import InputError
from forge.generation.spec import EngineSpec
from forge.observability import notice
from forge.observability.gates import parse_gate
from forge.observability.sinks import enabled_sinks
from forge.planning.mesh import check_layout
from forge.planning.placement import Assignment, Meshes, Placement, mesh_sizes, place
from forge.planning.workload import context_length
from forge.rewards.functions import configured_rewards
from forge.rewards.reward_model import RewardModelSpec, find_reward_models
from forge.rl.datasets import Dataset
from forge.run import resume
from forge.run.algorithm import Algorithm
from forge.run.capacity import check_asked_gpus, fit
from forge.run.evaluation import check_evaluation
from forge.run.lengths import SettledLengths, settle_lengths
from forge.run.vision import settle_vision

_ASSUMED_GPUS = 72


@dataclass(frozen=True)
class Plan:
    algorithm: Algorithm
    asked: Any
    """The experiment, which the run stores. It keeps each `auto` that depends on the hardware."""
    config: Any
    """What the roles are given, with those settled once the hosts are known."""
    model: ModelSpec
    assignment: Assignment
    """Under a launcher it is on assumed hosts, until `on_hosts` puts it on the real ones."""
    reasons: dict[str, str]
    """For the keys of the experiment that were `auto`."""
    trainer_bytes: int | None = None
    other_models: dict[str, str] = field(default_factory=dict)
    """The folder of each frozen model that is not the starting one, by its role."""
    reward_models: list[RewardModelSpec] = field(default_factory=list)
    image_digests: dict[str, str] | None = None
    """If the training data has images, a digest of the image files that each source names."""

    def frozen_model(self, role: str) -> ModelSpec:
        other, model = self.other_models.get(role), replace(self.model, shared_base=None)
        return replace(model, folder=other, random_seed=None, synced_adapter=None) if other else model

    @property
    def placement(self) -> Placement:
        """Of a run that has a policy."""
        assert isinstance(self.assignment, Placement)
        return self.assignment

    @property
    def in_lockstep(self) -> bool:
        """Whether a step's prompts are sampled together, so that the run repeats bit for bit."""
        if not self.config.online:
            return False
        alone = self.config.services.policy.num_replicas == 1
        return alone and self.config.max_policy_age == 0 and self.placement.engine.name == "torch"


def preflight(config: TrainingConfig, algorithm: Algorithm) -> Plan:
    env.exported()
    config, reasons = resume.with_started_values(config) if config.trains else (config, {})
    enabled_sinks(config.metric_logging)
    for gate in config.gates:
        parse_gate(str(gate))
    check_evaluation(config)
    if config.online:
        _check_code(config.online)
    placement = place(config, Host.here(), _assumed_meshes(config))
    algorithm.dataset.check(config)
    if config.chat_template:
        read_chat_template(config.chat_template)
    model, lengths, images = _find_model(config, algorithm.dataset, placement.dtype)
    placement = place(config, Host.here(), _assumed_meshes(config), read_model_config(model.folder))
    frozen = config.frozen_models() if config.trains else {}
    others = {role: _find_other(one.model, model) for role, one in frozen.items() if one.model}
    for role in (role for role, folder in others.items() if images is not None and not has_vision_tower(folder)):
        raise InputError(f"the data has images, and {frozen[role].model} takes only text")
    config, reasons = lengths.config, reasons | lengths.reasons
    if config.online:
        configured_rewards(config.online)
    if config.epochs:
        config, reasons["steps"] = _settle_steps(config, algorithm.dataset, model)
    plan = _placed(Plan(algorithm, config, config, model, placement, reasons, other_models=others), placement)
    plan = replace(plan, reward_models=find_reward_models(config), image_digests=images)
    if not config.trains:
        return plan
    if config.provisioner.launcher == "local":
        fit(config, model, placement)
    else:  # What the roles would find, but only after the wait in a queue. It costs the controller transformers.
        algorithm.dataset.check_tokens(config, model)
        for role, folder in others.items():
            require_same_vocabulary(plan.frozen_model(role), folder)
        check_asked_gpus(config, model)
    _warn(config)
    return plan


def _check_code(config: Config) -> None:
    if config.loss.is_custom:
        check_function(config.loss.type, "the loss", ("tokens", "config"))
    for name, what, parameters in (
        (config.rollout, "the rollout", ("row", "sampler")),
        (config.loss.advantage if ":" in config.loss.advantage else None, "the advantage function", ("group",)),
    ):
        try:
            inspect.signature(load_callable(name, what)).bind(*parameters) if name else None
        except TypeError:
            raise InputError(f"{what} {name} must take ({', '.join(parameters)})") from None


def _settle_steps(config: Any, dataset: type[Dataset], model: ModelSpec) -> tuple[Any, str]:
    """Only tokenising shows how many rows the run can use."""
    rows = in_a_worker(partial(dataset, config, model), config, "load")
    steps = math.ceil(round(config.epochs * rows / (each := config.batch_shape().groups), 9))
    reason = f"{steps}, for {config.epochs:g} epochs of {rows:,} rows, {each} a step"
    return replace(config, steps=steps, epochs=None), reason


def on_hosts(plan: Plan, own_host: Host, meshes: Meshes) -> Plan:
    placement = place(plan.asked, own_host, meshes, read_model_config(plan.model.folder))
    if not plan.config.trains:
        return _placed(plan, placement)
    if tuning := fit(plan.asked, plan.model, placement):
        placed = replace(_placed(plan, tuning.assignment), config=tuning.config, trainer_bytes=tuning.trainer_bytes)
    else:
        placed = _placed(plan, placement)
    if plan.config.online and plan.config.policy.engine_args and placed.placement.engine.name != "vllm":
        notice("policy.engine_args are for vLLM, and this run uses the torch engine")
    for role in plan.config.model_roles()[1:]:
        left_behind = placement.roles["trainer"].on_gpus > placement.roles[role].on_gpus
        if left_behind and plan.config.roles()[role].with_gpus == "auto":
            notice(f"{role} runs on a CPU, as its host has no GPU; give it hosts, or another role's mesh_name")
    return placed


def _placed(plan: Plan, placement: Assignment) -> Plan:
    """The hosts settle the dtype and the engine, and the engine what a sync holds."""
    config, model = plan.asked, plan.model
    settings = read_model_config(model.folder)
    model_type = "multimodal" if "text_config" in settings else settings.get("model_type", "")
    engine = placement.engine if isinstance(placement, Placement) else EngineSpec("")
    is_quantized = "quantization_config" in settings or Path(model.folder, "hf_quant_config.json").is_file()
    only_adapter = config.online and sends_adapter(config, engine.name, model_type, is_quantized, engine.shares_base)
    model = replace(model, dtype=placement.dtype, synced_adapter=config.trainer.lora if only_adapter else None)
    model = replace(model, shared_base=f"forge-base-{uuid.uuid4().hex}" if engine.shares_base else None)
    return replace(plan, model=model, assignment=placement)


def shared_paths(plan: Plan) -> list[Path]:
    """The inputs that every host must see as the controller does."""
    config = plan.config
    named = [*(source.path for source in config.data_sources()), config.chat_template]
    named += [name.rpartition(":")[0] for name in config.user_code()]
    files = [expanded(name).absolute() for name in named if name]
    folders = {plan.model.folder, plan.model.tokenizer_folder, *plan.other_models.values()}
    folders |= {one.folder for one in plan.reward_models}
    files += [path for folder in folders for path in Path(folder).iterdir()]
    return [path for path in files if path.is_file()]


def _assumed_meshes(config: TrainingConfig) -> Meshes:
    """Hosts that lack nothing, so that only the config's own mistakes show, and before any wait in a queue."""
    if not (launcher := load_launcher(config.provisioner)):
        return {}
    if not (sizes := mesh_sizes(config)):
        raise InputError(
            f"provisioner.launcher={config.provisioner.launcher}, but no role asks for hosts; "
            f"set actors.trainer.hosts{' and services.policy.hosts' * bool(config.online)}"
        )
    launcher.check(sizes)
    gpus = tuple(Gpu(str(index), "", 0) for index in range(_ASSUMED_GPUS))
    return {name: [Host(f"{name}{index}", 1, gpus, True) for index in range(size)] for name, size in sizes.items()}


def _find_weights(name: str, with_weights: bool, trust_remote_code: bool) -> tuple[str, dict[str, Any]]:
    """A model's folder, and its config.json."""
    settings = read_model_config(folder := find_model(name, with_weights, trust_remote_code))
    if with_weights:
        list_weights(folder, settings)
    return folder, settings


def _find_other(name: str, model: ModelSpec) -> str:
    """The folder of a model that is to score the tokens of `model`."""
    folder, settings = _find_weights(name, with_weights=True, trust_remote_code=model.trust_remote_code)
    runs_tokenizer_code(find_tokenizer(name), model.trust_remote_code)
    if (positions := context_length(settings)) and positions < model.max_tokens:
        raise InputError(f"sequences have up to {model.max_tokens} tokens, but {name} has {positions} positions")
    return folder


def _find_model(
    config: TrainingConfig, dataset: type[Dataset], dtype: str
) -> tuple[ModelSpec, SettledLengths[Any], dict[str, str] | None]:
    folder, settings = _find_weights(config.model, config.init == "pretrained", config.trust_remote_code)
    if config.trains:
        check_layout(config, settings)
    tokenizer = find_tokenizer(config.tokenizer or config.model)
    runs_tokenizer_code(tokenizer, config.trust_remote_code)
    seed = config.seed if config.init == "random" else None
    spec = ModelSpec(folder, tokenizer, dtype, random_seed=seed, fixed_rope=bool(config.online))
    spec, images = settle_vision(config, dataset, replace(spec, trust_remote_code=config.trust_remote_code))
    lengths = settle_lengths(config, settings, spec)
    if spec.is_merged and config.trainer.lora.rank and config.trainer.lora.export == "adapter":
        notice(f"the run exports merged weights, as its new adapter fits only on top of the adapter {config.model}")
    return replace(spec, max_tokens=lengths.max_tokens), lengths, images


def _warn(config: TrainingConfig) -> None:
    if (online := config.online) and "reward_actor" in config.roles():
        if online.group_size == 1 and ":" not in online.loss.advantage:
            notice("with group_size=1 every advantage is 0, so the rewards teach nothing")
        if online.rewards and all(source.rewards != online.rewards for source in config.data_sources()):
            notice("the top-level rewards score nothing, as each source and held-out set has its own")
    if config.trainer.optimizer.warmup_steps > config.steps:
        notice("trainer.optimizer.warmup_steps is above steps, so the learning rate never reaches lr")
    if config.init == "random" and config.trainer.lora.rank and config.trainer.lora.export == "adapter":
        notice("with init=random no folder holds the weights that the adapter is for; set trainer.lora.export=merged")
    if visible_gpus() and not torch_has_cuda():
        notice("this machine has a GPU, but the installed torch is built without CUDA")
