# Fine-tune a small model at full speed on one GPU, or on all that the machine has.
# On a GPU older than Ampere, such as a T4, add --trainer.precision=16-mixed.
#   metalm fit --config gpu --data.train train.jsonl.gz --data.validation validation.jsonl.gz
model:
  class_path: metalm.CausalLM
  init_args:
    name_or_path: HuggingFaceTB/SmolLM2-135M
    learning_rate: 1e-4
    compile: true
data:
  class_path: metalm.MetadataDataModule
  init_args:
    seq_len: 1024
    batch_size: 8
    metadata:
      keys: [url, title, timestamp]
trainer:
  accelerator: gpu
  precision: bf16-mixed
  max_steps: 1000
  callbacks:
    - class_path: metalm.Export
