"""Run `cenn edges`: python scripts/detect_edges.py INPUT... -o DIR [OPTIONS]."""

import sys

from cenn.cli import main

if __name__ == "__main__":
    main(["edges", *sys.argv[1:]])
