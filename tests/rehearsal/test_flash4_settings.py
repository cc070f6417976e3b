"""FlashAttention 4's own choice of a backward for Blackwell, for each setting that the kernel table lists."""

import pytest
import torch

from megatron_pp.kernels import flash
from megatron_pp.kernels.problem import BACKWARD, AttentionShape, Problem
from megatron_pp.kernels.table import TABLE


@pytest.mark.parametrize("widths", [(64, 64), (128, 128), (192, 128), (256, 256)])
def test_each_setting_is_another_kernel_and_needs_no_fact_about_a_pack(monkeypatch, widths):
    flash.load_flash4()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (10, 0))
    for heads in (1, 2, 3, 4, 6, 7, 8, 12, 16):
        problem = Problem(None, torch.device("cuda", 0), None, AttentionShape(heads, 1, *widths), BACKWARD)
        settings = [flash.PACK_GQA[each.setting] for each in TABLE["attention"].candidates("flash4", problem)]
        configs = [flash._backward_config(100, heads, 1, *widths, False, False, each) for each in settings]
        sharing = [(config.pack_factor, config.head_loop) for config in configs]
        assert len(set(sharing)) == len(settings), heads
        assert sharing[settings.index(0)] == (1, False), heads
