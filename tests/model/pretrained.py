"""Small pretrained models, and their configs, for comparisons with transformers."""

from megatron_pp import MoEConfig
from tests.helpers import tiny_model
from tests.references import FAMILIES, save_reference


def first_layers(family, count=2):
    """Returns the changes that keep a reference model's first layers. Two have every kind of mixer and MLP in it."""
    changes = {"num_hidden_layers": count}
    if layer_types := FAMILIES[family][1].get("layer_types"):
        changes["layer_types"] = layer_types[:count]
    return changes


def save_two_layers(folder, family="llama", **changes):
    return save_reference(folder, family, changes=first_layers(family) | changes)


def save_layers_for(layout, folder, family):
    """Saves two layers, or four if `layout` has the four stages of a V-shaped schedule."""
    return save_reference(folder, family, changes=first_layers(family, 4 if layout.get("schedule") == "zbv" else 2))


def without_balancing(folder, **changes):
    """Returns the config of a saved model without load balancing, since transformers' loss has no term for that."""
    return tiny_model(pretrained=str(folder), moe=MoEConfig(aux_loss_coeff=0, bias_update_rate=0), **changes)
