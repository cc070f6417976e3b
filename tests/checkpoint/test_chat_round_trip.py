"""A tiny model of each family learns a chat. In transformers, its export and its adapter give the answers and stop."""

import peft
import pytest
import torch
import transformers

from megatron_pp import cli
from tests.checkpoint.test_export_replaces_base import config_in, export, load_by_its_class, save_multimodal
from tests.helpers import run, tiny_experiment
from tests.references import save_reference
from tests.sft.published_templates import published_of, save_byte_tokenizer, templates
from tests.sft.test_chat import save_jsonl, tokens_and_masks, turns
from tests.sft.test_chat_templates import OPEN, SPEAKERS

CHAT = turns("Tide?", "At noon.", "Wind?", "Calm.")
TEMPLATES = {
    "llama": "llama3_2",
    "mistral-window": "mistral_nemo",
    "mixtral": "mistral",
    "qwen2": "qwen2_5",
    "qwen3": "qwen3",
    "qwen3-moe": "qwen3_instruct_2507",
    "qwen3-next": "qwen3_coder_next",
    "qwen3.5": "qwen3_5_think",
    "qwen3.5-moe": "qwen3_6",
    "gpt-oss": "gptoss",
    "deepseek-v3": "deepseekv3_v3",
    "glm4-moe": "glm4moe",
    "gemma3": "gemma3",
    "olmo2": "olmo3_instruct",
    "olmo3": "olmo3_instruct",
}
CASES = [*((name, False) for name in TEMPLATES), *((name, True) for name in ("qwen3.5", "qwen3.5-moe", "gemma3"))]
LORA = "model_cfg.lora={rank: 16, alpha: 16, modules_to_save: [lm_head]}"
SHORT_CHAT = "seq_len=96", "global_batch_size=1", "micro_batch_size=1"


def save_base(folder, family, is_multimodal, template, start, stops, layers=4):
    """Its config has the stops that the published model's has."""
    tokenizer = save_byte_tokenizer(folder, template, start, stops)
    changes = {
        "vocab_size": 320,
        "hidden_size": 64,
        "num_hidden_layers": layers,
        "bos_token_id": tokenizer.bos_token_id,
    }
    changes |= {"eos_token_id": tokenizer.convert_tokens_to_ids(list(stops))}
    changes |= {"sliding_window": 512} if family in ("mistral-window", "gpt-oss", "gemma3", "olmo3") else {}
    (save_multimodal if is_multimodal else save_reference)(folder, family, changes=changes)
    return folder


def tune(folder, base, *settings):
    path = save_jsonl(folder / "chats.jsonl", [{"messages": CHAT}])
    steps = "train_iters=120", "global_batch_size=2", "micro_batch_size=2", "optim_cfg.lr=5e-3", "val_fraction=0"
    seq_len = 384 if "strftime_now" in (base / "chat_template.jinja").read_text() else 256
    run(tiny_experiment(path, folder / "run", f"model_cfg.pretrained={base}", *steps, f"seq_len={seq_len}", *settings))
    return folder / "run"


def assert_answers_and_stops(model, tokenizer, stops):
    for index in (1, 3):
        prompt = tokenizer.apply_chat_template(CHAT[:index], add_generation_prompt=True, return_tensors="pt")
        with torch.no_grad():
            new = model.generate(**prompt, max_new_tokens=48, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        rendered = tokenizer.apply_chat_template(CHAT[: index + 1], tokenize=False)
        answer = rendered.removeprefix(tokenizer.decode(prompt["input_ids"][0])).rstrip()
        assert tokenizer.decode(new) == (answer if answer.endswith(stops) else f"{answer}<|user|>")


def check_round_trip(folder, base, stops, is_lora, *settings):
    tuned = tune(folder, base, *settings, *([LORA] if is_lora else []))
    exported = export(tuned, folder / "exported")
    assert config_in(exported)["architectures"] == config_in(base)["architectures"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
    assert_answers_and_stops(load_by_its_class(exported), tokenizer, stops)
    if is_lora:
        adapter = export(tuned, folder / "adapter", "--adapter-only")
        model = peft.PeftModel.from_pretrained(load_by_its_class(base), adapter)
        assert_answers_and_stops(model, transformers.AutoTokenizer.from_pretrained(adapter), stops)


@pytest.mark.long
@pytest.mark.parametrize("is_lora", [False, True])
@pytest.mark.parametrize(("family", "is_multimodal"), CASES)
def test_with_its_published_template(tmp_path, family, is_multimodal, is_lora):
    published, template = published_of(TEMPLATES[family]), templates()[TEMPLATES[family]]
    base = save_base(tmp_path / "base", family, is_multimodal, template, published.start, published.stops)
    check_round_trip(tmp_path, base, published.stops, is_lora)


def test_with_a_template_that_closes_no_turn(tmp_path):
    stops = "</s>", "<|user|>"
    base = save_base(tmp_path / "base", "llama", False, SPEAKERS + OPEN, "<s>", stops, layers=2)
    check_round_trip(tmp_path, base, stops, True, *SHORT_CHAT)


def test_an_adapter_brings_the_template_and_stop_that_its_base_lacks(tmp_path, capsys):
    stops = "</s>", "<|user|>"
    base = save_base(tmp_path / "base", "llama", False, "{{ messages[0].content }}", "<s>", stops)
    save_reference(
        base, "llama", changes={"vocab_size": 320, "hidden_size": 64, "num_hidden_layers": 2, "eos_token_id": 256}
    )
    save_byte_tokenizer(tmp_path / "tokenizer", SPEAKERS + OPEN, "<s>", stops)
    tuned = tune(tmp_path, base, LORA, *SHORT_CHAT, f"data_cfg.tokenizer={tmp_path / 'tokenizer'}")
    adapter = export(tuned, tmp_path / "adapter", "--adapter-only")
    model = load_by_its_class(base)
    model.generation_config = transformers.GenerationConfig.from_pretrained(adapter)
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)
    assert_answers_and_stops(peft.PeftModel.from_pretrained(model, adapter), tokenizer, stops)
    capsys.readouterr()
    cli.main(["generate", str(tuned), "--prompt=Tide?", "--max-new-tokens=1"])
    assert "plain text; --apply-chat-template" in capsys.readouterr().err
    cli.main(["generate", str(tuned), "--prompt=Tide?", "--apply-chat-template", "--temperature=0"])
    assert capsys.readouterr().out.endswith("At noon.\n")


CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "<é>"}}}
WITH_TOOLS = [
    {"role": "system", "content": "Be brief."},
    *turns("Tide?"),
    {"role": "assistant", "content": "Looking.", "tool_calls": [CALL, CALL]},
    {"role": "tool", "content": "4 m"},
    *CHAT[1:],
]
PAIR = {"prompt": CHAT[0]["content"], "response": CHAT[1]["content"]}


@pytest.mark.parametrize("tokenizer", ["bytes", "with a start token"])
@pytest.mark.parametrize(
    ("records", "messages", "variables"),
    [([PAIR], CHAT[:2], {}), ([{"messages": WITH_TOOLS, "tools": [CALL]}, PAIR], WITH_TOOLS, {"tools": [CALL]})],
)
def test_an_export_has_the_plain_format_of_training(tmp_path, capsys, tokenizer, records, messages, variables):
    """The last run has only plain text, and what its parent learnt still counts."""
    if tokenizer != "bytes":
        save_byte_tokenizer(tokenizer := str(tmp_path / "tokenizer"), None, "<s>", ["</s>"])
    path, text = save_jsonl(tmp_path / "a.jsonl", records), save_jsonl(tmp_path / "b.jsonl", [{"text": "plain"}])
    settings = f"tokenizer={tokenizer}", "vocab_size=258", "seq_len=320", "val_fraction=0", "train_iters=1"
    settings += "num_layers=1", "global_batch_size=1", "micro_batch_size=1"
    run(tiny_experiment(path, tmp_path / "parent", *settings))
    run(tiny_experiment(text, tmp_path / "child", *settings, f"init_from={tmp_path / 'parent'}"))
    theirs = transformers.AutoTokenizer.from_pretrained(export(tmp_path / "child", tmp_path / "exported"))
    (ids, mask), *_ = tokens_and_masks(path, tokenizer=tokenizer)
    assert theirs.apply_chat_template(messages, return_dict=False, **variables) == ids
    prompt = theirs.apply_chat_template(messages[:-1], return_dict=False, add_generation_prompt=True, **variables)
    assert prompt == ids[: len(mask) - mask[::-1].index(False)]
    cli.main(["preprocess", str(path), f"--tokenizer={tokenizer}", f"--output={tmp_path / 'tokens'}", "--workers=1"])
    assert tokens_and_masks(tmp_path / "tokens", tokenizer=str(tmp_path / "exported"))[0] == (ids, mask)
    capsys.readouterr()
    cli.main(["generate", str(tmp_path / "child"), "--prompt=Tide?", "--apply-chat-template", "--max-new-tokens=1"])
    asked = theirs.apply_chat_template(CHAT[:1], tokenize=False, add_generation_prompt=True)
    printed = capsys.readouterr()
    assert printed.out.startswith(asked.removeprefix("<s>")) and "--apply-chat-template" not in printed.err
    cli.main(["generate", str(tmp_path / "child"), "--prompt=Tide?", "--max-new-tokens=1"])
    assert "--apply-chat-template" in capsys.readouterr().err
