"""Runs an evaluation from top to bottom: it opens what is to be scored, loads the model, and scores it."""

import logging
from typing import Any

from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.data.tokenize.tokenizer import Tokenizer
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.evaluation.frozen_model import frozen_model, saved_reference
from megatron_pp.evaluation.held_out import score_sets, sets_of_the_run, sets_of_the_user
from megatron_pp.evaluation.options import Options
from megatron_pp.evaluation.progress import Progress
from megatron_pp.evaluation.report import loss_table, task_table
from megatron_pp.evaluation.settings import Settings
from megatron_pp.evaluation.task_scoring import TaskScoring
from megatron_pp.train.loop.loss import build_loss

logger = logging.getLogger(__name__)


def score_checkpoint(
    checkpoint: Checkpoint,
    settings: Settings,
    tokenizer: Tokenizer | None,
    options: Options,
    mesh: Mesh,
    progress: Progress,
) -> dict[str, Any]:
    """Returns the scores of a checkpoint. Every rank calls it.

    Rank 0 prints each table as it is ready, and is the only rank that gets the results of tasks.
    """
    exp = settings.exp
    scores: dict[str, Any] = {}

    # Bad data or a bad task shows before the weights are read.
    sets = sets_of_the_run(settings, checkpoint, tokenizer, mesh) if options.subjects == ["own"] else []
    sets += sets_of_the_user(options, settings, tokenizer, mesh)
    with mesh.sync_errors():
        work = TaskScoring(checkpoint, settings, tokenizer, options.tasks, mesh) if options.tasks else None

    lengths = {*(held_out.seq_len for held_out in sets), *(work.row_lengths if work else ())}
    model = frozen_model(exp, checkpoint, lengths, mesh)
    if sets:
        loss = build_loss(
            exp.trainer_cfg.loss, model, lambda: frozen_model(exp, saved_reference(checkpoint, mesh), lengths, mesh)
        )
        scores["losses"] = score_sets(sets, exp, model, loss, tokenizer, progress)
        logger.info("\n%s", loss_table(scores["losses"]))
    if work and (results := work.run(model, progress)):
        scores["tasks"] = results
        logger.info("\n%s", task_table(results))
    return scores
