"""Train under a launcher: `deepspeed launch/train.py RECIPE [key=value ...]`, or the same with torchrun."""

import sys

from facedist.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
