"""From sources to their stores: list the shards, find what the cache lacks, and have that built."""

import contextlib
import dataclasses
import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from datamodules.encoder import Encoder
from datamodules.errors import MetalmError, log
from datamodules.examples.building import Policy
from datamodules.examples.holdout import HashRange
from datamodules.metadata.config import MetadataConfig, format_settings
from datamodules.metadata.formats import custom_formats, format_of, is_custom
from datamodules.metadata.where import Where
from datamodules.preparation import executors
from datamodules.preparation.cache import Lease, has_format_1_stores, note_use, writing
from datamodules.preparation.listings import list_or_recall
from datamodules.preparation.tasks import IndexTask, MetadataPlan, ShardTask, save_encoder
from datamodules.sources.records import Part
from datamodules.sources.shards import Shard, digest_of, is_remote, join_shards
from datamodules.store.arrays import FORMAT_VERSION, Store, find_store
from datamodules.store.corpus import Corpus, bad_record_error

# Calls a function on one rank, and gives its result on all.
Share = Callable[[Callable[[], Any]], Any]


@dataclass(frozen=True, kw_only=True)
class Origin:
    """One source of a split."""

    name: str
    setting: str  # Such as `data.mixture.web`, for messages.
    corpus: Corpus
    where: Where = ()
    where_setting: str = "data.where"
    # Validation and test data. Their files are left out of this source, unless they are exactly its files.
    excluded: tuple[Corpus, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a source is made into examples."""

    formats: Sequence[MetadataConfig]  # Each gets a table of examples, with the same cuts.
    matched: Sequence[MetadataConfig]  # The cuts leave space for these too.
    policy: Policy
    hashes: HashRange
    max_documents: int | None
    stop_at_bad_records: bool


class PreparedShard(NamedTuple):
    task: ShardTask
    text: Store
    metadata: list[Store]  # For each of the task's plans.
    examples: dict[int, Store]  # By the index of the plan.


class Preparer:
    """`executor` runs the tasks. Without one they run on all local cores, unless they are small."""

    def __init__(self, cache: Path, encoder: Encoder, executor: Executor | None = None) -> None:
        self.cache = cache
        self.share: Share | None = None
        self.shards: set[str] = set()  # The keys of all shards that were asked for.
        self.tokenised: set[str] = set()  # The keys of the shards whose text was not in the cache.
        self._encoder = encoder
        self._executor = executor
        self._lease = Lease(cache)
        self._stores: dict[Path, Store] = {}
        self._has_checked_for_old_stores = False

    def prepare(self, origins: Sequence[Origin], recipe: Recipe) -> list[list[PreparedShard]]:
        with self._downloads() as downloads:
            listed = [self._list(origin, downloads) for origin in origins]
            if recipe.max_documents is None:
                divided = self._divide(origins, listed, split_large=True)
                tasks_by_source = [
                    self._tasks(origin, shards, recipe) for origin, shards in zip(origins, divided, strict=True)
                ]
                self._build([task for tasks in tasks_by_source for task in tasks])
            else:
                tasks_by_source = [
                    self._build_to_limit(origin, shards, recipe) for origin, shards in zip(origins, listed, strict=True)
                ]
            return [self._open_all(self._settle_dates(tasks)) for tasks in tasks_by_source]

    def recut(
        self, sources: Sequence[Sequence[PreparedShard]], policy: Policy, hashes: Sequence[HashRange]
    ) -> list[list[PreparedShard]]:
        """The same shards, with examples of the documents in each source's range of hashes. No record is read."""
        tasks_by_source = [
            [dataclasses.replace(shard.task, policy=policy, hashes=hash_range) for shard in shards]
            for shards, hash_range in zip(sources, hashes, strict=True)
        ]
        self._build([task for tasks in tasks_by_source for task in tasks])
        return [self._open_all(tasks) for tasks in tasks_by_source]

    def prepare_part(self, origins: Sequence[Origin], recipe: Recipe, part: int, parts: int) -> None:
        """Build every `parts`-th shard, as one job of an array. With enough files, it reads only its own."""
        with self._downloads() as downloads:
            tasks = []
            for number, origin in enumerate(origins):
                listed = self._list(origin, downloads)
                # Each source starts at another job, so that sources with a single shard do not all go to the first.
                first = (part - number) % parts
                if recipe.max_documents is not None:
                    if first == 0:
                        tasks += self._build_to_limit(origin, listed, recipe)
                    continue
                if len(listed) >= 2 * parts:
                    (shards,) = self._divide([origin], [listed[first::parts]], split_large=True)
                else:
                    (all_shards,) = self._divide([origin], [listed], split_large=True)
                    shards = all_shards[first::parts]
                tasks += self._tasks(origin, shards, recipe)
            self._build(tasks)
            self._open_all(tasks)

    @contextlib.contextmanager
    def _downloads(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="metalm-downloads-") as folder:
            yield Path(folder)

    def _list(self, origin: Origin, downloads: Path) -> list[Shard]:
        corpus = origin.corpus

        def listing() -> list[Shard]:
            shards = list_or_recall(corpus.source, corpus.options, corpus.role, downloads, self.cache)
            if corpus.aligned is None:
                return shards
            # Aligned files are read side by side, in this process, so they are one shard.
            targets = list_or_recall(corpus.aligned, corpus.options, corpus.role, downloads, self.cache)
            return [dataclasses.replace(join_shards([*shards, *targets]), rows=())]

        return self.share(listing) if self.share and is_remote(corpus.source) else listing()

    def _divide(self, origins: Sequence[Origin], listed: Sequence[list[Shard]], split_large: bool) -> list[list[Shard]]:
        """Each source's shards, with digests of their content. With `split_large`, a large file becomes several."""
        tasks_by_source = [
            [self._index_task(origin.corpus, shard, split_large) for shard in shards]
            for origin, shards in zip(origins, listed, strict=True)
        ]
        self._run([task for tasks in tasks_by_source for task in tasks], "Reading")
        return [list(self._parts(tasks)) for tasks in tasks_by_source]

    def _index_task(self, corpus: Corpus, shard: Shard, split_large: bool) -> IndexTask:
        split_large = split_large and corpus.aligned is None
        key = digest_of([FORMAT_VERSION, shard.digest, corpus.settings(), split_large])
        expected = corpus.text_fields
        return IndexTask(
            cache=self.cache, key=key, shard=shard, options=corpus.options, expected=expected, split_large=split_large
        )

    def _parts(self, tasks: Sequence[IndexTask]) -> Iterator[Shard]:
        for task in tasks:
            (folder,) = task.folders
            for digest, size, stored_part in self._store(folder).facts["divisions"]:
                part = Part(*stored_part) if stored_part else None
                yield dataclasses.replace(task.shard, digest=digest, size=size, part=part)

    def _build_to_limit(self, origin: Origin, listed: list[Shard], recipe: Recipe) -> list[ShardTask]:
        """Build one shard after another, until `max_documents` records have been read."""
        tasks = []
        left = recipe.max_documents or 0
        for whole in listed:
            (shards,) = self._divide([origin], [[whole]], split_large=False)
            (task,) = self._tasks(origin, shards, recipe, left)
            (unlimited,) = self._tasks(origin, shards, recipe)
            # A shard that is read to its end has the same stores under any limit, and under none.
            if not self._find(task.text_folder) and self._has_at_most(unlimited, left):
                task = unlimited
            self._build([task])
            tasks.append(task)
            left -= self._store(task.text_folder).facts["counts"].get("records", 0)
            if not left:
                break
        return tasks

    def _has_at_most(self, task: ShardTask, records: int) -> bool:
        store = self._find(task.text_folder)
        if store is not None:
            return store.facts["counts"].get("records", 0) <= records
        try:
            beyond_limit = itertools.islice(task.corpus.records(task.shard), records, None)
            return next(beyond_limit, None) is None
        except MetalmError:
            return False  # If the damage is within the limit, building the shard raises the error again.

    def _tasks(self, origin: Origin, shards: list[Shard], recipe: Recipe, limit: int | None = None) -> list[ShardTask]:
        plans: dict[str, MetadataPlan] = {}
        for index, config in enumerate([*recipe.formats, *recipe.matched]):
            key = digest_of([self._encoder.digest, format_settings(config), custom_formats(config), origin.where])
            plans.setdefault(key, MetadataPlan(key, config, {}, has_examples=index < len(recipe.formats)))
        keys = {key for plan in plans.values() for key in plan.config.keys}
        reading = digest_of([FORMAT_VERSION, origin.corpus.settings(), self._encoder.text_digest, limit])
        # A task carries its own shard, and not the source's other files.
        corpus = origin.corpus if origin.corpus.aligned else dataclasses.replace(origin.corpus, source=[])
        return [
            ShardTask(
                cache=self.cache,
                key=digest_of([reading, shard.digest]),
                shard=shard,
                corpus=corpus,
                encoder=self._encoder,
                plans=tuple(plans.values()),
                custom_formats={key: format_of(key) for key in keys if is_custom(key)},
                where=origin.where,
                limit=limit,
                stop_at_bad_records=recipe.stop_at_bad_records,
                policy=recipe.policy,
                hashes=recipe.hashes,
            )
            for shard in shards
        ]

    def _settle_dates(self, tasks: list[ShardTask]) -> list[ShardTask]:
        """Build again the metadata of shards that have ambiguous dates, such as 03/04/2021.

        Whether the day or the month comes first is taken from the field's other dates, in any shard of the source.
        """
        shards = self._open_all(tasks)
        plans_by_shard = [list(task.plans) for task in tasks]
        plan_count = len(tasks[0].plans) if tasks else 0
        for index in range(plan_count):
            orders = _date_orders(shards, index)
            for shard, plans in zip(shards, plans_by_shard, strict=True):
                if shard.metadata[index].facts["ambiguous_dates"]:
                    plan = plans[index]
                    plans[index] = plan._replace(key=digest_of([plan.key, orders]), date_orders=orders)
        settled = [
            task if tuple(plans) == task.plans else dataclasses.replace(task, plans=tuple(plans))
            for task, plans in zip(tasks, plans_by_shard, strict=True)
        ]
        self._build(settled)
        return settled

    def _build(self, tasks: Sequence[ShardTask]) -> None:
        self.shards.update(task.key for task in tasks)
        self.tokenised.update(task.key for task in tasks if not self._find(task.text_folder))
        self._run(tasks, "Preparing")

    def _run(self, tasks: Sequence[IndexTask] | Sequence[ShardTask], activity: str) -> None:
        """Run the tasks whose stores are not all there."""
        self._lease.add(task.key for task in tasks)
        if not self._unfinished(tasks):
            return
        # The first rank to come builds everything, with all cores, and the others wait.
        with writing(self.cache, digest_of([folder.name for task in tasks for folder in task.folders])):
            missing = self._unfinished(tasks)
            self._report_old_stores()
            portable = [task for task in missing if task.shard.is_portable]
            if portable and (self._executor or executors.is_worth_workers([self._work(task) for task in portable])):
                self._run_elsewhere(portable, activity)
            for task in self._unfinished(missing):
                task.run()

    def _work(self, task: IndexTask | ShardTask) -> int:
        """A task's cost, in bytes of text to tokenise. Hashing and cutting are some twenty times faster than that."""
        reads_records = isinstance(task, ShardTask) and not all(map(self._find, task.metadata_folders))
        return task.shard.size if reads_records else task.shard.size // 20

    def _run_elsewhere(self, tasks: Sequence[Any], activity: str) -> None:
        key = self._encoder.digest[:24]
        self._lease.add([key])
        saved = save_encoder(self._encoder, self.cache, key)
        # The largest first, so that the workers end together.
        tasks = sorted(tasks, key=lambda task: -task.shard.size)
        jobs = [task.portable(saved).run if isinstance(task, ShardTask) else task.run for task in tasks]
        given = contextlib.nullcontext(self._executor) if self._executor else executors.local_executor(len(jobs))
        with given as executor:
            executors.run_all(executor, jobs, activity)
        if self._unfinished(tasks):
            raise MetalmError(f"The workers' stores are not in {self.cache}. Set data.cache_dir to a shared folder.")

    def _unfinished(self, tasks: Sequence[Any]) -> list[Any]:
        return [task for task in tasks if not all(map(self._find, task.folders))]

    def _report_old_stores(self) -> None:
        if not self._has_checked_for_old_stores and has_format_1_stores(self.cache):
            log.info(
                "%s has token stores of format 1, which are not used: the data is tokenised again from its source. "
                "`metalm cache --remove` frees their space.",
                self.cache,
            )
        self._has_checked_for_old_stores = True

    def _open_all(self, tasks: Sequence[ShardTask]) -> list[PreparedShard]:
        shards = []
        for task in tasks:
            text = self._store(task.text_folder)
            metadata = [self._store(folder) for folder in task.metadata_folders]
            bad = [store.facts["first_bad"] for store in (text, *metadata) if store.facts["first_bad"]]
            if bad and task.stop_at_bad_records:
                raise bad_record_error(task.shard, min(bad, key=lambda record: record["number"]))
            examples = {index: self._store(folder) for index, folder in task.examples_folders.items()}
            shards.append(PreparedShard(task, text, metadata, examples))
        return shards

    def _store(self, folder: Path) -> Store:
        store = self._find(folder)
        if store is None:
            raise MetalmError(f"The store {folder} was removed while it was being used. Start again.")
        return store

    def _find(self, folder: Path) -> Store | None:
        if folder not in self._stores:
            store = find_store(folder)
            if store is None:
                return None
            self._stores[folder] = store
            note_use(folder)
        return self._stores[folder]


def _date_orders(shards: Sequence[PreparedShard], plan_index: int) -> dict[str, str]:
    """The order of day and month, for each field that has an ambiguous date in any of the shards."""
    facts_by_shard = [shard.metadata[plan_index].facts for shard in shards]
    orders: dict[str, str] = {}
    for shard, facts in zip(shards, facts_by_shard, strict=True):
        for key, (place, value) in facts["ambiguous_dates"].items():
            if key not in orders:
                orders[key] = _proven_order(facts_by_shard, key, shard.task.shard.locate(place), value)
    return orders


def _proven_order(shards: Sequence[dict[str, Any]], key: str, place: str, value: str) -> str:
    orders = {order for facts in shards for order in facts["date_orders"].get(key, ())}
    if len(orders) != 1:
        raise MetalmError(
            f"{place}: the date {value} is ambiguous, and the other values of {key!r} do not settle it.\n"
            "Set data.metadata.date_order to day_first or month_first."
        )
    return orders.pop()
