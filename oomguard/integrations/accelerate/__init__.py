"""A Hugging Face Accelerate loop."""
