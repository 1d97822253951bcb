"""This package has the callbacks for a Trainer of either `lightning.pytorch` or `pytorch_lightning`."""
