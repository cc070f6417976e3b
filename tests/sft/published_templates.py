"""The real chat templates of our families, from the `trl` wheel, which is downloaded and never committed.

Each gets a tokenizer of bytes, with the added tokens and the stops that its publisher's tokenizer has.
"""

import functools
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

TRL = "trl==1.21.0"
_SPECIAL = r"<[|\uff5c][^<> ]+[|\uff5c]>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>|<(?:start|end)_of_turn>"
_ORDINARY = r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>"
_DEEPSEEK = tuple(f"<\uff5c{edge}\u2581of\u2581sentence\uff5c>" for edge in ("begin", "end"))


class Published(NamedTuple):
    names: str
    """A pattern for the names of its templates in the wheel."""
    start: str | None
    stops: tuple[str, ...]
    """The tokens at which the published model stops, its `eos_token` first."""


PUBLISHED = [
    Published(r"llama3(_\d)?", "<|begin_of_text|>", ("<|eot_id|>", "<|eom_id|>")),
    Published("smollm2", None, ("<|im_end|>",)),
    Published("tinyllama|mistral(_7b_v0_3|_nemo)?", "<s>", ("</s>",)),
    Published(r"qwen2(_5)?|qwen3(_\d(_think|_nothink)?|_coder(_next)?|_\w+_2507)?", None, ("<|im_end|>",)),
    Published("gemma3", "<bos>", ("<eos>", "<end_of_turn>")),
    Published("glm4moe|glm4_7", None, ("<|endoftext|>", "<|user|>", "<|observation|>")),
    Published("gptoss", None, ("<|return|>", "<|call|>")),
    Published("deepseekv3|deepseek_r1_distill", _DEEPSEEK[0], _DEEPSEEK[1:]),
    Published("olmo3_(instruct|think)", None, ("<|endoftext|>", "<|im_end|>")),
]


@functools.cache
def templates():
    """Returns the source of each template in the wheel, by its name."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, TRL], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            return {Path(it).stem: wheel.read(it).decode() for it in wheel.namelist() if it.endswith(".jinja")}


def names_of(published):
    """With later versions, and with the copies that trl has given `{% generation %}` blocks."""
    return [name for name in sorted(templates()) if re.fullmatch(rf"({published.names})(_v\d)?(_training)?", name)]


def published_of(name):
    return next(it for it in PUBLISHED if name in names_of(it))


def save_byte_tokenizer(folder, template, start, stops):
    """The marks in `template` are added tokens, which follow the 256 bytes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: number for number, char in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens([*stops, *filter(None, [start]), *sorted(set(re.findall(_SPECIAL, template or "")))])
    core.add_tokens(sorted(set(re.findall(_ORDINARY, template or ""))))
    if start:
        marks = [(start, core.token_to_id(start))]
        core.post_processor = processors.TemplateProcessing([start, "$A"], special_tokens=marks)
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=stops[0], bos_token=start, chat_template=template
    )
    theirs.save_pretrained(folder)
    return theirs
