"""What CPU workers import. They are forked from one process that has done so once."""

import os

os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu")

from training.worker import entry

os.fsync = lambda _: None  # as in the tests' own process
entry.import_trainer()
