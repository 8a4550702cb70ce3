# MeCo's comparison (arXiv 2501.01956), with the small model of `metadata_study`: no metadata, a masked `URL: <domain>`
# prefix, and that prefix with a cooldown without it. The last two train their first 90% once. No arm is scored with it.
#   metalm experiment --config meco_study --data.train train.jsonl.gz --data.validation validation.jsonl.gz
name: meco_study
arms:
  none: absent
  url: real
  url_cooldown: {data.metadata.cooldown: 0.1}
evaluation: absent
seeds: [0, 1, 2, 3]
curve_points: 10
curve_batches: 6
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
      keys: [url]
      labels: {url: URL}
      transforms: {url: domain}
      prefix_end: "\n\n"
trainer:
  devices: 1  # For each run. Workers then share the GPUs.
  max_steps: 450
