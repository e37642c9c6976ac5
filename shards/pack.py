"""Pack a data set into shards: `python shards/pack.py SOURCE OUT`, the same as `facedist pack`."""

import sys

from facedist.cli.main import main

if __name__ == "__main__":
    main(["pack", *sys.argv[1:]])
