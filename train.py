"""The same as `jumpflow train`. Run it with --help for the keys."""

import sys

from jumpflow.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
