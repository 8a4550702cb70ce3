"""A transformers tokenizer as the data path uses it: its special ids, added tokens, language codes and files."""

import base64
import copy
import functools
import itertools
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from datamodules.errors import MetalmError, suggestion
from datamodules.store.tokenising import Encoder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

SENTINELS = "sentinels"
_INDENT = "  "
# Many tokenizers turn these into one space before their model sees the text, so they are added as whole tokens.
_LAYOUT = ("\n", "\t", _INDENT)
_RAREST_CHARACTER = "\U0002a6d6"  # A vocabulary that can write it has a token for each byte.

_LISTED = 8

# The score, for each character, of a piece that only the other language's model has. Such pieces must stay usable:
# SentencePiece passes on a character that it lacks, and the shared vocabulary may have it.
_LAST_RESORT = -1e3

_BINARY = ".spm"  # Marian's SentencePiece models, which are kept in Base64.
_NAMED_TEMPLATES = "additional_chat_templates/"


class Vocabulary(Encoder):
    """A transformers tokenizer with the markers added, its special ids, and its files."""

    def __init__(
        self,
        tokenizer: "str | Path | PreTrainedTokenizerBase",
        markers: Sequence[str] = (),
        languages: tuple[str | None, str | None] = (None, None),
    ) -> None:
        """`languages` are the codes of the inputs and of the targets, for a tokenizer that has such codes."""
        tokenizer = _load(str(tokenizer)) if isinstance(tokenizer, str | Path) else copy.deepcopy(tokenizer)
        if markers:
            tokenizer.add_tokens(list(markers), special_tokens=True)
        self._languages = languages
        self._extensions: dict[Any, Vocabulary] = {}
        self.unset_languages = unset_languages(tokenizer, *languages)
        set_languages(tokenizer, *languages)
        # Read now, since a tokenizer without a target language sets it to the source's when it first encodes a target.
        self.target_language: str | None = getattr(tokenizer, "tgt_lang", None)
        self._original = tokenizer
        tokenizer, target_definition = _with_backend(tokenizer)
        self.tokenizer = tokenizer
        self.eos_id = _first_defined(tokenizer.eos_token_id, tokenizer.sep_token_id)
        self.bos_id = _first_defined(tokenizer.bos_token_id, tokenizer.cls_token_id, self.eos_id)
        self.pad_id = _first_defined(tokenizer.pad_token_id, self.eos_id, 0)
        backend = tokenizer.backend_tokenizer
        backend.no_padding()
        backend.no_truncation()
        ids = {marker: tokenizer.convert_tokens_to_ids(marker) for marker in markers}
        super().__init__(backend.to_str(), ids, len(tokenizer), tokenizer.unk_token_id, target_definition)
        self.backend = backend
        self.new_characters: list[int] = []  # The first and the stop id of those that were added for this data.
        self.special_ids = sorted(i for i, token in backend.get_added_tokens_decoder().items() if token.special)

    def extended(self, tokens: Sequence[str], characters: Sequence[str]) -> "Vocabulary":
        """With these special tokens and characters. Copying a tokenizer takes a second, so the result is kept."""
        if not characters and set(tokens) <= self.tokenizer.get_added_vocab().keys():
            return self
        if self.target_definition is not None:
            lacking = " ".join(map(repr, characters or tokens))
            raise MetalmError(
                f"Marian's tokenizer lacks {lacking:.200}, and nothing can be added to it. "
                "Remove data.allowed_special, and set data.add_characters=false to train on <unk> instead."
            )
        key = (tuple(tokens), tuple(characters))
        if key not in self._extensions:
            larger = Vocabulary(with_additions(self.tokenizer, tokens, characters), list(self.markers), self._languages)
            larger.unset_languages = self.unset_languages
            larger.new_characters = [self.size, larger.size] if characters else []
            self._extensions[key] = larger
        return self._extensions[key]

    @functools.cached_property
    def files(self) -> dict[str, str]:
        """The tokenizer as the files that transformers loads."""
        return files_of(self._original)


def _with_backend(tokenizer: "PreTrainedTokenizerBase") -> tuple["PreTrainedTokenizerBase", str | None]:
    """The tokenizer, or a stand-in that has a `tokenizers` backend; and the targets' definition, if it is another."""
    from transformers import PreTrainedTokenizerFast

    if hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer, None
    if not hasattr(tokenizer, "spm_target"):
        raise MetalmError("This tokenizer is not backed by the `tokenizers` library. Use one with a tokenizer.json.")
    source, target = marian_backends(tokenizer)
    return PreTrainedTokenizerFast(tokenizer_object=source, **tokenizer.special_tokens_map), target.to_str()


def _first_defined(*ids: Any) -> Any:
    return next((token for token in ids if token is not None), None)


def _load(name: str) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise MetalmError(f"Cannot load the tokenizer {name!r}: {cause}\nGive a Hub name or a folder.") from error
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        # For a folder with a model's config alone, transformers makes up an empty tokenizer.
        raise MetalmError(f"{name!r} holds no tokenizer. Set data.tokenizer to a Hub name or a folder with one.")
    return tokenizer


def sentinels(tokenizer: "PreTrainedTokenizerBase") -> dict[str, int]:
    """`<extra_id_0>`, `<extra_id_1>` and so on, with their ids. mT5's are ordinary pieces, after a space."""
    backend = tokenizer.backend_tokenizer
    by_name: dict[str, int] = {}
    for number in itertools.count():
        name = f"<extra_id_{number}>"
        ids = [index for index in map(backend.token_to_id, (f"▁{name}", name)) if index is not None]
        if not ids:
            break
        by_name[name] = ids[0]
    return by_name


def named_tokens(tokenizer: "PreTrainedTokenizerBase", allowed: Sequence[str]) -> list[str]:
    """The tokens of `data.allowed_special`."""
    sentinel_names = list(sentinels(tokenizer))
    if SENTINELS in allowed and not sentinel_names:
        raise MetalmError("The tokenizer has no sentinels. List the tokens themselves in data.allowed_special.")
    tokens = []
    for name in allowed:
        tokens += sentinel_names if name == SENTINELS else [name]
    return tokens


def reading_as_tokens(encoder: Encoder, tokens: Sequence[str]) -> Encoder:
    """The same vocabulary, but these special tokens are recognised in a text instead of being split."""

    def changed(definition: str) -> str:
        parsed = orjson.loads(definition)
        for token in parsed["added_tokens"]:
            if token["content"] in tokens:
                token["special"] = False
        return orjson.dumps(parsed).decode()

    for_targets = changed(encoder.target_definition) if encoder.target_definition else None
    return Encoder(changed(encoder.definition), encoder.markers, encoder.size, encoder.unknown_id, for_targets)


def layout_in(text: str) -> list[str]:
    r"""The tokens that a text's lines and indentation need.

    >>> layout_in("if tide:\n    sail"), layout_in("Late.  Again.")
    (['\n', '  '], [])
    """
    return [token for token, sign in zip(_LAYOUT, ("\n", "\t", "\n" + _INDENT), strict=True) if sign in text]


def may_lack_characters(encoder: Encoder) -> bool:
    """Whether some text would be lost. A vocabulary of whole words is closed on purpose, and is left alone."""
    backend = encoder.backend
    is_byte_level = "ByteLevel" in repr(backend.pre_tokenizer)
    if is_byte_level or type(backend.model).__name__ == "WordLevel":
        return False
    return bool(lacking_characters(encoder, [_RAREST_CHARACTER, "\n"]))


def lacking_characters(encoder: Encoder, characters: Iterable[str]) -> list[str]:
    """Those that become the unknown token, after the tokenizer's normalisation, and the layout that it drops."""
    characters = set(characters)
    dropped = [token for token in _LAYOUT if token in characters and _drops(encoder, token)]
    if "\n" in dropped and _INDENT in characters - set(dropped):
        dropped.append(_INDENT)  # After an added token, a line's first space is taken for the start of its word.
    normalizer = encoder.backend.normalizer
    normal = map(normalizer.normalize_str, characters) if normalizer else characters
    candidates = sorted(set("".join(normal)) - set(_LAYOUT))
    # WordPiece has one piece for a character that starts a word, and another for one within it.
    encoded = encoder.encode([2 * character for character in candidates])
    return [
        character for character, ids in zip(candidates, encoded, strict=True) if encoder.unknown_id in ids
    ] + dropped


def _drops(encoder: Encoder, layout: str) -> bool:
    ids, *without = encoder.encode([f"a{layout}a", "a a", "aa"])
    return ids in without or encoder.unknown_id in ids


def with_additions(
    tokenizer: "PreTrainedTokenizerBase", tokens: Sequence[str], characters: Sequence[str]
) -> "PreTrainedTokenizerBase":
    """A copy that has these special tokens and characters. No id changes."""
    from transformers import AddedToken, PreTrainedTokenizerFast

    tokenizer = copy.deepcopy(tokenizer)
    layout = [token for token in _LAYOUT if token in characters]
    pieces = [character for character in characters if character not in layout]
    if pieces:
        _add_pieces(tokenizer.backend_tokenizer, pieces)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in layout])
    known = tokenizer.get_added_vocab()
    tokenizer.add_tokens([token for token in tokens if token not in known], special_tokens=True)
    if has_language_codes(tokenizer) or not decode_layout(tokenizer):
        return tokenizer
    # A model's own tokenizer class would bring back its usual decoder at the next load.
    kept = {name: getattr(tokenizer, name) for name in ("model_max_length", "model_input_names", "chat_template")}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer, **tokenizer.special_tokens_map, **kept)


def decode_layout(tokenizer: "PreTrainedTokenizerBase") -> bool:
    """SentencePiece starts every word with a space. Have the decoder drop it after layout, and say if it had to."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or type(backend.decoder).__name__ != "Metaspace":
        return False
    if tokenizer.get_added_vocab().keys().isdisjoint(_LAYOUT):
        return False
    space_before_word = Regex(r"(?<=\s) (?=\S)")
    backend.decoder = decoders.Sequence([backend.decoder, decoders.Fuse(), decoders.Replace(space_before_word, "")])
    return True


def _add_pieces(backend: Tokenizer, characters: Sequence[str]) -> None:
    """Add characters to the model. As added tokens, they would lose the space before and gain one after."""
    definition = orjson.loads(backend.to_str())
    model = definition["model"]
    vocabulary = model["vocab"]
    # Added tokens have the ids that follow the model's, so they become pieces first.
    added = [token["content"] for token in definition["added_tokens"] if token["id"] >= len(vocabulary)]
    if model["type"] == "Unigram":
        rarest = min(score for _, score in vocabulary)
        vocabulary += [[piece, rarest] for piece in (*added, *characters)]
    else:
        prefixes = ("", model.get("continuing_subword_prefix") or "")
        suffixes = ("", model.get("end_of_word_suffix") or "")
        for piece in (*added, *map("".join, itertools.product(prefixes, characters, suffixes))):
            vocabulary.setdefault(piece, len(vocabulary))
    backend.model = Tokenizer.from_str(orjson.dumps(definition).decode()).model


def has_language_codes(tokenizer: "PreTrainedTokenizerBase") -> bool:
    return hasattr(tokenizer, "src_lang") and hasattr(tokenizer, "tgt_lang")


def set_languages(tokenizer: "PreTrainedTokenizerBase", source: str | None, target: str | None) -> None:
    """Change the tokenizer in place, so that it is also saved with them. None keeps its own."""
    for setting, name, code in (("source_language", "src_lang", source), ("target_language", "tgt_lang", target)):
        if code is None:
            continue
        if not has_language_codes(tokenizer):
            raise MetalmError(
                f"data.{setting} is {code!r}, and this tokenizer has no language codes. Remove it. "
                "A model that is told the language in words, or by >>deu<<, takes that in data.input_template."
            )
        codes = _codes(tokenizer)
        if code not in codes:
            alike = [known for known in codes if known.lower().startswith(str(code).lower())][:_LISTED]
            hint = f" Did you mean {' or '.join(map(repr, alike))}?" if alike else suggestion(str(code), codes)
            raise MetalmError(
                f"data.{setting} is {code!r}, and the tokenizer's codes are such as {', '.join(codes[:_LISTED])}.{hint}"
            )
        setattr(tokenizer, name, code)
        tokenizer.init_kwargs[name] = code


def unset_languages(tokenizer: "PreTrainedTokenizerBase", source: str | None, target: str | None) -> list[str]:
    """The settings that nobody has chosen. Without a target language, a tokenizer's source is its class's default."""
    if not has_language_codes(tokenizer) or tokenizer.tgt_lang is not None:
        return []
    return [f"data.{name}_language" for name, code in (("source", source), ("target", target)) if code is None]


def _codes(tokenizer: "PreTrainedTokenizerBase") -> list[str]:
    added = (str(token) for token in tokenizer.added_tokens_decoder.values())
    return [token for token in added if token.replace("_", "").isalpha()]


def marian_backends(tokenizer: "PreTrainedTokenizerBase") -> tuple[Tokenizer, Tokenizer]:
    """One for inputs and one for targets, with the ids of the vocabulary that they share."""
    if tokenizer.separate_vocabs:
        raise MetalmError("This Marian tokenizer has two vocabularies. Use a model whose languages share one.")
    return _backend(tokenizer, tokenizer.spm_source), _backend(tokenizer, tokenizer.spm_target)


def _backend(tokenizer: "PreTrainedTokenizerBase", processor: Any) -> Tokenizer:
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


def template_file(name: str) -> str:
    """Where transformers keeps the chat template of this name."""
    return "chat_template.jinja" if name == "default" else f"{_NAMED_TEMPLATES}{name}.jinja"


def files_of(tokenizer: "PreTrainedTokenizerBase") -> dict[str, str]:
    files = {}
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        for path in sorted(Path(folder).rglob("*")):
            if path.suffix == _BINARY:
                files[path.name] = base64.b64encode(path.read_bytes()).decode()
            elif path.suffix in (".json", ".jinja"):
                files[path.relative_to(folder).as_posix()] = path.read_text(encoding="utf-8")
    return files


def write_files(files: Mapping[str, str], folder: Path) -> None:
    for name, content in files.items():
        if Path(name).name != name.removeprefix(_NAMED_TEMPLATES):
            raise MetalmError(f"The stored tokenizer names the file {name!r}, outside its folder. It is damaged.")
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(base64.b64decode(content) if name.endswith(_BINARY) else content.encode())


def tokenizer_from(files: Mapping[str, str]) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    if any(name.endswith(_BINARY) for name in files):
        # Such a tokenizer reads its files again whenever it is copied.
        return AutoTokenizer.from_pretrained(_kept_folder(tuple(files.items())).name, trust_remote_code=False)
    with tempfile.TemporaryDirectory() as folder:
        write_files(files, Path(folder))
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


@functools.cache
def _kept_folder(files: tuple[tuple[str, str], ...]) -> tempfile.TemporaryDirectory[str]:
    """A folder with these files, which the cache keeps alive until the process ends."""
    folder = tempfile.TemporaryDirectory()
    write_files(dict(files), Path(folder.name))
    return folder
