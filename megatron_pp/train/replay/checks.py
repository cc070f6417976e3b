"""A check of every card: the copies of weights, products with known answers, and trials that all must agree on."""

import torch

from megatron_pp.config.dtypes import to_dtype
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.kernels.collectives import without_peers
from megatron_pp.packed_model import PackedModel
from megatron_pp.seeds import derive_seed
from megatron_pp.train.replay.agreement import disagreement
from megatron_pp.train.replay.copies import Copies
from megatron_pp.train.replay.faults import Fault, error_for
from megatron_pp.train.replay.insides import rank_model_of
from megatron_pp.train.replay.known_answers import wrong_product
from megatron_pp.train.replay.trials import Trials
from megatron_pp.train.replay.watching import PassWatch

# As shares of the usual size of a result. See "False alarms" in docs/reference/silent_data_corruption.md.
_TOLERANCES = {torch.float32: 2**-7, torch.bfloat16: 2**-1}
_FP8_TOLERANCE = 2.0


class CardChecks:
    """Every rank calls each method. A check leaves no trace in the model, its optimizer or its random state."""

    def __init__(self, exp: Experiment, model: PackedModel) -> None:
        self._exp, self._mesh, self._model = exp, model.mesh, rank_model_of(model)
        self.copies, self.watch = Copies(self._model, model.mesh), PassWatch(self._model, model.mesh)
        cfg = model.model_cfg
        self._tolerance = _FP8_TOLERANCE if cfg.fp8 else _TOLERANCES[to_dtype(cfg.params_dtype)]

    def require_sound(self, step: int) -> None:
        """Raises FaultyRankError on every rank if any card fails."""
        seed, of_copies = derive_seed(self._exp.trainer_cfg.seed, "replay", step), self.copies.compare()
        if of_copies and of_copies.is_decided:
            raise error_for(of_copies, step, self._mesh)
        # Autograd's own thread for a GPU would not know that this one is without peers.
        with without_peers(), torch.autograd.set_multithreading_enabled(False):
            fault = self._wrong_products(seed) or self._disagreement(seed) or of_copies
        if fault:
            raise error_for(fault, step, self._mesh)

    def _wrong_products(self, seed: int) -> Fault | None:
        mesh, pack, own = self._mesh, self.watch.pack, None
        with mesh.failing_together():
            if pack is not None:
                own = wrong_product(self._model, (pack.is_real.shape[0], pack.is_real.shape[1]), seed, mesh.device)
        if not (first := mesh.first_of(own)):
            return None
        return Fault([rank for rank, fails in enumerate(mesh.gather(own is not None)) if fails], first.value)

    def _disagreement(self, seed: int) -> Fault | None:
        mesh, pack, has_own_loss = self._mesh, self.watch.pack, self._exp.trainer_cfg.loss is not None
        (minus_rows,) = mesh.highest(-torch.inf if pack is None else -len(pack.is_real))

        def trials_of(number: int) -> Trials | None:
            if pack is None:
                return None
            return Trials(self._model, mesh, pack, -int(minus_rows), has_own_loss, derive_seed(seed, number))

        return disagreement(trials_of, self._tolerance, mesh)
