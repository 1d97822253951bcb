"""This package guards the Hugging Face `Trainer`."""
