"""Marian's tokenizer as `tokenizers` backends. transformers has it only in Python, around two SentencePiece models."""

from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from datamodules.errors import MetalmError

# The score, for each character, of a piece that only the other language's model has. Such pieces must stay usable:
# SentencePiece passes on a character that it lacks, and the shared vocabulary may have it.
_LAST_RESORT = -1e3


def marian_backends(tokenizer: Any) -> tuple[Tokenizer, Tokenizer]:
    """One for inputs and one for targets, with the ids of the vocabulary that they share."""
    if tokenizer.separate_vocabs:
        raise MetalmError("This Marian tokenizer has two vocabularies. Use a model whose languages share one.")
    return _backend(tokenizer, tokenizer.spm_source), _backend(tokenizer, tokenizer.spm_target)


def _backend(tokenizer: Any, processor: Any) -> Tokenizer:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore[attr-defined]

    proto = ModelProto.FromString(processor.serialized_model_proto())
    if proto.trainer_spec.model_type != TrainerSpec.UNIGRAM:
        raise MetalmError("This Marian tokenizer's SentencePiece models are not unigram models. Use another model.")
    scores = {piece.piece: piece.score for piece in proto.pieces}
    by_id = {index: piece for piece, index in tokenizer.encoder.items()}
    pieces = [by_id[index] for index in range(len(by_id))]
    scored = [(piece, scores.get(piece, _LAST_RESORT * len(piece))) for piece in pieces]
    backend = Tokenizer(models.Unigram(scored, tokenizer.unk_token_id))
    character_map = proto.normalizer_spec.precompiled_charsmap
    steps = [normalizers.Precompiled(character_map)] if character_map else []
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(Regex("^ +| +$| +(?= )"), "")])
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing(
        single=["$A", tokenizer.eos_token], special_tokens=[(tokenizer.eos_token, tokenizer.eos_token_id)]
    )
    backend.add_tokens(tokenizer.supported_language_codes)  # Such as >>deu<<, which opens an input.
    for _, token in sorted(tokenizer.added_tokens_decoder.items()):
        backend.add_tokens([token])
    return backend
