"""Tests every command in the README, the docs and the recipes' docstrings.

A command is run, unless `NOT_RUN` gives a reason for it. Nothing else exempts one, so a command that cannot run here
fails until it is listed there. A listed command still has its files, flags and overrides checked, and gets a dry run
if it trains.

The commands of a page run in order, in a folder with stand-ins for the reader's files and for models on the Hugging
Face hub. Training is cut to one short step without compiling, and a layout search to a few layers.
"""

import ast
import contextlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import tokenizers
from backports import zstd

from megatron_pp import load_recipe
from megatron_pp.cli import parse
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.train.startup.default_folder import default_folder
from megatron_pp.train.state.identity import RequestedExperiment
from tests.docs.doc_commands import (
    HAVE_THEIR_OWN_TESTS,
    NO_MONITORING,
    Invocation,
    as_invocation,
    commands_in,
    output_in,
    output_of,
    words_of,
)
from tests.helpers import ROOT

# For each reason, a pattern that the whole command must match. The first that matches counts.
NOT_RUN = {
    "names a subcommand or its flags, with nothing to run it on": r"(megatron-pp|python -m megatron_pp)( \w+)?"
    r"( --[\w-]+)*(?<!doctor)",
    "takes a minute, and tests/doctor runs it": r"(torchrun .* -m megatron_pp|megatron-pp) doctor( --strict)?",
    "trains billions of parameters": r"(python|torchrun .*) recipes/llama3_\d+b\w*\.py(?!.* --dry-run).*",
    "downloads the data sets of lm-eval": r"megatron-pp eval .*--tasks .*",
    "needs a cluster": r"(srun|sbatch) .*|NNODES=\S+ .*|megatron-pp slurm .*--submit.*",
    "serves until it is stopped": r"python -m megatron_pp\.\S*rendezvous_server.*",
    "is a benchmark, which takes minutes": r"(python |torchrun .* )?benchmarks/.*|python scripts/profile_step\.py.*",
    "installs packages, or has tests of its own": r"(\w+=\S+ )*scripts/\w+\.(sh|sbatch).*",
    "is another project's program": r"(\w+=\S+ )*(pip|git|vllm|source|export|cd|python[\d.]* -m (pip|sglang\S*)) .*",
}

QUICK = "model_cfg.compile=None", "trainer_cfg.eval_interval=0", *NO_MONITORING
SHORT_SEQUENCES = "data_cfg.seq_len=16"
FEW_LAYERS = "model_cfg.num_layers=2"
EARLIER_STEPS = 2
QUICK_START_FOLDER = re.search(r"^output: (.*)", (ROOT / "README.md").read_text(), re.MULTILINE)[1]


def read_pages():
    """Returns the text of each page and of each recipe's docstring, by its path in the repository."""
    files = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    texts = {file: file.read_text() for file in files if file.name not in HAVE_THEIR_OWN_TESTS}
    texts |= {file: ast.get_docstring(ast.parse(file.read_text())) for file in sorted(ROOT.glob("recipes/*.py"))}
    return {str(file.relative_to(ROOT)): text for file, text in texts.items()}


def reason_not_to_run(command):
    return next((reason for reason, pattern in NOT_RUN.items() if re.fullmatch(pattern, command)), None)


PAGES = read_pages()
COMMANDS = {page: commands_in(text) for page, text in PAGES.items()}
TO_RUN = {page: [it for it in commands if not reason_not_to_run(it)] for page, commands in COMMANDS.items()}
ONLY_CHECKED = sorted({it for commands in COMMANDS.values() for it in commands if reason_not_to_run(it)})


@pytest.fixture(autouse=True)
def offline_hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="module")
def earlier_run(tmp_path_factory):
    """Gives a function that returns the folder of a short run of a recipe, which it trains only once."""
    folder = tmp_path_factory.mktemp("earlier")

    def run_of(recipe):
        if not (folder / recipe).exists():
            length = [] if load_recipe(recipe).data_cfg.source else [SHORT_SEQUENCES]
            steps = f"train_iters={EARLIER_STEPS}", "checkpoint_cfg.interval=1", "global_batch_size=4"
            output_in(folder, ["train", recipe, f"output_dir={recipe}", *QUICK, *length, *steps])
        return folder / recipe

    return run_of


@pytest.fixture(scope="module")
def readers_files(tmp_path_factory, earlier_run):
    """Makes the files that the pages take the reader to have. A folder with a hub model's name stands in for it."""
    folder = tmp_path_factory.mktemp("reader")
    documents = "".join(json.dumps({"text": f"Line {number}."}) + "\n" for number in range(200))
    for name in ("my.jsonl", "corpus.jsonl"):
        (folder / name).write_text(documents)
    (folder / "pairs.jsonl").write_text(json.dumps({"prompt": "Yes?", "chosen": "Yes.", "rejected": "No."}) + "\n")
    (folder / "crawl").mkdir()
    (folder / "crawl/0.jsonl.zst").write_bytes(zstd.compress(documents.encode()))
    shutil.copy(ROOT / "recipes/tiny.py", folder / "recipe.py")
    shutil.unpack_archive(ROOT / "tests/checkpoint/megatron/0.19.0.tar.xz", folder / "megatron", filter="data")
    output_in(folder, ["export", str(earlier_run("tiny")), "HuggingFaceTB/SmolLM2-135M-Instruct"])
    # The Megatron checkpoint has room for 16 tokens.
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0, "?": 1, "a": 2}, unk_token="?"))
    (qwen := folder / "Qwen/Qwen3-0.6B").mkdir(parents=True)
    words.save(str(qwen / "tokenizer.json"))
    (qwen / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    return folder


@pytest.fixture
def folder(tmp_path, readers_files):
    for file in readers_files.iterdir():
        (tmp_path / file.name).symlink_to(file)
    return tmp_path


@pytest.fixture(scope="module")
def passed():
    """Holds the invocations that have worked, so that one which several pages show runs once."""
    return []


def recipe_of_the_earlier_run(command):
    """Returns the recipe whose run the command means by RUN_DIR."""
    if "--adapter-only" in command:
        return "tiny_moe_lora"
    if "--plugins" in command:
        return "tiny_dpo"
    return "tiny_moe" if "tiny_moe" in command else "tiny"


def filled_in(command, number, earlier_run):
    """Returns the words of a page's `number`th command, with its placeholders filled and its globs expanded."""
    recipe = recipe_of_the_earlier_run(command)
    placeholders = {
        "RECIPE": f"recipes/{recipe}.py",
        "OUT_DIR": f"export_{number}",
        "MEGATRON_DIR": "megatron/iter_0000007",
        "FILES": "my.jsonl",
        "NAME": "bytes",
        "PREFIX": f"data/tokens_{number}",
        "N": "1",
    }
    words = []
    for word in words_of(command.replace(QUICK_START_FOLDER, "RUN_DIR")):
        word = placeholders.get(word, word)
        if word == "RUN_DIR/config.yaml":  # training from it would change the run, which other commands read
            words.append(str(shutil.copytree(earlier_run(recipe), Path.cwd() / f"resumed_{number}") / "config.yaml"))
        elif word.startswith("RUN_DIR/") and "*" in word:
            words += map(str, sorted(earlier_run(recipe).glob(word.removeprefix("RUN_DIR/"))))
        elif "RUN_DIR" in word:
            words.append(word.replace("RUN_DIR", str(earlier_run(recipe))))
        else:
            words.append(str(ROOT / word) if word.startswith("recipes/") else word)
    return words


def overrides_in(words):
    return [word for word in words if re.match(r"[a-z_][\w.]*=", word)]


def trains(arguments):
    return arguments[0] == "train" and not {"--help", "--dry-run"} & set(arguments)


def searches(arguments):
    return arguments[0] == "plan" and any(word == "--search" or word.endswith("auto=true") for word in arguments)


def shortened(invocation, number):
    processes, arguments = invocation
    if searches(arguments):
        return Invocation(processes, [*arguments, FEW_LAYERS])
    if not trains(arguments):
        return invocation
    if arguments[1].endswith("config.yaml"):
        return Invocation(processes, [*arguments, f"trainer_cfg.train_iters={EARLIER_STEPS + 1}"])
    exp = apply_overrides(load_recipe(arguments[1]), overrides_in(arguments))
    length = [] if exp.data_cfg.source else [SHORT_SEQUENCES]  # a source's samples are not cut to fit
    batch = []
    if not any(re.search("batch|schedule", word) for word in overrides_in(arguments)):
        batch = [f"trainer_cfg.global_batch_size={processes * exp.trainer_cfg.micro_batch_size}"]
    output_dir = f"trainer_cfg.output_dir={exp.trainer_cfg.output_dir or f'run_{number}'}"
    return Invocation(processes, [*arguments, *QUICK, *length, *batch, "trainer_cfg.exit_at_iter=1", output_dir])


def assert_did_its_job(arguments, output):
    assert output
    if "--help" in arguments:
        assert "usage: " in output
    elif trains(arguments):
        assert re.search(r"saved \S*checkpoints/step_\d+\n", output)
    elif "--search" in arguments:
        assert "\n1. " in output
    elif arguments[0] == "plan":
        assert "memory: fits" in output and "host: fits" in output
    elif arguments[0] == "slurm":
        assert output.startswith("#!/bin/bash\n#SBATCH ")
        subprocess.run(["bash", "-n"], input=output, text=True, check=True)


def leaves_files_for_later_commands(arguments):
    return arguments[0] == "export" or any(word == "--output" or "output_dir=" in word for word in arguments)


def identity_of(invocation):
    """Returns what makes two invocations the same. To a plan, a built-in recipe's name and its file are alike."""
    processes, (subcommand, *rest) = invocation
    if subcommand == "plan":
        rest[0] = Path(rest[0]).stem
    return processes, subcommand, rest


@pytest.mark.parametrize("page", [page for page, commands in TO_RUN.items() if commands])
def test_the_commands_of_a_page_work_in_order(page, folder, earlier_run, passed, ranks):
    for number, command in enumerate(TO_RUN[page]):
        print(f"$ {command}")
        invocation = as_invocation(filled_in(command, number, earlier_run))
        if identity_of(invocation) not in passed or leaves_files_for_later_commands(invocation.arguments):
            with contextlib.chdir(folder):
                short = shortened(invocation, number)
            assert_did_its_job(invocation.arguments, output_of(short, folder, ranks))
            passed.append(identity_of(invocation))


@pytest.mark.long
def test_the_layout_searches_work_at_full_size(folder, earlier_run):
    plans = {it for commands in TO_RUN.values() for it in commands if it.startswith("megatron-pp plan ")}
    every = [as_invocation(filled_in(command, 0, earlier_run)).arguments for command in sorted(plans)]
    assert any(map(searches, every))
    for arguments in filter(searches, every):
        assert_did_its_job(arguments, output_in(folder, arguments))


def flags_in(words):
    return [word.partition("=")[0] for word in words if re.match(r"--\w", word)]


def check_subcommand(arguments, is_complete):
    """Parses a command. One that is only named lacks required arguments, so its --help is searched instead."""
    if is_complete:
        parse(arguments)
        return
    subcommand = [word for word in arguments[:1] if not word.startswith("-")]
    if subcommand == ["train"]:  # it hands its flags on to the recipe
        subcommand.append("tiny")
    assert set(flags_in(arguments)) <= set(re.findall(r"--[\w-]+", output_in(".", [*subcommand, "--help"])))


def check_script(script, arguments):
    """Asserts that each flag is in the script's source, or in that of a module beside it which it names."""
    source = script.read_text()
    for name in set(re.findall(r"\w+", source)):
        source += "".join(file.read_text() for it in (f"{name}.py", f"{name}/*.py") for file in script.parent.glob(it))
    known = re.findall(r"--[\w-]+", source)
    if 'f"--{' in script.read_text():  # it makes flags from the keys of a dict
        known += [f"--{key}" for key in re.findall(r'"([\w-]+)":', script.read_text())]
    assert set(flags_in(arguments)) <= set(known)


def check_training(recipe, overrides, processes):
    """Makes a dry run. That checks the smallest job that the layout fits, so the command's size is checked too."""
    assert "\n# checked for " in output_in(".", ["train", recipe, *overrides, "--dry-run"])
    if processes:
        apply_overrides(load_recipe(recipe), overrides).resolved(processes)


@pytest.mark.parametrize("command", ONLY_CHECKED)
def test_a_command_that_is_not_run_has_valid_files_flags_and_overrides(command):
    subprocess.run(["bash", "-n"], input=command, text=True, check=True)
    words = [{"RECIPE": "tiny", "recipe.py": "tiny"}.get(word, word) for word in words_of(command)]
    files = [word for word in words if re.match(r"(scripts|benchmarks|recipes)/", word)]
    assert [file for file in files if not (ROOT / file).is_file()] == []
    if words[0] in files and words[0].endswith(".sh"):
        assert os.access(ROOT / words[0], os.X_OK)

    for script in (file for file in files if re.fullmatch(r"(scripts|benchmarks)/.*\.(py|sh|sbatch)", file)):
        check_script(ROOT / script, words[words.index(script) + 1 :])
    for module in (word for word in words if word.startswith("megatron_pp.")):
        assert importlib.util.find_spec(module)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for named in re.findall(r"(?:\.|megatron.pp)\[([\w,]+)\]", command):
        assert set(named.split(",")) <= set(extras)

    processes = as_invocation(words).processes if words[0] in ("python", "torchrun") else None
    if program := next((word for word in words if word in ("megatron-pp", "megatron_pp")), None):
        is_complete = not reason_not_to_run(command).startswith("names a subcommand")
        check_subcommand(words[words.index(program) + 1 :], is_complete)
    elif recipe := next((word for word in words if word == "tiny" or word.startswith("recipes/")), None):
        recipe = str(ROOT / recipe) if recipe in files else recipe
        check_training(recipe, overrides_in(words), None if words[0] == "srun" else processes)
    else:
        apply_overrides(load_recipe("tiny"), overrides_in(words))


@pytest.mark.parametrize("reason", NOT_RUN)
def test_each_reason_not_to_run_a_command_is_still_needed(reason):
    assert reason in map(reason_not_to_run, ONLY_CHECKED)


def test_each_recipe_shows_a_command_that_is_run():
    assert [page for page, commands in TO_RUN.items() if page.startswith("recipes/") and not commands] == []


def test_each_subcommand_is_run():
    """Apart from `doctor`, which has its reason."""
    listed = re.search(r"\{([\w,]+)\}", output_in(".", ["--help"]))[1].split(",")
    commands = [command for commands in TO_RUN.values() for command in commands]
    assert {as_invocation(words_of(command)).arguments[0] for command in commands} == set(listed) - {"doctor"}


def test_no_command_escapes_the_search():
    """Counts in another way: wherever a page gives one of our programs an argument, a command must have been found."""
    pattern = (
        r"(?<![\w/\"'-])(?:megatron-pp|-m megatron_pp|python recipes/\w+\.py|torchrun --nproc\S+ \d+ \S+\.py) [\w-]+"
    )
    for page, text in PAGES.items():
        without_output = re.sub(r"```(text|python)\n.*?```|  # .*?\n", " ", text.replace("\\\n", ""), flags=re.DOTALL)
        assert len(re.findall(pattern, without_output)) <= len(re.findall(pattern, "\n".join(COMMANDS[page]))), page


def test_commands_are_found_in_blocks_tables_and_prose():
    page = (
        "Run `megatron-pp report\nRUN_DIR`, but not `torchrun` or `pp=2`.\n\n| `python recipes/tiny.py` | Trains. |\n\n"
        "  ```sh\n  # first\n  A=1 any-program --flag \\\n    value  # why\n  ```\n\n"
        "```text\nmegatron-pp printed\n```\n"
    )
    assert commands_in(page) == ["megatron-pp report RUN_DIR", "python recipes/tiny.py", "A=1 any-program --flag value"]


def test_the_readme_names_the_folder_that_the_quick_start_gets(monkeypatch):
    monkeypatch.setattr("sys.argv", ["recipes/tiny.py"])
    assert default_folder(RequestedExperiment(apply_overrides(load_recipe("tiny"), ["pp=2"]))) == Path(
        QUICK_START_FOLDER
    )
