"""Adapts our model to the interface of lm-evaluation-harness (lm-eval).

Texts are tokenized by the rules that lm-eval's Hugging Face model follows on an export. This module needs lm-eval,
which is optional, so it is imported only when there are tasks.
"""

import collections
import itertools
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows

from megatron_pp.config.schema.keys import Count, Natural, NonNegative, Share, convert
from megatron_pp.data.tokenize.tokenizer import KEY, Tokenizer
from megatron_pp.data.tokenize.tokenizer_loading import transformers_tokenizer
from megatron_pp.errors import ConfigError, DataError
from megatron_pp.evaluation.chat_prompts import ChatPrompts
from megatron_pp.evaluation.limits import Limits
from megatron_pp.evaluation.options import TaskOptions
from megatron_pp.evaluation.relay import Relay
from megatron_pp.evaluation.request_packing import Document
from megatron_pp.evaluation.token_model import Prompt, Question, TokenModel, answer_in
from megatron_pp.model.generation import Sampling
from megatron_pp.utils.seeds import derive_seed

logger = logging.getLogger(__name__)

_NEUTRAL_SETTINGS = {"num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1}
"""These are generation settings that we do not support, with the values at which they do nothing."""


class HarnessModel(TemplateLM):
    """This is the model that lm-eval calls on rank 0. It tokenizes each request, and relays it to all ranks."""

    relay: Relay
    """The relay to the other ranks. It is set once the weights are loaded, so that bad input is refused earlier."""

    def __init__(self, tokenizer: Tokenizer, limits: Limits, options: TaskOptions) -> None:
        super().__init__()
        self._our_tokenizer = tokenizer
        self._limits = limits
        self._max_new_tokens = options.max_new_tokens
        self._start_ids = tokenizer.start_ids
        self._added_tokens = tokenizer.added_tokens
        with tempfile.TemporaryDirectory() as folder:  # as an export holds it, the byte tokenizer included
            tokenizer.save(Path(folder))
            self.tokenizer: Any = transformers_tokenizer(folder, KEY)
        self._prefix_text = self.tokenizer.decode(self.prefix_token_id)
        self._chat = ChatPrompts(self.tokenizer, options.enable_thinking) if options.apply_chat_template else None
        self._end_of_thinking = self._chat.end_of_thinking if self._chat else None

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        """The token that stands before a text that has no context."""
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return "megatron_pp"  # it only names lm-eval's cache of requests, which is off

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """Returns the ids of `string`, after the tokens that began each document in training unless it has them
        already."""
        ids = self.tokenizer.encode(string, add_special_tokens=False, verbose=False)
        return ids if add_special_tokens is False or string.startswith(self._prefix_text) else self._start_ids + ids

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        assert self._chat is not None
        return self._chat.render(chat_history, add_generation_prompt)

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        """Returns the log-probability of each request's continuation, and whether greedy decoding would write it.

        Requests that differ only in their last token, as the letters of a multiple choice do, share one forward pass.
        """
        longest = self._limits.max_length
        truncated = 0
        sharing: dict[tuple[int, ...], list[int]] = collections.defaultdict(list)
        for number, (texts, context, ending) in enumerate(requests):
            _context_text, answer = texts
            if not context or not ending:
                raise DataError(
                    f"a task's answer {answer!r}, or the context before it, has no token of its own",
                    advice="see the task's doc_to_text, target_delimiter and doc_to_target",
                )
            if len(ending) > longest:
                raise ConfigError(
                    f"a task's answer of {len(ending):,} tokens is longer than the {longest:,} that the model is given "
                    f"({answer[:40]!r}...)",
                    advice="raise --max-length",
                )
            ids = context + ending[:-1]
            sharing[tuple(ids[-longest:])].append(number)
            if len(ids) > longest:
                truncated += 1
        self._report_truncation(truncated, len(requests))
        questions = [Question(ids, [requests[number][2] for number in numbers]) for ids, numbers in sharing.items()]
        found = self.relay.ask(TokenModel.endings, questions)
        answers = dict(zip(itertools.chain(*sharing.values()), itertools.chain(*found), strict=True))
        return [answers[number] for number in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        windows = [
            list(get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self._limits.max_length, 1))
            for (text,) in (request.args for request in requests)
        ]
        documents = [Document(ids, len(targets), targets) for ids, targets in itertools.chain(*windows)]
        logprobs = iter(self.relay.ask(TokenModel.logprobs, documents))
        return [sum(itertools.islice(logprobs, len(of_a_text))) for of_a_text in windows]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        repeats: collections.Counter[tuple[str | None, int | None]] = collections.Counter()
        prompts = []
        truncated = 0
        for request in requests:
            place = (request.task_name, request.doc_id)
            repeats[place] += 1
            prompt = self._prompt(request, seed=derive_seed(repr(place), repeats[place]))
            room = self._limits.max_length - prompt.most_new_tokens
            prompts.append(prompt._replace(ids=prompt.ids[-room:]))
            if len(prompt.ids) > room:
                truncated += 1
        self._report_truncation(truncated, len(requests))
        written = self.relay.ask(TokenModel.continuations, prompts)
        answers = [answer_in(ids, self._end_of_thinking, self._our_tokenizer) for ids in written]
        if unfinished := answers.count(None):
            logger.warning(
                "%d of %d texts end before their reasoning does, and count as empty answers; see --max-new-tokens",
                unfinished,
                len(answers),
            )
        return [
            postprocess_generated_text(answer or "", prompt.stop_texts, None)
            for prompt, answer in zip(prompts, answers, strict=True)
        ]

    def _prompt(self, request: Instance, seed: int) -> Prompt:
        context, given = request.args
        settings = dict(normalize_gen_kwargs(given, DEFAULT_MAX_GEN_TOKS))

        def take(key: str, kind: Any, default: Any = None) -> Any:
            return convert(settings.pop(key, default), kind, f"generation_kwargs.{key} of the task {request.task_name}")

        stops = take("until", list[str])
        most = take("max_gen_toks", Count)
        most = self._max_new_tokens or most
        do_sample = take("do_sample", bool)
        temperature = take("temperature", NonNegative, 1.0)
        if not do_sample:
            temperature = 0.0
        top_k = take("top_k", Natural, 0)
        top_p = take("top_p", Share, 1.0)
        for key, value in settings.items():
            if value not in (None, _NEUTRAL_SETTINGS.get(key)):
                raise ConfigError(
                    f"the task {request.task_name} sets generation_kwargs.{key}={value}, which `eval` cannot honour",
                    advice="drop it in a copy of the task, or run lm-eval itself on an export",
                )
        if most >= self._limits.max_length:
            raise ConfigError(
                f"the task {request.task_name} writes up to {most} tokens, which leaves its prompt none of the "
                f"{self._limits.max_length} that the model is given",
                advice="raise --max-length, or lower --max-new-tokens",
            )
        sampling = Sampling(temperature, top_k, self._limits.vocab_size, seed, top_p)
        ids = self.tok_encode(context) or [self.prefix_token_id]
        return Prompt(ids, most, self._stop_ids(stops), stops, sampling, self._end_of_thinking)

    def _stop_ids(self, stops: Sequence[str]) -> frozenset[int]:
        """Returns the ids that end a generation. A stop that is a special token needs its id, since decoding drops
        it."""
        named = (number for number, token in self._added_tokens.items() if token in stops)
        return frozenset((self.eot_token_id, *self._limits.stop_ids, *named))

    def _report_truncation(self, truncated: int, count: int) -> None:
        if truncated:
            logger.warning(
                "%d of %d requests do not fit in %d tokens, and lose the start of their context; see --max-length",
                truncated,
                count,
                self._limits.max_length,
            )
