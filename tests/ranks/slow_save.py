"""slow_save.py RECIPE [key=value ...]: a run in which rank 1 takes several steps to write each checkpoint."""

import sys
import time

from facedist.checkpoint import saver
from facedist.config.loader import load_config
from facedist.distributed import join_world
from facedist.training.preemption import StopRequest
from facedist.training.run import train_in

with join_world() as world:
    write = saver.write_tensors
    saver.write_tensors = lambda *arguments: time.sleep(world.rank) or write(*arguments)
    assert train_in(world, load_config(sys.argv[1], sys.argv[2:]), StopRequest()) == 0
