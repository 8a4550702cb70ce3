# Fine-tune every weight of a 7B model, sharded over all the GPUs. `metalm doctor --config gpu_sharded` says if it fits.
#   metalm fit --config gpu_sharded --data.train train.jsonl.gz --trainer.run_name large
#   metalm export runs/large/checkpoints/best.ckpt export
model:
  class_path: metalm.CausalLM
  init_args:
    name_or_path: Qwen/Qwen2.5-7B
    learning_rate: 1e-5
    betas: [0.9, 0.95]
    compile: true
    activation_checkpointing: true
data:
  class_path: metalm.MetadataDataModule
  init_args:
    seq_len: 4096
    batch_size: 2
    metadata:
      keys: [url, title, timestamp]
trainer:
  accelerator: gpu
  strategy: fsdp
  precision: bf16-mixed
  max_steps: 1000
  callbacks:
    - class_path: metalm.Checkpoints
      init_args: {sharded: true}
