"""Wrote files.tar.xz: a user's folder as commit 018aa30 left it, with what that commit read or computed in expected/.

The archive stands for what users have on disk, so never write it again. This script records how it was made:

    mkdir /tmp/018aa30 && git archive 018aa30 | tar -x -C /tmp/018aa30
    PYTHONPATH=/tmp/018aa30 python tests/released/018aa30/write.py
"""

import contextlib
import io
import itertools
import json
import os
import random
import shutil
import tarfile
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

import megatron_pp as mpp
from megatron_pp import cli
from megatron_pp.checkpoint.manifest import Manifest
from megatron_pp.data import token_cache
from megatron_pp.data.indexed import IndexedStream
from megatron_pp.plan import auto_record

HERE, FOLDER = Path(__file__).absolute().parent, Path("/tmp/fixture")
WORDS = [first + second for first in "abcde" for second in "vwxyz"]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
TEXT = "paths=text.jsonl"
PARENT = ["small.py", TEXT, "tokenizer=words", "rope_theta=3", "val_fraction=0.1", "output_dir=parent"]

# Each is stopped after step 3, except the one that finishes.
DEFAULT_FOLDER_RUNS = {
    "changed_lr": ["small.py", TEXT, "lr=0.02"],
    "token_files": ["small.py", "paths=store/text"],
    "init_from": ["small.py", TEXT, "init_from=parent"],
    "other_tokenizer": ["small.py", TEXT, "init_from=parent", "tokenizer=reversed_words"],
    "lora": ["small.py", TEXT, "pretrained=mixture", "lora.rank=2"],
    "yarn": ["yarn.py", TEXT],
    "long_chats": ["small.py", "paths=long_chats.jsonl", "tokenizer=words"],
    "splits": ["small.py", "paths=splits", "tokenizer=words"],
    "plug_in": ["small.py", "data_cfg.source=stored_sums", "data_cfg.source.below=7"],
    "finished": ["small.py", TEXT, "tokenizer=words", "seed=5"],
    "reference": ["small.py", TEXT, "init_from=parent", "rope_theta=3", "trainer_cfg.loss=stored_tethered", "seed=6"],
    "mirror": ["small.py", TEXT, "tokenizer=words", "checkpoint_cfg.mirror=mirror", "seed=7"],
    "auto_layout": ["small.py", TEXT, "tokenizer=words", "parallel.auto=true", "seed=8"],
    "pinned_kernel": ["small.py", TEXT, "tokenizer=words", "kernels.attention=masked", "seed=9"],
    "url": ["small.py", "paths=stored://store/text", "cache_dir=url_cache", "url_cache_gb=0.0005"],
}
ROLLBACK = [
    *("small.py", "data_cfg.source=stored_spike", "train_iters=32", "checkpoint_cfg.interval=24", "lr=0.05"),
    *("rollback_on_spike=true", "spike_steps=2", "output_dir=rolled_back"),
]
OUTPUTS = {
    "data": ["data", "parent", "--step=2", "--json"],
    "report": ["report", "parent"],
    "report_of_rollback": ["report", "rolled_back"],
}
EVALUATIONS = {
    "held_out": ["eval", "parent"],
    "named_sets": ["eval", "average", "--data=text=splits/test.jsonl", "--data=chats=chats.jsonl", "seq_len=24"],
}


def command(*arguments):
    """Runs `megatron-pp`, and returns what it printed."""
    with contextlib.redirect_stdout(printed := io.StringIO()):
        cli.main(list(arguments))
    return printed.getvalue()


def write_records(path, records):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def save_tokenizer(folder, words):
    vocab = {token: number for number, token in enumerate(["</s>", "?", *words])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(["</s>", "<user>", "<assistant>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)


def write_inputs():
    dice = random.Random(0)

    def text(most):
        return " ".join(dice.choices(WORDS, range(1, 26), k=dice.randint(2, most)))

    def chat(most):
        return {"messages": [{"role": role, "content": text(most)} for role in ("user", "assistant")]}

    for name, count in (("text", 60), ("splits/train", 30), ("splits/test", 30), ("store/text", 800)):
        write_records(f"{name}.jsonl", [{"text": text(20)} for _ in range(count)])
    write_records("chats.jsonl", [chat(4) for _ in range(6)])
    write_records("long_chats.jsonl", [chat(20) for _ in range(40)])
    save_tokenizer("words", WORDS)
    save_tokenizer("reversed_words", WORDS[::-1])
    command("preprocess", "store/text.jsonl", "--tokenizer=words", "--output=store/text", "--workers=1")
    command("preprocess", "chats.jsonl", "--tokenizer=words", "--output=masked", "--workers=1")
    os.remove("store/text.jsonl")

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "initializer_range": 0.5}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    for folder, config in {
        "llama": transformers.LlamaConfig(vocab_size=256, **sizes),  # it gets no tokenizer
        "mixture": transformers.MixtralConfig(vocab_size=32, num_local_experts=4, **sizes),
    }.items():
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    save_tokenizer("mixture", WORDS)


def continued_curve(arguments, folder):
    """Runs the command to its end, and then puts back what was there."""
    shutil.copytree(FOLDER, backup := FOLDER.with_name("fixture_backup"))
    command("train", *arguments)
    lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    shutil.rmtree(FOLDER)
    os.chdir(backup.rename(FOLDER))
    return lines


def write_runs():
    command("train", *PARENT, "exit_at_iter=3")
    command("train", *PARENT)
    command("average", "parent/checkpoints/step_3", "parent/checkpoints/step_6", "--output=average")
    shutil.rmtree("parent/checkpoints/step_3")
    runs = {}
    for name, arguments in DEFAULT_FOLDER_RUNS.items():
        before = set(Path("runs").glob("*"))
        command("train", *arguments, *([] if name == "finished" else ["exit_at_iter=3"]))
        (folder,) = set(Path("runs").glob("*")) - before
        runs[name] = {"command": arguments, "folder": str(folder)}

    # The job ends just after its rollback, so that only rollbacks.json knows of that.
    real = mpp.PackedModel.forward_backward

    def until_rolled_back(*arguments, **options):
        if Path("rolled_back/rollbacks.json").exists():
            raise mpp.MegatronPPError("the node was lost")
        return real(*arguments, **options)

    with mock.patch.object(mpp.PackedModel, "forward_backward", until_rolled_back), contextlib.suppress(SystemExit):
        command("train", *ROLLBACK)
    runs["rollback"] = {"command": ROLLBACK, "folder": "rolled_back"}

    folder = Path(runs["auto_layout"]["folder"])
    failure = auto_record.OutOfMemory("H100 with 80 GB", "dp=8", 7e10)  # as an earlier start on GPUs would leave it
    auto_record.write_record(folder, auto_record.read_record(folder).with_failure(failure))
    for run in runs.values():
        run["curve"] = continued_curve(run["command"], run["folder"])
        run["config"] = asdict(mpp.Experiment.from_yaml(Path(run["folder"], "config.yaml")))
    return runs


def logits_of_weights(runs):
    """By the folder of the checkpoint or adapter."""
    lora, ids = runs["lora"]["folder"], [torch.arange(16)[None]]
    reference = f"{runs['reference']['folder']}/checkpoints/reference"
    logits = {}
    for folder in ("parent/checkpoints/step_6", "average", reference, f"{lora}/checkpoints/step_3"):
        model = mpp.PackedModel(Manifest.read(Path(folder)).saved_model_cfg(), init_weights=False)
        model.load_checkpoint(folder, weights_only=True)
        (logits[folder],) = model.forward(ids)
    adapter = mpp.LoRAConfig(adapter=f"{lora}/adapters/step_3")
    cfg = mpp.MegatronPPModelConfig(pretrained="mixture", lora=adapter, params_dtype="float32", compile=None)
    (logits[adapter.adapter],) = mpp.PackedModel(cfg).forward(ids)
    return logits


def tokens_in(prefix):
    stream = IndexedStream(Path(prefix), str(prefix))
    spans = list(itertools.pairwise(stream.document_starts(0, stream.num_documents + 1)))
    masks = [stream.read_mask(*span).tolist() for span in spans] if Path(f"{prefix}.mask").exists() else None
    return {"documents": [stream.read(*span).tolist() for span in spans], "masks": masks}


def write_cache_entry(name):
    """An entry is named after a key with its file's path and time, so the tests need that key to rename it."""
    before = set(Path("cache").glob("*/"))
    with mock.patch.object(token_cache, "_digest", wraps=token_cache._digest) as digest:
        command("train", "small.py", f"paths={name}", "cache_dir=cache", "train_iters=0", "output_dir=scratch")
    shutil.rmtree("scratch")
    (entry,) = set(Path("cache").glob("*/")) - before
    return {"entry": entry.name, "key": json.loads(digest.call_args_list[0].args[0]), **tokens_in(entry / "tokens")}


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    FOLDER.mkdir()
    os.chdir(FOLDER)
    os.environ["XDG_CACHE_HOME"] = str(FOLDER / "user_cache")
    recipes = [shutil.copy(HERE / name, name) for name in ("small.py", "yarn.py")]
    write_inputs()
    runs = write_runs()
    expected = {
        "runs": runs,
        "masked": tokens_in("masked"),
        "cache": {name: write_cache_entry(name) for name in ("text.jsonl", "chats.jsonl")},
        "outputs": {name: {"command": words, "printed": command(*words)} for name, words in OUTPUTS.items()},
        "evaluations": EVALUATIONS,
    }
    os.mkdir("expected")
    for name, arguments in EVALUATIONS.items():
        command(*arguments, f"--output=expected/{name}.json")
    save_file(logits_of_weights(runs), "expected/logits.safetensors")
    Path("expected/values.json").write_text(json.dumps(expected))
    with tarfile.open(HERE / "files.tar.xz", "w:xz") as archive:
        for name in sorted(set(os.listdir()) - {*recipes, "user_cache", "__pycache__"}):
            archive.add(name, filter=anonymous)
    shutil.rmtree(FOLDER)


if __name__ == "__main__":
    with mock.patch("socket.gethostname", return_value="node1"):
        main()
