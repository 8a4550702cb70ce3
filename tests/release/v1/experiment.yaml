arms:
- absent
- real
curve_points: 2
data:
  batch_size: 4
  metadata:
    keys:
    - title
  seed: 1
  seq_len: 48
  train: documents.jsonl
  validation_fraction: 0.2
model:
  learning_rate: 0.01
  name_or_path: models/causal_lm
name: study
seeds:
- 0
- 1
trainer:
  accelerator: cpu
  enable_progress_bar: false
  logger: false
  max_steps: 6
