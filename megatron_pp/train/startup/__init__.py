"""What a job does before its first step: finds its folder and checkpoint, opens the data, and builds the model."""
