"""The data-loader state: how far the run has read each dataset, and every change of the blend that led there.

A checkpoint stores this state, and a resume continues from it under any layout. It can be read without any data file.
Its parts are, from the top:

- `LoaderState` has every `Source` that the run ever had, and a list of phases. A source is a dataset, which is known by
  its content and not by its name.
- A `Phase` lasts as long as the sources, their weights and their cuts stay the same. It blends groups by weight.
- A `Group` has the shards of one path, with the `Cursor` of each at the start of the phase.
- A `Cursor` is a source's epoch and its progress in that epoch, as a list of cuts.
- A `Cut` is one way of cutting a source into windows. If seq_len changes in the middle of an epoch, a new cut divides
  only the tokens that the earlier cuts have left.

Within a phase, each sample is a pure function of its number. So the state grows with each change, not with each step.
"""

import bisect
import functools
import itertools
import math
import threading
from collections import Counter
from collections.abc import Container, Iterator
from typing import NamedTuple

import msgspec

from megatron_pp.data.loader.sample_order import Blend
from megatron_pp.data.loader.windows import CUT_CHATS
from megatron_pp.experiment.batch_schedule import Batching
from megatron_pp.migrations.data_state import splits_from_stops
from megatron_pp.utils.seeds import derive_seed

_BLEND_LOCK = threading.Lock()
"""The lock for all `Blend` objects, which keep state between calls, while several steps may be prefetched at once."""


def content_of(source: str) -> str:
    """Returns a source's content id without the number that tells it from another source with the same content."""
    return source.partition("#")[0]


class Split(msgspec.Struct, array_like=True, frozen=True):
    """A source's validation split. Tokens below `stop` are trained on, and those from `scored_from` on are scored."""

    stop: int
    scored_from: int


class Place(msgspec.Struct, array_like=True, frozen=True):
    """A location in a source's text files, which can be found again under another tokenizer or other record keys."""

    file: int
    """The file's index in `Source.files`. The index after the last stands for the end."""
    document: int = 0
    """The index of the document in that file."""
    documents: int = 0
    """The number of documents that the file had."""
    offset: int = 0
    """The index of the token in that document."""
    length: int = 0
    """The number of tokens that the document had."""


class Source(msgspec.Struct, omit_defaults=True):
    """A dataset that the run has used."""

    number: int
    """Its number in the order of first appearance, which seeds its shuffle."""
    name: str
    """The last name that it had."""
    files: list[str] = []
    """For text, the content ids of its files, in the order in which they were tokenized."""
    path: str = ""
    """The path that it was last found under, made absolute."""
    reading: dict[str, str | None] = {}
    """The keys of `data_cfg` that it was read with, where they differ from their defaults."""
    split: Split | None = None
    """Its validation split. This field and those below are missing in the checkpoints of earlier releases."""
    places: tuple[Place, Place] | None = None
    """For text, the two ends of the split as places in its files."""
    follows: bool = False
    """Whether its text files first appeared in another source, whose `places` then apply to them."""
    name_ids: list[str] = []
    """The digests of its files' last names."""
    sizes: list[int] = []
    """For text, the size of each file in bytes."""
    tokenizer: str = ""
    """For text, a digest of the tokenizer that was used."""
    made_from: list[str] = []
    """For a token file, the ids of the text files that it was preprocessed from, if its record has them."""


class Cut(msgspec.Struct, array_like=True, frozen=True):
    """One way of cutting a source into windows, and the number of those that this epoch has trained on (`taken`)."""

    seq_len: int
    stop: int
    """The first token that is held out."""
    taken: int
    long_chats: str = CUT_CHATS

    def with_taken(self, taken: int) -> "Cut":
        return Cut(self.seq_len, self.stop, taken, self.long_chats)


class Cursor(msgspec.Struct, array_like=True, frozen=True):
    """How far the run has read one source."""

    source: str
    """The source's content id."""
    epoch: int
    cuts: tuple[Cut, ...]
    """The cuts of this epoch. Each divides the tokens that the earlier ones left, and the last is in use."""
    left: int
    """The number of samples until this epoch ends."""
    per_epoch: int
    """The number of samples in each later epoch."""

    def after(self, samples: int) -> "Cursor":
        """Returns the cursor after `samples` more samples, which may be in a later epoch."""
        *earlier, cut = self.cuts
        epoch = self.epoch
        taken = cut.taken + samples
        left = self.left - samples
        if left <= 0:
            whole_epochs, taken = divmod(-left, self.per_epoch)
            earlier = []
            epoch += 1 + whole_epochs
            left = self.per_epoch - taken
        return Cursor(self.source, epoch, (*earlier, cut.with_taken(taken)), left, self.per_epoch)

    @property
    def epochs_done(self) -> float:
        return self.epoch + max(0.0, 1 - self.left / self.per_epoch)


class _Round(NamedTuple):
    """A stretch of a group's samples in which its shards are blended with fixed weights."""

    length: int | float
    blend: Blend


class Group(msgspec.Struct, dict=True):
    """The shards of one path. No shard starts a new epoch before the others have ended theirs."""

    weight: float
    cursors: list[Cursor]
    """The cursor of each shard at the start of the phase."""

    @functools.cached_property
    def _rounds(self) -> list[_Round]:
        """Returns the three rounds that bring the shards into the same epoch, and keep them there.

        First the shards in the earliest epoch finish it. Then all finish their epoch. Then all are blended by size.
        """
        earliest = min(cursor.epoch for cursor in self.cursors)
        catching_up = [cursor.left if cursor.epoch == earliest else 0 for cursor in self.cursors]
        ending = [cursor.per_epoch if cursor.epoch == earliest else cursor.left for cursor in self.cursors]
        sizes = [cursor.per_epoch for cursor in self.cursors]
        return [
            _Round(sum(catching_up), Blend(catching_up)),
            _Round(sum(ending), Blend(ending)),
            _Round(math.inf, Blend(sizes)),
        ]

    def taken(self, position: int) -> list[int]:
        """Returns how many of the group's first `position` samples each shard supplies."""
        if len(self.cursors) == 1:
            return [position]
        counts = []
        for length, blend in self._rounds:
            within = int(min(position, length))
            counts.append(blend.taken(within))
            position -= within
        return [sum(of_shard) for of_shard in zip(*counts, strict=True)]

    def cursor_of(self, position: int) -> Cursor:
        """Returns the cursor that points at the group's sample number `position`, in the shard that supplies it."""
        if len(self.cursors) == 1:
            return self.cursors[0].after(position)
        number = 0
        while position >= self._rounds[number].length:
            position -= int(self._rounds[number].length)
            number += 1
        shard, sample = self._rounds[number].blend.samples(position, position + 1)[0]
        in_earlier_rounds = sum(int(earlier.blend.weights[shard]) for earlier in self._rounds[:number])
        return self.cursors[shard].after(in_earlier_rounds + sample)


class Phase(msgspec.Struct, dict=True):
    """A stretch of the run in which the sources, their weights and their cuts stay the same."""

    first_sample: int
    groups: list[Group]

    @property
    def seq_len(self) -> int:
        return self.groups[0].cursors[0].cuts[-1].seq_len

    @functools.cached_property
    def _blend(self) -> Blend:
        return Blend([group.weight for group in self.groups])

    def cursors_of(self, start: int, stop: int) -> list[Cursor]:
        """Returns the cursor of each of the run's samples `start` to `stop`, which must lie in this phase."""
        with _BLEND_LOCK:
            order = self._blend.samples(start - self.first_sample, stop - self.first_sample)
            return [self.groups[group].cursor_of(position) for group, position in order]

    def taken_at(self, consumed: int) -> Iterator[tuple[Cursor, int]]:
        """Yields each source's cursor at the start of the phase, and the samples that it supplies before `consumed`."""
        with _BLEND_LOCK:
            positions = self._blend.taken(consumed - self.first_sample)
            counts = [group.taken(position) for group, position in zip(self.groups, positions, strict=True)]
        for group, taken in zip(self.groups, counts, strict=True):
            yield from zip(group.cursors, taken, strict=True)

    def shares(self) -> dict[tuple[str, Cut], float]:
        """Returns each source's share of the samples, keyed by its content id and its cut."""
        shares = {}
        total = sum(group.weight for group in self.groups)
        for group in self.groups:
            size = sum(cursor.per_epoch for cursor in group.cursors)
            for cursor in group.cursors:
                shares[cursor.source, cursor.cuts[-1].with_taken(0)] = group.weight / total * cursor.per_epoch / size
        return shares

    def blends_like(self, other: "Phase") -> bool:
        """Returns whether both phases give the same shares to the same sources, cut in the same way."""
        ours, theirs = self.shares(), other.shares()
        return ours.keys() == theirs.keys() and all(math.isclose(ours[key], theirs[key]) for key in ours)


class LoaderState(msgspec.Struct):
    """Everything about a run's data that a resume needs."""

    sources: dict[str, Source] = {}
    """Every source that the run has ever had, by content id."""
    phases: list[Phase] = []
    batchings: list[Batching] = []
    is_strict: bool = False
    """False for a run that an earlier release began. Such a run continues with data that a new run would refuse."""
    order: int = 0
    """Unless it is 0, it changes the shuffle seed, so that a run does not repeat the sample order of its `init_from`.
    """
    first_index: int = 0
    """The index at which the run begins in an endless plug-in source, after the samples that its `init_from` used."""
    inherited: dict[str, Source] = {}
    """The sources of its `init_from`, and of that run's in turn. The run keeps their splits."""
    named_sets: list[str] = []
    """The content ids and file ids of all the data that `data_cfg.validation` has ever named."""
    template_date: str | None = None
    """The day that chat templates print as today, so that a resume on a later one sees the same tokens."""

    def seed_of_order(self, run_seed: int) -> int:
        return derive_seed(run_seed, "order", self.order) if self.order else run_seed

    def lineage(self) -> list[tuple[str, Source]]:
        """Returns the content id and the source of all the data that the run's weights may have been trained on."""
        return [(key, source) for key, source in (*self.inherited.items(), *self.sources.items()) if source.split]

    def find_source(self, ids: Container[str]) -> tuple[str, Source] | None:
        """Returns one of these content ids or file ids that the weights may have been trained on, and its source."""
        for key, source in self.lineage():
            for found in (content_of(key), *source.files, *source.made_from):
                if found in ids:
                    return found, source
        return None

    def fill_in_splits(self) -> None:
        """Gives a split to each source that a checkpoint of an earlier release stored without one."""
        if missing := {key for key, source in self.sources.items() if source.split is None}:
            stops = ((key, cut.stop) for phase in self.phases for key, cut in phase.shares() if key in missing)
            for key, bounds in splits_from_stops(stops).items():
                self.sources[key].split = Split(*bounds)

    def up_to(self, steps: int, consumed: int) -> "LoaderState":
        """Returns the state after `steps` steps, without what is only planned and a resume may still change."""
        phases = self.phases[:1] + [phase for phase in self.phases[1:] if phase.first_sample < consumed]
        used = (self.sources[source].number for phase in phases for source, *_ in phase.shares())
        newest = max(used, default=math.inf)
        sources = {key: source for key, source in self.sources.items() if source.number <= newest}
        batchings = [batching for batching in self.batchings if batching.first_step <= steps]
        return msgspec.structs.replace(self, sources=sources, phases=phases, batchings=batchings)

    def before_any_sample(self) -> "LoaderState":
        """Returns the state of a run that has trained on nothing, and so may change all its data. It keeps `order`."""
        sources = {key: Source(source.number, source.name) for key, source in self.sources.items()}
        return msgspec.structs.replace(self, sources=sources, phases=[], named_sets=[])

    def known_texts(self) -> list[Source]:
        """Returns the sources that were text: the most recently used first, and of those the largest."""
        last_use = {key: number for number, phase in enumerate(self.phases) for key, _ in phase.shares()}
        used_keys = sorted(last_use, key=lambda key: (-last_use[key], -len(self.sources[key].files)))
        used = [self.sources[key] for key in used_keys]
        unused = [source for key, source in self.sources.items() if key not in last_use]
        return [source for source in (*used, *unused, *self.inherited.values()) if source.files]

    def _with_ends(self, consumed: int) -> Iterator[tuple[Phase, int]]:
        """Returns each phase with the sample at which it ends. The last one ends at `consumed`."""
        ends = [phase.first_sample for phase in self.phases[1:]] + [consumed]
        return zip(self.phases, ends, strict=False)

    def cursors_at(self, consumed: int) -> dict[str, Cursor]:
        """Returns each source's cursor after `consumed` samples. One that has left the blend keeps its last cursor."""
        taken = (pair for phase, end in self._with_ends(consumed) for pair in phase.taken_at(end))
        return {cursor.source: cursor.after(count) for cursor, count in taken}

    def tokens_at(self, consumed: int) -> Counter[str]:
        """Returns the tokens that each source has supplied in `consumed` samples, padding included."""
        tokens: Counter[str] = Counter()
        for phase, end in self._with_ends(consumed):
            tokens.update({cursor.source: count * phase.seq_len for cursor, count in phase.taken_at(end)})
        return tokens

    def _number_of_phase(self, sample: int) -> int:
        return bisect.bisect_right(self.phases, sample, key=lambda phase: phase.first_sample) - 1

    def phase_of(self, sample: int) -> Phase:
        return self.phases[self._number_of_phase(sample)]

    def cursors_of(self, start: int, stop: int) -> list[Cursor]:
        """Returns the cursor of each of the run's samples `start` to `stop`, whichever phases they lie in."""
        number = self._number_of_phase(start)
        edges = [start, *(min(stop, phase.first_sample) for phase in self.phases[number + 1 :]), stop]
        parts = zip(self.phases[number:], itertools.pairwise(edges), strict=True)
        return [cursor for phase, (low, high) in parts if low < high for cursor in phase.cursors_of(low, high)]
