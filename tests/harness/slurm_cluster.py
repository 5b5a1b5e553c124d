"""A real single-node Slurm on loopback, without accounting, run by the current user."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.harness.project import wait_until
from tests.needs import need

CONFIG = """
ClusterName=tests
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={home}/munge.sock,cred_expire=10
StateSaveLocation={home}
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
KillWait=5
MaxArraySize=4
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
SchedulerParameters=batch_sched_delay=0,sched_interval=1
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8 RealMemory=20000 Gres=gpu:2
PartitionName=usual Nodes=ALL Default=YES State=UP
PartitionName=urgent Nodes=ALL PriorityTier=2 State=UP
"""
GPUS = "Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n"  # Slurm only checks that they exist


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def slurm_cluster():
    """Yields the path for SLURM_CONF."""
    path = f"{os.environ['PATH']}:/usr/sbin"
    need(
        all(shutil.which(d, path=path) for d in ("slurmctld", "slurmd", "munged")),
        "Slurm and munge",
    )
    with tempfile.TemporaryDirectory(dir="/tmp") as home, contextlib.ExitStack() as stack:
        Path(home).chmod(0o755)
        Path(home, "spool").mkdir()
        Path(home, "gres.conf").write_text(GPUS)
        config = Path(home, "slurm.conf")
        config.write_text(
            CONFIG.format(home=home, user=getpass.getuser(), ports=[free_port(), free_port()])
        )
        env = {"PATH": path, "SLURM_CONF": str(config)}

        def daemon(*argv):
            log = stack.enter_context(Path(home, f"{argv[0]}.out").open("w"))
            process = stack.enter_context(subprocess.Popen(argv, env=env, stdout=log, stderr=log))
            stack.callback(process.terminate)

        subprocess.run(["mungekey", "-c", "-k", f"{home}/munge.key"], env=env, check=True)
        files = (f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "log", "seed"))
        daemon("munged", "-F", "-S", f"{home}/munge.sock", "--origin=127.0.0.1", *files)
        wait_until(Path(home, "munge.sock").exists)
        daemon("slurmctld", "-D")
        daemon("slurmd", "-D", "-N", "localhost")
        wait_until(
            lambda: (
                b"idle"
                in subprocess.run(["sinfo", "-h", "-o%T"], env=env, capture_output=True).stdout
            )
        )
        yield str(config)
