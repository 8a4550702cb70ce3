# BigScience's joint recipe: metadata on half the documents, a random subset of the keys, and tags trained on.
# The metadata settings are those of bsmetadata's hydra_configs/v2.yaml, as MetadataConfig.from_bsmetadata reads them.
# `metalm annotate` makes these keys from raw pages. Remove from the lists below any that your data lacks.
#   metalm fit --config bigscience --data.train pages.jsonl.gz
model:
  class_path: metalm.CausalLM
  init_args:
    name_or_path: openai-community/gpt2
    learning_rate: 5e-5
data:
  class_path: metalm.MetadataDataModule
  init_args:
    seq_len: 1024
    batch_size: 4
    metadata:
      keys: [html, timestamp, website_description, title, url, datasource, length, entity_paragraph]
      probability: 0.5
      dropout:
        {html: 0.75, timestamp: 0.08, website_description: 0.09, title: 0.48, url: 0.5, datasource: 0.5, length: 0.5,
         entity_paragraph: 0.49}
      train_on: [html, entity_paragraph]
      announce: true
      announce_markers: {entity_paragraph: entity}
      tag_start: {entity_paragraph: <ENTITY_CHAIN>, html: <HTML>}
      tag_end: {entity_paragraph: " </ENTITY_CHAIN> ", html: </HTML>}
      special_tokens: [<ENTITY_CHAIN>, <HTML>, </ENTITY_CHAIN>, </HTML>]
      html_attributes: [class, id]
      html_drop:
        - {tags: [body]}
        - {max_chars: 0, keep: [table, tr, th, td, colgroup, thead, tfoot, tbody]}
trainer:
  max_steps: 10000
  callbacks:
    - class_path: metalm.Export
