"""The script alone, and then a real SLURM."""

import json
import os
import re
import shlex
import signal
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

from forge.cluster.launchers import MeshRequest, load_launcher
from forge.cluster.launchers.slurm_commands import batch_script
from forge.config.keys import validate
from forge.config.loading import build
from forge.config.schema import Config, ProvisionerConfig
from forge.errors import InputError
from tests.cluster import scheduled
from tests.cluster.network import Network, namespaces_work
from tests.cluster.slurm import running_slurm, slurm_is_installed
from tests.processes import alive, wait_until
from tests.run.command import Command, tiny_config

HALF_A_NODE = {"cpus_per_node": 2, "memory": "1G", "gpus_per_node": 1}
MARGIN_S = 40
AWKWARD = """it's "50%j" #1 $HOME `id`"""


def configured(**slurm):
    return build(ProvisionerConfig, [("test", {"launcher": "slurm", "slurm": slurm})])


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if not namespaces_work():
        pytest.skip("needs network namespaces")
    if not slurm_is_installed():
        pytest.skip("needs slurm-wlm and munge")
    with Network(tmp_path_factory.mktemp("network")) as network, running_slurm(network) as slurm:
        yield slurm


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.clear()


@pytest.fixture
def controller(slurm, tmp_path):
    def start(sizes, *variables, folder=tmp_path, actors=False, provisioner=(), **settings):
        config = {"launcher": "slurm", "slurm": settings, **dict(provisioner)}
        return scheduled.controller([*slurm.enter, *variables], folder, sizes, actors, **config)

    return start


def occupy(slurm, *options):
    """A job of the user's own, once it runs."""
    job = slurm.ask("sbatch", "--parsable", "--job-name=own", "--output=/dev/null", "--wrap=sleep 600", *options)
    wait_until(lambda: slurm.jobs("%T", f"--jobs={job}") == ["RUNNING"])
    return job


def end_soon(slurm, job):
    slurm.ask("scontrol", "update", f"JobId={job}", f"EndTime=now+{MARGIN_S}")


def workers(folder):
    """The live workers that announce themselves under `folder`, with their environments and their pids."""
    mark = f"--announce={folder}"
    found = [p for p in psutil.process_iter(["cmdline"]) if (p.info["cmdline"] or [])[2:4] == ["forge", "worker"]]
    found = [p for p in found if any(word.startswith(mark) for word in p.info["cmdline"]) and alive(p.pid)]
    return [p.environ() | {"pid": p.pid} for p in found]


def test_the_script_has_every_setting_and_a_meshs_own_win(monkeypatch):
    monkeypatch.setenv("PATH", "")
    config = configured(
        partition="gpu",
        account="lab",
        qos="high",
        time="4:00:00",
        gpus_per_node="h100:8",
        container_image="registry#forge:1",
        container_mounts=["/a:/a", "/b c:/b"],
        flags=["--contiguous"],
        meshes={"policy": {"qos": None, "gpus_per_node": 2, "cpus_per_node": 24, "memory": "200G"}},
    )
    load_launcher(config)

    def parts(mesh):
        request = MeshRequest(mesh, 3, Path("/runs/a b"), config, print)
        _, name, *directives, command = map(shlex.split, batch_script(request).splitlines())
        assert name[1].startswith(f"--job-name=forge-{mesh}-")
        assert command[:2] == ["exec", "srun"] and command[-len(request.worker_command()) :] == request.worker_command()
        assert {"--ntasks=3", "--container-image=registry#forge:1", "--container-mounts=/a:/a,/b c:/b"} < set(command)
        return {option for _, option in directives}

    common = {"--nodes=3", "--ntasks-per-node=1", "--output=/runs/a b/slurm.log", "--no-requeue", "--contiguous"}
    common |= {"--no-kill", "--partition=gpu", "--account=lab", "--time=4:00:00"}
    assert parts("trainer") == common | {"--qos=high", "--gpus-per-node=h100:8", "--exclusive", "--mem=0"}
    assert parts("policy") == common | {"--gpus-per-node=2", "--cpus-per-task=24", "--mem=200G"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"time": 14400}, 'provisioner.slurm.time=14400 must be like "4:00:00"'),
        ({"account": "lab\necho"}, "provisioner.slurm.account must be one line"),
        ({"cpus_per_node": 0}, "cpus_per_node=0 must be above 0"),
        ({"gpus_per_node": "all"}, "gpus_per_node=all must be a count"),
        ({"container_mounts": ["/a:/a"]}, "container_mounts needs container_image"),
        ({"flags": ["-C fast"]}, "write each as --name or --name=value"),
        ({"flags": ["--nodes=4"]}, "flags has --nodes=4"),
        ({"meshes": {"policy": {"partiton": "a"}}}, "provisioner.slurm.meshes.policy.partiton; did you mean partition"),
        ({"meshes": {"policy": {"cpus_per_node": "many"}}}, "provisioner.slurm.meshes.policy.cpus_per_node"),
        ({"meshes": {"policy": {"time": 60}}}, "provisioner.slurm.meshes.policy.time=60"),
        ({"meshes": {"policy": 4}}, "provisioner.slurm.meshes.policy must hold keys and values"),
    ],
)
def test_a_bad_setting_is_named_before_anything_starts(settings, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_launcher(configured(**settings))


def test_settings_for_a_mesh_of_no_role_are_refused():
    with pytest.raises(InputError, match=r"meshes\.polcy is the mesh of no role; did you mean policy"):
        validate(Config(rewards=["exact_match"], provisioner=configured(meshes={"polcy": {}})))


@pytest.mark.actors
def test_each_mesh_gets_a_job_with_its_settings_which_ends_with_the_run(slurm, controller, tmp_path):
    own = {"pair": {"partition": "two", "time": "30:00", "flags": [f"--comment={AWKWARD} \\"]}}
    noise = ("SBATCH_TIMELIMIT=5", "SQUEUE_PARTITION=one")
    settings = HALF_A_NODE | {"time": "1:00:00", "account": "lab", "meshes": own}
    began = time.time()
    with controller({"pair": 2, "single": 1}, *noise, folder=tmp_path / AWKWARD, actors=True, **settings) as run:
        facts = run.read("ready")
        assert [seen["host"] for seen in facts["pair"] + facts["single"]] == ["node0", "node1", "node0"]
        assert began + 1799 <= facts["deadline"] <= time.time() + 1800
        assert [re.sub(r"-\w{8} ", " ", job, count=1) for job in slurm.jobs("%j %P %a %l %C %m %k")] == [
            f"forge-pair two lab 30:00 4 1G {AWKWARD} \\",
            "forge-single one lab 1:00:00 2 1G (null)",
        ]
        gpus = sorted((env["SLURMD_NODENAME"], env["CUDA_VISIBLE_DEVICES"]) for env in workers(tmp_path))
        assert gpus[:2] == [("node0", "0"), ("node0", "1")] and len(gpus) == 3

        # A mesh grows by a job, which ends when its host is given back, or the wait for it is given up.
        assert run.order("grow pair").read("done") == ["node0", "node1", "node1"] and len(slurm.jobs()) == 3
        assert run.order("give_up single").read("done") == ["node0"] and len(slurm.jobs()) == 3
        assert "is waiting" in run.said[-1]
        assert run.order("shrink pair").read("done") == ["node0", "node1"]
        wait_until(lambda: len(slurm.jobs()) == 2)

        # A job outlives one of its workers.
        (victim,) = (env["pid"] for env in workers(tmp_path) if env["SLURMD_NODENAME"] == "node1")
        os.kill(victim, signal.SIGKILL)
        wait_until(lambda: any("task 1: Killed" in log.read_text() for log in tmp_path.glob("*/pair-*/slurm.log")))
        time.sleep(1)
        assert run.order("list pair").read("done") == ["node0"] and alive(facts["pair"][0]["pid"])
        run.stop()
    assert not slurm.jobs() and not workers(tmp_path)

    # The script stands alone, and SLURM reads its lines as it read the arguments.
    (script,) = (path for path in (tmp_path / AWKWARD).glob("pair-*/job.sh") if "--nodes=2" in path.read_text())
    assert script.with_name("slurm.log").read_text().count("listening on") == 2
    slurm.ask("sbatch", "--hold", script)
    assert slurm.jobs("%P %k") == [f"two {AWKWARD} \\"]


@pytest.mark.actors
def test_a_waiting_job_says_why_and_is_cancelled_on_every_way_out(slurm, controller):
    occupy(slurm, "--exclusive", "--time=2:00:00")
    with controller({"policy": 1}, time="10:00") as run:
        assert re.fullmatch(
            r"mesh policy: SLURM job \d+ is waiting \(Resources\); expected to start at \w+ \d\d:\d\d",
            run.read("said", "expected"),
        )
        slurm.ask("scontrol", "hold", *slurm.jobs("%i", "--states=PENDING"))
        run.read("said", "(JobHeldAdmin)")
        assert len(run.said) == len(set(run.said))
        run.stop()
    assert slurm.jobs() == ["own"]

    # One is killed in the queue. SLURM then stands still, so that two more go while their `sbatch` is at work.
    with controller({"queued": 1}) as queued:
        queued.read("said", "is waiting")
    slurm.controller.send_signal(signal.SIGSTOP)
    try:
        with controller({"killed": 1}) as killed, controller({"stopped": 1}) as stopped:
            for run in (killed, stopped):
                process_tree = partial(psutil.Process(run.process.pid).children, recursive=True)
                wait_until(lambda process_tree=process_tree: any(child.name() == "sbatch" for child in process_tree()))
            killed.process.kill()
            stopped.process.stdin.write("\n")
            stopped.process.stdin.flush()
            time.sleep(0.5)
            slurm.controller.send_signal(signal.SIGCONT)
            assert stopped.process.wait(60) == 0
    finally:
        slurm.controller.send_signal(signal.SIGCONT)

    def cancelled():
        return {name.split("-")[1] for name in slurm.jobs("%j", "--states=CANCELLED") if name.startswith("forge-")}

    wait_until(lambda: cancelled() >= {"queued", "killed", "stopped"})
    assert slurm.jobs() == ["own"]


@pytest.mark.actors
def test_a_job_that_is_refused_or_ends_early_is_explained_and_takes_the_others_along(slurm, controller, tmp_path):
    with controller({"good": 1, "bad": 1}, meshes={"bad": {"partition": "absent"}}) as run:
        error = run.read("error")
    assert error.startswith("InputError: SLURM refused the job of the mesh bad:") and "invalid partition" in error
    assert not slurm.jobs() and "warning" not in str(run.said)

    # This SLURM has no pyxis, so the job starts and its `srun` fails.
    with controller({"boxed": 1}, container_image="forge.sqsh", flags=["--mem-per-cpu=100"]) as run:
        error = run.read("error")
    assert re.match(r"RunError: SLURM job \d+ of the mesh boxed ended \(FAILED\) before its workers were ready", error)
    assert "unrecognized option '--container-image=forge.sqsh'" in error and "warning" not in str(run.said)

    # The worker of one node refuses a cache that others can write to, and the other's would wait for minutes.
    (cache := tmp_path / f"forge-cache-{os.getuid()}-node1").mkdir()
    cache.chmod(0o777)
    with controller({"pair": 2}, f"TMPDIR={tmp_path}", partition="two") as run:
        error = run.read("error")
    assert "ended (node1: Exited with exit code 2)" in error and "others can write to it" in error

    with controller({"policy": 1}, "PATH=/absent") as run:
        assert run.read("error").startswith("InputError: provisioner.launcher=slurm needs `sbatch`")


@pytest.mark.actors
def test_inside_an_allocation_meshes_are_steps_and_the_allocation_outlives_them(slurm, controller, tmp_path):
    began = time.time()
    job = occupy(slurm, "--partition=two", "--nodes=2", "--exclusive", "--gpus=4", "--mem=0", "--time=20:00")
    inside = (f"SLURM_JOB_ID={job}", "SLURM_GPUS=4")

    def steps():
        return [name for name in slurm.jobs("%j", "--steps") if name != "batch"]

    def gpus():
        return sorted((env["SLURMD_NODENAME"], env["CUDA_VISIBLE_DEVICES"]) for env in workers(tmp_path))

    with controller({"trainer": 1, "policy": 1}, *inside) as run:
        facts = run.read("ready")
        assert facts["hosts"] == {"trainer": ["node0"], "policy": ["node1"]}
        assert began + 1199 <= facts["deadline"] <= time.time() + 1200
        assert [name[:-9] for name in steps()] == ["forge-policy", "forge-trainer"]
        assert gpus() == [("node0", "0,1"), ("node1", "0,1")]
        assert "has too few nodes, 2: trainer needs 1, policy needs 2" in run.order("grow policy").read("error")
        run.stop()
    wait_until(lambda: not steps() and not workers(tmp_path))

    with controller({"trainer": 2, "policy": 1}, *inside, **HALF_A_NODE) as run:
        assert run.read("ready")["hosts"] == {"trainer": ["node0", "node1"], "policy": ["node0"]}
        assert gpus()[:2] == [("node0", "0"), ("node0", "1")]
        assert run.order("grow policy").read("done") == ["node0", "node1"] and len(steps()) == 3
    wait_until(lambda: not steps() and not workers(tmp_path))

    # Killed before it has leased them, so that the workers would wait for minutes.
    with controller({"policy": 1}, *inside) as run:
        run.read("said", "waiting for its workers")
        run.process.kill()
        wait_until(steps)
    wait_until(lambda: not steps() and not workers(tmp_path))

    with controller({"trainer": 2, "policy": 1}, *inside) as run:
        assert "has too few nodes, 2: trainer needs 2, policy needs 1; allocate more" in run.read("error")
    with controller({"trainer": 2, "policy": 1}, *inside, "SLURM_STEP_ID=0", **HALF_A_NODE) as run:
        assert run.read("error").endswith("starting the run without srun")
    with controller({"policy": 1}, *inside, cpus_per_node=64) as run:
        error = run.read("error")
        assert "step of the mesh policy ended (exit status 1)" in error and "More processors requested" in error
    with controller({"policy": 1}, "SLURM_JOB_ID=9999") as run:
        assert "SLURM_JOB_ID=9999 is no running allocation" in run.read("error")
    assert slurm.jobs("%j %T") == ["own RUNNING"]


@pytest.mark.actors
def test_a_run_under_salloc_gets_all_the_gpus_of_its_node_and_no_deadline_without_a_limit(slurm, controller, tmp_path):
    salloc = ("salloc", "--quiet", "--ntasks-per-node=2", "--gpus-per-task=1", "--cpus-per-task=2", "--mem-per-cpu=500")
    with controller({"policy": 1}, *salloc) as run:
        assert run.read("ready")["deadline"] is None
        assert [env["CUDA_VISIBLE_DEVICES"] for env in workers(tmp_path)] == ["0,1"]
        assert len(slurm.jobs()) == 1
        run.stop()


@pytest.mark.actors
def test_a_model_trains_with_the_trainer_and_the_policy_as_two_jobs_and_starts_over_at_their_limit(
    slurm, model_folder, tmp_path
):
    overrides = [
        *(
            "steps=100000",
            "max_policy_age=0",
            "loss.beta=0",
            "eval.path=null",
            "actors.trainer.hosts=1",
            "services.policy.hosts=1",
        ),
        *("provisioner.launcher=slurm", f"provisioner.authority={tmp_path}/authority.pem"),
        *("provisioner.slurm.cpus_per_node=2", "provisioner.slurm.memory=2000M", "provisioner.slurm.time=0:20:00"),
        *(f"provisioner.slurm.margin_s={MARGIN_S}", "provisioner.slurm.requeue=true", "checkpoint.every=0"),
    ]
    with Command(tiny_config(tmp_path, model_folder()), tmp_path / "run", *overrides, enter=slurm.enter) as command:
        command.wait_for_step(1)
        assert [job[:-9] for job in slurm.jobs("%T %N %j")] == [
            "RUNNING node0 forge-policy",
            "RUNNING node0 forge-trainer",
        ]
        command.wait_for_step(2)
        first = slurm.jobs("%i")
        end_soon(slurm, first[0])
        (saved,) = wait_until(lambda: list(command.folder.glob("checkpoints/step_*")), MARGIN_S)
        step = int(saved.name.removeprefix("step_"))
        command.wait_for_step(step + 1)
        assert len(second := slurm.jobs("%i")) == 2 and not set(first) & set(second)
        command.process.terminate()
        command.finish(128 + signal.SIGTERM)
    assert re.fullmatch(
        rf"stopped, as SLURM job {first[0]} reaches its time limit in \d+ s; it is queued again, to go on from step "
        rf"{step}\nstopped by SIGTERM\n",
        command.err,
    )
    assert f"going on from the checkpoint of step {step}" in command.out
    last = command.status()["step"]
    assert [row["step"] for row in command.metrics()] == list(range(last + 1))
    hosts = {process["role"]: process["host"].split(":")[0] for process in command.status()["processes"]}
    assert (hosts["trainer"], hosts["policy"], hosts["dataset"]) == ("node0", "node0", "login")
    assert max(version for episode in command.episodes() for version in episode["policy_versions"]) == last - 1
    assert not slurm.jobs()


@pytest.mark.large
@pytest.mark.actors
def test_a_batch_job_with_the_local_launcher_requeues_itself_until_it_makes_no_progress(slurm, model_folder, tmp_path):
    folder, log = tmp_path / "run", tmp_path / "job.log"
    command = [sys.executable, "-m", "apps.grpo.main", f"--config={tiny_config(tmp_path, model_folder())}"]
    command += [f"output_dir={folder}", "steps=100000", "loss.beta=0", "eval.path=null", "checkpoint.every=0"]
    command += [f"provisioner.slurm={{margin_s: {MARGIN_S}, requeue: true}}"]
    options = ("--time=20:00", "--requeue", f"--output={log}", "--open-mode=append", f"--wrap={shlex.join(command)}")
    job = slurm.ask("sbatch", "--parsable", *options)

    def status():
        return json.loads((folder / "status.json").read_text()) if (folder / "status.json").exists() else {"step": 0}

    def comes_to(state):
        wait_until(lambda: slurm.jobs("%T", "--states=all", f"--jobs={job}") == [state], 120)

    wait_until(lambda: status()["step"] or not slurm.jobs(), 600)
    assert status()["step"], log.read_text()
    end_soon(slurm, job)
    comes_to("PENDING")
    assert status()["state"] == "stopped" and status()["error"].startswith(f"stopped, as SLURM job {job} reaches")
    assert status()["error"].endswith(f"queued again, to go on from step {status()['step']}")

    # It comes back, and meets its limit before it has started.
    slurm.ask("scontrol", "update", f"JobId={job}", "TimeLimit=20")
    comes_to("RUNNING")
    end_soon(slurm, job)
    comes_to("FAILED")
    assert "no new checkpoint, so it is not queued again" in status()["error"] and status()["error"] in log.read_text()
    assert "ExitCode=124:0" in slurm.ask("scontrol", "show", "job", job)
