"""Checks all that can be checked before a process starts, the cheapest first."""

import sys
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Generic

from forge.config import env
from forge.config.algorithms import AnyConfig
from forge.config.lora import sends_adapter
from forge.config.model import ModelSpec, check_stored_types, find_model, find_tokenizer, read_model_config
from forge.config.paths import expanded
from forge.config.schema import Config, TrainingConfig, given
from forge.config.sft import SftConfig
from forge.config.source_check import check_function
from forge.controller.devices import Gpu, torch_has_cuda, visible_gpus
from forge.controller.hosts import Host
from forge.controller.launchers import load_launcher
from forge.data.columns import PARTS_OF_A_PROMPT
from forge.data.conversations import read_conversations
from forge.data.rows import HEAD_ROWS, eval_source, survey
from forge.data.tokenizer import load_tokenizer, read_chat_template
from forge.environments.loading import UserCode
from forge.errors import InputError
from forge.observability import notice
from forge.observability.gate_syntax import parse_gate
from forge.observability.sinks import enabled_sinks
from forge.planning.mesh import check_layout
from forge.planning.placement import MODEL_ROLES, Meshes, Placement, Seating, mesh_sizes, place, seat_roles
from forge.rewards.calling import RewardFunction
from forge.rewards.loading import configured_rewards, parse_rewards
from forge.run import resume
from forge.run.capacity import check_asked_gpus, fit
from forge.run.lengths import SettledLengths, settle_lengths

_ASSUMED_GPUS = 72
_TOKENISED_ROWS = 256


@dataclass(frozen=True)
class Plan(Generic[AnyConfig]):
    asked: AnyConfig
    """The experiment, which the run stores. It keeps each `auto` that depends on the hardware."""
    config: AnyConfig
    """What the roles are given, with those settled once the hosts are known."""
    model: ModelSpec
    seating: Seating
    """Under a launcher it is on assumed hosts, until `on_hosts` puts it on the real ones."""
    reasons: dict[str, str]
    """For the keys of the experiment that were `auto`."""
    trainer_bytes: int | None = None

    @property
    def placement(self) -> Placement:
        """Of a run that has a policy."""
        assert isinstance(self.seating, Placement)
        return self.seating

    @property
    def in_lockstep(self) -> bool:
        """Whether a step's prompts are sampled as one cohort, so that the run repeats bit for bit."""
        if not isinstance(self.config, Config):
            return False
        alone = self.config.services.policy.num_replicas == 1
        return alone and self.config.max_policy_age == 0 and self.placement.engine.name == "torch"


def preflight(config: AnyConfig) -> Plan[AnyConfig]:
    env.exported()
    config, reasons = resume.with_started_values(config)
    enabled_sinks(config.metric_logging)
    for gate in config.gates:
        parse_gate(str(gate))
    if isinstance(config, Config) and config.loss.is_users:
        check_function(config.loss.type, "the loss", ("tokens", "config"))
    placement = _place(config, Host.here(), _assumed_meshes(config))
    if isinstance(config, Config):
        _check_data_and_rewards(config)
    else:
        _check_conversations(config)
    if config.chat_template:
        read_chat_template(config.chat_template)
    model, lengths = _find_model(config, placement.dtype)
    config = lengths.config
    plan = _placed(Plan(config, config, model, placement, reasons | lengths.reasons), placement)
    if isinstance(config, Config):
        configured_rewards(config)
    if config.provisioner.launcher == "local":
        fit(config, model.folder, placement, model.max_tokens)
    else:
        if isinstance(config, SftConfig):
            _check_tokens(config, model)
        check_asked_gpus(config, model.folder)
    _warn(config)
    return plan


def on_hosts(plan: Plan[AnyConfig], own_host: Host, meshes: Meshes) -> Plan[AnyConfig]:
    placement = _place(plan.asked, own_host, meshes)
    placed = _placed(plan, placement)
    if tuning := fit(plan.asked, plan.model.folder, placement, plan.model.max_tokens):
        placed = replace(placed, config=tuning.config, seating=tuning.seating, trainer_bytes=tuning.trainer_bytes)
    if isinstance(plan.config, Config) and plan.config.policy.engine_args and placed.placement.engine.name != "vllm":
        notice("policy.engine_args are for vLLM, and this run uses the torch engine")
    for role in MODEL_ROLES[1:]:
        left_behind = role in placement.roles and placement.roles["trainer"].on_gpus > placement.roles[role].on_gpus
        if left_behind and plan.config.roles()[role].with_gpus == "auto":
            notice(f"{role} runs on a CPU, as its host has no GPU; give it hosts, or another role's mesh_name")
    return placed


def _place(config: Config | SftConfig, own_host: Host, meshes: Meshes) -> Seating:
    return place(config, own_host, meshes) if isinstance(config, Config) else seat_roles(config, own_host, meshes)


def _placed(plan: Plan[AnyConfig], placement: Seating) -> Plan[AnyConfig]:
    """The hosts settle the dtype and the engine, and the engine what a sync holds."""
    config, model = plan.asked, plan.model
    model_type = read_model_config(model.folder).get("model_type", "")
    engine = placement.engine.name if isinstance(placement, Placement) else ""
    only_adapter = isinstance(config, Config) and sends_adapter(config, engine, model_type)
    model = replace(model, dtype=placement.dtype, synced_adapter=config.trainer.lora if only_adapter else None)
    return replace(plan, model=model, seating=placement)


def shared_paths(plan: Plan) -> list[Path]:
    """The inputs that every host must see as the controller does."""
    config = plan.config
    named = [config.dataset.path, config.eval.path, config.chat_template]
    if isinstance(config, Config):
        code = [spec.fn for spec in parse_rewards(config.rewards)]
        code += [config.loss.type, config.environment.fn or "", *config.environment.tools]
        named += [name.rpartition(":")[0] for name in code]
    files = [expanded(name).absolute() for name in named if name]
    files += [path for folder in {plan.model.folder, plan.model.tokenizer_folder} for path in Path(folder).iterdir()]
    return [path for path in files if path.is_file()]


def _assumed_meshes(config: Config | SftConfig) -> Meshes:
    """Hosts that lack nothing, so that only the config's own mistakes show, and before any wait in a queue."""
    if not (launcher := load_launcher(config.provisioner)):
        return {}
    if not (sizes := mesh_sizes(config)):
        raise InputError(
            f"provisioner.launcher={config.provisioner.launcher}, but no role asks for hosts; "
            f"set actors.trainer.hosts{' and services.policy.hosts' * isinstance(config, Config)}"
        )
    launcher.check(sizes)
    gpus = tuple(Gpu(str(index), "", 0) for index in range(_ASSUMED_GPUS))
    return {name: [Host(f"{name}{index}", 1, gpus, True) for index in range(size)] for name, size in sizes.items()}


def _check_data_and_rewards(config: Config) -> None:
    unsettled = replace(config, max_res_tokens=given(config.max_res_tokens, sys.maxsize))
    rewards = [RewardFunction(spec) for spec in configured_rewards(unsettled)]
    users: list[RewardFunction | UserCode] = [*rewards, UserCode(config.environment)]
    unread = [name for name in PARTS_OF_A_PROMPT if not any(user.takes(name) for user in users)]
    for source in filter(None, (config.dataset, eval_source(config))):
        # The dataset actor reads every row as it starts, but under a launcher that is after the wait in a queue.
        found = survey(source, whole=config.provisioner.launcher != "local", unread=unread)
        for user in users:
            try:
                user.check(*found)
            except InputError:  # Only later rows may have the column.
                user.check(*(found := survey(source, whole=True)))


def _check_conversations(config: SftConfig) -> None:
    from forge.data.prepared import is_prepared

    for source in filter(None, (config.dataset, eval_source(config))):
        if not is_prepared(source.path):
            for _ in islice(read_conversations(source), HEAD_ROWS if config.provisioner.launcher == "local" else None):
                pass


def _check_tokens(config: SftConfig, model: ModelSpec) -> None:
    """What the dataset actor would find, but only after the wait in a queue. It costs the controller transformers."""
    from forge.data.examples import load_rows

    tokenizer = load_tokenizer(model.tokenizer_folder, config.chat_template)
    for source in filter(None, (config.dataset, eval_source(config))):
        load_rows(source, config, tokenizer, read_model_config(model.folder).get("vocab_size"), _TOKENISED_ROWS)


def _find_model(config: AnyConfig, dtype: str) -> tuple[ModelSpec, SettledLengths[AnyConfig]]:
    folder = find_model(config.model, with_weights=config.init == "pretrained")
    settings = read_model_config(folder)
    if "quantization_config" in settings:
        raise InputError(f"model={config.model} is quantized, and cannot be trained; use its full-precision weights")
    if config.init == "pretrained":
        check_stored_types(folder)
    check_layout(config, settings)
    tokenizer = find_tokenizer(config.tokenizer or config.model)
    lengths, seed = settle_lengths(config, settings, tokenizer), config.seed if config.init == "random" else None
    spec = ModelSpec(folder, tokenizer, dtype, lengths.max_tokens, seed, fixed_rope=isinstance(config, Config))
    if spec.is_merged and config.trainer.lora.rank and config.trainer.lora.export == "adapter":
        notice(f"the run exports merged weights, as its new adapter fits only on top of the adapter {config.model}")
    return spec, lengths


def _warn(config: TrainingConfig) -> None:
    if isinstance(config, Config) and config.group_size == 1:
        notice("with group_size=1 every advantage is 0, so the rewards teach nothing")
    if config.trainer.optimizer.warmup_steps > config.steps:
        notice("trainer.optimizer.warmup_steps is above steps, so the learning rate never reaches lr")
    if config.init == "random" and config.trainer.lora.rank and config.trainer.lora.export == "adapter":
        notice("with init=random no folder holds the weights that the adapter is for; set trainer.lora.export=merged")
    if visible_gpus() and not torch_has_cuda():
        notice("this machine has a GPU, but the installed torch is built without CUDA")
