# Only _target_ is needed. The defaults are listed so that the command line can override them without a "+".
oom_guard:
  _target_: oomguard.OOMGuard
  enabled: true
  remedies: [split, checkpointing, chunking, offload]
  micro_batch_size: null
  min_micro_batch_size: 1
  grow: true
  weighting: auto
  split: null
  blocks: null
  batch_dim: 0
  strict: auto
  wait: 120
  host_limit: auto
  on_failure: raise
  checkpoint_dir: null
