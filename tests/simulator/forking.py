"""Run a job in a forked child: CUDA's errors are sticky, and nullcuda's meaningless values can crash a process."""

import json
import os
import signal
import tempfile
import traceback


def in_child(job, seconds=60):
    """The job's JSON result, or {"crash": why}."""
    with tempfile.TemporaryFile("w+") as channel:
        pid = os.fork()
        if pid == 0:
            try:
                signal.setitimer(signal.ITIMER_PROF, seconds)  # CPU time, so that a busy machine changes nothing
                signal.alarm(10 * seconds)
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
                os.dup2(2, 1)
                try:
                    result = json.dumps(job())
                except BaseException:
                    result = json.dumps({"crash": traceback.format_exc()})
                channel.write(result)
                channel.flush()
            finally:
                os._exit(0)
        status = os.waitpid(pid, 0)[1]
        channel.seek(0)
        return json.loads(channel.read() or json.dumps({"crash": f"wait status {status}"}))
