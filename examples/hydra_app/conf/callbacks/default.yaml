checkpoint:
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  save_last: true
