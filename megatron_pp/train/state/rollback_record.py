"""The format of rollbacks.json, the file in a run's folder that lists its rollbacks after loss spikes."""

import msgspec

from megatron_pp.train.state.loss_spikes import Rollback

ROLLBACKS_FILE = "rollbacks.json"


class Rollbacks(msgspec.Struct):
    version: int = 1
    rollbacks: list[Rollback] = []
