"""Callbacks for a Trainer of either `lightning.pytorch` or `pytorch_lightning`."""
