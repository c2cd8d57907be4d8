/*
 * engine.cpp
 *	  LevelDB behind the interface of engine.h.
 */
#include <system_error>

#include <leveldb/cache.h>
#include <leveldb/table.h>
#include <leveldb/write_batch.h>

#include "store/border.h"
#include "store/files.h"
#include "store/reclaim.h"
#include "store/tables.h"

using leveldb::Slice;
using leveldb::Status;
using tippy::Failure;
using tippy::guard;

namespace
{

/* So many keys are worth an iterator, and so many steps of that are cheaper than a seek. */
constexpr size_t keys_for_iterator = 8;
constexpr int steps_per_seek = 8;

/* Below this, LevelDB's estimate by whole blocks says little, and the entries are counted. */
constexpr uint64_t small_range = uint64_t{32} * 1024;

constexpr size_t tables_to_suspect = 64;

/* LevelDB reports its stalls and the failures of its own thread only to its log. */
class Listener : public leveldb::Logger
{
public:
	void Logv(const char *format, va_list /* arguments */) override
	{
		if (strstr(format, "waiting...") != nullptr)
			stalls++;
		else if (strstr(format, "Compaction error") != nullptr)
			failed = true;
	}

	std::atomic<uint64_t> stalls{0};
	std::atomic<bool> failed{false};
};

leveldb::ReadOptions
read_options(bool fill_cache)
{
	leveldb::ReadOptions options;

	options.verify_checksums = true;
	options.fill_cache = fill_cache;
	return options;
}

/* Without the name of the status's code. */
std::string
reason(const Status &status)
{
	std::string text = status.ToString();

	return text.substr(text.find(": ") + 2);
}

const char *
read_key(const char *from, Slice *key)
{
	TippyEntry entry;

	from = tippy_entry_read(from, &entry);
	*key = Slice(entry.key, entry.key_length);
	return from;
}

bool
append(TippyEngineBuffer *out, const Slice &key, const Slice *data)
{
	TippyEntry entry = {key.data(), nullptr, static_cast<uint32_t>(key.size()), TIPPY_ABSENT};

	if (data != nullptr)
	{
		entry.data = data->data();
		entry.length = data->size();
	}
	if (out->size + tippy_entry_size(&entry) > out->capacity)
		return false;
	out->size = tippy_entry_write(out->data + out->size, &entry) - out->data;
	return true;
}

/* Move forward to a key, and say whether it is there. */
bool
advance(leveldb::Iterator *it, const Slice &key)
{
	for (int step = 0; step < steps_per_seek && it->Valid() && it->key().compare(key) < 0; step++)
		it->Next();
	if (!it->Valid() || it->key().compare(key) < 0)
		it->Seek(key);
	return it->Valid() && it->key() == key;
}

class LocalEngine final : public TippyEngine
{
public:
	explicit LocalEngine(const TippyEngineOptions &options);

	void write(const char *entries, size_t size) override;
	void get(const char *keys, size_t size, TippyEngineBuffer *out) override;
	bool scan(const char *range, bool with_data, uint32_t limit, TippyEngineBuffer *out) override;
	bool list_tables(uint64_t skip, TippyEngineBuffer *out, uint64_t *generation) override;
	uint64_t generation() const override;
	void measure(const char *ranges, size_t size, TippyEngineBuffer *out) override;
	void sync(uint64_t position) override;
	void release() override;
	void check_files() override;
	uint64_t compact(const char *range) override;
	bool is_compacted(uint64_t ticket) override;
	void check_health() override;
	void count(TippyEngineStats *stats) override;

private:
	uint64_t measure_range(const Slice &first, const Slice &last);
	void make_point(bool sync_logs, uint64_t position);
	void check(const Status &status);
	void check_table(const std::string &table, bool whole);
	template <typename Work> void watch(std::optional<Failure> *outcome, Work work);

	const TippyEngineOptions options_;
	const tippy::Points points_;
	const std::unique_ptr<leveldb::Cache> cache_;
	std::unique_ptr<tippy::Files> files_;
	Listener listener_;
	std::unique_ptr<leveldb::DB> db_;
	std::unique_ptr<tippy::Reclaimer> reclaimer_;
	std::atomic<uint64_t> unmeasured_{0}; /* bytes written since measure() emptied the memtable */
	std::atomic<uint64_t> points_made_{0};

	std::mutex tables_mutex_; /* guards these two */
	std::vector<TippyTable> tables_;
	uint64_t tables_generation_ = 0;

	std::mutex point_mutex_; /* held while a point is made */
	tippy::Point point_;

	std::mutex health_mutex_; /* guards what follows */
	std::optional<Failure> write_failure_;
	std::optional<Failure> point_failure_;
};

LocalEngine::LocalEngine(const TippyEngineOptions &options)
	: options_(options), points_(options), cache_(leveldb::NewLRUCache(options.block_cache_size)),
	  point_(points_.newest())
{
	leveldb::Options settings = tippy::table_options();
	leveldb::DB *db = nullptr;

	settings.create_if_missing = point_.files.empty();
	settings.info_log = &listener_;
	settings.block_cache = cache_.get();
	settings.write_buffer_size = options.write_buffer_size;
	settings.max_open_files = options.max_open_files;

	files_ = std::make_unique<tippy::Files>(points_.leveldb, options);
	settings.env = files_.get();
	check(leveldb::DB::Open(settings, points_.leveldb.path(), &db));
	db_.reset(db);
	files_->be_patient();
	reclaimer_ = std::make_unique<tippy::Reclaimer>(db);
}

/* Read a table's index, or all of it, from the disk. */
void
LocalEngine::check_table(const std::string &table, bool whole)
{
	std::string path = points_.leveldb.path(table);
	leveldb::RandomAccessFile *file = nullptr;
	leveldb::Table *contents = nullptr;
	uint64_t size = 0;

	/* It may have been compacted away meanwhile. */
	if (!points_.leveldb.find(table, &size) || !files_->NewRandomAccessFile(path, &file).ok())
		return;

	std::unique_ptr<leveldb::RandomAccessFile> file_owner(file);
	Status status = leveldb::Table::Open(tippy::table_options(), file, size, &contents);
	std::unique_ptr<leveldb::Table> contents_owner(contents);

	if (status.ok() && whole)
	{
		std::unique_ptr<leveldb::Iterator> it(contents->NewIterator(read_options(false)));

		for (it->SeekToFirst(); it->Valid();)
			it->Next();
		status = it->status();
	}

	/* A table that is removed while we read it is also emptied. */
	if (!status.ok() && points_.leveldb.find(table, &size))
		throw Failure(TIPPY_FAULT_DAMAGE, "file \"" + path + "\" is damaged: " + reason(status));
}

/* Throw if a status is bad.  LevelDB does not say which table is damaged, so look for it. */
void
LocalEngine::check(const Status &status)
{
	if (status.ok())
		return;

	std::string text = reason(status);
	auto mentions = [&text](int error) { return text.find(std::generic_category().message(error)) != text.npos; };

	if (mentions(ENOENT))
		throw Failure(TIPPY_FAULT_DAMAGE, text);
	if ((mentions(ENOSPC) || mentions(EDQUOT)) && text.find("fsync") == text.npos)
		throw Failure(TIPPY_FAULT_DISK_FULL, text);
	if (!status.IsCorruption())
		throw Failure(TIPPY_FAULT_IO, text);

	for (const std::string &table : files_->recent_tables(tables_to_suspect))
		check_table(table, true);
	throw Failure(TIPPY_FAULT_DAMAGE, "a file in \"" + points_.leveldb.path() + "\" is damaged: " + text);
}

/* Remember how some work ended, for check_health(). */
template <typename Work>
void
LocalEngine::watch(std::optional<Failure> *outcome, Work work)
{
	try
	{
		work();
	}
	catch (const Failure &failure)
	{
		std::lock_guard lock(health_mutex_);

		*outcome = failure;
		throw;
	}

	std::lock_guard lock(health_mutex_);

	outcome->reset();
}

void
LocalEngine::check_health()
{
	std::optional<Failure> failure = files_->obstacle();
	std::lock_guard lock(health_mutex_);

	if (!failure)
		failure = write_failure_ ? write_failure_ : point_failure_;
	if (failure)
		throw Failure(*failure);
}

void
LocalEngine::write(const char *entries, size_t size)
{
	std::unique_lock<std::mutex> writing = reclaimer_->begin_batch();
	leveldb::WriteBatch batch;

	for (const char *at = entries; at < entries + size;)
	{
		TippyEntry entry;

		at = tippy_entry_read(at, &entry);

		Slice key(entry.key, entry.key_length);

		if (entry.length == TIPPY_ABSENT)
		{
			reclaimer_->note_deletion(key);
			batch.Delete(key);
		}
		else
			batch.Put(key, Slice(entry.data, entry.length));
	}
	{
		std::lock_guard lock(health_mutex_);

		/* LevelDB would only say the same again. */
		if (write_failure_ && write_failure_->fault == TIPPY_FAULT_DAMAGE)
			throw Failure(*write_failure_);
	}
	watch(&write_failure_, [&] { check(db_->Write({}, &batch)); });
	unmeasured_ += size;
}

void
LocalEngine::get(const char *keys, size_t size, TippyEngineBuffer *out)
{
	std::vector<Slice> wanted;
	std::unique_ptr<leveldb::Iterator> it;
	std::string copy;

	for (const char *at = keys; at < keys + size;)
		at = read_key(at, &wanted.emplace_back());
	if (wanted.size() >= keys_for_iterator)
		it.reset(db_->NewIterator(read_options(true)));

	for (const Slice &key : wanted)
	{
		bool found = it && advance(it.get(), key);
		Slice value = found ? it->value() : Slice();

		/* An iterator passes over damage in silence, so only Get() can say that a key is missing. */
		if (!found)
		{
			Status status = db_->Get(read_options(true), key, &copy);

			if (!status.IsNotFound())
				check(status);
			found = status.ok();
			value = copy;
		}
		if (!append(out, Slice(), found ? &value : nullptr))
			break;
	}
}

bool
LocalEngine::scan(const char *range, bool with_data, uint32_t limit, TippyEngineBuffer *out)
{
	std::unique_ptr<leveldb::Iterator> it(db_->NewIterator(read_options(limit <= keys_for_iterator)));
	bool more = false;
	Slice first;
	Slice last;

	read_key(read_key(range, &first), &last);
	for (it->Seek(first); it->Valid() && it->key().compare(last) <= 0 && !more;)
	{
		Slice value = it->value();

		more = !append(out, it->key(), with_data ? &value : nullptr) || --limit == 0;
		if (!more)
			it->Next();
	}
	check(it->status());
	return more;
}

uint64_t
LocalEngine::measure_range(const Slice &first, const Slice &last)
{
	leveldb::Range range(first, last);
	uint64_t estimate = 0;
	uint64_t counted = 0;

	if (unmeasured_ > small_range && !files_->obstacle())
	{
		unmeasured_ = 0;
		tippy::flush_memtable(db_.get());
	}
	db_->GetApproximateSizes(&range, 1, &estimate);
	if (estimate >= small_range)
		return estimate;

	std::unique_ptr<leveldb::Iterator> it(db_->NewIterator(read_options(true)));

	for (it->Seek(first); it->Valid() && it->key().compare(last) <= 0 && counted < 2 * small_range; it->Next())
		counted += it->key().size() + it->value().size();
	check(it->status());
	return counted;
}

void
LocalEngine::measure(const char *ranges, size_t size, TippyEngineBuffer *out)
{
	for (const char *at = ranges; at < ranges + size; out->size += sizeof(uint64_t))
	{
		Slice first;
		Slice last;

		at = read_key(read_key(at, &first), &last);

		uint64_t bytes = measure_range(first, last);

		memcpy(out->data + out->size, &bytes, sizeof(bytes));
	}
}

uint64_t
LocalEngine::generation() const
{
	return files_->generation();
}

bool
LocalEngine::list_tables(uint64_t skip, TippyEngineBuffer *out, uint64_t *generation)
{
	std::lock_guard lock(tables_mutex_);

	*generation = files_->generation();
	if (*generation != tables_generation_)
	{
		tables_ = tippy::tables_in_use(db_.get());
		tables_generation_ = *generation;
	}
	for (; skip < tables_.size() && out->size + sizeof(TippyTable) <= out->capacity; out->size += sizeof(TippyTable))
		memcpy(out->data + out->size, &tables_[skip++], sizeof(TippyTable));
	return skip < tables_.size();
}

/*
 * The order matters.  A point that finds no backup running after its capture
 * names only files that any later backup will see.  If there is still none once
 * the point is written, any later backup will see the point too, and so
 * nothing older is needed.
 */
void
LocalEngine::make_point(bool sync_logs, uint64_t position)
{
	std::lock_guard lock(point_mutex_);
	std::vector<std::string> obsolete;
	tippy::Point point;
	char state[TIPPY_ENGINE_STATE_MAX];

	/* After a failed fsync, a later one that succeeds proves nothing. */
	if (point_failure_ && point_failure_->fault == TIPPY_FAULT_IO)
		throw Failure(*point_failure_);

	watch(&point_failure_,
		  [&]
		  {
			  point.number = point_.number + 1;
			  point.position = position != TIPPY_POSITION_SAME ? position : point_.position;
			  point.files = files_->capture(sync_logs, &obsolete);
			  point.state.assign(state, options_.save_state(state));
			  point.in_backup = options_.backup_is_running();
			  points_.write(point);
		  });
	point_ = point;
	points_made_++;
	if (!point.in_backup && !options_.backup_is_running())
	{
		points_.remove_others(point);
		files_->discard(obsolete);
	}
}

void
LocalEngine::sync(uint64_t position)
{
	make_point(true, position);
}

void
LocalEngine::release()
{
	bool retry_point;
	bool retry_write;

	{
		std::lock_guard lock(health_mutex_);

		retry_point = point_failure_.has_value();
		retry_write = write_failure_.has_value();
	}
	if (retry_point || (files_->has_obsolete() && !options_.backup_is_running()))
		make_point(false, TIPPY_POSITION_SAME);

	/* Learn of a failed compaction now, before a writer's rows are stuck behind it. */
	if (listener_.failed.exchange(false) || retry_write)
		write(nullptr, 0);
}

uint64_t
LocalEngine::compact(const char *range)
{
	Slice first;
	Slice last;

	read_key(read_key(range, &first), &last);
	return reclaimer_->request(first, last);
}

/* A compaction has no result, but the next write has its failure. */
bool
LocalEngine::is_compacted(uint64_t ticket)
{
	check_health();
	if (!reclaimer_->is_done(ticket))
		return false;
	write(nullptr, 0);
	return true;
}

/* The index of a table that is open is not read again, so read it here. */
void
LocalEngine::check_files()
{
	{
		std::lock_guard lock(point_mutex_);

		points_.check_files(points_.newest());
	}
	for (const std::string &table : files_->recent_tables(options_.max_open_files))
		check_table(table, false);
	cache_->Prune();
}

void
LocalEngine::count(TippyEngineStats *stats)
{
	auto property = [this](const std::string &name)
	{
		std::string value;

		return db_->GetProperty("leveldb." + name, &value) ? std::stoull(value) : 0;
	};

	for (int level = 0; level < TIPPY_ENGINE_LEVELS; level++)
		stats->files[level] = property("num-files-at-level" + std::to_string(level));
	files_->count_bytes(&stats->disk_bytes, &stats->held_bytes);
	stats->memory_bytes = property("approximate-memory-usage");
	stats->stalls = listener_.stalls;
	stats->points = points_made_;
	stats->reclaims = reclaimer_->rounds();
}

} // namespace

bool
tippy_engine_recover(const TippyEngineOptions *options, bool may_create, uint64_t backup_start,
					 TippyEngineBuffer *state, TippyEngineError *error)
{
	return guard(error,
				 [&]
				 {
					 std::string first_state(state->data, options->save_state(state->data));
					 tippy::Point point = tippy::Points(*options).recover(may_create, backup_start, first_state);

					 state->size = point.state.copy(state->data, state->capacity);
				 });
}

TippyEngine *
tippy_engine_open(const TippyEngineOptions *options, TippyEngineError *error)
{
	TippyEngine *engine = nullptr;

	guard(error, [&] { engine = new LocalEngine(*options); });
	return engine;
}
