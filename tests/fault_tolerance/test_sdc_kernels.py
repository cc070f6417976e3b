"""The known-answer tests of the silent data corruption check, on a model in one process."""

import contextlib

import pytest
import torch

from megatron_pp import PackedModel
from megatron_pp.autotune.table import TABLE
from megatron_pp.errors import FaultyRankError
from megatron_pp.fault_tolerance.sdc import exact_matmuls
from megatron_pp.fault_tolerance.sdc.detector import SDCDetector
from megatron_pp.model.torch_compile import Compiler
from megatron_pp.parallel.partition.pipeline_stages import Workload
from tests.fault_tolerance.fault_injection import (
    OVERRIDES_FOR,
    TARGETS,
    FaultyKernel,
    FaultyMatmulUnit,
    replace_kernels,
)
from tests.helpers import BF16, OPTIM, random_batch, tiny_experiment


def model_with(*overrides, seq_len=16):
    cfg = tiny_experiment("unread", "unwritten", "num_layers=2", *overrides).model_cfg
    return PackedModel(cfg, OPTIM, workload=Workload(seq_len=seq_len, micro_batches=1))


@contextlib.contextmanager
def detector_under(fault, *overrides):
    model = model_with(*overrides, *OVERRIDES_FOR.get(TARGETS[fault.target][0], ()))
    with fault:
        fault.install(model)
        yield SDCDetector(model)


def test_faults_are_injected_into_every_operation_of_the_kernel_table():
    assert {operation for operation, _ in TARGETS.values()} == TABLE.keys()


@pytest.mark.parametrize("target", TARGETS)
def test_a_wrong_tile_is_found_in_the_kernel_that_has_it(target, caplog):
    fault = FaultyKernel(0, target)
    with detector_under(fault, BF16) as detector:
        detector.check(1)
        fault.is_active = True
        with pytest.raises(FaultyRankError, match=rf"at step 2, rank 0 .* the kernel \w+ for {TARGETS[target][0]}\b"):
            detector.check(2)
    assert "SDC" not in caplog.text


@pytest.mark.parametrize("target", ["linear forward", "linear input gradient", "weight gradient", "FP8 linear forward"])
def test_any_exponent_bit_of_one_element_of_a_dense_matmul_is_found(target):
    fault = FaultyKernel(0, target)
    with detector_under(fault, BF16) as detector:
        fault.is_active = True
        for bit in range(8):
            fault.exponent_bits = [bit]
            with pytest.raises(FaultyRankError, match="differed from the exact answer"):
                detector.check(bit)


def test_only_the_exact_matmuls_find_a_fault_that_the_fp32_reference_shares(monkeypatch):
    model = model_with()
    with_exact_matmuls = SDCDetector(model)
    monkeypatch.setattr(exact_matmuls, "OPERATIONS", ())
    model._model.kernels = {"linear": model._model.kernels["linear"]}
    with FaultyMatmulUnit(factor=256):
        SDCDetector(model).check(1)
        with pytest.raises(FaultyRankError, match="differed from the exact answer"):
            with_exact_matmuls.check(1)


class WrongOnce(FaultyKernel):
    def corrupt(self, tensor):
        super().corrupt(tensor)
        self.is_active = False


def test_one_wrong_result_is_a_warning_and_a_second_names_the_rank(caplog):
    fault = WrongOnce(0, "norm")
    with detector_under(fault) as detector:
        fault.is_active = True
        detector.check(1)
        assert "possible silent data corruption at step 1, on rank 0" in caplog.text
        detector.check(2)
        fault.is_active = True
        with pytest.raises(FaultyRankError, match="after another wrong result at step 1"):
            detector.check(3)


def test_an_error_just_past_the_tolerance_is_a_fault_only_if_the_kernel_has_done_better(caplog):
    model, scale = model_with(), [1.02]  # an error of about 0.01, where fp32 allows 0.003
    replace_kernels(model, "norm", lambda kernel: lambda *args: kernel(*args) * scale[0])
    detector = SDCDetector(model)
    detector.check(1)
    scale[0] = 1.0
    detector.check(2)
    assert "corruption" not in caplog.text
    scale[0] = 1.02
    with pytest.raises(FaultyRankError, match="for norm"):
        detector.check(3)


def test_a_test_that_runs_out_of_memory_is_skipped_with_one_warning(caplog):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError("no memory is left")

    model = model_with()
    replace_kernels(model, "norm", lambda _: out_of_memory)
    detector = SDCDetector(model)
    detector.check(1)
    detector.check(2)
    assert caplog.text.count("could not test the kernel torch for norm 32 (OutOfMemoryError") == 1


def test_a_check_draws_no_random_number_and_its_size_does_not_grow_with_the_sequence():
    def rows_given_to_the_norm(seq_len):
        model, rows = model_with(seq_len=seq_len), []
        replace_kernels(model, "norm", lambda kernel: lambda x, *rest: rows.append(len(x)) or kernel(x, *rest))
        state = torch.get_rng_state()
        SDCDetector(model).check(1)
        assert torch.equal(torch.get_rng_state(), state)
        return rows

    assert rows_given_to_the_norm(1024) == rows_given_to_the_norm(65536) != []


@pytest.mark.long
def test_a_check_of_a_compiled_kernel_adds_no_graph(monkeypatch, caplog):
    monkeypatch.setattr(Compiler, "compile", compiling_only_the_loss(Compiler.compile))
    model = model_with("model_cfg.compile=true", "kernels.loss=compiled", seq_len=512)
    model.forward_backward([random_batch(0, rows=1, length=512)])
    graphs = model.compiled_graphs
    SDCDetector(model).check(1)
    assert model.compiled_graphs == graphs > 0 and "SDC" not in caplog.text


def compiling_only_the_loss(compile):
    return lambda self, function: compile(self, function) if function.__module__.endswith("softmax") else function
