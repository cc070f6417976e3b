"""The parameters of an experiment, with the state that its optimizer keeps for them."""

from megatron_pp.experiment.experiment import Experiment
from megatron_pp.optim.sharded_optimizer import state_names
from megatron_pp.outline import Outline
from megatron_pp.parallel.inventory import Inventory


def inventory_of(exp: Experiment) -> Inventory:
    return Inventory(Outline(exp.model_cfg), lambda declaration: len(state_names(exp.optim_cfg, declaration)))
