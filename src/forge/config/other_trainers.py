"""The most used keys of TRL 1.20 and verl 0.9, each with Forge's. docs/migrating.md shows the same table."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple


class Row(NamedTuple):
    """Each of the first three holds names, with spaces between them."""

    trl: str
    """Of TRL's configs and trainers, of `TrainingArguments` and of peft's `LoraConfig`."""
    verl: str
    forge: str
    """No algorithm need have all of them."""
    note: str = ""


_MODEL, _ACTOR, _ROLLOUT = (f"actor_rollout_ref.{section}" for section in ("model", "actor", "rollout"))

# fmt: off
TABLE = (
    Row("model_name_or_path", f"{_MODEL}.path {_MODEL}.lora_adapter_path", "model", "It may be a peft adapter."),
    Row("processing_class", f"{_MODEL}.tokenizer_path", "tokenizer", "A name or a folder."),
    Row("chat_template_path", f"{_MODEL}.custom_chat_template", "chat_template", "A Jinja file."),
    Row("chat_template_kwargs", "data.apply_chat_template_kwargs", "chat_template_kwargs"),
    Row("teacher_model_name_or_path", "distillation.teacher_models.teacher_model.model_path", "teacher"),
    Row("train_dataset dataset_name", "data.train_files", "dataset.path"),
    Row("eval_dataset", "data.val_files", "eval.path"),
    Row("", "data.prompt_key", "dataset.prompt_key"),
    Row("shuffle_dataset", "data.shuffle", "dataset.shuffle"),
    Row("", "data.max_prompt_length data.filter_overlong_prompts data.truncation", "max_req_tokens",
        "Longer prompts are always skipped, never truncated."),
    Row("max_completion_length", "data.max_response_length", "max_res_tokens"),
    Row("max_length", "", "max_sequence_tokens", "Longer rows are skipped, never truncated."),
    Row("packing padding_free", f"{_MODEL}.use_remove_padding", "", "Not needed: nothing is padded."),
    Row("completion_only_loss assistant_only_loss", "", "", "Not needed: only answers carry loss."),

    Row("max_steps", "trainer.total_training_steps", "steps", "It counts batches, however many updates each gets."),
    Row("num_train_epochs", "trainer.total_epochs", "epochs"),
    Row("per_device_train_batch_size gradient_accumulation_steps generation_batch_size", "",
        "prompts_per_step rows_per_step",
        "It counts the data's rows in a whole step, over all ranks. TRL's GRPO counts completions."),
    Row("", "data.train_batch_size", "prompts_per_step rows_per_step"),
    Row("steps_per_generation", f"{_ACTOR}.ppo_mini_batch_size", "updates_per_batch",
        "The number of optimizer steps that a batch is split into, and not their size."),
    Row("num_iterations", f"{_ACTOR}.ppo_epochs", "updates_per_batch",
        "Not the same: each update takes its own share of the batch, and no sample is trained on twice."),
    Row("", f"{_ACTOR}.ppo_micro_batch_size_per_gpu {_ACTOR}.ppo_max_token_len_per_gpu {_ACTOR}.use_dynamic_bsz",
        "trainer.max_tokens_per_microbatch", "In tokens. By default Forge finds what fits."),
    Row("", "trainer.v1.sampler.max_off_policy_threshold", "max_policy_age",
        "The bound on staleness, in versions. The default is 1, and 0 is on-policy."),

    Row("learning_rate", f"{_ACTOR}.optim.lr", "trainer.optimizer.lr"),
    Row("lr_scheduler_type", f"{_ACTOR}.optim.lr_scheduler_type", "trainer.optimizer.decay",
        "`constant`, the default, `linear` or `cosine`."),
    Row("warmup_steps warmup_ratio", f"{_ACTOR}.optim.lr_warmup_steps {_ACTOR}.optim.lr_warmup_steps_ratio",
        "trainer.optimizer.warmup_steps", "A number of steps, never a ratio."),
    Row("weight_decay", f"{_ACTOR}.optim.weight_decay", "trainer.optimizer.weight_decay",
        "The default is 0, and verl's is 0.01."),
    Row("adam_beta1 adam_beta2", f"{_ACTOR}.optim.betas", "trainer.optimizer.betas", "A list of both."),
    Row("adam_epsilon", "", "trainer.optimizer.eps"),
    Row("max_grad_norm", f"{_ACTOR}.optim.clip_grad {_ACTOR}.grad_clip", "trainer.optimizer.max_grad_norm"),
    Row("optim", f"{_ACTOR}.optim.optimizer", "", "Not supported: the optimizer is AdamW."),

    Row("num_generations", f"{_ROLLOUT}.n", "group_size"),
    Row("temperature", f"{_ROLLOUT}.temperature", "policy.sampling_params.temperature"),
    Row("top_p", f"{_ROLLOUT}.top_p", "policy.sampling_params.top_p", "The trainer's log-probs follow it too."),
    Row("top_k", f"{_ROLLOUT}.top_k", "policy.sampling_params.top_k", "0 is all tokens, as verl's -1 is."),
    Row("min_p repetition_penalty", "", "", "Not supported."),
    Row("use_vllm", f"{_ROLLOUT}.name", "policy.engine", "`vllm` or `torch`. By default vLLM, where it can run."),
    Row("vllm_gpu_memory_utilization", f"{_ROLLOUT}.gpu_memory_utilization", "policy.engine_args",
        "As its `gpu_memory_utilization`. By default Forge sizes the cache."),
    Row("vllm_tensor_parallel_size", f"{_ROLLOUT}.tensor_model_parallel_size", "services.policy.procs"),
    Row("vllm_mode", "actor_rollout_ref.hybrid_engine", "", "Not needed: roles share GPUs only when all are taken."),
    Row("reward_funcs reward_weights", "reward.custom_reward_function.path custom_reward_function.path", "rewards",
        "A list of `file.py:function` or `{fn, weight}`. TRL's functions and verl's `compute_score` run unchanged."),
    Row("", "reward.custom_reward_function.name reward.custom_reward_function.reward_kwargs", "rewards",
        "As in `[{fn: file.py:compute_score, options: {strict: true}}]`."),
    Row("reward_processing_classes", "reward.reward_model.enable reward.reward_model.model_path", "rewards",
        "`{model: folder}` is a sequence classifier with its own tokenizer, and `judge` asks a generative one."),
    Row("", "reward.reward_manager.name", "", "Not needed: a function's parameters say how it is called."),
    Row("tools", f"{_ROLLOUT}.multi_turn.tool_config_path", "environment.tools", "A list of `file.py:function`."),
    Row("environment_factory", "", "environment.fn", "The class, as `file.py:Class`. Its methods are the tools."),
    Row("max_tool_calling_iterations", f"{_ROLLOUT}.multi_turn.max_assistant_turns", "environment.max_turns",
        "It counts the model's turns, the last answer too."),
    Row("rollout_func", f"{_ROLLOUT}.agent.default_agent_loop", "rollout",
        "A `file.py:function` that samples one row's group."),

    Row("loss_type importance_sampling_level", f"{_ACTOR}.policy_loss.loss_mode", "loss.type",
        "`dapo`, `grpo`, `dr_grpo`, `cispo`, or `gspo` for ratios of whole sequences."),
    Row("", f"{_ACTOR}.loss_agg_mode", "loss.average",
        "`tokens` is `token-mean`, `episodes` is `seq-mean-token-mean`, `max_length` is `seq-mean-token-sum-norm`."),
    Row("beta", f"{_ACTOR}.kl_loss_coef {_ACTOR}.use_kl_loss", "loss.beta",
        "Not in distillation, where TRL's mixes the two directions of KL, and Forge has only the reverse one."),
    Row("", "algorithm.use_kl_in_reward algorithm.kl_ctrl.kl_coef", "loss.beta",
        "Not the same: the KL is a term of the loss, never of the reward."),
    Row("epsilon", f"{_ACTOR}.clip_ratio {_ACTOR}.clip_ratio_low", "loss.clip_low", "It sets only the lower bound."),
    Row("epsilon_high", f"{_ACTOR}.clip_ratio_high", "loss.clip_high",
        "The default loss has 0.28. For `cispo` it is TRL's value minus 1."),
    Row("", "algorithm.adv_estimator", "loss.advantage", "`mean` is `grpo`, and there is `rloo`. There is no critic."),
    Row("scale_rewards", "algorithm.norm_adv_by_std_in_grpo", "loss.advantage_scale", "`group`, `batch` or `none`."),
    Row("entropy_coef", f"{_ACTOR}.entropy_coeff", "loss.entropy_bonus"),
    Row("mask_truncated_completions", "", "loss.mask_truncated"),
    Row("off_policy_mask_threshold", "", "loss.off_policy_mask_threshold"),
    Row("vllm_importance_sampling_correction vllm_importance_sampling_clip_max",
        "algorithm.rollout_correction.rollout_is algorithm.rollout_correction.rollout_is_threshold",
        "loss.max_importance_weight",
        "It truncates each token's weight. Without it the ratio to the sampler is clipped."),
    Row("", "algorithm.filter_groups.enable", "dynamic_sampling.enabled"),
    Row("ref_model sync_ref_model", "", "", "Not supported: the reference is the starting model."),
    Row("disable_dropout lora_dropout", "", "", "Not needed: there is never any dropout."),

    Row("r lora_r peft_config use_peft", f"{_MODEL}.lora_rank", "trainer.lora.rank", "Above 0, it turns LoRA on."),
    Row("lora_alpha", f"{_MODEL}.lora_alpha", "trainer.lora.alpha", "The default is twice the rank."),
    Row("target_modules lora_target_modules", f"{_MODEL}.target_modules", "trainer.lora.target_modules",
        "A list. The default is as `all-linear`."),
    Row("use_dora use_rslora modules_to_save", "", "",
        "Not supported in training. A run can start from such an adapter."),
    Row("load_in_4bit load_in_8bit", "", "", "Not supported: quantized weights cannot be trained."),

    Row("bf16 fp16", f"{_ROLLOUT}.dtype", "trainer.dtype", "`bfloat16`, the default on a GPU, or `float32`."),
    Row("gradient_checkpointing activation_checkpointing", f"{_MODEL}.enable_gradient_checkpointing",
        "trainer.activation_checkpointing", "By default only as much as memory needs."),
    Row("activation_offloading", f"{_MODEL}.enable_activation_offload", "trainer.offload.activations"),
    Row("", f"{_ACTOR}.fsdp_config.param_offload {_ACTOR}.fsdp_config.optimizer_offload", "trainer.offload.state"),
    Row("torch_compile", f"{_ACTOR}.use_torch_compile", "trainer.compile"),
    Row("use_liger_kernel", f"{_MODEL}.use_fused_kernels", "", "Not needed: log-probs are computed in chunks."),
    Row("fsdp deepspeed", f"{_ACTOR}.strategy", "", "Not needed: several ranks always use FSDP2."),
    Row("", "trainer.n_gpus_per_node", "actors.trainer.procs", "The trainer's alone. Each role has its own count."),
    Row("", "trainer.nnodes", "actors.trainer.hosts", "The trainer's alone. Each role has its own count."),
    Row("", f"{_ACTOR}.ulysses_sequence_parallel_size", "trainer.parallelism.cp"),
    Row("", "enable_deepep", "trainer.backend.dispatcher",
        "The switch is not supported; set trainer.backend.dispatcher=deepep."),

    Row("output_dir", "trainer.default_local_dir", "output_dir"),
    Row("save_steps save_strategy", "trainer.save_freq", "checkpoint.every", "In steps."),
    Row("save_total_limit", "trainer.max_actor_ckpt_to_keep", "checkpoint.keep"),
    Row("resume_from_checkpoint", "trainer.resume_mode", "", "Not needed: the same command resumes a run."),
    Row("eval_steps eval_strategy", "trainer.test_freq", "eval.every", "In steps."),
    Row("eval_on_start", "trainer.val_before_train", "", "Not needed: evaluation always runs before the first step."),
    Row("report_to", "trainer.logger", "metric_logging", "As in `{console: {}, wandb: {}}`."),
    Row("run_name", "trainer.project_name trainer.experiment_name", "metric_logging",
        "As in `{wandb: {project: maths, name: first}}`."),
    Row("logging_steps log_completions", "trainer.rollout_data_dir", "", "Not needed: all steps and samples are kept."),
)
# fmt: on


def explain_key(section: str, key: str, value: Any, known: Collection[str]) -> str | None:
    """A message for an unknown `key` in a `section` such as `trainer.`, if it is or holds another trainer's key.

    `known` has the keys of the running algorithm.
    """
    for name in _dotted_names(section + key, value):
        for row in TABLE:
            theirs, ours = (row.trl + " " + row.verl).split(), [one for one in row.forge.split() if one in known]
            # In a section a plain name counts only if it belongs there: `trainer.optimizer.epsilon` is no clip range.
            if name in theirs or (key in theirs and any(one.startswith(section) for one in ours)):
                if row.forge and not ours:
                    return f"unknown key {name}; this algorithm has no such setting"
                advice = f"; Forge's is {' or '.join(ours)}" if ours else ""
                return f"unknown key {name}{advice}. {row.note}".rstrip()
    return None


def _dotted_names(name: str, value: Any) -> Iterator[str]:
    yield name
    for key, item in value.items() if isinstance(value, dict) else ():
        yield from _dotted_names(f"{name}.{key}", item)
