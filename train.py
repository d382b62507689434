"""The same as `foldnet train`, as a script for `accelerate launch`."""

import sys

from foldnet_launcher import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
