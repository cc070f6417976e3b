"""Reads a mirror.json that an earlier release wrote.

Version 1 has neither `experiment` nor `identity`. Both then read as None, and the mirror's newest checkpoint alone says
which experiment it belongs to.
"""

from typing import Any

from megatron_pp.migrations.config import upgrade_experiment


def upgrade_claim(claim: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of a mirror's own mirror.json, with its config in today's keys."""
    if isinstance(claim.get("experiment"), dict):
        return claim | {"experiment": upgrade_experiment(claim["experiment"])}
    return claim
