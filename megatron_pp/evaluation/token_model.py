"""Answers tokenized requests with a model in any layout: the log-likelihood of an ending, and text generation."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from megatron_pp.data.tokenize.tokenizer import Tokenizer
from megatron_pp.evaluation.chosen_logits import read_chosen_logits
from megatron_pp.evaluation.frozen_model import MICRO_BATCHES_A_STAGE
from megatron_pp.evaluation.progress import Progress
from megatron_pp.evaluation.request_packing import Document, Rows, by_document, fill_rows, packed
from megatron_pp.model.decoder import Decoder
from megatron_pp.model.generation import Sampling, continuation, has_cache, sample
from megatron_pp.packed_model import PackedModel, internals_of
from megatron_pp.utils.seeds import derive_seed

Answer = TypeVar("Answer")
Pass = Callable[[list[Rows], list[dict[str, Tensor]]], list[dict[int, Answer]]]
"""A pass maps a data-parallel rank's micro-batches, as rows and as tensors, to each one's answers by document index."""


class Question(NamedTuple):
    """A question asks for the log-likelihood of several endings that share one forward pass."""

    ids: Sequence[int]
    endings: list[Sequence[int]]
    """The endings. Each is predicted by as many of the last positions of `ids` as it has tokens."""


class Prompt(NamedTuple):
    """A prompt asks for a generated text."""

    ids: list[int]
    most_new_tokens: int
    stop_ids: frozenset[int]
    stop_texts: list[str]
    sampling: Sampling
    end_of_thinking: str | None
    """The text that ends the reasoning, if the model is to think. `stop_texts` count only after it."""

    def next_token(self, written: list[int], logits: Tensor) -> int:
        """Samples the next token. Each token has a seed of its own, since another data-parallel rank may draw the
        next."""
        generator = torch.Generator().manual_seed(derive_seed(self.sampling.seed, len(written)))
        return sample(logits, self.sampling, generator)


def answer_in(ids: list[int], end_of_thinking: str | None, tokenizer: Tokenizer) -> str | None:
    """Returns the text after the reasoning, without special tokens, or None if the reasoning has not ended."""
    if end_of_thinking is None:
        return tokenizer.decode(ids)
    _, has_ended, answer = tokenizer.decode(ids, keep_special=True).rpartition(end_of_thinking)
    if not has_ended:
        return None
    for special in tokenizer.special_ids.intersection(ids):
        answer = answer.replace(tokenizer.decode([special], keep_special=True), "")
    return answer.lstrip()


class TokenModel:
    """Answers requests in token ids, which the data-parallel ranks divide among themselves.

    Every rank calls each method with the same requests, and gets all of the answers.
    """

    def __init__(
        self, model: PackedModel, tokenizer: Tokenizer, rows: int, row_lengths: Sequence[int], progress: Progress
    ) -> None:
        """A micro-batch has `rows` rows, of the first of `row_lengths` that holds the longest request."""
        self.mesh = model.mesh
        self._model = model
        self._tokenizer = tokenizer
        self._progress = progress
        self._rows = rows
        self._row_lengths = row_lengths

    def endings(self, questions: list[Question]) -> list[list[tuple[float, bool]]]:
        """Returns the log-probability of each ending of each question, and whether greedy decoding would write it."""

        def judge(number: int, logits: Tensor) -> list[tuple[float, bool]]:
            logprobs = logits.log_softmax(1)
            likeliest = logits.argmax(1)
            answers = []
            for ending in questions[number].endings:
                ids = torch.tensor(ending, device=logits.device)
                start = len(logits) - len(ending)
                total = logprobs[start:].gather(1, ids[:, None]).double().sum()
                answers.append((float(total), likeliest[start:].equal(ids)))
            return answers

        documents = [Document(ids, max(map(len, endings))) for ids, endings in questions]
        return self._answers(documents, functools.partial(self._from_logits, documents, judge), "scoring endings")

    def logprobs(self, documents: list[Document]) -> list[float]:
        """Returns the log-probability of each document's targets. Nearly every position has one, so no logits are
        kept."""

        def run(groups: list[Rows], batches: list[dict[str, Tensor]]) -> list[dict[int, float]]:
            found = (
                by_document(logprobs.cpu()[batch["wanted"]].double(), rows, documents)
                for logprobs, batch, rows in zip(self._model.logprobs(batches), batches, groups, strict=True)
            )
            return [{number: float(values.sum()) for number, values in each.items()} for each in found]

        return self._answers(documents, run, "scoring texts")

    def continuations(self, prompts: list[Prompt]) -> list[list[int]]:
        """Returns the generated tokens of each prompt, with the one that stopped it."""
        if decoder := self._whole_decoder():
            return self._continue_from_cache(decoder, prompts)
        written: list[list[int]] = [[] for _ in prompts]
        row_length = self._row_length(len(prompt.ids) + prompt.most_new_tokens - 1 for prompt in prompts)
        going = list(range(len(prompts)))

        def draw(place: int, logits: Tensor) -> int:
            return prompts[going[place]].next_token(written[going[place]], logits[0])

        # A sharded or pipelined model has no KV cache, so each new token takes a pass over all that came before it.
        while going:
            documents = [Document(prompts[number].ids + written[number], 1) for number in going]
            run = functools.partial(self._from_logits, documents, draw)
            work = f"writing token {len(written[going[0]]) + 1} of {len(going):,} texts"
            for number, token in zip(going, self._answers(documents, run, work, row_length), strict=True):
                written[number].append(token)
            going = [number for number in going if not self._is_complete(prompts[number], written[number])]
        return written

    def _whole_decoder(self) -> Decoder | None:
        """Returns this rank's model if it can decode from a KV cache without the other ranks, and otherwise None.

        An FP8 model cannot, since its GEMMs need a multiple of 16 rows.
        """
        mesh = self.mesh
        first_stage = next(iter(internals_of(self._model).rank_model.stages.values()))
        decoder = cast(Decoder, first_stage.module)
        is_whole = mesh.dp == mesh.world_size and mesh.ep == mesh.zero == 1
        return decoder if is_whole and has_cache(decoder) and not self._model.model_cfg.fp8 else None

    def _continue_from_cache(self, decoder: Decoder, prompts: list[Prompt]) -> list[list[int]]:
        written: dict[int, list[int]] = {}
        own = range(self.mesh.dp_rank, len(prompts), self.mesh.dp)
        # The cache grows with each token, which compiled blocks would take for a new shape.
        with self.mesh.sync_errors(), torch.compiler.set_stance("force_eager"):
            for done, number in enumerate(own):
                prompt = prompts[number]
                ids = written.setdefault(number, [])
                for token in continuation(decoder, prompt.ids, functools.partial(prompt.next_token, ids)):
                    self._progress.begin("writing texts", done / len(own))
                    ids.append(token)
                    if self._is_complete(prompt, ids):
                        break
            self._progress.wait_for("the other ranks' texts")
        written = self._of_all_ranks([written])
        return [written[number] for number in range(len(prompts))]

    def _is_complete(self, prompt: Prompt, ids: list[int]) -> bool:
        if len(ids) == prompt.most_new_tokens or ids[-1] in prompt.stop_ids:
            return True
        text = answer_in(ids, prompt.end_of_thinking, self._tokenizer)
        return text is not None and any(stop in text for stop in prompt.stop_texts)

    def _answers(self, documents: list[Document], run: Pass[Answer], work: str, row_length: int = 0) -> list[Answer]:
        """Packs the documents into micro-batches, runs this rank's share, and returns the answers of all ranks."""
        mesh = self.mesh
        lengths = [len(document.ids) for document in documents]
        shape = self._rows, row_length or self._row_length(lengths)
        rows = fill_rows(lengths, shape[1])
        # Expert-parallel and ZeRO ranks work in step, so every data-parallel rank gets equally many micro-batches, even
        # if one is empty.
        count = mesh.dp * -(-len(rows) // (self._rows * mesh.dp))
        own = [rows[number::count] for number in range(mesh.dp_rank, count, mesh.dp)]
        found: list[dict[int, Answer]] = []
        in_a_pass = MICRO_BATCHES_A_STAGE * mesh.pp
        for start in range(0, len(own), in_a_pass):
            self._progress.begin(work, start / len(own), shape[1])
            groups = own[start : start + in_a_pass]
            found += run(groups, [packed(group, documents, shape) for group in groups])
        answers = self._of_all_ranks(found if mesh.sequence.rank == 0 else [])  # its peers have the same
        return [answers[number] for number in range(len(documents))]

    def _from_logits(
        self,
        documents: list[Document],
        answer: Callable[[int, Tensor], Answer],
        groups: list[Rows],
        batches: list[dict[str, Tensor]],
    ) -> list[dict[int, Answer]]:
        def read(logits: Tensor, index: int) -> dict[int, Answer]:
            return {
                number: answer(number, own) for number, own in by_document(logits, groups[index], documents).items()
            }

        return read_chosen_logits(self._model, batches, read)

    def _of_all_ranks(self, own: list[dict[int, Any]]) -> dict[int, Any]:
        return {number: answer for part in itertools.chain(*self.mesh.gather(own)) for number, answer in part.items()}

    def _row_length(self, lengths: Iterable[int]) -> int:
        longest = max(lengths, default=0)
        return next(length for length in self._row_lengths if length >= longest)
