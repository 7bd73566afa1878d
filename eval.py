"""The same as `jumpflow eval`. Run it with --help for the keys."""

import sys

from jumpflow.cli import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
