defaults:
  - model: tagger
  - callbacks: [default, oom_guard]
  - _self_

seed: 0
samples: 512
batch_size: 64

trainer:
  max_epochs: 1
  devices: 1
  default_root_dir: ${hydra:runtime.output_dir}

# Only to provoke an OOM. Leave it out of a real run, or pass rehearsal=null.
rehearsal:
  _target_: oomguard.testing.memory_limit
  free: 128MiB
