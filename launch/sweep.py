"""Train a grid of settings: `python launch/sweep.py SWEEP [key=value ...] [--cluster FILE] [--jobs N]`."""

import sys

from facedist.cli.main import main

if __name__ == "__main__":
    main(["sweep", *sys.argv[1:]])
