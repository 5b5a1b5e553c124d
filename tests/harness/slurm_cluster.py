"""A real single-node Slurm on loopback, run by the current user."""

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

PATH = f"{os.environ['PATH']}:/usr/sbin"
CONFIG = """
ClusterName={name}
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={munge},cred_expire=10
StateSaveLocation={home}
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
KillWait=5
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
SchedulerParameters=batch_sched_delay=0,sched_interval=1,max_array_tasks=4
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8 RealMemory=20000 Gres=gpu:2
PartitionName=usual Nodes=ALL Default=YES State=UP
PartitionName=urgent Nodes=ALL PriorityTier=2 State=UP
PartitionName=small Nodes=ALL MaxMemPerNode=100 State=UP
"""
GPUS = "Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n"  # Slurm only checks that they exist
CGROUPS = "CgroupPlugin=cgroup/v1\n"  # unused, but v2 would need systemd
ACCOUNTING = """
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePort={port}
AccountingStoragePass={munge}
AccountingStorageEnforce=limits
"""
DATABASE = """
AuthInfo=socket={munge}
DbdHost=localhost
DbdAddr=127.0.0.1
DbdPort={port}
CommunicationParameters=NoInAddrAny
SlurmUser={user}
PidFile={home}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort={database_port}
"""


def slurm(*argv):
    return subprocess.check_output(argv, text=True).strip()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_open(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


class Site(contextlib.ExitStack):
    """The daemons of one or more clusters, which are stopped at the end of the `with` block."""

    def __init__(self):
        super().__init__()
        self.need("slurmctld", "slurmd", "munged")
        self.home = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        self.home.chmod(0o755)
        self.names = dict(user=getpass.getuser(), munge=self.home / "munge.sock")
        self.accounting = ""

    def __enter__(self):
        home = self.home
        subprocess.run(["mungekey", "-c", "-k", home / "munge.key"], env={"PATH": PATH}, check=True)
        files = (f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "log", "seed"))
        self.daemon(home, "munged", "-F", "-S", self.names["munge"], "--origin=127.0.0.1", *files)
        wait_until(self.names["munge"].exists)
        return self

    def need(self, *programs):
        need(all(shutil.which(program, path=PATH) for program in programs), ", ".join(programs))

    def daemon(self, home, *argv):
        env = {"PATH": PATH, "SLURM_CONF": str(home / "slurm.conf")}
        log = self.enter_context((home / f"{argv[0]}.out").open("w"))
        process = self.enter_context(subprocess.Popen(argv, env=env, stdout=log, stderr=log))
        self.callback(process.terminate)

    def add_accounting(self):
        """Start accounting for clusters added later. Per-user limits and --clusters need it."""
        self.need("slurmdbd", "mariadbd")
        home, port, database_port = self.home, free_port(), free_port()
        options = (
            "--no-defaults", f"--user={getpass.getuser()}", f"--datadir={home}/data",
            "--innodb-log-file-size=4M", "--innodb-flush-log-at-trx-commit=0", "--debug-no-sync",
        )  # fmt: skip
        subprocess.run(["mariadb-install-db", *options], capture_output=True, check=True)
        self.daemon(
            home, "mariadbd", *options, "--skip-grant-tables", f"--socket={home}/data/socket",
            "--bind-address=127.0.0.1", f"--port={database_port}",
        )  # fmt: skip
        wait_until(lambda: is_open(database_port))
        config = home / "slurmdbd.conf"
        config.touch(0o600)
        config.write_text(
            DATABASE.format(home=home, port=port, database_port=database_port, **self.names)
        )
        self.daemon(home, "slurmdbd", "-D")
        wait_until(lambda: is_open(port))
        self.accounting = ACCOUNTING.format(port=port, **self.names)

    def add_cluster(self, name="tests", settings=""):
        """Start a cluster, and return the path to use as SLURM_CONF."""
        home = self.home / name
        (home / "spool").mkdir(parents=True)
        (home / "gres.conf").write_text(GPUS)
        (home / "cgroup.conf").write_text(CGROUPS)
        config = CONFIG.format(name=name, home=home, ports=[free_port(), free_port()], **self.names)
        (home / "slurm.conf").write_text(config + self.accounting + settings)
        self.daemon(home, "slurmctld", "-D")
        self.daemon(home, "slurmd", "-D", "-N", "localhost")
        env = {"PATH": PATH, "SLURM_CONF": str(home / "slurm.conf")}
        state = ["sinfo", "-h", "-o%T"]
        wait_until(lambda: b"idle" in subprocess.run(state, env=env, capture_output=True).stdout)
        return env["SLURM_CONF"]
