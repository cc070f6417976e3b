"""Times `megatron-pp preprocess` on chats, against `apply_chat_template` on each record. Both use one core.

python benchmarks/bench_chats.py [--megabytes 20] [--tokenizer NAME]

The peer renders and tokenizes each conversation once, from memory, and finds no responses. The command is timed whole,
from before Python starts. The contents are pieces of the standard library's source.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import transformers
from harness.common import hardware
from harness.process import measure
from harness.short import parse_with_short_form

from megatron_pp.data.readers.documents import standard_library_files

SHAPES = {"One exchange": (1, 0), "Four exchanges": (4, 0), "10 tool calls": (1, 10), "40 tool calls": (1, 40)}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def make_chats(source: str, exchanges: int, calls: int, chars: int) -> list[list[dict]]:
    rng = random.Random(0)

    def text(length: int) -> str:
        start = rng.randrange(len(source) - length)
        return source[start : start + length]

    def exchange() -> list[dict]:
        messages: list[dict] = [{"role": "user", "content": text(200)}]
        for _ in range(calls):
            call = {"type": "function", "function": {"name": "search", "arguments": {"query": text(40)}}}
            messages += [
                {"role": "assistant", "content": "", "tool_calls": [call]},
                {"role": "tool", "content": text(400)},
            ]
        return [*messages, {"role": "assistant", "content": text(800)}]

    count = chars // (exchanges * (1000 + 440 * calls))
    return [[message for _ in range(exchanges) for message in exchange()] for _ in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=20, help="of each shape")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="it needs ChatML's tokens")
    args = parse_with_short_form(parser, megabytes=2)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    theirs = transformers.AutoTokenizer.from_pretrained(args.tokenizer, model_max_length=10**9)
    theirs.chat_template = TEMPLATE
    source = "".join(path.read_text("utf-8", "replace") for path in standard_library_files())
    print(f"{hardware()}; transformers {transformers.__version__}, {args.tokenizer}\n")
    print("| Chats | transformers, tokens/s | `preprocess`, tokens/s | Ratio |\n|---|---|---|---|")
    for name, shape in SHAPES.items():
        chats = make_chats(source, *shape, args.megabytes * 10**6)
        started = time.perf_counter()
        tokens = sum(len(theirs.apply_chat_template(chat, return_dict=False)) for chat in chats)
        seconds = time.perf_counter() - started
        with tempfile.TemporaryDirectory() as folder:
            theirs.save_pretrained(folder)
            path = Path(folder, "chats.jsonl")
            path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
            options = "--tokenizer", folder, "--output", Path(folder, "output"), "--workers=1"
            ours = measure([sys.executable, "-m", "megatron_pp", "preprocess", path, *options]).seconds
        print(f"| {name} | {tokens / seconds:,.0f} | {tokens / ours:,.0f} | {seconds / ours:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
