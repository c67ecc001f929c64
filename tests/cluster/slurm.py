"""A real SLURM on a `Network`, whose daemons listen only there: a login node, and two nodes with a partition each."""

import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.processes import wait_until

_PROGRAMS = ("munged", "mungekey", "slurmctld", "slurmd", "sbatch")

# The nodes claim more than the machine has. Their GPUs are two harmless devices, which SLURM hands out like real ones.
# A job that is requeued waits for `cred_expire`, which is two minutes by default.
_CONFIG = """
ClusterName=forge
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={root}/munge.socket,cred_expire=30
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
SlurmdParameters=config_overrides
EnforcePartLimits=ALL
GresTypes=gpu
NodeName=node[0-1] CPUs=4 RealMemory=4000 Gres=gpu:2
PartitionName=one Nodes=node0 Default=YES
PartitionName=two Nodes=node[0-1]
"""


def slurm_is_installed():
    return all(map(shutil.which, _PROGRAMS))


class Slurm:
    def __init__(self, network, root):
        self.network = network
        self.enter = [*network.login.enter, "env", f"SLURM_CONF={root}/slurm.conf"]
        """Put it before a command to run that on the login node."""

    def ask(self, *command):
        return subprocess.check_output([*self.enter, *command], text=True, timeout=60).strip()

    def jobs(self, columns="%j", *options):
        """Those that wait or run, unless the options say otherwise."""
        return sorted(self.ask("squeue", "--noheader", f"--format={columns}", *options).splitlines())

    def clear(self):
        self.ask("scancel", "--me")
        wait_until(lambda: not self.jobs(), 60)


@contextmanager
def running_slurm(network):
    with ExitStack() as stack:
        # Not pytest's folder, whose path can be too long for a socket.
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        (root / "slurm.conf").write_text(_CONFIG.format(root=root))
        (root / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
        machines = [network.login, network.machine("node0"), network.machine("node1")]
        (root / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{m.address} {m.name}\n" for m in machines))
        for machine in machines:
            machine.run(f"mount --bind {root}/hosts /etc/hosts")

        def daemon(machine, *command):
            with (root / "daemons.log").open("a") as log:
                process = subprocess.Popen([*machine.enter, *command], stdout=log, stderr=log)
            stack.callback(process.wait, 30)
            stack.callback(process.terminate)
            return process

        root.chmod(0o755)
        subprocess.run(["mungekey", "--create", f"--keyfile={root}/munge.key"], check=True)
        files = [f"--{kind}-file={root}/munge.{kind}" for kind in ("key", "pid", "seed")]
        daemon(network.login, "munged", "--foreground", "--force", f"--socket={root}/munge.socket", *files)
        wait_until((root / "munge.socket").exists)
        slurm = Slurm(network, root)
        slurm.controller = daemon(network.login, "slurmctld", "-D", "-f", root / "slurm.conf")
        nodes = [daemon(machine, "slurmd", "-D", "-f", root / "slurm.conf") for machine in machines[1:]]

        def ready():
            assert all(one.poll() is None for one in (slurm.controller, *nodes)), (root / "daemons.log").read_text()
            return slurm.ask("sinfo", "--noheader", "--partition=two", "--format=%T %D") == "idle 2"

        wait_until(ready, 60)
        yield slurm
