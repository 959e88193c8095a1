"""Run the job that a fingerprint file describes. This is every rule's command."""

import gc
import os
import signal
import sys

# Ctrl-C ends the job without a traceback. Snakemake reports the interruption, once.
signal.signal(signal.SIGINT, signal.SIG_DFL)

from morphoslide.workflow.fork_server import ADDRESS_VARIABLE, run_in_fork_server  # noqa: E402

if ADDRESS_VARIABLE in os.environ:
    exit_status = run_in_fork_server(os.environ[ADDRESS_VARIABLE], sys.argv[1:])
    if exit_status is not None:
        sys.exit(exit_status)

from morphoslide.workflow.runner import prepare_process, run_job  # noqa: E402

prepare_process()
exit_status = run_job(sys.argv[1:])
gc.freeze()  # skips the garbage collection at exit
sys.exit(exit_status)
