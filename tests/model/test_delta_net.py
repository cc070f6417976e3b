"""The gated delta net, against transformers' modules and against one process."""

from dataclasses import dataclass

import pytest
import torch
from transformers import Qwen3_5TextConfig, Qwen3NextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

import megatron_pp as mpp
from megatron_pp import CompileConfig, ConfigError, PackedModel, ParallelConfig
from megatron_pp.config.kernels import KernelsConfig
from megatron_pp.config.mixers import LinearAttentionConfig
from megatron_pp.device.accelerator import HOST
from megatron_pp.kernels.linear import matmul
from megatron_pp.model.mixers.gated_delta_net import GatedDeltaNet
from megatron_pp.model.modules.pack import Pack
from tests.helpers import OPTIM, random_batch, tiny_model

HIDDEN, SIZES = (
    32,
    LinearAttentionConfig(num_key_heads=2, num_value_heads=6, key_head_dim=8, value_head_dim=12, conv_width=4),
)


def ours_and_theirs(interleaved):
    """With the same weights. Also returns which of their parameters are stacked in each of ours."""
    config, module = (
        (Qwen3NextConfig, Qwen3NextGatedDeltaNet) if interleaved else (Qwen3_5TextConfig, Qwen3_5GatedDeltaNet)
    )
    sizes = {f"linear_{name}": size for name, size in vars(SIZES).items() if name != "conv_width"}
    torch.manual_seed(0)
    theirs = module(config(hidden_size=HIDDEN, rms_norm_eps=1e-3, linear_conv_kernel_dim=4, **sizes), 0)
    ours = GatedDeltaNet(HIDDEN, SIZES, 1e-3, interleaved)
    fused = {"qkvz": ["qkvz"], "ba": ["ba"]} if interleaved else {"qkvz": ["qkv", "z"], "ba": ["b", "a"]}
    parts = {f"{name}.weight": [getattr(theirs, f"in_proj_{n}").weight for n in names] for name, names in fused.items()}
    parts |= {"conv.weight": [theirs.conv1d.weight], "out.weight": [theirs.out_proj.weight]}
    for name in ("A_log", "dt_bias", "norm.weight"):
        parts[name] = [torch.nn.init.normal_(theirs.get_parameter(name), -1.0, 1.5)]
    ours.load_state_dict({name: torch.cat(each) for name, each in parts.items()})
    return ours, theirs, parts


@pytest.mark.parametrize("interleaved", [False, True])
def test_packed_documents_equal_transformers_on_each_alone(interleaved):
    ours, theirs, parts = ours_and_theirs(interleaved)
    lengths, x, grad = [70, 2, 18, 90], torch.randn(2, 90, HIDDEN, requires_grad=True), torch.randn(2, 90, HIDDEN)
    found = ours(x, Pack.of(torch.repeat_interleave(torch.tensor(lengths)).view(2, -1), HOST))
    expected = torch.cat([theirs(each) for each in x.view(1, -1, HIDDEN).split(lengths, 1)], 1).view(x.shape)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, grad, retain_graph=True) for y in (found, expected)))
    torch.autograd.backward([found, expected], [grad, grad])
    for name, parameter in ours.named_parameters():
        wanted = torch.cat([each.grad for each in parts[name]])
        assert (parameter.grad - wanted).norm() < 2e-5 * wanted.norm(), name


@torch.no_grad()
@pytest.mark.parametrize("pieces", [[67, 1, 1, 5, 1], [1, 1, 1, 1, 1]])
def test_cached_decoding_equals_transformers_on_the_whole_text(pieces):
    ours, theirs, _ = ours_and_theirs(False)
    x, cache = torch.randn(2, sum(pieces), HIDDEN), {}
    found = [ours(new, Pack.of(torch.zeros(new.shape[:2]), HOST)._replace(cache=cache)) for new in x.split(pieces, 1)]
    torch.testing.assert_close(torch.cat(found, 1), theirs(x))


@dataclass
class Delta(mpp.MixerPlugIn, tag="delta_net_under_test"):
    def build(self, cfg, layer):
        return GatedDeltaNet(cfg.hidden_size, SIZES, cfg.norm_eps, interleaved=layer == 1)


def two_steps(**changes):
    """The loss and the gradient norm of each, on documents of other lengths, and then the count of graphs."""
    model, found = PackedModel(tiny_model(num_layers=2, mixer=Delta(), **changes), OPTIM), []
    for step in range(2):
        found += [model.forward_backward([random_batch(step, documents=2 + step)]).loss]
        found += [model.optimizer_step().grad_norm]
    return found, model.compiled_graphs


def split_steps(tp, cp):
    return two_steps(parallel=ParallelConfig(tp=tp, cp=cp))[0]


# Under tp=2 a rank has 3 of the 6 value heads, so cp=2 divides their columns. Alone, cp=4 divides heads and columns.
@pytest.mark.parametrize(("tp", "cp"), [(2, 2), (1, 4)])
def test_tensor_and_context_parallelism_equal_one_process(ranks, tp, cp):
    assert ranks.run(4, split_steps, tp, cp)[0] == pytest.approx(two_steps()[0], rel=1e-5)


def test_a_recomputed_block_compiles_whole_and_once():
    found, graphs = two_steps(compile=CompileConfig(backend="aot_eager", fullgraph=True), recompute="full")
    assert found == pytest.approx(two_steps()[0], rel=1e-5)
    assert graphs == 2  # one for each layout of the weights


def test_a_cp_that_divides_neither_heads_nor_columns_is_refused():
    with pytest.raises(ConfigError, match=r"cp=8 does not divide the 36 value features .* use cp=1, 2, 3, 4, 6"):
        GatedDeltaNet(HIDDEN, SIZES, 1e-6).check_split(ParallelConfig(tp=2, cp=8))


def test_the_narrow_projection_stays_out_of_fp8_and_of_its_rule_for_widths():
    sizes = {
        "layer_types": ["linear_attention"],
        "linear_attention": LinearAttentionConfig(
            num_key_heads=1, num_value_heads=2, key_head_dim=16, value_head_dim=16
        ),
    }
    settings = {"fp8": True, "params_dtype": "bfloat16", "kernels": KernelsConfig(fp8_linear="torch")}
    (stage,) = PackedModel(tiny_model(num_layers=1, family="qwen3_5_text", **sizes, **settings)).stages.values()
    mixer = stage.module.get_submodule("layers.0.attention")
    assert mixer.ba.matmuls.project is matmul.project is not mixer.qkvz.matmuls.project
