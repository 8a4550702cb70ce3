# `metadata_study` at a size whose rankings tend to hold for large models: 15.7M weights besides the embeddings.
# A run takes 0.3 billion text tokens, about 20 for each of those weights. Workers share each GPU.
#   metalm experiment --config gpu_study --data.train 'corpus/*.jsonl.gz' --dry_run
# That lists the runs, and warns if the corpus is too small for them. Leave --dry_run out to train.
name: gpu_study
arms: [absent, real, shuffled]
seeds: [0, 1, 2, 3, 4]
tune: {model.learning_rate: [2.0e-3, 4.0e-3, 8.0e-3]}
budgets: [0.7, 1.4]
curve_points: 8
curve_batches: 8
train_tokenizer: 16384
task_items: 5000
model:
  class_path: metalm.CausalLM
  init_args:
    config:
      model_type: qwen3  # A Llama with QK-norm.
      hidden_size: 384
      intermediate_size: 1024
      num_hidden_layers: 10
      num_attention_heads: 6
      num_key_value_heads: 2
      head_dim: 64
      max_position_embeddings: 1024
      tie_word_embeddings: true
    optimizer: muon
    weight_decay: 0.1
    betas: [0.9, 0.95]
    # With a flat rate and a warm-up in steps, the budgets share their beginnings with the baseline.
    schedule: wsd
    warmup_steps: 100
    compile: true
data:
  class_path: metalm.MetadataDataModule
  init_args:
    seq_len: 1024
    batch_size: 64
    metadata:
      keys: [url]
      transforms: {url: domain}
trainer:
  max_steps: 4800
  devices: 1  # For each run.
  precision: bf16-mixed
  log_every_n_steps: 50
