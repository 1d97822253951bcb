"""The commands put this folder on `PYTHONPATH`, so that Python imports its `sitecustomize` at start-up."""
