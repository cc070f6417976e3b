"""What a run does around its steps: resuming, saving, watching and stopping."""
