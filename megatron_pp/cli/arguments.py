"""Declares every subcommand of `megatron-pp`, with its arguments and its help. `COMMANDS`, at the end, lists them.

Nothing here may import torch, so that `--help` and a mistyped argument are answered at once. The work of a subcommand
is in a module of its own, which is imported only when that subcommand runs.
"""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, get_args

import yaml

from megatron_pp.config.lora import AdapterFormat
from megatron_pp.config.schema.dtypes import DTYPE_NAMES, dtype_name
from megatron_pp.launch.recipes import add_plugins_argument, builtin_recipes
from megatron_pp.launch.slurm.container import RUNTIMES
from megatron_pp.plan.hardware import GPUS

DEFAULT_WARNING_SECONDS = 300
"""A SLURM job is told to save a checkpoint this many seconds before its time limit."""
DEFAULT_CPUS_PER_GPU = 4


class Command(NamedTuple):
    """A subcommand of `megatron-pp`, with its line in the help and the function that declares its arguments."""

    summary: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    module: str
    """The name of the module whose `run(args)` does the work."""


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of the subcommands that open a run's checkpoint and its tokenizer."""
    parser.add_argument("run_dir", metavar="RUN_DIR", type=Path, help="a run's output_dir, or one checkpoint in it")
    parser.add_argument("--tokenizer", help="bytes, or a Hugging Face name or folder (default: the run's)")
    text = "take a --tokenizer whose ids stand for other tokens than they did in training"
    parser.add_argument("--allow-new-vocabulary", action="store_true", help=text)
    add_plugins_argument(parser)


def _add_average_arguments(parser: argparse.ArgumentParser) -> None:
    text = "two or more checkpoints; a run's output_dir stands for its newest"
    parser.add_argument("checkpoints", nargs="+", metavar="CHECKPOINTS", type=Path, help=text)
    parser.add_argument("--output", required=True, metavar="DIR", type=Path, help="a new or empty folder")
    text = "also take the weights that a run started from, which are otherwise left out"
    parser.add_argument("--include-step-0", action="store_true", help=text)
    add_plugins_argument(parser)


def _add_data_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run_dir", metavar="RUN_DIR", type=Path, help="a run's output_dir, or one checkpoint in it")
    add("--step", type=int, required=True, help="the step, as in metrics.jsonl; a future step is shown as planned")
    add("--json", action="store_true", help="print one line of JSON for each sequence, with its tensors")
    add("--data", action="append", default=[], metavar="PATH", help="where a source has moved to; repeatable")
    add_plugins_argument(parser)


def _add_doctor_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--strict", action="store_true", help="fail on a warning too, such as a slow GPU")


def _add_eval_arguments(parser: argparse.ArgumentParser) -> None:
    _add_run_arguments(parser)
    parser.add_argument("overrides", metavar="key=value", nargs="*", help="the layout, precision, seq_len and the like")
    parser.add_argument("--output", metavar="FILE", type=_expanded_path, help="also write the scores there, as JSON")
    add = parser.add_argument_group(
        "held-out loss", "With no --data or --tasks, the run's validation data is scored."
    ).add_argument
    add("--data", action="append", metavar="[NAME=]PATH", help="anything that data_cfg.paths takes; repeatable")
    add("--max-sequences", type=int, metavar="N", help="sequences to score in each set (default: all)")
    add = parser.add_argument_group("tasks", "These need lm-eval.").add_argument
    add(
        "--tasks",
        action="extend",
        type=_task_names,
        metavar="A,B",
        help="names, patterns such as 'arc_*', or .yaml files",
    )
    add(
        "--include-path",
        action="append",
        default=[],
        type=_expanded_path,
        metavar="DIR",
        help="a folder with your own tasks; repeatable",
    )
    add("--num-fewshot", type=int, metavar="N", help="examples in each prompt (default: the task's)")
    add("--limit", type=float, metavar="N", help="documents of each task, or below 1 their share (default: all)")
    add("--max-length", type=int, metavar="N", help="tokens that the model is given (default: as its export says)")
    add("--max-new-tokens", type=int, metavar="N", help="tokens that the model may write (default: the task's)")
    add("--apply-chat-template", action="store_true", help="use the tokenizer's template, with examples as turns")
    add("--enable-thinking", action="store_true", help="let the model reason first, and score what it writes after")
    add("--confirm-run-unsafe-code", action="store_true", help="let a task run the code that the model writes")
    add("--log-samples", action="store_true", help="put each request and its answer in --output")


def _expanded_path(text: str) -> Path:
    return Path(text).expanduser()


def _task_names(text: str) -> list[str]:
    if not (names := [name.strip() for name in text.split(",") if name.strip()]):
        raise argparse.ArgumentTypeError("it names no task; write it as hellaswag,arc_easy")
    return names


def _add_export_arguments(parser: argparse.ArgumentParser) -> None:
    _add_run_arguments(parser)
    parser.add_argument("out_dir", metavar="OUT_DIR", type=Path, help="a new or empty folder")
    lora = parser.add_mutually_exclusive_group()
    lora.add_argument("--merge", action="store_true", help="merge a LoRA run's adapter into the weights (default)")
    lora.add_argument("--adapter-only", action="store_true", help="write only the adapter of a LoRA run")
    text = "with --adapter-only: the program to lay the adapter out for (default: lora.save_format)"
    parser.add_argument("--adapter-format", choices=get_args(AdapterFormat), help=text)
    parser.add_argument(
        "--dtype", type=dtype_name, choices=DTYPE_NAMES, help="default: params_dtype, or an adapter's save_dtype"
    )
    parser.add_argument("--max-shard-size", type=_byte_size, default="2GB", help="such as 500MB (default: 2GB)")
    text = "leave out what the run did not load of its base, such as a vision tower or prediction layers"
    parser.add_argument("--text-only", action="store_true", help=text)
    parser.add_argument("--base", help="the folder or hub name that has the run's pretrained model now")
    text = "export even if AutoTokenizer would split text otherwise than training did"
    parser.add_argument("--allow-other-token-rules", action="store_true", help=text)
    text = "export even if vLLM or SGLang would compute another model than the one that was trained"
    parser.add_argument("--allow-wrong-serving", action="store_true", help=text)


def _byte_size(text: str) -> int:
    """Parses a size such as `500MB` or `2GiB` into a number of bytes."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *([KMG]?)(I?)B?", text.upper())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size; write it as 500MB or 2GB")
    number, prefix, binary_mark = match.groups()
    base = 1024 if binary_mark else 1000
    exponent = {"": 0, "K": 1, "M": 2, "G": 3}[prefix]
    return int(float(number) * base**exponent)


def _add_generate_arguments(parser: argparse.ArgumentParser) -> None:
    _add_run_arguments(parser)
    parser.add_argument("--prompt", default="", help="text to continue; token ids if the run has no tokenizer")
    parser.add_argument("--apply-chat-template", action="store_true", help="send the prompt as a user's message")
    parser.add_argument("--max-new-tokens", type=int, default=200, help="default: 200")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest token (default: 0.8)")
    parser.add_argument("--top-k", type=int, default=50, help="0 leaves every token a chance (default: 50)")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")


def _add_import_arguments(parser: argparse.ArgumentParser) -> None:
    text = "the folder with latest_checkpointed_iteration.txt, or one iter_N folder"
    parser.add_argument("source", metavar="MEGATRON_DIR", type=Path, help=text)
    parser.add_argument("overrides", nargs="*", metavar="model_cfg.key=value")
    parser.add_argument("--output", required=True, metavar="DIR", type=Path, help="a new or empty folder")
    parser.add_argument("--tokenizer", help="bytes, or a Hugging Face name or folder, for the checkpoint to carry")
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--config", help="take the architecture from this Hugging Face name or folder's config.json")
    model.add_argument("--recipe", dest="model_recipe", metavar="RECIPE", help="take the architecture from this recipe")
    text = "set one of Megatron's saved arguments, such as rotary_interleaved=true; repeatable"
    parser.add_argument("--arg", action="append", default=[], type=_megatron_argument, metavar="NAME=VALUE", help=text)
    parser.add_argument("--weights-only", action="store_true", help="leave Adam's moments out")
    add_plugins_argument(parser)


def _megatron_argument(text: str) -> tuple[str, Any]:
    """Parses `NAME=VALUE` into the name under which Megatron saves that argument, and the value read as YAML."""
    if "://" in text:
        raise argparse.ArgumentTypeError("no argument that describes a model holds a URL; drop it")
    name, equals, value = text.partition("=")
    try:
        if equals:
            return name.lstrip("-").replace("-", "_"), None if value == "None" else yaml.safe_load(value)
    except yaml.YAMLError:
        pass
    raise argparse.ArgumentTypeError(f"cannot read {text!r}; write it as swiglu=true or window_size=[127,0]")


def _add_plan_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", help="a recipe's file, a built-in recipe's name, or a run's config.yaml")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    add_plugins_argument(parser)
    parser.add_argument("--gpus", type=int, help="ranks in the job (default: the fewest that the layout needs)")
    parser.add_argument("--gpu", default="h100", help=f"{', '.join(GPUS)}, or cpu for this machine (default: h100)")
    parser.add_argument("--search", action="store_true", help="rank the layouts that fit")
    parser.add_argument("--memory-gb", type=float, help="memory of one GPU (default: that of --gpu)")
    parser.add_argument("--host-memory-gb", type=float, help="host memory of one node (default: as is usual for --gpu)")
    parser.add_argument("--gpus-per-node", type=int, help="default: 8")
    parser.add_argument("--efficiency", type=float, help="fraction of peak FLOPS that matmuls reach (default: 0.7)")


def _add_preprocess_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILES", nargs="+", help="files (plain or compressed), folders or globs")
    parser.add_argument("--tokenizer", metavar="NAME", required=True, help="bytes, or a Hugging Face name or folder")
    parser.add_argument("--output", metavar="PREFIX", required=True, help="writes PREFIX.bin and PREFIX.idx")
    parser.add_argument("--text-key", default="text", help="the field with the text, or none (default: text)")
    parser.add_argument("--prompt-key", help="the field with the prompt (default: one of the usual names)")
    parser.add_argument("--response-key", help="the field with the response (default: one of the usual names)")
    text = "what may be left out of a chat, such as reasoning,system or all (default: nothing)"
    parser.add_argument("--allow-dropping", metavar="NAMES", default="", help=text)
    parser.add_argument("--template-date", metavar="DAY", help="what a chat template prints as today, as 2026-01-31")
    parser.add_argument("--workers", type=int, help="tokenizing processes (default: one a core)")
    parser.add_argument("--overwrite", action="store_true", help="replace the output once the new one is complete")


def _add_report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR", type=Path, help="a run's output_dir")


def _add_slurm_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("recipe", metavar="RECIPE", help="a recipe's file, a built-in recipe's name, or a run's config.yaml")
    add("overrides", metavar="key=value", nargs="*", help="overrides for the recipe")
    add_plugins_argument(parser)
    add("--nodes", required=True, metavar="COUNT|MIN:MAX", help="with a range, the job goes on after it loses a node")
    add("--gpus-per-node", type=int, help="default: none are asked for")
    add("--nproc-per-node", type=int, help="ranks on a node (default: one for each GPU, or 1)")
    add("--cpus-per-node", type=int, help=f"default: {DEFAULT_CPUS_PER_GPU} for each GPU, or 1 for each rank")
    add("--default-memory", action="store_true", help="ask for no memory (default: all of a node that the job fills)")
    add("--time", help="limit of one allocation, as sbatch takes it, such as 4:00:00 (default: the partition's)")
    text = f"save this long before the limit (default: {DEFAULT_WARNING_SECONDS}, or a quarter)"
    add("--warn-seconds", type=int, help=text)
    add("--max-restarts", type=int, default=3, help="restarts after failures, in one allocation (default: 3)")
    add("--partition")
    add("--account")
    add("--job-name", help="default: the recipe's name")
    add("--log-dir", default="slurm-logs", help="the folder for JOB_ID/NODE.log (default: slurm-logs)")
    add(
        "--sbatch",
        action="append",
        default=[],
        metavar="OPTION",
        help="any other sbatch option, as in --sbatch=--qos=high; repeatable",
    )
    add(
        "--srun",
        action="append",
        default=[],
        metavar="OPTION",
        help="an srun option, as in --srun=--cpu-bind=none; repeatable",
    )
    add("--setup", action="append", default=[], metavar="LINE", help="a shell command that runs first; repeatable")
    add("--setup-file", action="append", dest="setup", type=Path, metavar="FILE", help="a file of such commands")
    add("--python", help="the job's Python, by path or name (default: this one, or python3 in a --container)")
    add("--container", metavar="IMAGE", help="an image to run in")
    add("--container-runtime", choices=RUNTIMES, help="default: apptainer for a .sif file or a folder, else pyxis")
    add("--mount", action="append", default=[], metavar="PATH[:TARGET[:ro]]", help="for --container; repeatable")
    add(
        "--wrapper", default="", metavar="COMMAND", help="a command to run the job's Python with, such as a container's"
    )
    add("--submit", action="store_true", help="hand the script to sbatch instead of printing it")


def _add_train_arguments(parser: argparse.ArgumentParser) -> None:
    builtin = ", ".join(builtin_recipes())
    parser.add_argument("recipe", metavar="RECIPE", help=f"a recipe's file, a run's config.yaml, or one of {builtin}")
    add_plugins_argument(parser)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="key=value overrides, --dry-run or --help")


COMMANDS = {
    "average": Command(
        "Average the weights of several checkpoints into a new checkpoint.",
        _add_average_arguments,
        "megatron_pp.cli.average",
    ),
    "data": Command(
        "Show the text, the sources and the documents that a run trained on at one step.",
        _add_data_arguments,
        "megatron_pp.cli.data",
    ),
    "doctor": Command(
        "Check in about a minute that this machine is ready to train, or under torchrun or srun that all nodes are.",
        _add_doctor_arguments,
        "megatron_pp.cli.doctor",
    ),
    "eval": Command(
        "Score a checkpoint on held-out data, and on lm-eval's tasks. "
        "To use several GPUs: torchrun -m megatron_pp eval RUN pp=2.",
        _add_eval_arguments,
        "megatron_pp.cli.eval",
    ),
    "export": Command(
        "Write a run's newest checkpoint as a folder that transformers and inference servers load.",
        _add_export_arguments,
        "megatron_pp.cli.export",
    ),
    "generate": Command(
        "Sample text from a run's newest checkpoint.",
        _add_generate_arguments,
        "megatron_pp.cli.generate",
    ),
    "import": Command(
        "Turn a torch_dist checkpoint of Megatron-LM or megatron-core into one of ours.",
        _add_import_arguments,
        "megatron_pp.cli.import_",
    ),
    "plan": Command(
        "Estimate a recipe's memory, pipeline bubble and step time on a cluster, or search for the best layout.",
        _add_plan_arguments,
        "megatron_pp.cli.plan",
    ),
    "preprocess": Command(
        "Tokenize text, JSON, CSV, Parquet and Arrow files into a Megatron .bin/.idx dataset.",
        _add_preprocess_arguments,
        "megatron_pp.cli.preprocess",
    ),
    "report": Command(
        "Show a run's starts and rollbacks, and its goodput: where its time went.",
        _add_report_arguments,
        "megatron_pp.cli.report",
    ),
    "slurm": Command(
        "Print a SLURM batch script that trains a recipe, or submit it.",
        _add_slurm_arguments,
        "megatron_pp.cli.slurm",
    ),
    "train": Command(
        "Train a recipe, by its file or its built-in name. Under torchrun: torchrun -m megatron_pp train RECIPE.",
        _add_train_arguments,
        "megatron_pp.cli.train",
    ),
}
