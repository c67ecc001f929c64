import pytest

from apps.grpo.main import ALGORITHM
from forge.cli import main
from forge.cluster.hosts import OPTIONAL_PACKAGES, Gpu, Host
from forge.errors import InputError
from forge.observability import metrics
from forge.planning import placement
from forge.run.folder import RunFolder
from forge.run.preflight import preflight
from tests import tiny

MODEL_ROLES = ("trainer", "policy", "ref_model")


def host(name, gpus, missing=()):
    cards = tuple(Gpu(str(index), "card", 80 << 30) for index in range(gpus))
    return Host(name, 8, cards, packages=OPTIONAL_PACKAGES - set(missing))


def place(gpus, *overrides, missing=()):
    return placement.place(tiny.config("loss.beta=0.1", *overrides), host("here", gpus, missing))


def allocations(placed, role):
    return [
        [f"{allocation.host.name}:{''.join(allocation.gpu_ids)}" for allocation in replica]
        for replica in placed.roles[role].allocations
    ]


def test_without_a_gpu_everything_defaults_to_the_cpu():
    placed = place(0, "actors.trainer.procs=2", "services.policy.threads=3", missing=["torchstore"])
    assert (placed.dtype, placed.engine.name, placed.channel.on_gpu) == ("float32", "torch", False)
    assert [placed.roles[role].threads for role in ("trainer", "policy", "dataset")] == [4, 3, 1]


def test_on_one_gpu_the_roles_share_it_and_weights_stay_on_it():
    placed = place(1, "services.policy.num_replicas=2", "actors.trainer.procs=2")
    assert (placed.dtype, placed.engine.name, placed.engine.gpu_sharers) == ("bfloat16", "vllm", 2)
    assert placed.channel.on_gpu and allocations(placed, "trainer") == [["here:0"]]
    assert allocations(placed, "reward_actor") == [["here:"]]
    assert place(1, missing=["vllm"]).engine.name == "torch"


def test_auto_keeps_a_family_that_needs_fp8_from_vllm():
    def engine(*overrides):
        return placement.place(tiny.config(*overrides), host("here", 1), model={"model_type": "deepseek_v4"}).engine

    assert (engine().name, engine("policy.engine=vllm").name) == ("torch", "vllm")


def test_with_enough_gpus_no_role_shares_one():
    placed = place(8, "services.policy={procs: 2, num_replicas: 2}", "actors.trainer.procs=3")
    expected = [[["here:012"]], [["here:34"], ["here:56"]], [["here:7"]]]
    assert [allocations(placed, role) for role in MODEL_ROLES] == expected
    assert (placed.engine.tensor_parallel, placed.engine.gpu_sharers, placed.channel.on_gpu) == (2, 0, False)


def test_replicas_get_hosts_of_their_own_and_roles_with_one_mesh_name_share_them():
    policy = "services.policy={hosts: 1, procs: 2, num_replicas: 3, replicas_per_host: 2}"
    others = ("actors.trainer={hosts: 2, procs: 4}", "services.ref_model={mesh_name: policy, num_replicas: 2}")
    config = tiny.config("loss.beta=0.1", "provisioner.launcher=attach", policy, *others)
    assert placement.mesh_sizes(config) == {"trainer": 2, "policy": 2}
    meshes = {"trainer": [host("a", 4), host("b", 4)], "policy": [host("c", 5), host("d", 5)]}
    placed = placement.place(config, host("login", 0, missing=["vllm"]), meshes)
    assert [allocations(placed, role) for role in (*MODEL_ROLES, "dataset")] == [
        [["a:0123", "b:0123"]],
        [["c:01"], ["c:23"], ["d:01"]],
        [["c:4"], ["d:2"]],
        [["login:"]],
    ]
    assert (placed.dtype, placed.engine.name, placed.engine.gpu_sharers) == ("bfloat16", "vllm", 0)


def test_beta_zero_places_no_reference():
    assert "ref_model" not in place(1, "loss.beta=0").roles


@pytest.mark.parametrize(
    ("gpus", "override", "missing", "message"),
    [
        (0, "actors.trainer.with_gpus=true", [], "trainer has with_gpus=true, but there is no GPU"),
        (0, "services.policy.procs=2", [], "needs vLLM"),
        (1, "services.policy.procs=2", [], "a GPU for each rank"),
        (1, "policy.engine=vllm", ["vllm"], "vLLM is not installed"),
        (1, "policy.engine_args.dtype=half", [], "set trainer.dtype"),
        (1, "trainer.backend.dispatcher=hybridep", ["deep_ep"], "needs the package deep_ep, which here lacks"),
        (0, "weight_sync.transport=torchstore", ["torchstore"], "pip install --no-deps torchstore"),
    ],
)
def test_an_impossible_placement_says_what_to_change(gpus, override, missing, message):
    with pytest.raises(InputError, match=message):
        place(gpus, override, missing=missing)


def test_an_adapter_for_random_weights_gets_a_warning(model_folder):
    preflight(tiny.config(f"model={model_folder()}", "init=random", "trainer.lora.rank=4"), ALGORITHM)
    assert any("trainer.lora.export=merged" in text for text in metrics.drain().notices)


def test_a_folder_is_never_shared_or_overwritten(tmp_path):
    config = tiny.config(f"output_dir={tmp_path / 'live'}")
    RunFolder(config)
    with pytest.raises(InputError, match="in use by another run"):
        RunFolder(config)
    for name in ("rollouts", "model", "config.yaml"):
        (tmp_path / name / name).mkdir(parents=True)
        with pytest.raises(InputError, match=f"already holds {name}"):
            RunFolder(tiny.config(f"output_dir={tmp_path / name}"))


def test_doctor_shows_versions_choices_and_flags(capsys, monkeypatch):
    monkeypatch.setenv("DISABLE_PERF_METRICS", "1")
    assert main(["doctor"]) == 0
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines() if line.startswith(" "))
    assert rows["torchmonarch"].startswith("0.7") and ", as " in rows["policy.engine"]
    assert rows["DISABLE_PERF_METRICS"].startswith("1 ") and "RDMA" in rows
