"""Fine-tuning on text, beside transformers and TRL."""
