"""Distributed checkpointing, and the import and export of Hugging Face and Megatron-LM weights.

A checkpoint is a folder with tensors in the format of torch.distributed.checkpoint, and a manifest with a checksum of
every file. Each rank saves its own shards, and a job with any other parallelism can load them (resharding).

- model_files.py is the entry point for a live model. model_state.py lists a rank's shards, and loads into them.
- saver.py writes a checkpoint, asynchronously if asked. streamed_save.py writes one without a live model.
- search.py finds the newest usable checkpoint, and reader.py reads its tensors.
- assets.py holds what is saved beside the tensors, such as the tokenizer.
- huggingface/ and megatron/ convert other formats, and remote/ copies checkpoints to and from an object store.
"""
