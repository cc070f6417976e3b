"""Runs `megatron-pp generate`, which loads a checkpoint into one process and samples text from it."""

import argparse
import itertools
import logging
from collections.abc import Iterable

import torch

from megatron_pp.checkpoint.assets import Assets
from megatron_pp.checkpoint.huggingface.exported_configs import stop_ids
from megatron_pp.checkpoint.reader import CheckpointReader
from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.cli.run_arguments import flag_of, open_run, require_in_range
from megatron_pp.config.schema.dtypes import to_dtype
from megatron_pp.config.schema.keys import Natural, NonNegative, convert
from megatron_pp.config.schema.limits import MAX_SCORED_TOKENS
from megatron_pp.data.readers.chat import Chat
from megatron_pp.data.sft.default_template import prompt_in
from megatron_pp.data.tokenize.tokenizer import Tokenizer
from megatron_pp.device.accelerator import select_device
from megatron_pp.errors import ConfigError
from megatron_pp.kernels.linear.matmul import compute_dtype
from megatron_pp.launch.closed_pipes import stdout_has_lost_reader
from megatron_pp.model.decoder import Decoder
from megatron_pp.model.float16_module import Float16Module
from megatron_pp.model.generation import Sampling, generate
from megatron_pp.parallel.zero.state_chunks import whole_chunk

logger = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> None:
    require_in_range(args, {"max_new_tokens": (1, MAX_SCORED_TOKENS)})
    for name, kind in {"temperature": NonNegative, "top_k": Natural, "seed": Natural}.items():
        convert(getattr(args, name), kind, flag_of(name))
    checkpoint, tokenizer = open_run(args)
    vocab_size = checkpoint.manifest.saved_model_cfg().sizes.vocab
    text = args.prompt.encode(errors="replace").decode()  # a terminal can pass bytes that are not text
    prompt = _chat_ids(text, tokenizer, checkpoint) if args.apply_chat_template else _prompt_ids(text, tokenizer)
    if tokenizer and not args.apply_chat_template and _has_chat_format(tokenizer, checkpoint):
        logger.warning("the prompt is continued as plain text; --apply-chat-template sends it as a user's message")
    if max(prompt) >= vocab_size:
        raise ConfigError(
            f"--prompt holds token id {max(prompt)}, beyond the model's {vocab_size} tokens", advice="reword it"
        )
    sampling = Sampling(args.temperature, args.top_k, tokenizer.vocab_size if tokenizer else vocab_size, args.seed)
    sampled_ids = itertools.islice(generate(load_decoder(checkpoint), prompt, sampling), args.max_new_tokens)
    new_ids = itertools.takewhile(lambda _: not stdout_has_lost_reader(), sampled_ids)
    if tokenizer is None:
        print(*prompt, end="")
        for token in new_ids:
            print("", token, end="", flush=True)
        print()
    else:
        stops = {tokenizer.end_id, *stop_ids(checkpoint, tokenizer)}
        _print_streaming(prompt, itertools.takewhile(lambda token: token not in stops, new_ids), tokenizer)


def _has_chat_format(tokenizer: Tokenizer, checkpoint: Checkpoint) -> bool:
    """Returns whether the tokenizer has a chat template, or the run was trained on chats in a format of its own."""
    return bool(tokenizer.chat_template or Assets.of_checkpoint(checkpoint).own_chat_format())


def _chat_ids(prompt: str, tokenizer: Tokenizer | None, checkpoint: Checkpoint) -> list[int]:
    """Returns the token ids of `prompt` as a user's message, in the chat template or in the run's own SFT format."""
    chat = Chat([{"role": "user", "content": prompt}], [], {}, "--prompt", [])
    if tokenizer and tokenizer.chat_template:
        text = tokenizer.chat_template.text(chat, chat.messages, add_generation_prompt=True)
        return tokenizer.encode([text])[0].tolist() or [tokenizer.end_id]
    if tokenizer and (own_format := Assets.of_checkpoint(checkpoint).own_chat_format()):
        return _prompt_ids(prompt_in(own_format, chat.messages), tokenizer)
    raise ConfigError(
        "--apply-chat-template needs a tokenizer that has one, or a run that was trained on chats",
        advice="name such a tokenizer with --tokenizer, or drop the flag",
    )


def _prompt_ids(prompt: str, tokenizer: Tokenizer | None) -> list[int]:
    """Returns the token ids of `prompt`, of which there is at least one. With no tokenizer, `prompt` lists ids."""
    if tokenizer is not None:
        ids = tokenizer.encode([prompt])[0].tolist()
        if ids[: len(tokenizer.start_ids)] != tokenizer.start_ids:
            ids = tokenizer.start_ids + ids
        return ids or tokenizer.encode(["\n"])[0].tolist() or [tokenizer.end_id]
    if not all(word.isdecimal() for word in prompt.split()):
        raise ConfigError(
            "the run names no tokenizer", advice="pass --tokenizer, or give --prompt as token ids such as '5 17'"
        )
    logger.warning("the run names no tokenizer, so this prints token ids; pass --tokenizer for text")
    return [int(word) for word in prompt.split()] or [0]


def load_decoder(checkpoint: Checkpoint) -> Decoder:
    """Returns the checkpoint's model, unsharded, on this machine's first device."""
    reader = CheckpointReader(checkpoint)
    device = select_device(0)
    cfg = reader.outline.cfg
    if cfg.value_head:
        raise ConfigError(f"{checkpoint.folder} has model_cfg.value_head=true, so it scores text and writes none")
    dtype = compute_dtype(torch.empty(0, dtype=to_dtype(cfg.params_dtype), device=device))
    model = reader.outline.stage()  # its memory is not touched until the weights are read into it
    Float16Module(model, dtype)
    tensors = [*model.named_parameters(), *model.named_buffers()]
    reader.read_into(whole_chunk(name, tensor) for name, tensor in tensors)
    return model.to(device)


def _print_streaming(prompt: list[int], new_ids: Iterable[int], tokenizer: Tokenizer) -> None:
    """Prints the prompt, and then the text of each new token as soon as it has been sampled."""
    ids = list(prompt)
    shown = 0
    for token in new_ids:
        ids.append(token)
        text = tokenizer.decode(ids).rstrip("\ufffd")  # a character may still be missing its last bytes
        print(text[shown:], end="", flush=True)
        shown = max(shown, len(text))
    print(tokenizer.decode(ids)[shown:])
