"""The training samples of one dataset, shuffled anew in each epoch."""

import threading

from megatron_pp.data.formats.token_stream import TokenStream
from megatron_pp.data.loader.loader_state import Cursor, Cut
from megatron_pp.data.loader.sequence_packing import Sample
from megatron_pp.data.loader.windows import AnyWindows, windows_of
from megatron_pp.utils.seeds import derive_seed


class Epochs:
    """Finds the sample that a cursor points at. Every epoch visits all of the dataset's windows in a new order."""

    def __init__(self, stream: TokenStream, run_seed: int, source_number: int) -> None:
        self.stream = stream
        self._seed = derive_seed(run_seed, "data", source_number)
        self._windows: dict[object, AnyWindows] = {}
        self._lock = threading.Lock()  # keeps steps that are prefetched at once from computing the same windows

    def whole(self, cut: Cut) -> AnyWindows:
        """Returns the windows of a whole epoch that is cut in this one way."""
        return self._windows_of(0, (cut,))

    def sample_at(self, cursor: Cursor) -> Sample:
        *earlier, cut = cursor.cuts
        seed = self._seed_of(cursor.epoch, len(earlier))
        with self._lock:
            return Sample(self.stream, self._windows_of(cursor.epoch, cursor.cuts).spans(cut.taken, seed))

    def cut_again(self, cursor: Cursor, new: Cut) -> Cursor:
        """Returns a cursor at the same point of the epoch, with the rest of the epoch cut as `new` says."""
        if cursor.cuts[-1].with_taken(0) == new:
            return cursor
        cuts = (*(cut for cut in cursor.cuts if cut.taken), new)
        left = self._windows_of(cursor.epoch, cuts).count
        per_epoch = self.whole(new).count
        return Cursor(cursor.source, cursor.epoch, cuts, left, per_epoch).after(0)

    def _seed_of(self, epoch: int, earlier_cuts: int) -> int:
        return derive_seed(self._seed, epoch, earlier_cuts) if earlier_cuts else derive_seed(self._seed, epoch)

    def _windows_of(self, epoch: int, cuts: tuple[Cut, ...]) -> AnyWindows:
        """Returns the windows of the last of `cuts`, over what the earlier ones have left of the epoch."""
        earlier, cut = cuts[:-1], cuts[-1]
        # Without earlier cuts, every epoch has the same windows.
        key = ((epoch, earlier) if earlier else None, cut.seq_len, cut.stop, cut.long_chats)
        if key not in self._windows:
            if earlier:
                seed = self._seed_of(epoch, len(earlier) - 1)
                self._windows[key] = self._windows_of(epoch, earlier).rest(
                    earlier[-1].taken, seed, cut.stop, cut.seq_len, cut.long_chats
                )
            else:
                self._windows[key] = windows_of(self.stream, 0, cut.stop, cut.seq_len, cut.long_chats)
        return self._windows[key]
