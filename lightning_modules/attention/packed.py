"""Run packed rows through a transformers model so that no chunk sees another."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn

from datamodules.batches import BatchInfo, ClassificationBatch, MaskedBatch, TokenBatch
from datamodules.errors import MetalmError
from lightning_modules.attention import gpu
from lightning_modules.attention.chunks import Chunks, Heads, enable_chunk_attention
from lightning_modules.devices import autocast_dtype, send
from lightning_modules.models.probes import probing, replaced

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_MASKABLE_LAYERS = {"full_attention", "sliding_attention"}
_LEAST_SLOTS = 4  # For each row.
_WORKSPACE_ROWS = 8  # A kernel's workspace is kept to this many times a batch's tokens, where the chunks allow.


class ChunkBounds(NamedTuple):
    """All that attention takes from the host in a batch of one shape. Most batches of a run have the same."""

    slots: int  # The length of the list of chunks. It is 0 where each row is one causal chunk, and needs no list.
    longest: int  # No chunk is longer, nor any row's padding.


class BranchingBatch(NamedTuple):
    """Rows of prefix trees, each written depth first. A token sees its ancestors alone. Tensors are [rows, length]."""

    input_ids: Tensor
    position_ids: Tensor  # A token's depth in its tree.
    branch_ends: Tensor  # The column after a token's last descendant.
    labels: Tensor


def sees_ancestors(branch_ends: Tensor) -> Tensor:
    """Whether each token attends to each other, as [rows, 1, length, length].

    >>> sees_ancestors(torch.tensor([[3, 2, 3]]))[0, 0].int().tolist()
    [[1, 0, 0], [1, 1, 0], [1, 0, 1]]
    """
    columns = torch.arange(branch_ends.shape[1], device=branch_ends.device)
    queries = columns[:, None]
    return (columns <= queries) & (queries < branch_ends[:, None, None, :])


def probe_tree(device: torch.device) -> tuple[BranchingBatch, Tensor]:
    """A stem of 3 tokens with branches of 25 and 4, and the columns of the path through the second branch."""
    stem = torch.arange(3)
    depths = torch.cat([stem, torch.arange(3, 28), torch.arange(3, 7)])
    ends = torch.tensor([32] * 3 + [28] * 25 + [32] * 4)
    tokens = torch.arange(32) % 9 + 2
    batch = BranchingBatch(
        input_ids=tokens[None].to(device),
        position_ids=depths[None].to(device),
        branch_ends=ends[None].to(device),
        labels=tokens[None].to(device),
    )
    return batch, torch.cat([stem, torch.arange(28, 32)]).to(device)


class _ProbeBatch(NamedTuple):
    input_ids: Tensor
    position_ids: Tensor
    segment_ids: Tensor
    info: BatchInfo


PackedRows = TokenBatch | MaskedBatch | ClassificationBatch | _ProbeBatch


class PackedRunner:
    """Finds out how a model's chunks can be isolated, by probes on tiny batches, and then runs batches that way.

    Attributes:
        isolates: Whether the model can take several chunks in a row.
        per_chunk: Whether it can also drop the padding and attend chunk by chunk, where that is faster than a mask.
        branches: Whether it can take rows of prefix trees.
        packed: Whether the data is packed. Such batches have little padding, and train in one shape on a GPU.
        path: How the last training batch attended on a GPU, in words.
    """

    def __init__(self, model: "PreTrainedModel", causal: bool, compiled: bool = False) -> None:
        config = model.config.get_text_config()
        self.causal = causal
        self.path: str | None = None
        self.packed = False
        self._compiled = compiled
        self._reported: set[str] = set()
        self._seen: list[Heads] | None = None  # During `_try_chunks` alone: the layers that have attended so far.
        self._layers: frozenset[Heads] = frozenset()
        self._passes_windows = False  # Whether each layer gives its sliding window to the attention function.
        self._layer_types = set(getattr(config, "layer_types", None) or ())
        slides = not self._layer_types or "sliding_attention" in self._layer_types
        self._window = getattr(config, "sliding_window", None) if slides else None
        if self._window and config.model_type == "modernbert":
            self._window += 1  # It counts the tokens on each side, without the token itself.
        dropouts = ("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob")
        self._has_dropout = any(getattr(config, name, 0) for name in dropouts)
        self._short_length = _longrope_short_length(config)
        self.first_position = first_position(model)
        self.isolates = True  # For now, so that the probe takes the path that it tests.
        self.per_chunk = False
        window_is_known = causal or not self._window or config.model_type == "modernbert"
        maskable = self._layer_types <= _MASKABLE_LAYERS and window_is_known
        self.isolates = maskable and self._passes_probe(model)
        if self.isolates and enable_chunk_attention(model):
            self._try_chunks(model, config)
        # GPT-Neo's own window counts columns, and is too wide for a probe to notice.
        counts_columns = bool(getattr(config, "window_size", None))
        # Under LongRoPE a shared prefix would need the frequencies of a short branch and of a long one.
        may_branch = causal and self.isolates and not counts_columns and self._short_length is None
        self.branches = may_branch and self._passes_tree_probe(model)

    def _try_chunks(self, model: "PreTrainedModel", config: "PreTrainedConfig") -> None:
        """Try attention chunk by chunk, and note the shape and the window of each layer's heads."""
        seen: list[Heads] = []
        self._seen = seen
        self.per_chunk = self._passes_probe(model) and bool(seen)
        self._seen = None
        self._layers = frozenset(seen)
        layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * len(seen)
        windows = [self._window if name == "sliding_attention" else None for name in layer_types]
        self._passes_windows = [heads.window for heads in seen] == windows

    def require_isolation(self, model: "PreTrainedModel", packed: bool) -> None:
        self.packed = packed
        if packed and not self.isolates:
            raise MetalmError(
                f"A mask cannot keep the chunks of a packed row apart in this {model.config.model_type} model. "
                "Set data.rows=buckets or max_length."
            )

    def __call__(self, network: "PreTrainedModel", batch: PackedRows | BranchingBatch, **per_token: Tensor) -> Tensor:
        """The first output of `network`, a model or its base model, as [rows, length, features]."""
        inputs: dict[str, Any] = {"input_ids": batch.input_ids, **per_token}
        options = {"use_cache": False} if self.causal else {}
        if not self.isolates:
            # One chunk a row, padded on the right, which a causal model never looks at.
            assert not isinstance(batch, BranchingBatch)
            self._report(network, batch.input_ids.device, "the model's own, with one chunk in a row.")
            mask = {} if self.causal else {"attention_mask": (batch.segment_ids > 0).long()}
            with self._rotating(network, batch):
                return network(**inputs, **mask, **options)[0]
        inputs["position_ids"] = batch.position_ids + self.first_position
        device = batch.input_ids.device
        rows, length = batch.input_ids.shape
        dtype = autocast_dtype(device, default=network.dtype)
        if isinstance(batch, BranchingBatch):
            distance = batch.position_ids[:, None, :, None] - batch.position_ids[:, None, None, :]
            masks = self._windowed(sees_ancestors(batch.branch_ends), distance, dtype)
            return network(**inputs, attention_mask=masks, **options)[0]
        chunks = self._chunks(network, batch, dtype)
        if chunks is None:
            with self._rotating(network, batch):
                return network(**inputs, attention_mask=self._masks(batch.segment_ids, dtype), **options)[0]

        # The rows are joined into one without their padding, and the output is scattered back afterwards.
        index = None
        if 0 < sum(chunks.lengths) < rows * length:
            filled = np.flatnonzero(np.arange(length) < batch.info.row_lengths[:, None])
            index = send(torch.from_numpy(filled), device)
        with self._rotating(network, batch, lambda tensor: _in_one_row(tensor, index)):
            output = network(
                **{name: _in_one_row(tensor, index) for name, tensor in inputs.items()},
                # Never read. A 4D mask keeps transformers from building one.
                attention_mask=torch.zeros((1, 1, 1, 1), dtype=dtype, device=device),
                metalm_chunks=chunks,
                **options,
            )[0][0]
        if index is not None:
            output = output.new_zeros(rows * length, output.shape[-1]).index_copy(0, index, output)
        return output.view(rows, length, -1)

    def _chunks(self, network: "PreTrainedModel", batch: PackedRows, dtype: torch.dtype) -> Chunks | None:
        """The batch's chunks, or None where a mask is the only way or the faster one."""
        device = batch.input_ids.device
        length = batch.input_ids.shape[1]
        lengths = batch.info.lengths.tolist()
        if self._seen is not None:
            return dataclasses.replace(Chunks.of(lengths, self.causal, device), slides=True, seen=self._seen)
        slides = bool(self._window and length > self._window)
        if not self.per_chunk or (slides and not self._passes_windows):
            self._report(network, device, "over whole rows, with a mask, since this model takes no other kernel.")
            return None
        if device.type == "cpu" and lengths and not self._compiled:
            return dataclasses.replace(Chunks.of(lengths, self.causal, device), slides=slides)
        if device.type != "cuda" or not lengths:
            return None
        layers = self._layers if slides else frozenset(heads._replace(window=None) for heads in self._layers)
        # In one shape, a CUDA graph, a compiled layer or a plan of cuDNN's serves every batch.
        one_shape = self._compiled or (self.packed and network.training)
        bounds = self.chunk_bounds(batch) if one_shape else None
        layout: gpu.Layout = "ragged" if bounds is None else "padded" if bounds.slots else "rows"
        dropout = self._has_dropout and network.training
        deterministic = torch.are_deterministic_algorithms_enabled()
        choice = gpu.choose(device, dtype, layers, self.causal, dropout, layout, deterministic)
        self._report(network, device, choice.description)
        if choice.kernel is None:
            return None
        if bounds is None:
            return dataclasses.replace(Chunks.of(lengths, self.causal, device), slides=slides, kernel=choice.kernel)
        starts = chunk_starts(batch.segment_ids, bounds.slots or 2 * len(batch.input_ids))
        if self._compiled:
            torch._dynamo.maybe_mark_dynamic(starts, 0)
        # The padding stays, and the host need not know the chunks' lengths.
        return Chunks([], starts, bounds.longest, self.causal, slides, choice.kernel)

    def chunk_bounds(self, batch: PackedRows) -> ChunkBounds:
        """They depend on the batch alone, so a resumed run sums and drops out as the unbroken one did.

        cuDNN's kernel and the memory-efficient one take memory for `slots * longest` tokens. Bounds that held for any
        batch would be far too large, so these go in powers of two.
        """
        rows, length = batch.input_ids.shape
        info = batch.info
        if self.causal and len(info.lengths) == rows and info.row_lengths.all():
            return ChunkBounds(0, length)  # No token sees the padding after it.
        paddings = length - info.row_lengths
        slots = _LEAST_SLOTS * rows
        while slots < len(info.lengths) + np.count_nonzero(paddings):
            slots *= 2
        needed = max(info.lengths.max(initial=0), paddings.max())
        longest = length
        while slots * longest > _WORKSPACE_ROWS * rows * length and longest // 2 >= needed:
            longest //= 2
        return ChunkBounds(slots, longest)

    def _report(self, network: "PreTrainedModel", device: torch.device, path: str) -> None:
        if device.type != "cuda" or not network.training:
            return
        self.path = path
        if path not in self._reported:
            self._reported.add(path)
            rank_zero_info(f"Attention is {path}")

    def _rotating(
        self, network: "PreTrainedModel", batch: Any, arrange: Callable[[Tensor], Tensor] | None = None
    ) -> Any:
        """A context in which each chunk gets the LongRoPE frequencies for its own length, if the model has LongRoPE.

        `arrange` lays out a tensor of the batch's shape as the input ids were laid out.
        """
        if self._short_length is None or batch.input_ids.shape[1] <= self._short_length:
            return contextlib.nullcontext()
        is_long = _in_long_chunk(batch.segment_ids, self._short_length)
        if arrange is not None:
            is_long = arrange(is_long)
        return _longrope_by_chunk(network, is_long, self._short_length)

    def _masks(self, segment_ids: Tensor, dtype: torch.dtype) -> Tensor | dict[str, Tensor]:
        allowed = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
        places = torch.arange(segment_ids.shape[1], device=segment_ids.device)
        distance = places[:, None] - places
        if self.causal:
            allowed = allowed & (distance >= 0)
        return self._windowed(allowed, distance, dtype)

    def _windowed(self, allowed: Tensor, distance: Tensor, dtype: torch.dtype) -> Tensor | dict[str, Tensor]:
        """The additive mask, or one for each type of layer. `distance` is a query's position minus a key's."""
        if not self._window:
            return additive_mask(allowed, dtype)
        # A 4D mask replaces the model's own, so it has to apply the window too.
        sliding = additive_mask(allowed & (distance.abs() < self._window), dtype)
        if not self._layer_types:
            return sliding
        return {"full_attention": additive_mask(allowed, dtype), "sliding_attention": sliding}

    def _passes_probe(self, model: "PreTrainedModel") -> bool:
        """The second chunk of a row must not depend on the first at all, and must come out as it does alone."""
        device = model.device
        offset = max(self.first_position, 1)  # Keeps the ids clear of RoBERTa's padding id, which gets no position.
        probe = _ProbeBatch(
            input_ids=torch.tensor([[1, 2, 3, 4, 5, 6, 7, 0], [8, 9, 10, 4, 5, 6, 7, 0]], device=device) + offset,
            position_ids=torch.tensor([[0, 1, 2, 0, 1, 2, 3, 0]] * 2, device=device),
            segment_ids=torch.tensor([[1, 1, 1, 2, 2, 2, 2, 0]] * 2, device=device),
            info=BatchInfo(
                text_tokens=14,
                padding=2,
                positions=16,
                examples=np.arange(4),
                lengths=np.array([3, 4, 3, 4]),
                row_lengths=np.array([7, 7]),
            ),
        )
        second_chunk = slice(3, 7)
        with probing(model):
            alone = model.base_model(input_ids=probe.input_ids[:1, second_chunk])[0][0].float()
            one, other = self(model.base_model, probe)[:, second_chunk].float()
            rounding = float(alone.abs().max()) * torch.finfo(model.dtype).eps
            leak = float((one - other).abs().max())
            error = float((one - alone).abs().max())
            if model.dtype.itemsize >= 4:
                return leak <= 32 * rounding and error <= 1000 * rounding
            return leak <= 2 * rounding and error <= 16 * rounding
        return False  # It does not take a 4D mask or position ids.

    def _passes_tree_probe(self, model: "PreTrainedModel") -> bool:
        """A branch must come out as it does alone, which it does not if the model takes distances from columns."""
        tree, path = probe_tree(model.device)
        with probing(model):
            alone = model.base_model(input_ids=tree.input_ids[:, path])[0].float()
            error = (self(model.base_model, tree)[:, path].float() - alone).abs().max()
            rounding = alone.abs().max() * torch.finfo(model.dtype).eps
            return bool(error <= rounding * (200 if model.dtype.itemsize >= 4 else 4))
        return False


def _in_one_row(rows: Tensor, index: Tensor | None) -> Tensor:
    tokens = rows.flatten()
    if index is not None:
        tokens = tokens[index]
    return tokens[None]


def chunk_starts(segment_ids: Tensor, slots: int) -> Tensor:
    """Where each chunk starts when the rows are joined. A row's padding is a chunk, and empty chunks fill the list.

    >>> chunk_starts(torch.tensor([[1, 1, 2, 0], [1, 1, 1, 1]]), slots=6).tolist()
    [0, 2, 3, 4, 8, 8, 8]
    """
    is_first = segment_ids != nn.functional.pad(segment_ids[:, :-1], (1, 0), value=-1)
    numbers = torch.arange(1, slots + 2, device=segment_ids.device)
    return torch.searchsorted(is_first.flatten().cumsum(0), numbers, out_int32=True)


def additive_mask(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """Additive, because eager attention silently misreads a boolean mask."""
    return torch.zeros_like(allowed, dtype=dtype).masked_fill(~allowed, torch.finfo(dtype).min)


def require_positions(model: "PreTrainedModel", seq_len: int) -> None:
    config = model.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or 0
    positions -= first_position(model)
    if positions > 0 and seq_len > positions:
        raise MetalmError(f"data.seq_len is {seq_len}, and the model has {positions} positions. Lower it.")


def first_position(model: "PreTrainedModel") -> int:
    """RoBERTa and its kin count positions from after their padding index."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1


# LongRoPE has other frequencies for a long input than for a short one, and transformers chooses once for a batch.


def _longrope_short_length(config: "PreTrainedConfig") -> int | None:
    """The longest input that gets the short frequencies, or None for a model without LongRoPE."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return None
    return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings


def _in_long_chunk(segment_ids: Tensor, short: int) -> Tensor:
    """For each token, whether its chunk has more than `short` tokens."""
    segments = segment_ids.long()
    sizes = segments.new_zeros(len(segments), segments.shape[1] + 1).scatter_add(1, segments, torch.ones_like(segments))
    return sizes.gather(1, segments) > short


@contextlib.contextmanager
def _longrope_by_chunk(network: "PreTrainedModel", is_long: Tensor, short: int) -> Iterator[None]:
    """For a while, each token is rotated as it would be if its chunk were alone."""
    rotary = next(layer for layer in network.modules() if getattr(layer, "rope_type", None) == "longrope")
    original = rotary.forward

    def forward(hidden: Tensor, position_ids: Tensor, **options: Any) -> tuple[Tensor, ...]:
        if_short = original(hidden, position_ids.clamp(max=short - 1), **options)
        if_long = original(hidden, position_ids, **options)
        return tuple(torch.where(is_long[..., None], *pair) for pair in zip(if_long, if_short, strict=True))

    with replaced(rotary, forward):
        yield
