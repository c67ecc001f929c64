import json
import re
import subprocess
import sys

import pytest

from apps.grpo.main import ALGORITHM
from benchmarks.shapes import MODELS
from forge.cli import main
from forge.cluster.hosts import Gpu, Host
from forge.errors import InputError
from forge.observability import metrics
from forge.planning.mesh import check_layout
from forge.planning.placement import place
from forge.run.algorithm import load_any
from forge.run.capacity import explain_out_of_memory, fit
from forge.run.preflight import preflight
from tests import tiny

GIB = 1 << 30
H100 = "--gpu=h100-80gb"
SLURM = ("provisioner.launcher=slurm", "provisioner.slurm.gpus_per_node=h100:8", "actors.trainer.procs=8")
GRPO = "dataset: {path: absent.jsonl}\nrewards: [math]\nprompts_per_step: 64\ngroup_size: 8\n"
GRPO += "max_req_tokens: 256\nmax_res_tokens: 1024\n"


@pytest.fixture(autouse=True)
def only_configs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, settings in MODELS.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(settings))
    (tmp_path / "grpo.yaml").write_text(GRPO)
    (tmp_path / "sft.yaml").write_text("dataset: {path: absent.jsonl}\nrows_per_step: 512\nmax_sequence_tokens: 4096\n")


@pytest.fixture
def plan(capsys):
    def run(model, *arguments, config="grpo.yaml"):
        status = main(["plan", f"--config={config}", f"model={model}", "--json", *arguments])
        out, err = capsys.readouterr()
        return status, json.loads(out) if out else None, err

    return run


def suggestions(message):
    return [line.partition("  (")[0].split() for line in message.partition("Each line")[2].splitlines()[1:]]


def test_a_plan_has_hosts_mesh_memory_checkpoint_sync_and_script(plan, capsys):
    layout = (*SLURM, "actors.trainer.hosts=2", "trainer.parallelism.ep=8", "trainer.activation_checkpointing=true")
    layout += (
        "services.policy={hosts: 1, procs: 2, num_replicas: 4, replicas_per_host: 4}",
        "weight_sync.transport=dcp",
    )
    status, found, _ = plan("Qwen3-30B-A3B", *layout, "--link-rate=4")
    trainer, policy, count = found["roles"]["trainer"], found["roles"]["policy"], found["parameters"]
    assert status == 0 and found["fits"] and found["gpu"]["name"] == "h100-80gb"
    assert trainer["mesh"] == {"dp_replicate": 1, "dp_shard": 16, "cp": 1, "ep": 8, "ep_shard": 2}
    assert [own[0]["gpus"] for own in policy["replicas"]] == [["0", "1"], ["2", "3"], ["4", "5"], ["6", "7"]]
    assert (trainer["memory"]["optimizer moments"], policy["memory"]["weights"]) == (8 * count // 16, 2 * count // 2)
    assert policy["cached_sequences"] == policy["memory"]["KV cache"] // ((1280 + 256) * 48 * 2 * 2 * 128 * 2)
    assert (found["checkpoint_bytes"], found["sync"]["seconds"]) == (12 * count, 2 * count / 4e9)
    assert "#SBATCH --nodes=2\n" in found["slurm_scripts"]["trainer"]

    assert main(["plan", "model=Qwen3-30B-A3B", "--config", "grpo.yaml", *layout]) == 0
    text = capsys.readouterr().out
    for expected in (
        "30,532,122,624",
        "trainer0 to trainer1",
        "ep_shard 2",
        "assumed 2 GB/s",
        "--gpus-per-node=h100:8",
    ):
        assert expected in text


def test_reward_models_take_a_gpu_and_count_in_its_memory(plan, tmp_path):
    (tmp_path / "critic").mkdir()
    settings = MODELS["Qwen3-8B"] | {"architectures": ["Qwen3ForSequenceClassification"], "id2label": {"0": "score"}}
    (tmp_path / "critic/config.json").write_text(json.dumps(settings))
    one, two = "rewards=[{model: critic}]", "rewards=[{model: critic}, {model: critic, name: twin}]"
    _, found, _ = plan("Qwen3-0.6B", H100, one)
    (device,), weights = found["devices"], 2 * (8_190_735_360 - 151_936 * 4096 + 4096)  # It has no LM head.
    assert found["roles"]["reward_model"]["memory"]["weights"] == weights and "reward_model" in device["tenants"]
    status, _, error = plan("Qwen3-0.6B", "--gpu=l4-24gb", two)
    assert status == 2 and f"reward_model: weights {2 * weights / GIB:.1f} GiB" in error
    _, found, _ = plan("Qwen3-0.6B", H100, one, "--gpus-per-host=4", "services.reward_model.num_replicas=2")
    assert [own[0]["gpus"] for own in found["roles"]["reward_model"]["replicas"]] == [["2"], ["3"]]


def test_roles_on_one_gpu_add_up_and_lora_needs_no_reference_and_sends_its_adapter(plan):
    _, full, _ = plan("Qwen3-0.6B", H100, "loss.beta=0.1")
    (device,) = full["devices"]
    held = sum(role["peak"] + role["overhead"] for role in full["roles"].values() if "peak" in role)
    assert list(device["tenants"]) == ["trainer", "policy", "ref_model"]
    assert device["needed"] == pytest.approx(held + 2 * full["sync"]["bytes"])

    _, lora, _ = plan("Qwen3-0.6B", H100, "loss.beta=0.1", "trainer.lora.rank=8")
    assert "ref_model" not in lora["roles"] and lora["trained_parameters"] == 5_046_272
    assert (lora["sync"]["bytes"], lora["checkpoint_bytes"]) == (2 * 5_046_272, 12 * 5_046_272)


@pytest.mark.parametrize(
    ("model", "config", "arguments", "role"),
    [
        ("Qwen3-1.7B", "grpo.yaml", ["--gpu=l4-24gb"], "trainer and policy need"),
        ("Qwen3-32B", "grpo.yaml", [H100], "trainer and policy need"),
        ("DeepSeek-V3", "sft.yaml", [*SLURM, "actors.trainer.hosts=8", "trainer.parallelism.ep=64"], "trainer needs"),
        (
            "Qwen3-32B",
            "grpo.yaml",
            [
                *SLURM,
                "actors.trainer.hosts=2",
                "trainer.activation_checkpointing=true",
                "services.policy.hosts=1",
                "--gpu=48gib",
                "trainer.lora.rank=8",
            ],
            "policy needs",
        ),
    ],
)
def test_what_does_not_fit_exits_2_and_every_suggestion_fits(model, config, arguments, role, plan):
    status, found, message = plan(model, *arguments, config=config)
    assert status == 2 and not found["fits"] and role in message and suggestions(message)
    for changes in suggestions(message):
        assert plan(model, *arguments, *changes, config=config)[0] == 0


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (
            "Qwen3-30B-A3B",
            "trainer.parallelism.ep=3",
            "ep=3 must divide the 128 experts .* 8 trainer ranks; try 2 or 4$",
        ),
        ("Qwen3-30B-A3B", "trainer.parallelism={ep:_8,dp_replicate:_2}", "4 trainer ranks of each copy; try 2 or 4$"),
        ("Qwen3-0.6B", "trainer.parallelism.ep=2", "has no experts; try 1$"),
        ("Qwen3-0.6B", "trainer.parallelism.cp=32 actors.trainer.procs=32", "16 attention heads .*; try 8 or 16$"),
        (
            "Qwen3-0.6B",
            "trainer.parallelism.cp=5 trainer.parallelism.dp_replicate=7",
            "try trainer.parallelism.cp=4 trainer.parallelism.dp_replicate=8$",
        ),
        ("Qwen3-0.6B", "services.policy.procs=3", "16 attention heads .* try services.policy.procs=2 or 4$"),
        ("SmolLM2-360M", "services.policy.procs=3", "the 5 key heads .* try services.policy.procs=1 or 5$"),
        ("Qwen3.5-35B-A3B", "trainer.parallelism.ep=3 actors.trainer.procs=6", "the 256 experts .* try 1 or 2$"),
        ("Qwen3.5-2B", "trainer.parallelism.ep=2", "has no experts"),
        ("Qwen3-0.6B", "max_res_tokens=50000", "has 40960 positions"),
        ("Qwen3-0.6B", "trainer.lora.rank=8 trainer.lora.target_modules=[qproj]", "did you mean q_proj"),
        ("Qwen3-0.6B", "--gpu=h100-8gb", "did you mean h100-80gb"),
        ("Qwen3-0.6B", "--gpus-per-host=0", "must be above 0"),
    ],
)
def test_what_is_impossible_is_refused_with_what_works(model, arguments, message, plan):
    given = [text.replace(":_", ": ") for text in arguments.split()]
    status, found, error = plan(model, H100, "actors.trainer.procs=8", *given)
    assert (status, found) == (2, None) and re.search(message, error)


@pytest.mark.parametrize(
    ("heads", "layout", "message"),
    [
        ({"linear_num_value_heads": 4}, "trainer.parallelism.cp=8", "at most the 4 recurrent heads .* try 2 or 4$"),
        ({"mamba_num_heads": 4}, "services.policy.procs=8", "divide the 4 recurrent heads .*procs=2 or 4$"),
    ],
)
def test_a_layout_must_suit_the_recurrent_heads(heads, layout, message):
    with pytest.raises(InputError, match=message):
        check_layout(tiny.config("actors.trainer.procs=8", layout), {"num_attention_heads": 8, **heads})


def test_a_hybrids_cache_has_a_block_for_each_sequence_of_a_full_batch(plan):
    """vLLM refuses to start with fewer. A block of Qwen3.5-2B is 544 tokens of six layers."""
    given = ("policy.max_batch_size=1024", "policy.engine_args={kv_cache_memory_bytes: 4000000000}")
    status, found, message = plan("Qwen3.5-2B", H100, *given)
    assert status == 2 and "policy lacks 2.7 GiB" in message
    assert found["roles"]["policy"]["memory"]["KV cache"] == 1025 * 544 * 6 * 2048


def test_few_short_rows_of_sft_still_fill_the_budget_as_they_may_be_packs(plan):
    few, many = (
        plan("Qwen3-0.6B", H100, "max_sequence_tokens=512", f"rows_per_step={rows}", config="sft.yaml")[1]
        for rows in (1, 512)
    )
    assert few["roles"]["trainer"]["memory"] == many["roles"]["trainer"]["memory"]


def test_dpo_is_planned_with_a_reference_and_no_policy_by_its_keys_or_by_name(plan, tmp_path):
    (tmp_path / "any.yaml").write_text("dataset: {path: absent.jsonl}")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/my_pairs.py").write_text("from apps.dpo.main import ALGORITHM")
    (tmp_path / "mine/main.py").write_text("from my_pairs import ALGORITHM")

    def roles(*arguments):
        status, found, _ = plan("Qwen3-0.6B", H100, *arguments, config="any.yaml")
        assert status == 0 and found["sync"] is None
        return found["roles"]

    dpo = roles("loss.beta=0.1")
    assert list(dpo) == ["trainer", "ref_model", "dataset"] and dpo["ref_model"]["memory"]["weights"] == 2 * 596_049_920
    assert dpo == roles("--algorithm=dpo") == roles("--algorithm=mine/main.py")
    assert list(roles()) == list(roles("--algorithm=dpo", "trainer.lora.rank=8")) == ["trainer", "dataset"]
    assert "unknown key rewards" in plan("Qwen3-0.6B", "--algorithm=dpo")[2]


def test_a_teacher_is_placed_and_counted_with_its_own_shape(plan, tmp_path):
    (tmp_path / "distill.yaml").write_text(GRPO.replace("rewards: [math]", "teacher: Qwen3-1.7B"))
    status, found, _ = plan("Qwen3-0.6B", H100, "loss.beta=0.1", config="distill.yaml")
    roles, (device,) = found["roles"], found["devices"]
    assert status == 0 and "reward_actor" not in roles
    assert list(device["tenants"]) == ["trainer", "policy", "ref_model", "teacher"]
    assert [roles[role]["memory"]["weights"] for role in ("ref_model", "teacher")] == [
        2 * 596_049_920,
        2 * 1_720_574_976,
    ]
    held = sum(role["peak"] + role["overhead"] for role in roles.values() if "peak" in role)
    assert device["needed"] == pytest.approx(held + 2 * found["sync"]["bytes"])

    large = ("teacher=Qwen3-32B", "--gpu=48gib", "--gpus-per-host=4")
    status, _, message = plan("Qwen3-0.6B", *large, config="distill.yaml")
    assert status == 2 and "teacher needs" in message and ["services.teacher.procs=2"] in suggestions(message)
    _, found, _ = plan("Qwen3-0.6B", *large, "services.teacher.procs=2", config="distill.yaml")
    teacher = found["roles"]["teacher"]
    assert found["fits"] and teacher["replicas"][0][0]["gpus"] == ["2", "3"]
    assert teacher["memory"]["weights"] == 2 * 32_762_123_264 // 2


def on_a_gpu(model, *overrides, gib=80):
    config = load_any("grpo.yaml", [f"model={model}", *overrides])
    return (
        config,
        tiny.spec(model, max_tokens=config.batch_shape().longest),
        place(config, Host("here", 8, (Gpu("0", "card", gib * GIB),))),
    )


def test_a_run_that_cannot_fit_is_refused_and_a_micro_batch_that_can_be_split_is_not():
    fit(*on_a_gpu("Qwen3-1.7B", gib=48))
    assert not metrics.drain().notices
    given = ("trainer.max_tokens_per_microbatch=8192", "trainer.activation_checkpointing=false")
    fit(*on_a_gpu("Qwen3-1.7B", *given, gib=48))
    assert "micro-batches will be split" in metrics.drain().notices[0]
    with pytest.raises(InputError, match=r"(?s)cannot fit.*master weights 6.4 GiB.*trainer.offload.state=true"):
        fit(*on_a_gpu("Qwen3-1.7B", gib=24))
    # Its weights and moments fit, and its one longest sequence does not.
    with pytest.raises(InputError, match="cannot fit, where sequences have up to 40,256 tokens"):
        fit(*on_a_gpu("Qwen3-1.7B", "max_res_tokens=40000", gib=44))


def test_a_run_makes_the_checks_before_it_waits_in_a_queue(model_folder, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    run = ("model=Qwen3-32B", "init=random", f"tokenizer={model_folder()}", *SLURM, "services.policy.hosts=1")
    with pytest.raises(InputError, match=r"(?s)cannot fit.*:\ntrainer needs .*actors.trainer.procs=\d"):
        preflight(tiny.config(*run, "actors.trainer.hosts=1", "actors.trainer.procs=2"), ALGORITHM)
    with pytest.raises(InputError, match="cp=3 must divide the 16 trainer ranks; try 2 or 4"):
        preflight(tiny.config(*run, "actors.trainer.hosts=2", "trainer.parallelism.cp=3"), ALGORITHM)
    assert preflight(tiny.config(*run, "actors.trainer.hosts=2"), ALGORITHM)


def test_running_out_of_memory_is_explained_in_the_plans_terms():
    tuning = fit(*on_a_gpu("Qwen3-0.6B"))
    run = tuning.config, tiny.spec("Qwen3-0.6B"), tuning.assignment
    text = explain_out_of_memory("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB", *run)
    assert "trainer: activations" in text and ["trainer.activation_checkpointing=true"] in suggestions(text)
    assert explain_out_of_memory("KeyError: 'x'", *run) == ""


def test_planning_a_listed_family_imports_no_torch():
    code = "from forge.cli import main; import sys; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    arguments = ["plan", "--config=grpo.yaml", "model=Qwen3-0.6B", H100]
    assert subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True).returncode == 0
