"""What the start-up log says of a run's steps, and of the data that they will use."""

from collections import Counter

from megatron_pp.data.loader.blended_dataset import Corpus
from megatron_pp.data.loader.plug_in_data import PlugInData
from megatron_pp.experiment.batch_schedule import Timetable
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.train.startup.run_data import NamedSets, RunData

_PATHS_SHOWN = 50


def describe_timetable(exp: Experiment, table: Timetable) -> list[str]:
    lines = [f"plan: {table.end:,} steps, {table.tokens_after(table.end):,} tokens"]
    if exp.trainer_cfg.batch_ramp or exp.data_cfg.phases:
        known = [batching.first_step for batching, _ in table.stretches()]
        firsts = sorted({*known, *(step for step in table.first_steps_of_phases if known and step > known[0])})
        for first, following in zip(firsts, [*firsts[1:], table.end + 1], strict=False):
            phase = f", phase {table.phase_of(first) + 1}" if exp.data_cfg.phases else ""
            lines.append(
                f"  steps {first:,} to {following - 1:,}{phase}: {len(table.samples_of(first)):,} sequences of "
                f"{table.seq_len_of(first):,}, up to {table.tokens_after(following - 1):,} tokens"
            )
    return lines + [f"  {len(table.skipped):,} of the steps skipped"] * bool(table.skipped)


def describe_data(exp: Experiment, data: RunData, named: NamedSets, table: Timetable) -> list[str]:
    end = table.samples_of(table.end).stop if table.end > table.past.steps else table.past.samples
    lines = _of_a_plug_in(exp, data, end) if isinstance(data, PlugInData) else _of_paths(exp, data, end)
    most = exp.trainer_cfg.eval_iters * exp.trainer_cfg.global_batch_size
    for name, named_set in named.sets.items():
        scored = f"{min(most, named_set.sequences):,} of its {named_set.sequences:,} sequences of {named_set.seq_len:,}"
        lines.append(f"validation {name}: {scored}{', without bits per byte' * (named.token_bytes is None)}")
    return lines


def _of_a_plug_in(exp: Experiment, data: PlugInData, end: int) -> list[str]:
    """`end` is the count of samples that the run will have had after its last step."""
    size = f"{data.train_samples:,}" if data.train_samples else "endless"
    lines = [f"data: {exp.data_cfg.source}; {size} training and {data.validation_samples:,} validation samples"]
    if data.train_samples:
        lines.append(f"  {end / data.train_samples:,.2f} epochs by step {exp.trainer_cfg.train_iters}")
    return lines


def _of_paths(exp: Experiment, corpus: Corpus, end: int) -> list[str]:
    """A line of totals, and then each path's epochs and tokens once the run has had `end` samples."""
    path_of = {it.content_id: phase.planned.cfg.paths[it.path] for phase in corpus.phases for it in phase.datasets}
    names = list(dict.fromkeys(path_of.values()))
    source = ", ".join(names) if len(names) <= 3 else f"{len(names)} datasets"
    totals = f"data: {source}; {corpus.train_tokens:,} training and {corpus.validation_tokens:,} validation tokens"
    history, tokens_of = corpus.history, corpus.history.tokens_at(end)
    done, sizes, tokens = Counter[str](), Counter[str](), Counter[str]()
    for source, cursor in history.cursors_at(end).items():
        name = path_of.get(source) or history.sources[source].path or history.sources[source].name
        size = cursor.per_epoch * cursor.cuts[-1].seq_len
        done[name] += round(cursor.epochs_done * size)
        sizes[name] += size
        tokens[name] += tokens_of[source]
    epochs = sorted(((done[name] / size, name) for name, size in sizes.items()), reverse=True)
    lines = [
        f"  {name}: {count:,.2f} epochs by step {exp.trainer_cfg.train_iters}, {tokens[name]:,} tokens"
        for count, name in epochs[:_PATHS_SHOWN]
    ]
    return [totals, *lines, *[f"  {len(epochs) - _PATHS_SHOWN:,} more, with fewer"] * (len(epochs) > _PATHS_SHOWN)]
