"""The data position of a run: where each source stands, and every change that led there. It needs no data file.

A phase lasts as long as the sources, their weights and their cuts stay the same. Within one, the samples are a pure
function of their number, so the history grows only with changes.
"""

import bisect
import functools
import itertools
import math
import threading
from collections import Counter
from collections.abc import Container, Iterator

import msgspec

from megatron_pp.data.loader.sample_order import Blend
from megatron_pp.data.loader.windows import CUT_CHATS
from megatron_pp.experiment.batch_schedule import Batching
from megatron_pp.migrations.data_state import splits_from_stops
from megatron_pp.utils.seeds import derive_seed

_WALKING = threading.Lock()
"""A blend walks on from where it last stood, and several steps may be read at once."""


def content_of(source: str) -> str:
    """Returns a source's content id without the number that tells it from another source with the same content."""
    return source.partition("#")[0]


class Split(msgspec.Struct, array_like=True, frozen=True):
    """Of a source's tokens, only those below `stop` are trained on, and only those from `scored_from` are scored."""

    stop: int
    scored_from: int


class Place(msgspec.Struct, array_like=True, frozen=True):
    """A place in the text files of a source, which can be found again however they are read."""

    file: int
    """The file's number in `Source.files`. The number after the last stands for the end."""
    document: int = 0
    documents: int = 0
    """How many that file had."""
    offset: int = 0
    length: int = 0
    """How many tokens that document had."""


class Source(msgspec.Struct, omit_defaults=True):
    number: int
    """In the order of first appearance. It seeds the source's shuffle."""
    name: str
    """The last that it had."""
    files: list[str] = []
    """For text, the content ids of its files, in the order in which they were tokenized."""
    path: str = ""
    """The path that it was last found under, made absolute."""
    reading: dict[str, str | None] = {}
    """The keys of `data_cfg` that it was read with, where they differ from their defaults."""
    split: Split | None = None
    """This and the fields below are missing in the checkpoints of earlier releases."""
    places: tuple[Place, Place] | None = None
    """For text, the two ends of the split as places in its files."""
    follows: bool = False
    """Whether its text files were first in another source, whose `places` count for them."""
    name_ids: list[str] = []
    """What its files were last called, as digests."""
    sizes: list[int] = []
    """For text, the bytes of each file."""
    tokenizer: str = ""
    """For text, a digest of what tokenized it."""
    made_from: list[str] = []
    """For a token file, the ids of the text files that it was preprocessed from, if its record has them."""


class Cut(msgspec.Struct, array_like=True, frozen=True):
    """One way of cutting a source into windows, and how many of those were trained on in an epoch."""

    seq_len: int
    stop: int
    """Where the held-out tokens begin."""
    taken: int
    long_chats: str = CUT_CHATS

    def with_taken(self, taken: int) -> "Cut":
        return Cut(self.seq_len, self.stop, taken, self.long_chats)


class Cursor(msgspec.Struct, array_like=True, frozen=True):
    source: str
    """Its content id."""
    epoch: int
    cuts: tuple[Cut, ...]
    """Of this epoch. Each cuts what those before it left, and the last is in use."""
    left: int
    """Samples until this epoch ends."""
    per_epoch: int
    """Samples in each later one."""

    def after(self, samples: int) -> "Cursor":
        *earlier, cut = self.cuts
        epoch, taken, left = self.epoch, cut.taken + samples, self.left - samples
        if left <= 0:
            epochs, taken = divmod(-left, self.per_epoch)
            earlier, epoch, left = [], epoch + 1 + epochs, self.per_epoch - taken
        return Cursor(self.source, epoch, (*earlier, cut.with_taken(taken)), left, self.per_epoch)

    @property
    def epochs_done(self) -> float:
        return self.epoch + max(0.0, 1 - self.left / self.per_epoch)


class Group(msgspec.Struct, dict=True):
    """The shards of one path. None starts a new epoch before the others have ended theirs."""

    weight: float
    cursors: list[Cursor]
    """At the start of the phase."""

    @functools.cached_property
    def _rounds(self) -> list[tuple[int | float, Blend]]:
        """Those in the earliest epoch end it; then all end theirs; from then on they go by size."""
        earliest = min(cursor.epoch for cursor in self.cursors)
        catching_up = [cursor.left * (cursor.epoch == earliest) for cursor in self.cursors]
        ending = [cursor.per_epoch if cursor.epoch == earliest else cursor.left for cursor in self.cursors]
        sizes = [cursor.per_epoch for cursor in self.cursors]
        return [(sum(catching_up), Blend(catching_up)), (sum(ending), Blend(ending)), (math.inf, Blend(sizes))]

    def taken(self, position: int) -> list[int]:
        if len(self.cursors) == 1:
            return [position]
        counts = []
        for length, blend in self._rounds:
            counts.append(blend.taken(within := int(min(position, length))))
            position -= within
        return [sum(of_shard) for of_shard in zip(*counts, strict=True)]

    def cursor_of(self, position: int) -> Cursor:
        """That of the shard which gives the group's sample `position`, just before it does."""
        if len(self.cursors) == 1:
            return self.cursors[0].after(position)
        number = 0
        while position >= self._rounds[number][0]:
            position, number = position - int(self._rounds[number][0]), number + 1
        ((shard, sample),) = self._rounds[number][1].samples(position, position + 1)
        return self.cursors[shard].after(sample + sum(int(blend.weights[shard]) for _, blend in self._rounds[:number]))


class Phase(msgspec.Struct, dict=True):
    first_sample: int
    groups: list[Group]

    @property
    def seq_len(self) -> int:
        return self.groups[0].cursors[0].cuts[-1].seq_len

    @functools.cached_property
    def _blend(self) -> Blend:
        return Blend([group.weight for group in self.groups])

    def cursors_of(self, start: int, stop: int) -> list[Cursor]:
        """For each of the run's samples in a range."""
        with _WALKING:
            order = self._blend.samples(start - self.first_sample, stop - self.first_sample)
            return [self.groups[group].cursor_of(position) for group, position in order]

    def taken_at(self, consumed: int) -> Iterator[tuple[Cursor, int]]:
        """Where each source began this phase, and the samples that it has given once the run has had `consumed`."""
        with _WALKING:
            positions = self._blend.taken(consumed - self.first_sample)
            counts = [group.taken(position) for group, position in zip(self.groups, positions, strict=True)]
        for group, taken in zip(self.groups, counts, strict=True):
            yield from zip(group.cursors, taken, strict=True)

    def shares(self) -> dict[tuple[str, Cut], float]:
        """Returns the share of the samples that each source has, by its id and the way in which it is cut."""
        shares, total = {}, sum(group.weight for group in self.groups)
        for group in self.groups:
            size = sum(cursor.per_epoch for cursor in group.cursors)
            for cursor in group.cursors:
                shares[cursor.source, cursor.cuts[-1].with_taken(0)] = group.weight / total * cursor.per_epoch / size
        return shares

    def blends_like(self, other: "Phase") -> bool:
        ours, theirs = self.shares(), other.shares()
        return ours.keys() == theirs.keys() and all(math.isclose(ours[key], theirs[key]) for key in ours)


class LoaderState(msgspec.Struct):
    sources: dict[str, Source] = {}
    """All that the run ever had, by content id."""
    phases: list[Phase] = []
    batchings: list[Batching] = []
    is_strict: bool = False
    """False for a run that an earlier release began. It goes on with data that a new run would refuse."""
    order: int = 0
    """Unless 0, it changes the seed of the samples' order, so that a run does not replay that of its `init_from`."""
    first_index: int = 0
    """Where the run begins in an endless plug-in source: after what its `init_from` has had."""
    inherited: dict[str, Source] = {}
    """The sources of its `init_from`, and of that run's in turn. The run keeps their splits."""
    named_sets: list[str] = []
    """The content ids and file ids of all that `data_cfg.validation` has ever named."""
    template_date: str | None = None
    """The day that chat templates print as today, so that a resume on a later one sees the same tokens."""

    def seed_of_order(self, run_seed: int) -> int:
        return derive_seed(run_seed, "order", self.order) if self.order else run_seed

    def lineage(self) -> list[tuple[str, Source]]:
        """Returns every source that the run's weights may have been trained on, after its content id."""
        return [(key, it) for key, it in (*self.inherited.items(), *self.sources.items()) if it.split]

    def find_source(self, ids: Container[str]) -> tuple[str, Source] | None:
        """Returns one of these content ids and file ids that is in the lineage, with the source that has it."""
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
        """Without what is only planned, which a resume may still change."""
        phases = self.phases[:1] + [phase for phase in self.phases[1:] if phase.first_sample < consumed]
        used = (self.sources[source].number for phase in phases for source, *_ in phase.shares())
        newest = max(used, default=math.inf)
        sources = {key: source for key, source in self.sources.items() if source.number <= newest}
        batchings = [batching for batching in self.batchings if batching.first_step <= steps]
        return msgspec.structs.replace(self, sources=sources, phases=phases, batchings=batchings)

    def before_any_sample(self) -> "LoaderState":
        """Returns that of a run which has trained on nothing, and so may change all its data. Its order stays."""
        sources = {key: Source(source.number, source.name) for key, source in self.sources.items()}
        return msgspec.structs.replace(self, sources=sources, phases=[], named_sets=[])

    def known_texts(self) -> list[Source]:
        """Returns the sources that were text: the most recently used first, and of those the largest."""
        last_use = {source: number for number, phase in enumerate(self.phases) for source, _ in phase.shares()}
        own = sorted(last_use, key=lambda source: (-last_use[source], -len(self.sources[source].files)))
        unused = [source for key, source in self.sources.items() if key not in last_use]
        return [it for it in (*map(self.sources.__getitem__, own), *unused, *self.inherited.values()) if it.files]

    def _with_ends(self, consumed: int) -> Iterator[tuple[Phase, int]]:
        return zip(self.phases, [*(phase.first_sample for phase in self.phases[1:]), consumed], strict=False)

    def cursors_at(self, consumed: int) -> dict[str, Cursor]:
        """Also of the sources that have left the blend, as they stood then."""
        taken = (pair for phase, end in self._with_ends(consumed) for pair in phase.taken_at(end))
        return {cursor.source: cursor.after(count) for cursor, count in taken}

    def tokens_at(self, consumed: int) -> Counter[str]:
        """What each source has given, with the padding of its sequences."""
        tokens: Counter[str] = Counter()
        for phase, end in self._with_ends(consumed):
            tokens.update({cursor.source: count * phase.seq_len for cursor, count in phase.taken_at(end)})
        return tokens

    def _number_of_phase(self, sample: int) -> int:
        return bisect.bisect_right(self.phases, sample, key=lambda phase: phase.first_sample) - 1

    def phase_of(self, sample: int) -> Phase:
        return self.phases[self._number_of_phase(sample)]

    def cursors_of(self, start: int, stop: int) -> list[Cursor]:
        """For each of the run's samples in a range, whichever phases it lies in."""
        number = self._number_of_phase(start)
        edges = [start, *(min(stop, phase.first_sample) for phase in self.phases[number + 1 :]), stop]
        parts = zip(self.phases[number:], itertools.pairwise(edges), strict=True)
        return [cursor for phase, (low, high) in parts if low < high for cursor in phase.cursors_of(low, high)]
