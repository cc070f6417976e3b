"""FlashAttention 4's own choice of a backward for Blackwell, for each setting that the kernel table lists."""

import pytest
import torch

from megatron_pp.autotune.table import TABLE
from megatron_pp.kernels.attention import flash_attention
from megatron_pp.kernels.problem import BACKWARD, AttentionShape, Problem


@pytest.mark.parametrize("widths", [(64, 64), (128, 128), (192, 128), (256, 256)])
def test_each_setting_is_another_kernel_and_needs_no_fact_about_a_pack(monkeypatch, widths):
    flash_attention.load_flash4()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (10, 0))
    for heads in (1, 2, 3, 4, 6, 7, 8, 12, 16):
        problem = Problem(None, torch.device("cuda", 0), None, AttentionShape(heads, 1, *widths), BACKWARD)
        settings = [flash_attention.PACK_GQA[each.setting] for each in TABLE["attention"].candidates("flash4", problem)]
        configs = [flash_attention._backward_config(100, heads, 1, *widths, False, False, each) for each in settings]
        sharing = [(config.pack_factor, config.head_loop) for config in configs]
        assert len(set(sharing)) == len(settings), heads
        assert sharing[settings.index(0)] == (1, False), heads
