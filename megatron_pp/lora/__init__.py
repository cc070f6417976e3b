"""LoRA: low-rank adapters on a frozen base model, and their files in the format of Hugging Face's peft."""
