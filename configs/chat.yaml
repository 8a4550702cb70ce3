# Fine-tune SmolLM2 on conversations: OpenAI's, ShareGPT's or Alpaca's records, or `prompt` with `completion`.
#   metalm fit --config chat --data.train chats.jsonl
# To put metadata before each conversation, name its fields: --data.metadata.keys '[source,language]'
model:
  class_path: metalm.CausalLM
  init_args:
    name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
    learning_rate: 1e-4
data:
  class_path: metalm.ChatDataModule
  init_args:
    seq_len: 1024
    batch_size: 2
trainer:
  max_epochs: 1
  callbacks:
    - class_path: metalm.Export
