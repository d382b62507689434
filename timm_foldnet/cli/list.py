"""Show the checkpoints that come with the package.

example:
  foldnet list
"""

import argparse
import json

from timm_foldnet import terminal
from timm_foldnet.tables import padded


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print their full records")


def run(args: argparse.Namespace) -> None:
    from timm_foldnet.models.weights import shipped
    from timm_foldnet.zoo import cards

    records = cards.in_order(shipped())
    if args.json:
        print(json.dumps(records, indent=2))
        return
    rows, columns = cards.table_rows(records), terminal.width()
    if columns:
        print(terminal.fitted_table(rows, columns))
    else:
        print("\n".join("  ".join(row).rstrip() for row in padded(rows)))
