import copy
import json
import random
import shutil

import pytest
import torch

from megatron_pp import load_recipe
from megatron_pp.config.overrides.apply import apply_overrides
from tests.helpers import PP2, assert_same_curve, error_of, read_metrics, train
from tests.references import load_reference, save_reference

BETA, LR, END = 0.3, 1e-3, 255
SMALL = (
    "model_cfg.compile=None",
    "model_cfg.params_dtype=float32",
    "data_cfg.seq_len=40",
    "trainer_cfg.train_iters=10",
    "trainer_cfg.eval_interval=5",
    "trainer_cfg.global_batch_size=4",
    "trainer_cfg.heartbeat_timeout=None",
    "monitor_cfg.tensorboard=false",
)


def train_dpo(output_dir, *overrides):
    """Loads the recipe itself, since its classes cannot be sent to a rank."""
    train(apply_overrides(load_recipe("tiny_dpo"), [*SMALL, f"trainer_cfg.output_dir={output_dir}", *overrides]))
    return output_dir


@pytest.fixture(scope="module")
def pairs():
    rng = random.Random(0)
    return [
        {key: "".join(rng.choices("abcdefgh", k=rng.randint(1, 9))) for key in ("prompt", "chosen", "rejected")}
        for _ in range(8)
    ]


@pytest.fixture(scope="module")
def start(tmp_path_factory, pairs):
    """A model of transformers' with a vocabulary of bytes, and a file of pairs."""
    folder = tmp_path_factory.mktemp("dpo")
    model = save_reference(folder / "model")
    model.resize_token_embeddings(256, mean_resizing=False)
    model.save_pretrained(folder / "model")
    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return folder


@pytest.fixture(scope="module")
def settings(start):
    """Half of the pairs are held out, so that every step has the same four, whatever their order."""
    return (
        f"model_cfg.pretrained={start / 'model'}",
        "data_cfg.tokenizer=bytes",
        f"data_cfg.source.path={start / 'pairs.jsonl'}",
        "data_cfg.source.val_fraction=0.5",
        f"trainer_cfg.loss.beta={BETA}",
        f"optim_cfg.lr={LR}",
        "optim_cfg.warmup_iters=0",
        "optim_cfg.decay_style=constant",
    )


@pytest.fixture(scope="module")
def one_process(start, settings):
    return read_metrics(train_dpo(start / "run", *settings))


def response_logprob(model, prompt, response):
    ids = torch.tensor([*(prompt + response).encode(), END])
    logprobs = model(ids[None, :-1]).logits[0].log_softmax(-1)
    return logprobs[torch.arange(len(ids) - 1), ids[1:]][len(prompt) - 1 :].sum()


def plain_dpo(policy, reference, pairs):
    def reward(pair, key):
        texts = pair["prompt"], pair[key]
        return BETA * (response_logprob(policy, *texts) - response_logprob(reference, *texts))

    margins = torch.stack([reward(pair, "chosen") - reward(pair, "rejected") for pair in pairs])
    return -margins.sigmoid().log().mean()


def test_ten_steps_match_a_plain_implementation(start, pairs, one_process):
    policy, cfg = load_reference(start / "model"), load_recipe("tiny_dpo").optim_cfg
    reference = copy.deepcopy(policy).requires_grad_(False)
    optimizer = torch.optim.AdamW(
        policy.parameters(), LR, (cfg.adam_beta1, cfg.adam_beta2), cfg.adam_eps, weight_decay=0
    )
    assert len(one_process) == 10 and one_process[-1]["loss"] < one_process[0]["loss"] / 2
    for line in one_process:
        loss = plain_dpo(policy, reference, pairs[:4])
        optimizer.zero_grad()
        loss.backward()
        grad_norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), cfg.clip_grad)
        optimizer.step()
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-4)
        assert line["grad_norm"] == pytest.approx(grad_norm.item(), rel=1e-3)
    assert one_process[-1]["val_loss"] == pytest.approx(plain_dpo(policy, reference, pairs[4:]).item(), rel=1e-4)


def test_it_matches_one_process_in_a_pipeline_and_resumes_split_by_tensor_and_data(
    tmp_path, ranks, start, settings, one_process
):
    model = shutil.copytree(start / "model", tmp_path / "model")
    settings = tmp_path / "run", *settings, f"model_cfg.pretrained={model}"
    ranks.run(2, train_dpo, *settings, PP2, "trainer_cfg.micro_batch_size=1", "trainer_cfg.exit_at_iter=5")
    shutil.rmtree(model)
    ranks.run(4, train_dpo, *settings, "model_cfg.parallel.tp=2")
    assert_same_curve(read_metrics(tmp_path / "run"), one_process)


def test_it_learns_the_built_in_pairs(tmp_path):
    small = "model_cfg.num_layers=1", "model_cfg.hidden_size=32", "data_cfg.seq_len=96", "optim_cfg.lr=0.003"
    metrics = read_metrics(train_dpo(tmp_path, *small, "trainer_cfg.eval_iters=1"))
    assert metrics[0]["loss"] == pytest.approx(0.6931, abs=1e-4) and metrics[-1]["val_loss"] < 0.5


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "line 2: not valid JSON"),
        (
            json.dumps({"prompt": "\ud83d", "chosen": "b", "rejected": "c"}),
            "line 2: 'prompt' has half of a surrogate pair",
        ),
        ('{"prompt": "a", "chosen": "b"}', "line 2: it is not a pair"),
        (json.dumps({"prompt": "a" * 20, "chosen": "b", "rejected": "c"}), "line 2 needs 42 tokens"),
    ],
)
def test_a_bad_pair_is_reported_by_its_line(tmp_path, line, message):
    (tmp_path / "pairs.jsonl").write_text(f"\n{line}\n")
    assert message in error_of(train_dpo, tmp_path, f"data_cfg.source.path={tmp_path / 'pairs.jsonl'}")
