"""Train on Slurm: `python launch/submit.py RECIPE [key=value ...] [--cluster FILE] [--dry-run]`."""

import sys

from facedist.cli.main import main

if __name__ == "__main__":
    main(["submit", *sys.argv[1:]])
