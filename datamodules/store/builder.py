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

from datamodules.errors import MetalmError, log
from datamodules.files import remove_abandoned
from datamodules.metadata.config import MetadataConfig, format_settings
from datamodules.metadata.formats import custom_formats, format_of, is_custom
from datamodules.metadata.transforms import Where
from datamodules.read.options import Source
from datamodules.read.reader import Excluded, as_hub_dataset, file_locations
from datamodules.read.records import Part
from datamodules.read.shards import Shard, changed_error, digest_of, is_remote, join_shards, list_shards
from datamodules.store import executors
from datamodules.store.arrays import Store, find_store
from datamodules.store.cache import Lease, at_its_commit, has_older_stores, note_use, store_key, writing
from datamodules.store.cutting import Policy
from datamodules.store.examples import ExamplesManifest, HashRange
from datamodules.store.jobs import IndexJob, IndexManifest, MetadataPlan, ShardJob, save_encoder
from datamodules.store.metadata import MetadataManifest
from datamodules.store.text import Corpus, TextManifest, bad_record_error
from datamodules.store.tokenising import Encoder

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
    job: ShardJob
    text: Store
    metadata: list[Store]  # For each of the job's plans.
    examples: dict[int, Store]  # By the index of the plan.

    def metadata_manifest(self, plan: int = 0) -> MetadataManifest:
        return self.metadata[plan].manifest(MetadataManifest)

    @property
    def examples_manifest(self) -> ExamplesManifest:
        return self.examples[0].manifest(ExamplesManifest)


class PreparedSource(NamedTuple):
    origin: Origin
    shards: list[PreparedShard]


def all_shards(sources: Sequence[PreparedSource]) -> list[PreparedShard]:
    return [shard for source in sources for shard in source.shards]


class StoreBuilder:
    """Finds and builds one spec's stores. Without an `executor`, jobs run on all local cores, unless they are small."""

    def __init__(self, cache: Path, encoder: Encoder, executor: Executor | None = None) -> None:
        self.cache = cache
        self.share: Share | None = None
        self.shards: set[str] = set()  # The keys of all shards that were asked for.
        self.tokenised: set[str] = set()  # The keys of the shards whose text was not in the cache.
        self.built: dict[str, list[PreparedSource]] = {}  # By role. A held-out split shares the sources of training.
        self.encoder = encoder
        self._executor = executor
        self._lease = Lease(cache)
        self._stores: dict[Path, Store] = {}
        self._has_checked_for_old_stores = False
        self._has_built = False

    def build(self, origins: Sequence[Origin], recipe: Recipe) -> list[PreparedSource]:
        """List each source's shards, and tokenise and cut those that the cache lacks."""
        self._has_built = False
        with _downloads() as downloads:
            listed = self._list(origins, recipe, downloads)
            if recipe.max_documents is None:
                divided = self._divide(origins, listed, split_large=True)
                jobs_by_source = [
                    self._jobs(origin, shards, recipe) for origin, shards in zip(origins, divided, strict=True)
                ]
                self._finish([job for jobs in jobs_by_source for job in jobs])
            else:
                jobs_by_source = self._build_to_limit(origins, listed, recipe)
            jobs_by_source = [self._with_date_orders(jobs) for jobs in jobs_by_source]
            self._finish([job for jobs in jobs_by_source for job in jobs])
            if self._has_built:
                self._require_same_files(origins, listed, recipe, downloads)
            return list(map(PreparedSource, origins, map(self._open_all, jobs_by_source)))

    def recut(
        self, sources: Sequence[PreparedSource], policy: Policy, hashes: Sequence[HashRange]
    ) -> list[PreparedSource]:
        """The same shards, with examples of the documents in each source's range of hashes. No record is read."""
        jobs_by_source = [
            [dataclasses.replace(shard.job, policy=policy, hashes=hash_range) for shard in source.shards]
            for source, hash_range in zip(sources, hashes, strict=True)
        ]
        self._finish([job for jobs in jobs_by_source for job in jobs])
        return [
            PreparedSource(source.origin, self._open_all(jobs))
            for source, jobs in zip(sources, jobs_by_source, strict=True)
        ]

    def build_part(self, origins: Sequence[Origin], recipe: Recipe, part: int, parts: int) -> None:
        """Build every `parts`-th shard, as one member of a job array. With enough files, it reads only its own."""
        with _downloads() as downloads:
            jobs = []
            for number, (origin, listed) in enumerate(
                zip(origins, self._list(origins, recipe, downloads), strict=True)
            ):
                # Each source starts at another member, so that sources with a single shard do not all go to the first.
                first = (part - number) % parts
                if recipe.max_documents is not None:
                    if first == 0:
                        jobs += self._build_to_limit([origin], [listed], recipe)[0]
                    continue
                if len(listed) >= 2 * parts:
                    (shards,) = self._divide([origin], [listed[first::parts]], split_large=True)
                else:
                    (all_shards,) = self._divide([origin], [listed], split_large=True)
                    shards = all_shards[first::parts]
                jobs += self._jobs(origin, shards, recipe)
            self._finish(jobs)
            self._open_all(jobs)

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
        jobs_by_source = [
            [self._index_job(origin.corpus, shard, split_large) for shard in shards]
            for origin, shards in zip(origins, listed, strict=True)
        ]
        self._run([job for jobs in jobs_by_source for job in jobs], "Reading")
        return [list(self._parts(jobs)) for jobs in jobs_by_source]

    def _index_job(self, corpus: Corpus, shard: Shard, split_large: bool) -> IndexJob:
        split_large = split_large and corpus.aligned is None
        key = store_key([shard.digest, corpus.settings(), split_large])
        expected = corpus.text_fields
        return IndexJob(
            cache=self.cache, key=key, shard=shard, options=corpus.options, expected=expected, split_large=split_large
        )

    def _parts(self, jobs: Sequence[IndexJob]) -> Iterator[Shard]:
        for job in jobs:
            (folder,) = job.folders
            for digest, size, stored_part in self._store(folder).manifest(IndexManifest).divisions:
                part = Part(*stored_part) if stored_part else None
                yield dataclasses.replace(job.shard, digest=digest, size=size, part=part)

    def _build_to_limit(
        self, origins: Sequence[Origin], listed: Sequence[list[Shard]], recipe: Recipe
    ) -> list[list[ShardJob]]:
        """Build one shard of each source after another, until it has given `max_documents` records."""
        jobs_by_source: list[list[ShardJob]] = [[] for _ in origins]
        left = [recipe.max_documents or 0 for _ in origins]
        for wholes in itertools.zip_longest(*listed):
            jobs = {}
            is_whole: dict[str, bool] = {}
            for index, (origin, whole) in enumerate(zip(origins, wholes, strict=True)):
                if whole is None or not left[index]:
                    continue
                (shards,) = self._divide([origin], [[whole]], split_large=False)
                (job,) = self._jobs(origin, shards, recipe, left[index])
                (unlimited,) = self._jobs(origin, shards, recipe)
                self._lease.add([job.key, unlimited.key])
                # A shard that is read to its end has the same stores under any limit, and under none.
                if job.key not in is_whole:
                    is_whole[job.key] = not self._find(job.text_folder) and self._has_at_most(unlimited, left[index])
                jobs[index] = unlimited if is_whole[job.key] else job
            self._finish(list(jobs.values()))
            for index, job in jobs.items():
                jobs_by_source[index].append(job)
                left[index] -= self._store(job.text_folder).manifest(TextManifest).records
        return jobs_by_source

    def _has_at_most(self, job: ShardJob, records: int) -> bool:
        store = self._find(job.text_folder)
        if store is not None:
            return store.manifest(TextManifest).records <= records
        try:
            beyond_limit = itertools.islice(job.corpus.records(job.shard), records, None)
            return next(beyond_limit, None) is None
        except MetalmError:
            return False  # If the damage is within the limit, building the shard raises the error again.

    def _jobs(self, origin: Origin, shards: list[Shard], recipe: Recipe, limit: int | None = None) -> list[ShardJob]:
        plans: dict[str, MetadataPlan] = {}
        for index, config in enumerate([*recipe.formats, *recipe.matched]):
            key = digest_of([self.encoder.digest, format_settings(config), custom_formats(config), origin.where])
            plans.setdefault(key, MetadataPlan(key, config, {}, has_examples=index < len(recipe.formats)))
        keys = {key for plan in plans.values() for key in plan.config.keys}
        reading = digest_of([origin.corpus.settings(), self.encoder.text_digest, limit])
        # A job carries its own shard, and not the source's other files.
        corpus = dataclasses.replace(origin.corpus, source=[])
        return [
            ShardJob(
                cache=self.cache,
                key=store_key([reading, shard.digest]),
                shard=shard,
                corpus=corpus,
                encoder=self.encoder,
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

    def _with_date_orders(self, jobs: list[ShardJob]) -> list[ShardJob]:
        """The same jobs, with new metadata stores for the shards that have ambiguous dates, such as 03/04/2021.

        Whether the day or the month comes first is taken from the field's other dates, in any shard of the source.
        """
        shards = self._open_all(jobs)
        plans_by_shard = [list(job.plans) for job in jobs]
        plan_count = len(jobs[0].plans) if jobs else 0
        for index in range(plan_count):
            orders = _date_orders(shards, index)
            for shard, plans in zip(shards, plans_by_shard, strict=True):
                if shard.metadata_manifest(index).ambiguous_dates:
                    plan = plans[index]
                    plans[index] = plan._replace(key=digest_of([plan.key, orders]), date_orders=orders)
        return [
            job if tuple(plans) == job.plans else dataclasses.replace(job, plans=tuple(plans))
            for job, plans in zip(jobs, plans_by_shard, strict=True)
        ]

    def _finish(self, jobs: Sequence[ShardJob]) -> None:
        self.shards.update(job.key for job in jobs)
        self._lease.add(job.key for job in jobs)
        self.tokenised.update(job.key for job in jobs if not self._find(job.text_folder))
        self._run(jobs, "Preparing")

    def _run(self, jobs: Sequence[IndexJob] | Sequence[ShardJob], activity: str) -> None:
        """Run the jobs whose stores are not all there."""
        self._lease.add(job.key for job in jobs)
        if not self._unfinished(jobs):
            return
        self._has_built = True
        # The first rank to come builds everything, with all cores, and the others wait.
        with writing(self.cache, digest_of([folder.name for job in jobs for folder in job.folders])):
            missing = self._unfinished(jobs)
            self._report_old_stores()
            remove_abandoned(self.cache)
            portable = _one_for_each_key([job for job in missing if job.shard.is_portable])
            try:
                if portable and (self._executor or executors.is_worth_workers([self._work(job) for job in portable])):
                    self._run_elsewhere(portable, activity)
                for job in _one_for_each_key(self._unfinished(missing)):
                    job.run()
            except KeyboardInterrupt:
                log.info("Interrupted. The shards that were finished are kept.")
                raise

    def _work(self, job: IndexJob | ShardJob) -> int:
        """A job's cost, in bytes of text to tokenise. Hashing and cutting are some twenty times faster than that."""
        reads_records = isinstance(job, ShardJob) and not all(map(self._find, job.metadata_folders))
        return job.shard.size if reads_records else job.shard.size // 20

    def _run_elsewhere(self, jobs: Sequence[Any], activity: str) -> None:
        key = store_key(self.encoder.digest)
        self._lease.add([key])
        saved = save_encoder(self.encoder, self.cache, key)
        # The largest first, so that the workers end together.
        jobs = sorted(jobs, key=lambda job: -job.shard.size)
        calls = [job.portable(saved).run if isinstance(job, ShardJob) else job.run for job in jobs]
        pool = contextlib.nullcontext(self._executor) if self._executor else executors.local_executor(len(calls))
        with pool as executor:
            executors.run_all(executor, calls, activity)
        if self._unfinished(jobs):
            raise MetalmError(f"The workers' stores are not in {self.cache}. Set data.cache_dir to a shared folder.")

    def _unfinished(self, jobs: Sequence[Any]) -> list[Any]:
        unfinished = [job for job in jobs if not job.is_finished(self._find)]
        for job in unfinished:
            for folder in job.folders:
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

    def _open_all(self, jobs: Sequence[ShardJob]) -> list[PreparedShard]:
        shards = []
        for job in jobs:
            text = self._store(job.text_folder)
            metadata = [self._store(folder) for folder in job.metadata_folders]
            firsts = [store.manifest(MetadataManifest).first_bad for store in metadata]
            bad = [record for record in (text.manifest(TextManifest).first_bad, *firsts) if record]
            if bad and job.stop_at_bad_records:
                raise bad_record_error(job.shard, min(bad, key=lambda record: record["number"]))
            examples = {index: self._store(folder) for index, folder in job.examples_folders.items()}
            shards.append(PreparedShard(job, text, metadata, examples))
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


@contextlib.contextmanager
def _downloads() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="metalm-downloads-") as folder:
        yield Path(folder)


def _sources_of(corpus: Corpus) -> list[Source]:
    return [source for source in (corpus.source, corpus.aligned) if source is not None]


def _one_for_each_key(jobs: Sequence[Any]) -> list[Any]:
    """Jobs with one key read the same records, as several filters over a file do. The first takes the others along."""
    by_key = defaultdict(list)
    for job in jobs:
        by_key[job.key].append(job)
    return [
        dataclasses.replace(first, siblings=tuple(others)) if others and isinstance(first, ShardJob) else first
        for first, *others in by_key.values()
    ]


def _date_orders(shards: Sequence[PreparedShard], plan_index: int) -> dict[str, str]:
    """The order of day and month, for each field that has an ambiguous date in any of the shards."""
    manifests = [shard.metadata_manifest(plan_index) for shard in shards]
    orders: dict[str, str] = {}
    for shard, manifest in zip(shards, manifests, strict=True):
        for key, (place, value) in manifest.ambiguous_dates.items():
            if key not in orders:
                orders[key] = _proven_order(manifests, key, shard.job.shard.locate(place), value)
    return orders


def _proven_order(manifests: Sequence[MetadataManifest], key: str, place: str, value: str) -> str:
    orders = {order for manifest in manifests for order in manifest.date_orders.get(key, ())}
    if len(orders) != 1:
        raise MetalmError(
            f"{place}: the date {value} is ambiguous, and the other values of {key!r} do not settle it.\n"
            "Set data.metadata.date_order to day_first or month_first."
        )
    return orders.pop()
