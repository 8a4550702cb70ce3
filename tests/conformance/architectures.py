"""The architectures that the conformance suite covers, each as a tiny random model.

`python -m tests.conformance.architectures` prints the table in docs/models.md.
"""

import atexit
import functools
import json
import random
import shutil
import string
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from tests import tiny, tiny_tasks

TASKS = {
    "causal_lm": ("CausalLM", "MetadataDataModule"),
    "masked_lm": ("MaskedLM", "MaskedLMDataModule"),
    "text_to_text": ("Seq2SeqLM", "TextToTextDataModule"),
    "classification": ("SequenceClassifier", "ClassificationDataModule"),
}


@dataclass(frozen=True)
class Architecture:
    task: str
    model_type: str
    config: dict = field(compare=False)
    note: str = ""
    tokenizer: str = "roberta"
    packs: bool = True  # Whether a row may hold several chunks.
    # Linear layers whose weights the model reads without calling them, so that an adapter could do nothing.
    unadapted: tuple[str, ...] = ()

    def __str__(self):
        return f"{self.task}-{self.model_type}" + ("" if self.tokenizer != "mbart50" else "50")


_DECODER = tiny.CONFIGS["llama"] | {"initializer_range": 0.2, "num_key_value_heads": 1}
_PLAIN = tiny.CONFIGS["gpt_neox"] | {"initializer_range": 0.2}
_WINDOW = {"sliding_window": 5, "head_dim": 16}
_ALTERNATING = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
_TWO_OF_FOUR = {"num_experts_per_tok": 2, "num_local_experts": 4}
_QWEN_EXPERTS = {"num_experts_per_tok": 2, "num_experts": 4, "moe_intermediate_size": 16}
_ENCODER = tiny_tasks.CONFIGS["bert"]
_MODERNBERT = _PLAIN | {"local_attention": 6, "global_attn_every_n_layers": 2, "cls_token_id": 0, "sep_token_id": 2}
_DEBERTA = _ENCODER | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 32}
_DISTILBERT = tiny_tasks.CONFIGS["distilbert"] | {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0}
_BART = tiny_tasks.CONFIGS["bart"] | {"init_std": 0.2, "decoder_start_token_id": 2}
_T5 = tiny_tasks.CONFIGS["t5"] | {"decoder_start_token_id": 0}
_LONGROPE = {
    "original_max_position_embeddings": 16,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 8,
        "long_factor": [8.0] * 8,
    },
}
_DEEPSEEK = _PLAIN | {"num_key_value_heads": 2, "first_k_dense_replace": 1, "moe_intermediate_size": 16}
_DEEPSEEK |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
_DEEPSEEK |= {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
_JAMBA = _DECODER | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "num_experts_per_tok": 2}
_JAMBA |= {"mamba_d_state": 4, "use_mamba_kernels": False}
_LLAMA4 = _DECODER | {"head_dim": 16, "num_local_experts": 2, "intermediate_size_mlp": 32}
_QWEN_NEXT = _DECODER | _QWEN_EXPERTS | {"head_dim": 16, "shared_expert_intermediate_size": 16}
_QWEN_NEXT |= {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8}
_QWEN_NEXT |= {"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
_MAMBA = {"hidden_size": 32, "num_hidden_layers": 1, "state_size": 4, "initializer_range": 0.2}
_SCANNED = ("dt_proj", "out_proj")

_causal = functools.partial(Architecture, "causal_lm")
_masked = functools.partial(Architecture, "masked_lm")
_text = functools.partial(Architecture, "text_to_text", packs=False)
_classifier = functools.partial(Architecture, "classification")
ARCHITECTURES = [
    _causal("gpt2", tiny.CONFIGS["gpt2"] | {"initializer_range": 0.2}),
    _causal("gpt_neox", _PLAIN),
    _causal("llama", _DECODER),
    _causal("qwen3", _DECODER | {"head_dim": 16}),
    _causal("phi", _PLAIN, "a head with a bias"),
    _causal("phi3", _DECODER | _LONGROPE, "LongRoPE"),
    _causal("bloom", {"hidden_size": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.2}, "ALiBi", packs=False),
    _causal("mistral", _DECODER | _WINDOW, "sliding window"),
    _causal("gemma2", _DECODER | _ALTERNATING | {"final_logit_softcapping": 5.0}, "sliding window, soft cap"),
    _causal("gemma3_text", _DECODER | _ALTERNATING, "sliding window"),
    _causal("mixtral", _DECODER | _TWO_OF_FOUR, "experts"),
    _causal("qwen3_moe", _DECODER | _QWEN_EXPERTS | {"head_dim": 16}, "experts"),
    _causal("deepseek_v3", _DEEPSEEK, "experts, latent attention"),
    _causal("gpt_oss", _DECODER | _TWO_OF_FOUR | _ALTERNATING, "experts, sliding window"),
    _causal("llama4_text", _LLAMA4, "experts", packs=False, unadapted=("router",)),
    _causal("qwen3_next", _QWEN_NEXT, "hybrid, experts", packs=False, unadapted=("linear_attn.out_proj",)),
    _causal("mamba", _MAMBA, "state space", packs=False, unadapted=_SCANNED),
    _causal("jamba", _JAMBA, "hybrid, experts", packs=False, unadapted=(*_SCANNED, "router")),
    _causal("lfm2", _DECODER | {"layer_types": ["conv", "full_attention"]}, "hybrid", packs=False),
    _masked("bert", _ENCODER, tokenizer="bert"),
    _masked("roberta", tiny_tasks.CONFIGS["roberta"]),
    _masked("distilbert", _DISTILBERT, tokenizer="bert"),
    _masked("deberta-v2", _DEBERTA, tokenizer="bert", packs=False),
    _masked("modernbert", _MODERNBERT, "sliding window"),
    _text("t5", _T5, "also Flan-T5", tokenizer="t5"),
    _text("mt5", _T5, tokenizer="t5"),
    _text("bart", _BART | {"forced_eos_token_id": 2}),
    _text("mbart", _BART | {"scale_embedding": True}, "language codes", tokenizer="mbart"),
    _text("mbart", _BART | {"scale_embedding": True}, "mBART-50's language codes", tokenizer="mbart50"),
    _text(
        "m2m_100",
        _BART | {"attention_dropout": 0.0, "encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0},
        "NLLB's language codes",
        tokenizer="nllb",
    ),
    _text("marian", _BART | {"decoder_start_token_id": 0}, "two SentencePiece models", tokenizer="marian"),
    _classifier("bert", _ENCODER, tokenizer="bert"),
    _classifier("roberta", tiny_tasks.CONFIGS["roberta"]),
    _classifier("deberta-v2", _DEBERTA, tokenizer="bert", packs=False),
    _classifier("modernbert", _MODERNBERT, "sliding window"),
    _classifier("llama", _DECODER),
    _classifier("bart", _BART, packs=False),
]
LANGUAGES = {"mbart": ("en_XX", "de_DE"), "mbart50": ("en_XX", "de_DE"), "nllb": ("eng_Latn", "deu_Latn")}


@functools.cache
def tokenizer(kind):
    import transformers

    if kind == "marian":
        return marian_tokenizer()
    if kind not in LANGUAGES:
        return tiny_tasks.tokenizer(kind)
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    letters = ["▁", *"abcdefghijklmnopqrstuvwxyzO:|"]
    if kind == "nllb":
        vocab = {piece: index for index, piece in enumerate(special + letters)}
        return transformers.NllbTokenizer(vocab=vocab, merges=[], extra_special_tokens=list(LANGUAGES[kind]))
    pieces = [(piece, 0.0) for piece in special] + [(letter, -5.0) for letter in letters]
    pieces += [(f"▁{word}", -1.0) for word in tiny_tasks.WORDS]
    return {"mbart": transformers.MBartTokenizer, "mbart50": transformers.MBart50Tokenizer}[kind](vocab=pieces)


def marian_tokenizer():
    """As OPUS-MT's: each language has its own pieces, and one vocabulary has both, in an order of its own."""
    import sentencepiece
    import transformers

    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    pieces = set()
    for side, words in (
        ("source", tiny_tasks.WORDS),
        ("target", ["die", "Fähre", "verließ", "the", "ferry", "grauen", "Hafen"]),
    ):
        rng = random.Random(0)
        texts = [" ".join(rng.choices(words, k=5)) for _ in range(50)] + [string.ascii_letters + " : |"]
        with (folder / f"{side}.spm").open("wb") as file:
            options = {"vocab_size": 100, "hard_vocab_limit": False, "character_coverage": 1, "minloglevel": 2}
            sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts), model_writer=file, **options)
        model = sentencepiece.SentencePieceProcessor(str(folder / f"{side}.spm"))
        pieces |= {model.id_to_piece(index) for index in range(3, len(model))}
    ordered = ["</s>", "<unk>", ">>deu<<", *sorted(pieces), "<pad>"]
    (folder / "vocab.json").write_text(json.dumps({piece: index for index, piece in enumerate(ordered)}))
    return transformers.MarianTokenizer(*(str(folder / name) for name in ("source.spm", "target.spm", "vocab.json")))


def publish(architecture, folder, tied):
    """Save a random model as it would be on the Hub. A classifier starts from a model that has no such head."""
    import torch
    import transformers

    own = tokenizer(architecture.tokenizer)
    special = {name: getattr(own, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
    settings = architecture.config | special | {"vocab_size": len(own), "tie_word_embeddings": tied}
    config = transformers.AutoConfig.for_model(architecture.model_type, **settings)
    if architecture.task == "text_to_text" or config.is_encoder_decoder:
        auto = transformers.AutoModelForSeq2SeqLM
    elif architecture.task == "causal_lm" or architecture.model_type == "llama":
        auto = transformers.AutoModelForCausalLM
    else:
        auto = transformers.AutoModelForMaskedLM
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = auto.from_config(config)
        if not tied and config.tie_word_embeddings:  # T5's config insists, and Flan-T5 has its own head all the same.
            model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) / 4)
    model.save_pretrained(folder)
    own.save_pretrained(folder)
    return str(folder)


def table():
    lines = ["| Task | Packed rows | `model_type` |", "|---|---|---|"]
    for task, (module, _) in TASKS.items():
        for packs in (True, False):
            found = [each for each in ARCHITECTURES if each.task == task and each.packs == packs]
            names = [f"`{each.model_type}`" + (f" ({each.note})" if each.note else "") for each in found]
            if names:
                lines.append(f"| `{module}` | {'yes' if packs else 'no'} | {', '.join(names)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
