"""Adds the `--short` flag that every benchmark has."""

import argparse


def parse_with_short_form(parser: argparse.ArgumentParser, **short_defaults: object) -> argparse.Namespace:
    """Parses the arguments. Under `--short`, these replace the defaults. A flag that is given still wins."""
    parser.add_argument("--short", action="store_true", help="take under three minutes")
    if parser.parse_args().short:
        parser.set_defaults(**short_defaults)
    return parser.parse_args()
