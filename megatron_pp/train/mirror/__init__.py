"""Checkpoint mirroring: keeps a copy of a run in an object store such as S3, and restores the run from it.

A run saves to its own folder, which may be on a disk that is lost with its node. So a background thread copies each
checkpoint, and the run's small files, to the mirror (`checkpoint_cfg.mirror`). Training never waits for it, and
continues through an outage. A job goes through these modules in order:

1. owner.py checks that the mirror belongs to this run. record.py defines the mirror.json files that tell.
2. source.py offers the mirror's checkpoints to the search for one to resume from, and downloads the one chosen.
3. sync.py claims the mirror for this job. Each of its passes compares the mirror with the folder, uploads what is
   missing, and prunes what has expired. uploader.py runs those passes on a thread of rank 0.
4. train/callbacks/mirroring.py asks for a pass after each checkpoint, and waits for the last one when the job ends.

In this package, a *pass* is one such round of comparing and uploading, and has nothing to do with a forward or backward
pass. A *step* stands for the checkpoint of that training step. A checkpoint is *pinned* during its upload by hard links
to its files, so that the run may delete it meanwhile.

A copy counts only once its manifest is in place, so a kill never leaves half a checkpoint to resume from.
checkpoint/remote/upload.py sees to that, and checkpoint/remote/node_uploads.py divides the files among the nodes.

The mirror can hold steps that must no longer be resumed from. They are *void* if the run has gone back to an earlier
step, as in a rollback. They are *forked* if the run also went on from another folder, with other results. The run's
folder records both cases first, since the mirror may be down. A later pass *withdraws* those copies, by renaming their
manifests, and then quarantines them under another name.
"""
