# Does the name of a paragraph's source help a small model, and does the gain last as the model grows?
#   metalm experiment --config source_study --data.train train.jsonl --data.validation validation.jsonl
name: source_study
arms:
  none: absent
  source: real
  shuffled: shuffled
  cooldown: {data.metadata.cooldown: 0.1}
across:
  tiny: {model.config: {hidden_size: 32, intermediate_size: 96, num_attention_heads: 1, num_key_value_heads: 1}}
  small: {model.config: {hidden_size: 64, intermediate_size: 192, num_attention_heads: 2, num_key_value_heads: 2}}
tune: {model.learning_rate: [6e-3, 1.2e-2, 2.4e-2]}
budgets: [0.7, 1.4]
seeds: [1, 2, 3, 4, 5]
id_field: url  # The paragraphs of one page count as one document.
curve_points: 5
curve_batches: 12
train_tokenizer: 2048
threads: 1
model:
  class_path: metalm.CausalLM
  init_args:
    config: {model_type: qwen3, num_hidden_layers: 2, head_dim: 32, tie_word_embeddings: true}
    optimizer: muon
    weight_decay: 0.1
    betas: [0.9, 0.95]
    schedule: linear
data:
  class_path: metalm.MetadataDataModule
  init_args: {seq_len: 256, batch_size: 8, metadata: {keys: [source], probability: 0.9}}
trainer: {max_steps: 450}
