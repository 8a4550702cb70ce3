name: study
arms:
  absent: absent
  real: real
  cooled:
    data.metadata.cooldown: 0.25
seeds:
- 0
- 1
curve_points: 2
model:
  name_or_path: models/gpt2
  learning_rate: 0.01
data:
  train: documents.jsonl
  seq_len: 48
  batch_size: 4
  validation_fraction: 0.25
  max_held_out: 3
  seed: 1
  metadata:
    keys:
    - title
trainer:
  max_steps: 8
  accelerator: cpu
  logger: false
  enable_progress_bar: false
