from megatron_pp.kernels.collectives import Peers
from megatron_pp.model.delta_core import DeltaCore


class SplitDeltaCore(DeltaCore):
    def __init__(self, whole: DeltaCore, peers: Peers) -> None:
        super().__init__()
