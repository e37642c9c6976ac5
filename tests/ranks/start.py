"""start.py COUNT PROGRAM [ARGUMENT ...]: another of these programs, on that many ranks."""

import sys

from facedist.training.launch import run_ranks

sys.exit(run_ranks([sys.executable, *sys.argv[2:]], int(sys.argv[1])))
