"""Adapters as peft saves them: write such a folder, and merge one into its base model."""

import contextlib
import json
import os
import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from datamodules.errors import MetalmError
from datamodules.store.cache import cache_folder
from lightning_modules.models.loading import files_digest, find_file, import_bitsandbytes
from lightning_modules.models.lora import Adapters, peft_config
from lightning_modules.models.vocabulary import plain_name, resize, state_with_rows, vocabulary_shapes, vocabulary_size
from lightning_modules.settings import Lora, Settings

if TYPE_CHECKING:
    from transformers import PreTrainedModel

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
BASE_DIGEST_FILE = "base_model.sha256"
_PREFIX = "base_model.model."
_TASK_TYPES = {"causal_lm": "CAUSAL_LM", "text_to_text": "SEQ_2_SEQ_LM", "classification": "SEQ_CLS"}


def write_peft_folder(
    folder: Path,
    model: "PreTrainedModel",
    state: Mapping[str, Tensor],
    lora: Lora,
    adapters: Adapters,
    base: str,
    task: str,
) -> dict[str, list[int]]:
    """New weights, and embeddings with new rows, are stored whole beside the adapters, as peft stores embeddings.

    It gives the shapes that the base model's tensors may have to grow to.
    """
    from safetensors.torch import save_file

    tensors = model.state_dict(keep_vars=True)
    grown = vocabulary_shapes(model)
    if not adapters.new_tokens and grown.keys().isdisjoint(adapters.whole):
        grown = {}
    whole = {tensor: name for name, tensor in tensors.items() if plain_name(name) in (*adapters.whole, *grown)}
    trained = [*whole.values(), *(name for name in state if ".lora_" in name)]
    if adapters.new_tokens:
        state = state_with_rows(state, adapters.new_tokens[0])
    weights = {_PREFIX + name.replace(".default", ""): state[name].contiguous().clone() for name in sorted(trained)}
    save_file(weights, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    if os.path.isdir(base):
        _note_base(folder, Path(base))
    options = {"base_model_name_or_path": base_name(base), "task_type": _TASK_TYPES.get(task), "inference_mode": True}
    peft_config(model, lora, adapters, **options).save_pretrained(str(folder))
    return grown


def base_name(base: str) -> str:
    """What a folder calls its base model. A local one gets `./`, so that it cannot be taken for a model on the Hub."""
    if not os.path.isdir(base):
        return base
    # peft reads a path from the working folder. That path is kept if the user gave it, or if it names no other folder.
    relative = Path(os.path.relpath(base))
    is_kept = set(relative.parts[:-1]) <= {".."} or not (os.path.isabs(base) or ".." in relative.parts)
    return f"./{relative if is_kept else relative.name}"


def _note_base(folder: Path, base: Path) -> None:
    """An export holds no absolute path. It holds a digest, under which this machine's cache holds the path."""
    digest = _digest(base)
    (folder / BASE_DIGEST_FILE).write_text(f"{digest}\n", encoding="ascii")
    with contextlib.suppress(OSError):  # The export is whole without it.
        _note(digest).parent.mkdir(parents=True, exist_ok=True)
        _note(digest).write_bytes(os.fsencode(base.absolute()))


def _note(digest: str) -> Path:
    return cache_folder(None) / "base_models" / Path(digest).name


def _digest(model: Path) -> str:
    return files_digest(sorted([*model.glob("*.safetensors"), *model.glob("pytorch_model*.bin")]))


def require_unchanged_base(
    base: str, auto_class: str, settings: Settings, state: Mapping[str, Tensor], adapters: Adapters
) -> None:
    """A peft folder takes from the base model all that it does not hold, so none of that may have changed."""
    import transformers

    with torch.random.fork_rng(devices=[]):
        saved, loading = getattr(transformers, auto_class).from_pretrained(
            base,
            dtype="auto",
            trust_remote_code=settings.trust_remote_code,
            use_safetensors=None if settings.allow_pickle else True,
            output_loading_info=True,
        )
    trained = {plain_name(name): weight for name, weight in state.items()}
    for name, weight in saved.named_parameters():
        if name in loading["missing_keys"] or name in adapters.whole or name not in trained:
            continue
        if trained[name].shape != weight.shape or (adapters.new_tokens and name in vocabulary_shapes(saved)):
            continue  # The folder holds the embeddings that have new rows.
        dtypes = (torch.float32, torch.bfloat16, torch.float16)
        roundings = (weight.to(dtype).to(trained[name].dtype) for dtype in dtypes)
        if not any(torch.equal(trained[name], rounded) for rounded in roundings):
            raise MetalmError(
                f"{name} differs from that of {base}, and a folder of adapters would lose the change. "
                "Export the whole model."
            )


def find_base(name: str) -> str | None:
    """The model that the adapters in a folder or on the Hub are for. None if `name` is a whole model."""
    path = find_file(name, CONFIG_FILE)
    if path is None or find_file(name, "config.json") is not None:
        return None
    base = json.loads(path.read_text(encoding="utf-8")).get("base_model_name_or_path")
    if not base:
        raise MetalmError(f"{path} does not name its base model. Set base_model_name_or_path there.")
    digest_file = find_file(name, BASE_DIGEST_FILE)
    if digest_file is None or not base.startswith("./"):
        return base
    digest = digest_file.read_text(encoding="ascii").strip()
    places = [Path(base), path.absolute().parent.parent / Path(base).name]
    if _note(digest).is_file():
        places.insert(0, Path(os.fsdecode(_note(digest).read_bytes())))
    for place in places:
        if place.is_dir() and _digest(place) == digest:
            return str(place)
    raise MetalmError(
        f"{name} holds adapters for {base}, and no such folder has the weights that they were trained on. "
        f"Put that model beside {name}, or set base_model_name_or_path in {path} to its absolute path."
    )


def merge_peft_folder(model: "PreTrainedModel", name: str, size: int | None, allow_pickle: bool) -> "PreTrainedModel":
    """The base `model`, with the folder's adapters merged in. `size` is its vocabulary's, where that is known."""
    import_bitsandbytes()
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import load_peft_weights

    if find_file(name, WEIGHTS_FILE) is None and not allow_pickle:
        raise MetalmError(
            f"{name} has no {WEIGHTS_FILE}. If you trust its pickled weights, set model.allow_pickle=true."
        )
    if size is None:
        embedding_name = next(path for path, layer in model.named_modules() if layer is model.get_input_embeddings())
        stored = {plain_name(key): weight for key, weight in load_peft_weights(name, "cpu").items()}
        embedding = stored.get(f"{_PREFIX}{embedding_name}.weight", model.get_input_embeddings().weight)
        size = len(embedding)
    if size != vocabulary_size(model):
        resize(model, size)
    is_tied = getattr(model.config, "tie_word_embeddings", False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out|.*tie_word_embeddings")
        adapted = PeftModel.from_pretrained(model, name, torch_device="cpu")
        uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
        for layer in model.modules():
            base = layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else None
            if base is not None and uses[getattr(base, "weight", None)] > 1:
                base.weight = nn.Parameter(base.weight.detach().clone())  # Merging into one must not change the other.
        model = adapted.merge_and_unload()
    model.config.tie_word_embeddings = is_tied  # peft clears it, and to T5 it also says whether logits are scaled.
    model.config.architectures = [type(model).__name__]
    return model.requires_grad_(True).train()
