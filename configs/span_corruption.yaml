# Go on pretraining T5 on raw text, with each document's year before it, as time-aware models do.
#   metalm fit --config span_corruption --data.train train.jsonl.gz --data.validation validation.jsonl.gz
# To hide the entities that `metalm annotate` found, in place of random spans: --data.span_key entity
model:
  class_path: metalm.Seq2SeqLM
  init_args:
    name_or_path: google-t5/t5-small
    learning_rate: 3e-4
data:
  class_path: metalm.SpanCorruptionDataModule
  init_args:
    seq_len: 512
    batch_size: 4
    metadata:
      keys: [timestamp]
      transforms: {timestamp: year}
trainer:
  max_steps: 1000
  callbacks:
    - class_path: metalm.Export
