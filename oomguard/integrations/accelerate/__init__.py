"""This package guards a Hugging Face Accelerate loop."""
