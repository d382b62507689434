"""The same as `foldnet eval`, as a script for `python`."""

import sys

from foldnet_launcher import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
