"""A real two-node Slurm cluster on this machine."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

SCRIPT_DIRECTORY = Path(__file__).parents[2] / "slurm"
LOCAL_SLURM_PATH = Path(__file__).with_name("local-slurm")
ACTIVE_STATES = "PENDING,RUNNING,COMPLETING,CONFIGURING,REQUEUED"


class Cluster:
    def __init__(self, state_directory, working_directory):
        self.working_directory = working_directory
        self.client_directory = Path(state_directory, "bin")
        self.environment = os.environ | {
            "PATH": f"{self.client_directory}:{Path(sys.executable).parent}:/usr/bin:/bin",
            "OMP_NUM_THREADS": "1",
        }

    def run(self, *command, **variables):
        """Run a command in the working directory, and return its output."""
        return subprocess.check_output(
            list(map(str, command)),
            cwd=self.working_directory,
            env=self.environment | variables,
            text=True,
        ).strip()

    def submit(self, script, *arguments, sbatch=(), **variables):
        """Submit a script of slurm/ with one task per node, and return the job id."""
        options = ("--parsable", "--ntasks-per-node=1", "--cpus-per-task=1", *sbatch)
        return self.run("sbatch", *options, SCRIPT_DIRECTORY / script, *arguments, **variables)

    def preempt_jobs(self, command="true"):
        """Submit an urgent job for both nodes, and return its id."""
        options = ("--partition=urgent", "--exclusive", "--mem=1G", "--nodes=2")
        return self.run("sbatch", "--parsable", *options, "--output=/dev/null", f"--wrap={command}")

    def get_job_field(self, job_id, name):
        fields = self.run("scontrol", "show", "job", job_id).split()
        return dict(field.partition("=")[::2] for field in fields)[name]

    def read_log(self, job_id):
        log_paths = sorted(self.working_directory.glob(f"*-{job_id}[._]*out"))
        return "".join(path.read_text() for path in log_paths)

    def wait_until(self, job_id, condition, timeout_seconds=300):
        deadline = time.monotonic() + timeout_seconds
        while not condition():
            assert time.monotonic() < deadline, self.read_log(job_id)
            time.sleep(0.5)

    def is_active(self, job_id):
        return bool(self.run("squeue", "--noheader", "--jobs", job_id, "--states", ACTIVE_STATES))

    def wait_for_log(self, job_id, text, count=1):
        """Wait until `text` occurs `count` times in the log, and fail if the job ends first."""

        self.wait_until(
            job_id, lambda: self.read_log(job_id).count(text) >= count or not self.is_active(job_id)
        )
        assert self.read_log(job_id).count(text) >= count, self.read_log(job_id)

    def wait_for_exit(self, job_id, *expected_states):
        """Wait until the job ends, check its state, and return its log."""
        self.wait_until(job_id, lambda: not self.is_active(job_id), timeout_seconds=600)
        assert self.get_job_field(job_id, "JobState") in expected_states, self.read_log(job_id)
        return self.read_log(job_id)


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    state_directory = tempfile.mkdtemp(prefix="slurm-", dir="/tmp")  # its sockets need a short path
    subprocess.run(
        [LOCAL_SLURM_PATH, "up", state_directory],
        check=True,
        env=os.environ | {"LOCAL_SLURM_KILL_WAIT": "30"},
    )
    yield Cluster(state_directory, tmp_path_factory.mktemp("jobs"))
    subprocess.run([LOCAL_SLURM_PATH, "down", state_directory], check=True)
    shutil.rmtree(state_directory)
