"""Lists the parameters of an experiment for the memory model, with the optimizer state that each one has."""

from megatron_pp.experiment.experiment import Experiment
from megatron_pp.optim.distributed_optimizer import state_names
from megatron_pp.optim.whole_matrices import is_updated_whole
from megatron_pp.outline import Outline
from megatron_pp.parallel.cost_model.parameter_inventory import Inventory


def inventory_of(exp: Experiment) -> Inventory:
    cfg = exp.optim_cfg
    whole_tensors = 2 + len(cfg.optimizer.state) if cfg.optimizer else 1  # Muon needs only the update
    return Inventory(
        Outline(exp.model_cfg),
        lambda declaration: len(state_names(cfg, declaration)),
        lambda declaration: whole_tensors if is_updated_whole(cfg, declaration) else 0,
    )
