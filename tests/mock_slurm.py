"""Mock SLURM commands. `sbatch` runs a job at once, or fails as MOCK_SLURM_OUTCOME says."""

import os
import subprocess
import sys
import time
from pathlib import Path

REFUSAL = "sbatch: error: invalid partition specified: absent"
# Without accounting, and with short polling intervals.
POLLING_ARGUMENTS = (
    "--slurm-status-command=squeue",
    "--slurm-init-seconds-before-status-checks=1",
    "--seconds-between-status-checks=1",
)


def install_commands(directory, outcome):
    """Write the commands to `directory`, and return the environment variables that select them.

    `outcome` is "run", "refuse", "pending", or the SLURM state of a job that is killed before it writes.
    """
    directory.mkdir(exist_ok=True)
    (directory / "states").touch()
    scripts = {
        "sbatch": f'exec "{sys.executable}" "{__file__}" "$@"',
        "srun": 'while [ "${1#-}" != "$1" ]; do shift; done; exec "$@"',
        "squeue": f'cat "{directory}/states"',
        "sinfo": r"printf 'PARTITION\nall*\n'",
        "scontrol": r"printf 'MinJobAge = 300 sec\nMaxArraySize = 1001\n'",
        **dict.fromkeys(("sacct", "scancel"), "exit 0"),
    }
    for name, script in scripts.items():
        (directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (directory / name).chmod(0o755)
    return {
        "PATH": f"{directory}:{os.environ['PATH']}",
        "MOCK_SLURM_OUTCOME": outcome,
        "MOCK_SLURM_STATES": str(directory / "states"),
    }


def submit_job(arguments):
    outcome = os.environ["MOCK_SLURM_OUTCOME"]
    if outcome == "refuse":
        sys.exit(REFUSAL)
    job_id = str(time.time_ns())
    log_path = Path(arguments[arguments.index("--output") + 1].replace("%j", job_id))
    state = outcome.upper()
    if outcome == "run":
        command = next(argument for argument in arguments if argument.startswith("--wrap="))
        environment = os.environ | {"SLURM_JOB_ID": job_id}
        with log_path.open("w") as log:
            job = subprocess.run(
                command.removeprefix("--wrap="), shell=True, stdout=log, stderr=log, env=environment
            )
        state = "FAILED" if job.returncode else "COMPLETED"
    elif outcome != "pending":
        log_path.write_text(f"slurmstepd: error: *** JOB {job_id} CANCELLED ***\n")
    with Path(os.environ["MOCK_SLURM_STATES"]).open("a") as states:
        states.write(f"{job_id}|{state}\n")
    print(job_id)


if __name__ == "__main__":
    submit_job(sys.argv[1:])
