"""Rewrites a Megatron checkpoint as one of ours, one matrix at a time."""

import functools
import json
import logging
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import Tensor

from megatron_pp.checkpoint.assets import PRETRAINED_FOLDER, Assets
from megatron_pp.checkpoint.manifest import Manifest
from megatron_pp.checkpoint.megatron.arguments import Arguments
from megatron_pp.checkpoint.megatron.folder import MegatronFolder
from megatron_pp.checkpoint.megatron.optimizer_state import MOMENTS, OptimizerState
from megatron_pp.checkpoint.megatron.weight_map import Source, WeightMap
from megatron_pp.checkpoint.streamed_save import save_streamed
from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.errors import CheckpointError
from megatron_pp.outline import Outline
from megatron_pp.parallel.zero.state_chunks import WEIGHTS, Chunk, whole_chunk

logger = logging.getLogger(__name__)

_BF16_ROUNDING = 2**-7


class Conversion:
    """The conversion of one checkpoint. Construction makes every check, and raises CheckpointError."""

    def __init__(self, folder: MegatronFolder, cfg: MegatronPPModelConfig, args: Arguments, weights_only: bool) -> None:
        self._folder = folder
        self._outline = Outline(cfg)
        self._optimizer = OptimizerState(folder)
        self._args = args
        self._map = WeightMap(self._outline, folder, folder.shapes.keys() - self._optimizer.keys, args)
        obstacle = self._optimizer.obstacle(key for source in self._map.sources for key in source.keys)
        if obstacle and not weights_only:
            logger.warning("only the weights of %s are imported: %s", folder.path, obstacle)
        self.has_moments = not (obstacle or weights_only)
        self._updates = self._adams_step() if self.has_moments else 0
        self._has_warned_of_masters = False

    def save(self, output: Path, assets: Assets) -> None:
        """Writes the converted checkpoint to `output`."""
        args = self._args
        samples = args.consumed_train_samples
        source = str(self._folder.path.absolute())
        imported = {"step": args.iteration, "samples": samples, "tokens": samples * args.seq_length, "source": source}
        manifest = Manifest(asdict(self._outline.cfg), self._updates, args.seed, args.iteration, {"imported": imported})
        if args.max_position_embeddings:  # an export takes the model's length from there
            config = json.dumps({"max_position_embeddings": args.max_position_embeddings}).encode()
            assets = replace(assets, files={f"{PRETRAINED_FOLDER}/config.json": config} | assets.files)
        save_streamed(output, self._chunks(), manifest, assets)

    def _adams_step(self) -> int:
        steps, path = self._optimizer.steps(), self._folder.path
        if len(steps) > 1:
            raise CheckpointError(
                f"the optimizers in {path} are at the steps {sorted(steps)}", advice="pass --weights-only"
            )
        if steps:
            return steps.pop()
        if not self._args.iteration:
            raise CheckpointError(
                f"{path} has Adam's moments but no step", advice="pass --arg iteration=N, or --weights-only"
            )
        logger.warning("%s does not hold Adam's step, so that is taken to be the iteration", path)
        return self._args.iteration

    def _chunks(self) -> Iterator[Chunk]:
        """Yields each weight, with its Adam moments if they are imported, and then the routers' selection biases."""
        for source in self._map.sources:
            weight = source.gather(self._read_weight)
            yield self._chunk(WEIGHTS, source, weight.float() + source.shift if source.shift else weight)
            if self.has_moments:
                for kind in MOMENTS:
                    moment = source.gather(functools.partial(self._read_moment, kind))
                    yield self._chunk(f"optimizer.{kind}", source, moment)
        for name, bias in self._map.biases.items():
            values = bias.gather(self._folder.read) if bias else torch.zeros(self._outline.selection_biases[name])
            yield whole_chunk(name, values.float())

    def _chunk(self, group: str, source: Source, values: Tensor) -> Chunk:
        shape = self._outline.shapes[source.name]
        start = (0,) * values.ndim
        if source.expert is None:
            return Chunk(group, source.name, shape, start, values)
        return Chunk(group, source.name, shape, (source.expert, *start), values[None])

    def _read_weight(self, key: str, index: tuple[int, ...]) -> Tensor:
        """Returns the fp32 master weight if there is one and it rounds to the stored weight, and else the latter."""
        weight = self._folder.read(key, index)
        if master_key := self._optimizer.master_of(key):
            master = self._folder.read(master_key, index).float()
            pairs = zip(weight.flatten().split(1 << 22), master.flatten().split(1 << 22), strict=True)
            if all(torch.allclose(rounded.float(), exact, rtol=_BF16_ROUNDING, atol=1e-7) for rounded, exact in pairs):
                return master
            if not self._has_warned_of_masters:
                logger.warning("%s does not round to its weight; wherever that is so, the weight is taken", master_key)
            self._has_warned_of_masters = True
        return weight

    def _read_moment(self, kind: str, key: str, index: tuple[int, ...]) -> Tensor:
        return self._folder.read(str(self._optimizer.key_of(kind, key)), index).float()
