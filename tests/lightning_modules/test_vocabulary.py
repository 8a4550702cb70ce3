"""Real tokenizers' habits, and resizing a model to fit one."""

import copy
import io
import json

import pytest
import torch
import transformers

from metalm import CausalLM, MetalmError, Seq2SeqLM, TextToTextDataModule
from tests import tiny, tiny_tasks
from tests.lightning_modules.runs import small_data
from tests.training import trainer

KNOWN = len(tiny.tokenizer())


def with_token(folder, text, special):
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.add_tokens([text], special_tokens=special)
    tiny.save_causal_lm(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(("special", "size"), [(True, KNOWN), (False, KNOWN + 1)], ids=["unused", "in the text"])
def test_a_model_grows_only_for_its_tokenizers_tokens_that_a_batch_can_hold(tmp_path, special, size):
    module = CausalLM(with_token(tmp_path / "base", "<picture>", special))
    trainer(max_steps=1).fit(module, small_data(train=[{"text": "the <picture> ferry"}]))
    module.export("export")
    assert len(transformers.AutoModelForCausalLM.from_pretrained("export").lm_head.weight) == size


def test_another_models_larger_tokenizer_is_refused(tmp_path):
    with pytest.raises(MetalmError, match=f"has {KNOWN} tokens and the model has 300"):
        trainer(max_steps=1).fit(CausalLM(tiny.save_causal_lm(tmp_path / "base", vocab_size=300)), small_data())


@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_growing_keeps_an_untied_models_logits(tmp_path, model_type):
    base = tiny_tasks.save_model(tmp_path / "base", "text_to_text", model_type, tie_word_embeddings=False)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(base)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))
    model.save_pretrained(base)
    module = Seq2SeqLM(base)
    metadata = {"keys": ["source"], "prefix_end": "<go>", "special_tokens": ["<go>"]}
    data = TextToTextDataModule(tiny_tasks.examples(), tokenizer=base, metadata=metadata, seq_len=64)
    module.prepare(data.describe())
    module.export("export")
    ids = torch.tensor([[4, 5, 6]])
    for grown in (module.model.eval(), transformers.AutoModelForSeq2SeqLM.from_pretrained("export")):
        logits = grown(ids, decoder_input_ids=ids).logits
        torch.testing.assert_close(logits[..., :-1], model(ids, decoder_input_ids=ids).logits)


def test_a_tokenizer_that_is_a_sentencepiece_model_alone_trains_and_is_exported(tmp_path):
    import sentencepiece

    proto = io.BytesIO()
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    texts = (row["text"] for row in tiny_tasks.examples())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=texts, model_writer=proto, vocab_size=40, hard_vocab_limit=False, minloglevel=2, **ids
    )
    base = tmp_path / "base"
    tiny_tasks.save_model(base, "text_to_text")
    (base / "tokenizer.json").unlink()
    (base / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "T5Tokenizer", "extra_ids": 0}))
    (base / "spiece.model").write_bytes(proto.getvalue())
    module = Seq2SeqLM(base, generate=False)
    trainer(max_steps=1).fit(module, TextToTextDataModule(tiny_tasks.examples(), target_template="{target}"))
    module.export("export")
    expected = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue()).encode("the ferry", add_eos=True)
    assert transformers.AutoTokenizer.from_pretrained("export")("the ferry").input_ids == expected
