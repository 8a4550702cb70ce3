"""From sources to their stores: list the shards, find what the cache lacks, and have that built."""

import contextlib
import dataclasses
import functools
import itertools
import tempfile
from collections import defaultdict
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
from datamodules.preparation.cache import Lease, has_older_stores, note_use, store_key, writing
from datamodules.preparation.revisions import at_its_commit
from datamodules.preparation.tasks import IndexTask, MetadataPlan, ShardTask, save_encoder
from datamodules.sources import Source
from datamodules.sources.records import Part
from datamodules.sources.resolving import Excluded, as_hub_dataset, file_locations
from datamodules.sources.shards import Shard, changed_error, digest_of, is_remote, join_shards, list_shards
from datamodules.store.arrays import Store, find_store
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

    @property
    def excluded_sources(self) -> Excluded:
        return [(source, corpus.role) for corpus in self.excluded for source in _sources_of(corpus)]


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
        self._has_built = False

    def prepare(self, origins: Sequence[Origin], recipe: Recipe) -> list[list[PreparedShard]]:
        self._has_built = False
        with self._downloads() as downloads:
            listed = self._list(origins, recipe, downloads)
            if recipe.max_documents is None:
                divided = self._divide(origins, listed, split_large=True)
                tasks_by_source = [
                    self._tasks(origin, shards, recipe) for origin, shards in zip(origins, divided, strict=True)
                ]
                self._build([task for tasks in tasks_by_source for task in tasks])
            else:
                tasks_by_source = self._build_to_limit(origins, listed, recipe)
            tasks_by_source = [self._with_date_orders(tasks) for tasks in tasks_by_source]
            self._build([task for tasks in tasks_by_source for task in tasks])
            if self._has_built:
                self._require_same_files(origins, listed, recipe, downloads)
            return [self._open_all(tasks) for tasks in tasks_by_source]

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
            for number, (origin, listed) in enumerate(
                zip(origins, self._list(origins, recipe, downloads), strict=True)
            ):
                # Each source starts at another job, so that sources with a single shard do not all go to the first.
                first = (part - number) % parts
                if recipe.max_documents is not None:
                    if first == 0:
                        tasks += self._build_to_limit([origin], [listed], recipe)[0]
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

    def _list(self, origins: Sequence[Origin], recipe: Recipe, downloads: Path) -> list[list[Shard]]:
        """The origins are of one role, and differ only in source and filter. A source is listed once for all."""
        listings: dict[str | int, list[Shard]] = {}
        listed = []
        for origin in origins:
            source = origin.corpus.source
            is_in_memory = not (file_locations(source) or as_hub_dataset(source))
            key = id(source) if is_in_memory else repr(source)
            if key not in listings:
                listing = functools.partial(self._shards, origin, recipe.max_documents, downloads)
                listings[key] = self.share(listing) if self.share and is_remote(source) else listing()
            listed.append(listings[key])
        return listed

    def _shards(self, origin: Origin, limit: int | None, downloads: Path) -> list[Shard]:
        corpus = origin.corpus

        def shards_of(source: Source, limit: int | None = None) -> list[Shard]:
            hub = as_hub_dataset(source)
            source = at_its_commit(hub, self.cache) if hub else source
            return list_shards(source, corpus.options, corpus.role, downloads, limit, origin.excluded_sources)

        if corpus.aligned is None:
            return shards_of(corpus.source, limit)
        # Aligned files are read side by side, so they are one shard, with a member for each side.
        return [join_shards([join_shards(shards_of(source)) for source in _sources_of(corpus)])]

    def _require_same_files(
        self, origins: Sequence[Origin], listed: Sequence[list[Shard]], recipe: Recipe, downloads: Path
    ) -> None:
        """Building takes time, in which a local file may come, go, or change after its own shard is finished."""
        local = [
            (origin, shards)
            for origin, shards in zip(origins, listed, strict=True)
            if all(file_locations(source) and not is_remote(source) for source in _sources_of(origin.corpus))
        ]
        listed_again = self._list([origin for origin, _ in local], recipe, downloads)
        for (origin, before), now in zip(local, listed_again, strict=True):
            if [shard.digest for shard in before] != [shard.digest for shard in now]:
                raise changed_error(origin.setting)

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
        key = store_key([shard.digest, corpus.settings(), split_large])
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

    def _build_to_limit(
        self, origins: Sequence[Origin], listed: Sequence[list[Shard]], recipe: Recipe
    ) -> list[list[ShardTask]]:
        """Build one shard of each source after another, until it has given `max_documents` records."""
        tasks_by_source: list[list[ShardTask]] = [[] for _ in origins]
        left = [recipe.max_documents or 0 for _ in origins]
        for wholes in itertools.zip_longest(*listed):
            tasks = {}
            is_whole: dict[str, bool] = {}
            for index, (origin, whole) in enumerate(zip(origins, wholes, strict=True)):
                if whole is None or not left[index]:
                    continue
                (shards,) = self._divide([origin], [[whole]], split_large=False)
                (task,) = self._tasks(origin, shards, recipe, left[index])
                (unlimited,) = self._tasks(origin, shards, recipe)
                self._lease.add([task.key, unlimited.key])
                # A shard that is read to its end has the same stores under any limit, and under none.
                if task.key not in is_whole:
                    is_whole[task.key] = not self._find(task.text_folder) and self._has_at_most(unlimited, left[index])
                tasks[index] = unlimited if is_whole[task.key] else task
            self._build(list(tasks.values()))
            for index, task in tasks.items():
                tasks_by_source[index].append(task)
                left[index] -= self._store(task.text_folder).facts["counts"].get("records", 0)
        return tasks_by_source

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
        reading = digest_of([origin.corpus.settings(), self._encoder.text_digest, limit])
        # A task carries its own shard, and not the source's other files.
        corpus = dataclasses.replace(origin.corpus, source=[])
        return [
            ShardTask(
                cache=self.cache,
                key=store_key([reading, shard.digest]),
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

    def _with_date_orders(self, tasks: list[ShardTask]) -> list[ShardTask]:
        """The same tasks, with new metadata stores for the shards that have ambiguous dates, such as 03/04/2021.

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
        return [
            task if tuple(plans) == task.plans else dataclasses.replace(task, plans=tuple(plans))
            for task, plans in zip(tasks, plans_by_shard, strict=True)
        ]

    def _build(self, tasks: Sequence[ShardTask]) -> None:
        self.shards.update(task.key for task in tasks)
        self._lease.add(task.key for task in tasks)
        self.tokenised.update(task.key for task in tasks if not self._find(task.text_folder))
        self._run(tasks, "Preparing")

    def _run(self, tasks: Sequence[IndexTask] | Sequence[ShardTask], activity: str) -> None:
        """Run the tasks whose stores are not all there."""
        self._lease.add(task.key for task in tasks)
        if not self._unfinished(tasks):
            return
        self._has_built = True
        # The first rank to come builds everything, with all cores, and the others wait.
        with writing(self.cache, digest_of([folder.name for task in tasks for folder in task.folders])):
            missing = self._unfinished(tasks)
            self._report_old_stores()
            portable = _one_for_each_key([task for task in missing if task.shard.is_portable])
            try:
                if portable and (self._executor or executors.is_worth_workers([self._work(task) for task in portable])):
                    self._run_elsewhere(portable, activity)
                for task in _one_for_each_key(self._unfinished(missing)):
                    task.run()
            except KeyboardInterrupt:
                log.info("Interrupted. The shards that were finished are kept.")
                raise

    def _work(self, task: IndexTask | ShardTask) -> int:
        """A task's cost, in bytes of text to tokenise. Hashing and cutting are some twenty times faster than that."""
        reads_records = isinstance(task, ShardTask) and not all(map(self._find, task.metadata_folders))
        return task.shard.size if reads_records else task.shard.size // 20

    def _run_elsewhere(self, tasks: Sequence[Any], activity: str) -> None:
        key = store_key(self._encoder.digest)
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
        unfinished = [task for task in tasks if not task.is_finished(self._find)]
        for task in unfinished:
            for folder in task.folders:
                self._stores.pop(folder, None)  # It may be replaced.
        return unfinished

    def _report_old_stores(self) -> None:
        if not self._has_checked_for_old_stores and has_older_stores(self.cache):
            log.info(
                "%s has token stores of an older format, which are not used: the data is tokenised again from its "
                "source. `metalm cache --remove` frees their space.",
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
            store.lease = self._lease  # A loader has the stores, and may outlive this object.
            self._stores[folder] = store
            note_use(folder)
        return self._stores[folder]


def _sources_of(corpus: Corpus) -> list[Source]:
    return [source for source in (corpus.source, corpus.aligned) if source is not None]


def _one_for_each_key(tasks: Sequence[Any]) -> list[Any]:
    """Tasks with one key read the same records, as several filters over a file do. The first takes the others along."""
    by_key = defaultdict(list)
    for task in tasks:
        by_key[task.key].append(task)
    return [
        dataclasses.replace(first, siblings=tuple(others)) if others and isinstance(first, ShardTask) else first
        for first, *others in by_key.values()
    ]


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
