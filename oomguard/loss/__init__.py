"""Weight the losses of the micro-batches, so that they add up to the whole batch's loss."""
