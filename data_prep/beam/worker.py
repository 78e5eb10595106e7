"""The embedded runner's worker: Beam's own, which starts and ends sooner.

The garbage collector would search Beam's many modules again and again: while they load, during the
work, and at the exit, for which the runner waits on each worker in turn.
"""

import gc
import sys

if __name__ == "__main__":
    gc.disable()
    from apache_beam.runners.worker import sdk_worker_main

    import data_prep.job  # noqa: F401

    gc.freeze()
    gc.enable()
    sdk_worker_main.main(sys.argv)
