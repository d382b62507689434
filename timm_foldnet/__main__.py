import sys

from timm_foldnet.cli import main

sys.exit(main())
