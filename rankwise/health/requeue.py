"""Asking SLURM to run this job again."""

import subprocess
from collections.abc import Mapping

from rankwise.clusters.slurm import requeue_id
from rankwise.rank_zero import log

_PATIENCE_SECONDS = 60


def requeue(env: Mapping[str, str]) -> None:
    """Call ``scontrol requeue`` once. A failure is reported and not raised: the job is ending either way."""
    job = requeue_id(env)
    if job is None:
        log.warning("The job was not requeued, because it is no SLURM job (SLURM_JOB_ID is not set).")
        return
    log.info("Requeueing SLURM job %s.", job)
    try:
        done = subprocess.run(
            ["scontrol", "requeue", job],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_PATIENCE_SECONDS,
            check=False,
        )
    except FileNotFoundError:
        cause = "scontrol is not on PATH"
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = str(error)
    else:
        if done.returncode == 0:
            return
        if done.returncode < 0:  # the requeue itself signals every process of the job, so this may be success
            log.warning("scontrol was ended by signal %d. Check that job %s is queued.", -done.returncode, job)
            return
        cause = f"scontrol ended with status {done.returncode}: {done.stdout.strip()}"
    log.error(
        "SLURM job %s was not requeued: %s. Its checkpoint stays. Run `scontrol requeue %s` yourself, or resume "
        "from the checkpoint in a new job.",
        *(job, cause, job),
    )
