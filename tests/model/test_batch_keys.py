"""A micro-batch means what it means to transformers, and no key that could change what is learnt is passed over."""

from dataclasses import dataclass

import pytest
import torch
import transformers
from transformers.masking_utils import find_packed_sequence_indices

from megatron_pp import DataError, DataPlugIn, DataSource, PackedModel, ParallelConfig
from megatron_pp.model.micro_batch import MicroBatch
from tests.helpers import OPTIM, VOCAB, error_of, random_batch, run, tiny_model, train
from tests.model.pretrained import save_two_layers, without_balancing
from tests.train.plug_ins import plugged_experiment

LENGTHS = [5, 1, 9, 3]
IDS = random_batch(0, rows=1, length=sum(LENGTHS))["input_ids"]
SEQUENCES = IDS.split(LENGTHS, dim=1)


def flattened():
    """All that transformers' collator can say of the sequences, with the labels shifted as its loss shifts them."""
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collate([{"input_ids": each[0]} for each in SEQUENCES])
    return batch | {"shift_labels": torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)}


def packings():
    batch = flattened()
    alone = [{key: batch[key]} for key in ("position_ids", "seq_idx", "cu_seq_lens_q")]
    others = [
        {"cu_seqlens": batch["cu_seq_lens_q"][None]},
        {"position_ids": batch["position_ids"] + 2, "attention_mask": torch.ones_like(IDS)},
    ]
    return [batch, *({"input_ids": IDS} | keys for keys in alone + others)]


def results_of_every_method(cfg, batches):
    model = PackedModel(cfg, OPTIM)
    losses = [model.evaluate(batches), model.forward_backward(batches)]
    return model.forward(batches), model.logprobs(batches), losses, model.optimizer_step().grad_norm


@pytest.mark.parametrize(
    ("family", "world_size", "layout"),
    [
        ("llama", 1, {}),
        ("gpt-oss", 1, {}),
        ("deepseek-v3", 1, {}),
        ("qwen3-next", 4, {"pp": 2, "cp": 2}),
        ("mistral-window", 4, {"tp": 2, "cp": 2}),
    ],
)
def test_every_way_to_pack_equals_the_sequences_alone_in_transformers(tmp_path, ranks, family, world_size, layout):
    reference, batches = save_two_layers(tmp_path, family), packings()
    logits = [reference(each, use_cache=False).logits for each in SEQUENCES]
    picked = [
        torch.nn.functional.pad(own[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0], (0, 1))
        for own, ids in zip(logits, SEQUENCES, strict=True)
    ]
    count = sum(LENGTHS) - len(LENGTHS)
    (loss := -torch.cat(picked, dim=1).sum() / count).backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in reference.parameters()]).item()

    cfg = without_balancing(tmp_path, parallel=ParallelConfig(**layout))
    outputs, logprobs, losses, grad_norm = ranks.run(world_size, results_of_every_method, cfg, batches)[-1]
    torch.testing.assert_close(outputs, [torch.cat(logits, dim=1)] * len(batches), atol=1e-3, rtol=0)
    torch.testing.assert_close(logprobs, [torch.cat(picked, dim=1)] * len(batches), atol=1e-3, rtol=0)
    assert losses == [(pytest.approx(loss.item(), rel=1e-5), count * len(batches))] * 2
    assert grad_norm == pytest.approx(norm, rel=1e-3)


def test_any_positions_start_the_documents_that_they_start_in_transformers():
    steps = torch.tensor([1, 1, 1, 0, 2, -3])[torch.randint(6, (50, 12), generator=torch.Generator().manual_seed(0))]
    positions = 40 + steps.cumsum(1)
    batch = MicroBatch.check({"input_ids": torch.ones_like(positions), "position_ids": positions}, VOCAB)
    assert torch.equal(batch.document_ids, find_packed_sequence_indices(positions))


@pytest.mark.parametrize(
    ("keys", "documents"),
    [
        ({"position_ids": [[1, 1, 0, 1, 2, 3]], "attention_mask": [[0, 0, 1, 1, 1, 1]]}, [[-1, -1, 0, 0, 0, 0]]),
        ({"position_ids": [[0, 1, 0, 0, 1, 0]], "attention_mask": [[1, 1, 0, 1, 1, 0]]}, [[0, 0, -1, 1, 1, -1]]),
        ({"position_ids": [[0, 1, 2, 50, 51, 52]], "attention_mask": [[1] * 6]}, [[0] * 6]),
        ({"position_ids": [[0, 1, 2, 0, 1, 2]], "document_ids": [[7] * 6]}, [[7] * 6]),
        ({"position_ids": [[0, 1, 0]], "attention_mask": None}, [[0, 0, 1]] * 2),
        ({"cu_seqlens": [0, 1, 3, 3, 6], "is_causal": True}, [[0, 1, 1], [0, 0, 0]]),
        ({"document_ids": [[4, -1, 4]], "attention_mask": [[1, 0, 1]]}, [[4, -1, 4]]),
        ({"seq_lens": [3, 3]}, [[0, 0, 0]] * 2),
    ],
)
def test_padding_and_stated_documents_are_not_taken_for_restarts(keys, documents):
    batch = MicroBatch.check({"input_ids": torch.ones_like(torch.tensor(documents))} | keys, VOCAB)
    assert batch.document_ids.tolist() == documents
    assert MicroBatch.check(batch.for_callback(torch.device("cpu")), VOCAB).document_ids.tolist() == documents


@pytest.fixture(scope="module")
def model():
    return PackedModel(tiny_model(num_layers=1), OPTIM)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"attention_mask": [[1, 0, 1, 1]]}, "attention_mask has a 0 between two tokens"),
        ({"attention_mask": [[1, 1, 2, 2]]}, "attention_mask holds 2"),
        ({"attention_mask": [[0.0, 0.0, 0.0, -torch.inf]]}, "attention_mask holds -inf"),
        *(({"cu_seqlens": bad}, "cu_seqlens must be") for bad in ([0, 3], [2, 4], [0, 3, 2, 4], [0, 4, 5], [], "a")),
        ({"cu_seq_lens_q": [0, 2, 4], "cu_seq_lens_k": [0, 4]}, "cu_seq_lens_q and cu_seq_lens_k start documents at"),
        ({"document_ids": [[0] * 4], "seq_idx": [[0, 0, 1, 1]]}, "document_ids and seq_idx start documents at"),
        ({"targets": [[2, 3, 4, 5]], "shift_labels": [[2, 3, 4, -100]]}, "targets and shift_labels differ"),
        ({"seq_lengths": [2, 2]}, "has seq_lengths, which is not read"),
        ({"packed_seq_params": object()}, "has packed_seq_params, which is not read"),
        ({"inputs_embeds": torch.zeros(1, 4, 32)}, "has inputs_embeds"),
        ({"is_causal": False}, "has is_causal"),
    ],
)
def test_every_method_refuses_by_name_what_it_cannot_honour(model, keys, message):
    for method in (model.forward_backward, model.evaluate, model.forward, model.logprobs):
        with pytest.raises(DataError, match=message):
            method([{"input_ids": [[1, 2, 3, 4]]} | keys])


@pytest.mark.parametrize(
    "keys",
    [
        {"loss_mask": torch.tensor([[0, 0, 1, 1]])},
        {"completion_mask": torch.tensor([[False, False, True, True]])},
        {"loss_weights": torch.tensor([[1.0, 0.5, 1.0, 1.0]])},
        {"sample_weight": torch.tensor([2.0])},
        {"labels": torch.tensor([[-100, -100, 3, 4]]), "targets": torch.tensor([[2, 3, 4, -100]])},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_cross_entropy_refuses_a_mask_or_weights_and_a_callers_loss_gets_them(model, keys):
    batch, key, seen = {"input_ids": [[1, 2, 3, 4]], "source": "web"} | keys, next(iter(keys)), {}
    for method in (model.forward_backward, model.evaluate):
        with pytest.raises(DataError, match=f"has {key}, which cross-entropy does not read"):
            method([batch])
    result = model.evaluate([batch], logprob_loss_fn=lambda logprobs, given: seen.update(given) or logprobs.sum())
    assert torch.equal(seen[key], keys[key]) and seen["source"] == "web" and result.num_targets == 3
    assert model.logprobs([batch])[0].count_nonzero() == 3


@pytest.mark.parametrize("key", ["weights", "weight", "label_ids", "target_ids", "lm_labels"])
def test_other_names_for_a_mask_or_labels_are_refused_unless_they_describe_whole_sequences(model, key):
    ids = IDS.repeat(2, 1)
    assert f"has {key}," in error_of(model.evaluate, [{"input_ids": ids, key: ids % 2}])
    assert model.evaluate([{"input_ids": ids, key: torch.tensor([0, 1])}]) == model.evaluate([ids])


@pytest.mark.parametrize("mask", [[0, 0, 1, 1], [0, 1, 1, 0]], ids=["by input", "by target"])
def test_a_mask_that_the_targets_already_follow_may_stay(model, mask):
    batch = {"input_ids": [[1, 2, 3, 4]], "targets": [[-100, 3, 4, -100]]}
    assert model.evaluate([batch | {"loss_mask": [mask], "advantages": [0.3]}]) == model.evaluate([batch])


@dataclass
class Rollouts(DataPlugIn, tag="test_rollouts"):
    key: str
    values: list[int]

    def build(self, seq_len, seed, tokenizer):
        return DataSource([{"input_ids": [3, 9, 4, 7, 7, 2], self.key: self.values}])


def test_a_data_plug_in_packs_by_positions_and_is_refused_an_unread_mask(tmp_path):
    def experiment(key, values):
        return plugged_experiment(tmp_path / key, "train_iters=1", source=Rollouts(key, values))

    exp = experiment("position_ids", [0, 1, 0, 1, 2, 3])
    apart = [torch.tensor([[3, 9]]), torch.tensor([[4, 7, 7, 2]])]
    expected = PackedModel(exp.model_cfg, seed=exp.trainer_cfg.seed).evaluate(apart).loss
    assert run(exp)[0]["loss"] == pytest.approx(expected, rel=1e-5)
    assert "has loss_mask" in error_of(train, experiment("loss_mask", [0, 0, 0, 1, 1, 1]))
