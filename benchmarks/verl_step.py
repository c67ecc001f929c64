"""A peer of `grpo_step`: verl's synchronous GRPO, with FSDP and vLLM on one GPU. verl's own logger writes its steps.

It has packages of its own first on its path, those of verl-requirements.txt, so it imports nothing of Forge's.
"""

import json
import os
from pathlib import Path
from typing import Any

from benchmarks import reward
from benchmarks.peer import (
    CHAT_TEMPLATE,
    GROUP_SIZE,
    LEARNING_RATE,
    LOCAL_ONLY,
    add_row,
    leave_the_network,
    read_prompts,
    wait_for_turn,
)

# Ray reads it as it is imported.
os.environ.update(LOCAL_ONLY)

import ray._private.node
import verl.trainer
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from verl.trainer import main_ppo

_ROLES = "actor_rollout_ref"
_FASTEST = {
    f"{_ROLES}.model.enable_gradient_checkpointing": False,
    f"{_ROLES}.model.use_liger": True,
    f"{_ROLES}.model.use_fused_kernels": True,
    f"{_ROLES}.model.fused_kernel_options.impl_backend": "triton",
    # flash-attn has no wheels. At fixed lengths there is no padding to remove, and torch's attention is as fast.
    f"{_ROLES}.model.override_config.attn_implementation": "sdpa",
    f"{_ROLES}.model.use_remove_padding": False,
    f"{_ROLES}.actor.optim.override_optimizer_config": {"fused": True},
    f"{_ROLES}.ref.fsdp_config.model_dtype": "bf16",
    # verl keeps the reference in the host's memory, and fetches it for each pass.
    f"{_ROLES}.ref.log_prob_micro_batch_size_per_gpu": 32,
    f"{_ROLES}.rollout.log_prob_micro_batch_size_per_gpu": 32,
    # As for TRL, a fifth of the GPU holds a whole step, so vLLM need not sleep during training.
    f"{_ROLES}.rollout.gpu_memory_utilization": 0.2,
    f"{_ROLES}.rollout.free_cache_engine": False,
    # As Forge's does, the loss takes the sampler's log-probs, which saves a forward pass.
    "algorithm.rollout_correction.bypass_mode": True,
    "data.dataloader_num_workers": 0,
    "trainer.v1.sampler.custom_sampler": {"path": "pkg://benchmarks.verl_patches", "name": "quick_replay_buffer"},
}


def experiment(work: dict[str, Any], folder: Path, steps: int) -> dict[str, Any]:
    """`work` is what `Workload.write_inputs` has put in workload.json."""
    (data := folder / "verl-prompts.jsonl").unlink(missing_ok=True)
    for prompt in read_prompts(folder):
        messages = [{"role": "user", "content": prompt}]
        add_row(data, {"prompt": messages, "data_source": "benchmark", "reward_model": {"ground_truth": ""}})
    return {
        "algorithm.adv_estimator": "grpo",
        "data.train_files": str(data),
        "data.val_files": str(data),
        "data.train_batch_size": work["prompts"],
        "data.max_prompt_length": work["prompt_tokens"],
        "data.max_response_length": work["response_tokens"],
        "reward.custom_reward_function.path": reward.__file__,
        "reward.custom_reward_function.name": reward.checksum_for_verl.__name__,
        f"{_ROLES}.model.path": str(folder / "model"),
        f"{_ROLES}.model.custom_chat_template": CHAT_TEMPLATE,
        f"{_ROLES}.model.external_lib": "benchmarks.verl_patches",
        f"{_ROLES}.actor.optim.lr": LEARNING_RATE,
        f"{_ROLES}.actor.ppo_mini_batch_size": work["prompts"],
        f"{_ROLES}.actor.use_kl_loss": bool(work["beta"]),
        f"{_ROLES}.actor.kl_loss_coef": work["beta"],
        f"{_ROLES}.rollout.name": "vllm",
        f"{_ROLES}.rollout.n": GROUP_SIZE,
        f"{_ROLES}.rollout.ignore_eos": True,
        f"{_ROLES}.rollout.max_model_len": work["prompt_tokens"] + work["response_tokens"],
        f"{_ROLES}.rollout.tensor_model_parallel_size": 1,
        "trainer.n_gpus_per_node": 1,
        "trainer.total_training_steps": steps,
        "trainer.val_before_train": False,
        "trainer.default_local_dir": str(folder / "verl"),
        "trainer.logger": ["file"],
    }


def main() -> None:
    folder, steps, others = wait_for_turn()
    work = json.loads((folder / "workload.json").read_text())
    if work["stops"] or work["lora_rank"]:
        raise SystemExit("error: verl is set up for fixed lengths and all weights only")
    with initialize_config_dir(str(Path(verl.trainer.__file__).with_name("config")), version_base=None):
        config = compose("ppo_trainer")
    own_cluster = {"address": "local", "include_dashboard": False, "_node_ip_address": "127.0.0.1", "num_gpus": 1}
    ray_init = {"ray_kwargs.ray_init": own_cluster}
    settings = experiment(work, folder, steps) | ray_init | _FASTEST | work["settings"]["verl"] | others
    for key, value in settings.items():
        OmegaConf.update(config, key, value, force_add=True)
    os.environ["VERL_FILE_LOGGER_PATH"] = str(folder / "verl.jsonl")
    # Even with the dashboard and usage reports off, Ray 2.61 starts this server, which asks three clouds' metadata
    # services where it is. verl's training does not use it.
    ray._private.node.Node.start_api_server = lambda *_, **__: None
    leave_the_network()
    main_ppo.main(config)


if __name__ == "__main__":
    main()
