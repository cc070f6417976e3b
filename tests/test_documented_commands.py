"""Runs the commands of the README, the docs and the recipes' docstrings, for one short step without compiling.

A command that needs GPUs, the hub, a cluster or the reader's own files has only its arguments and overrides checked.
The tutorial has its own test, in test_tutorial.py.
"""

import contextlib
import io
import json
import re
import shlex
from pathlib import Path

import pytest

from megatron_pp import cli, load_recipe
from megatron_pp.config.overrides import apply_overrides
from megatron_pp.train.default_folder import default_folder
from megatron_pp.train.identity import Asked
from tests.helpers import ROOT

SHORT = "model_cfg.compile=None", "trainer_cfg.train_iters=1", "trainer_cfg.eval_interval=0", "data_cfg.seq_len=16"
PAIR = {"prompt": "Yes?", "chosen": "Yes.", "rejected": "No."}
OWN_FILES = "my.jsonl", "corpus.jsonl"
PROGRAM = r"(?:python recipes/|torchrun --|megatron-pp )"
NEEDS_MORE = re.compile(r"pretrained=|tokenizer[= ](?!bytes)|--submit|--search|--gpu cpu|fp8|apex|\*")
MOST_RANKS = 4
QUICK_STARTS_FOLDER = Path(re.search(r"^output: (.*)", (ROOT / "README.md").read_text(), re.MULTILINE)[1])


def documented_commands():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md")), *sorted(ROOT.glob("recipes/*.py"))]:
        text = re.sub(r"\\\n", "", page.read_text())
        commands = re.findall(rf"^(?:\| `)?({PROGRAM}[^`\n]*)", text, re.MULTILINE)
        if commands:
            yield pytest.param([shlex.split(command, comments=True) for command in commands], id=page.name)


def as_subcommand(words):
    """The number of processes, and the same command as arguments of megatron-pp."""
    processes = 1
    if words[0] == "torchrun":
        processes = int(re.search(r"--nproc-per-node[= ](\d+)", " ".join(words))[1])
    if "megatron_pp" in words:
        return processes, words[words.index("megatron_pp") + 1 :]
    if words[0] == "megatron-pp":
        return processes, words[1:]
    start = next(index for index, word in enumerate(words) if word.endswith(".py"))
    return processes, ["train", *words[start:]]


def output_in(folder, arguments):
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as output:
        cli.main(arguments)
    return output.getvalue()


@pytest.fixture(scope="module")
def earlier_runs(tmp_path_factory):
    """The quick start's run, and one that pages about LoRA can start from."""
    folder = tmp_path_factory.mktemp("earlier")
    output_in(folder, ["train", "tiny", *SHORT])
    output_in(folder, ["train", "tiny_moe", "trainer_cfg.output_dir=moe", *SHORT])
    output_in(folder, ["train", "tiny_moe_lora", "trainer_cfg.output_dir=lora", *SHORT])
    return folder


def filled_in(word, command, earlier_runs):
    (quick_start,) = earlier_runs.glob("runs/tiny-*")
    run = {"--adapter-only": earlier_runs / "lora", "tiny_dpo": quick_start, "init_from": earlier_runs / "moe"}
    run_dir = next((folder for sign, folder in run.items() if sign in command), quick_start)
    word = word.replace(str(QUICK_STARTS_FOLDER), str(quick_start)).replace("RUN_DIR", str(run_dir))
    return str(ROOT / word) if word.startswith("recipes/") else word


def test_the_readme_names_the_folder_that_the_quick_start_gets(monkeypatch):
    monkeypatch.setattr("sys.argv", ["recipes/tiny.py"])
    assert default_folder(Asked(apply_overrides(load_recipe("tiny"), ["pp=2"]))) == QUICK_STARTS_FOLDER


@pytest.mark.parametrize("commands", list(documented_commands()))
def test_the_commands_of_a_page_work_in_order(commands, tmp_path, earlier_runs, ranks, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name in OWN_FILES:
        (tmp_path / name).write_text("".join(json.dumps({"text": f"Line {n}."}) + "\n" for n in range(200)))
    (tmp_path / "pairs.jsonl").write_text(json.dumps(PAIR) + "\n")
    for number, words in enumerate(commands):
        command = shlex.join(words)
        processes, arguments = as_subcommand([filled_in(word, command, earlier_runs) for word in words])
        if len(arguments) == 1 or {"RECIPE", "FILES"} & set(arguments):  # a name or a synopsis
            continue
        args = cli.parse(arguments)
        overrides = [word for word in arguments if re.match(r"\w+_cfg\b.*=", word)]
        exp = apply_overrides(load_recipe(args.recipe), overrides) if hasattr(args, "recipe") else None
        trains = args.command == "train" and not {"--help", "--dry-run"} & set(arguments)
        is_large = trains and (processes > MOST_RANKS or not Path(args.recipe).name.startswith("tiny"))
        inputs = exp.data_cfg.paths if trains else [word for word in arguments if re.search(r"\.(jsonl|parquet)", word)]
        lacks_input = (trains or not exp) and any(
            path != "builtin:python" and not list(tmp_path.glob(f"{path.lstrip('/')}*")) for path in inputs
        )
        if is_large or lacks_input or NEEDS_MORE.search(command):
            continue
        if trains:
            short = SHORT[:-1] if exp.data_cfg.source else SHORT  # a source's samples are not cut to fit
            arguments += [*short, f"trainer_cfg.output_dir={exp.trainer_cfg.output_dir or number}"]
        if processes == 1:
            output = output_in(tmp_path, arguments)
        else:
            output = ranks.run(processes, output_in, tmp_path, arguments)[0]
        assert "checkpoints/step_1\n" in output if trains else output, command
