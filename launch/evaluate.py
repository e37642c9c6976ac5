"""Score a model under a launcher: `deepspeed launch/evaluate.py MODEL BENCHMARK`, or the same with torchrun."""

import sys

from facedist.cli.main import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
