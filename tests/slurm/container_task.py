"""Stands in for `dcnn fit` in a container: it has the real signal handling and requeueing, but no torch."""

import importlib.util
import os
import sys
import time

if __name__ == "__main__":
    # Like the launcher, skip the package's __init__, which imports torch.
    sys.modules["dcnn"] = importlib.util.module_from_spec(importlib.util.find_spec("dcnn"))
    from dcnn.distributed import is_srun_task
    from dcnn.training.preemption import signals, slurm

    os.environ["PATH"] = ""
    with signals.catch_stop_signals():
        print(f"Started by {'srun' if is_srun_task() else 'a shell'}.", flush=True)
        while "fit" in sys.argv and not signals.get_stop_reason():
            time.sleep(0.05)
        slurm.requeue_if_interrupted(signals.get_stop_reason())
    sys.exit(os.EX_TEMPFAIL)
