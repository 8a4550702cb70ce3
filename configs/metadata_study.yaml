# Does a page's URL, title and date help a small model that is trained from scratch? The recommended experiment.
# Its optimizer, schedule and model were tuned on the `absent` arm alone, with a seed that is not among these.
#   metalm experiment --config metadata_study --data.train train.jsonl.gz --data.validation validation.jsonl.gz
# Add --workers N for N runs at a time, and --tasks.NAME FILE for a downstream task.
name: metadata_study
arms: [absent, real, noise, shuffled]
seeds: [0, 1, 2, 3, 4, 5, 6, 7]
curve_points: 5
curve_batches: 12
train_tokenizer: 2048
task_items: 3350
threads: 1  # So small a model gains little from more, and the results are then the same with any number of workers.
model:
  class_path: metalm.CausalLM
  init_args:
    config:
      model_type: qwen3  # A Llama with QK-norm.
      hidden_size: 64
      intermediate_size: 192
      num_hidden_layers: 2
      num_attention_heads: 2
      num_key_value_heads: 2
      head_dim: 32
      max_position_embeddings: 256
      tie_word_embeddings: true
    optimizer: muon
    learning_rate: 1.2e-2
    weight_decay: 0.1
    betas: [0.9, 0.95]
    schedule: linear
data:
  class_path: metalm.MetadataDataModule
  init_args:
    seq_len: 256
    batch_size: 8
    metadata:
      keys: [url, title, timestamp]
      transforms: {url: domain, timestamp: year}
trainer:
  devices: 1  # For each run. Workers then share the GPUs.
  max_steps: 450
