"""Time a recipe under a launcher: `deepspeed launch/bench.py RECIPE [key=value ...]`, or the same with torchrun."""

import sys

from facedist.cli.main import main

if __name__ == "__main__":
    main(["bench", *sys.argv[1:]])
