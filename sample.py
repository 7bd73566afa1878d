"""The same as `jumpflow sample`. Run it with --help for the keys."""

import sys

from jumpflow.cli import main

if __name__ == "__main__":
    main(["sample", *sys.argv[1:]])
