/*
 * stores.cpp
 *	  Plain LevelDB, and a memory node behind engine.h and direct.h.
 *
 * Both have the table format, the write buffer and the block cache of a server
 * with default settings, and both verify checksums.
 */
#include <shared_mutex>
#include <thread>
#include <utility>

#include <leveldb/cache.h>

#include "store/direct.h"
#include "store/point.h"
#include "store/reclaim.h"
#include "stores.h"

namespace
{

constexpr size_t buffer_size = size_t{16} * 1024 * 1024;
constexpr int open_files = 500;
constexpr int timeout_ms = 60000;
constexpr std::chrono::milliseconds quiet{200};

template <typename Look>
void
await_no_change(Look look)
{
	for (auto now = look();;)
	{
		std::this_thread::sleep_for(quiet);
		if (auto last = std::exchange(now, look()); last == now)
			return;
	}
}

class Plain : public Store
{
public:
	explicit Plain(const char *directory) : directory_(directory, false)
	{
		leveldb::Options options = tippy::table_options();

		options.create_if_missing = true;
		options.write_buffer_size = buffer_size;
		options.block_cache = leveldb::NewLRUCache(buffer_size);
		options.max_open_files = open_files;
		check(leveldb::DB::Open(options, directory, &db_));
	}

	void put(const std::string &key, std::string_view value) override
	{
		check(db_->Put({}, key, {value.data(), value.size()}));
	}

	Reader reader() override
	{
		return [this](const std::string &key, std::string *value)
		{
			leveldb::ReadOptions options;

			options.verify_checksums = true;

			leveldb::Status status = db_->Get(options, key, value);

			if (!status.IsNotFound())
				check(status);
			return status.ok();
		};
	}

	void drain() override
	{
	}

	void rest() override
	{
		tippy::flush_memtable(db_);
		await_no_change(
			[this]
			{
				uint64_t bytes = 0;

				for (const std::string &name : directory_.list())
					if (uint64_t size = 0; directory_.find(name, &size))
						bytes += size;
				return bytes;
			});
	}

private:
	static void check(const leveldb::Status &status)
	{
		if (!status.ok())
			throw std::runtime_error(status.ToString());
	}

	const tippy::Directory directory_;
	leveldb::DB *db_ = nullptr;
};

thread_local TippyEngineError error;

void
check(bool succeeded)
{
	if (!succeeded)
		throw std::runtime_error(error.message);
}

std::string
as_entry(const std::string &key, std::string_view value = {})
{
	TippyEntry entry = {key.data(), value.data(), static_cast<uint32_t>(key.size()),
						value.empty() ? TIPPY_ABSENT : static_cast<uint32_t>(value.size())};
	std::string bytes(tippy_entry_size(&entry), '\0');

	tippy_entry_write(bytes.data(), &entry);
	return bytes;
}

/* What the shared cache is to backends. */
struct IndexCache
{
	std::shared_mutex mutex;
	std::map<std::pair<uint64_t, uint32_t>, std::string> parts;
};

/* Does as a backend: reads the tables, and asks the engine for what it does not find there. */
class DirectReader
{
public:
	DirectReader(TippyEngine *engine, const TippyRemoteOptions &remote, const char *directory, IndexCache *cache)
		: engine_(engine), cache_(cache), remote_(tippy_remote_reader_create(&remote, directory))
	{
		TippyDirectSource source = {this, read, remember, recall, tippy_extend_crc};

		direct_ = tippy_direct_create(&source);
		if (remote_ == nullptr || direct_ == nullptr)
			throw std::runtime_error("could not make a reader");
		refresh();
	}

	DirectReader(const DirectReader &) = delete;
	DirectReader &operator=(const DirectReader &) = delete;

	~DirectReader()
	{
		tippy_direct_free(direct_);
		tippy_remote_reader_free(remote_);
	}

	bool get(const std::string &key, std::string *value)
	{
		TippyEntry entry = {key.data(), nullptr, static_cast<uint32_t>(key.size()), TIPPY_ABSENT};
		char answer[4096];

		if (!tippy_direct_get(direct_, &entry))
		{
			std::string request = as_entry(key);
			TippyEngineBuffer out = {answer, 0, sizeof(answer)};

			check(tippy_engine_get(engine_, request.data(), request.size(), &out, &error));
			tippy_entry_read(answer, &entry);
			if (generation_ != tippy_engine_generation(engine_))
				refresh();
		}
		if (entry.length != TIPPY_ABSENT)
			value->assign(entry.data, entry.length);
		return entry.length != TIPPY_ABSENT;
	}

private:
	void refresh()
	{
		TippyEngineBuffer out = {reinterpret_cast<char *>(tables_.data()), 0, tables_.size() * sizeof(TippyTable)};
		bool more = false;

		check(tippy_engine_tables(engine_, 0, &out, &generation_, &more, &error));
		tippy_direct_use(direct_, tables_.data(), out.size / sizeof(TippyTable));
	}

	static bool read(void *self, const TippyTable *table, uint64_t offset, size_t size, char *to)
	{
		return tippy_remote_read(static_cast<DirectReader *>(self)->remote_, table, offset, size, to);
	}

	static void remember(void *self, const TippyTable *table, uint32_t part, const char *data, size_t size)
	{
		IndexCache *cache = static_cast<DirectReader *>(self)->cache_;
		std::unique_lock lock(cache->mutex);

		cache->parts[{table->number, part}].assign(data, size);
	}

	static size_t recall(void *self, const TippyTable *table, uint32_t part, char *to)
	{
		IndexCache *cache = static_cast<DirectReader *>(self)->cache_;
		std::shared_lock lock(cache->mutex);
		auto found = cache->parts.find({table->number, part});

		return found == cache->parts.end() ? 0 : found->second.copy(to, TIPPY_INDEX_PART_MAX);
	}

	TippyEngine *const engine_;
	IndexCache *const cache_;
	TippyRemoteReader *const remote_;
	TippyDirect *direct_ = nullptr;
	std::vector<TippyTable> tables_{open_files};
	uint64_t generation_ = 0;
};

class Remote : public Store
{
public:
	Remote(const char *directory, const char *address)
		: directory_(directory), remote_{address, "", 1, timeout_ms, timeout_ms, &status, nullptr}
	{
		char state[TIPPY_ENGINE_STATE_MAX];
		TippyEngineBuffer saved = {state, 0, sizeof(state)};
		TippyEngineOptions options = {};
		TippyRemoteMove move;

		options.directory = directory;
		options.write_buffer_size = options.block_cache_size = buffer_size;
		options.max_open_files = open_files;
		options.sync = true;
		options.crc = tippy_extend_crc;
		options.backup_is_running = [] { return false; };

		/* As much as a server with one origin saves. */
		options.save_state = [](char *to) { return std::string(168, 's').copy(to, TIPPY_ENGINE_STATE_MAX); };

		check(tippy_remote_recover(&remote_, &options, true, 0, &saved, &move, &error));
		engine_ = tippy_remote_open(&remote_, &options, &error);
		check(engine_ != nullptr && tippy_engine_sync(engine_, TIPPY_POSITION_SAME, &error));
	}

	void put(const std::string &key, std::string_view value) override
	{
		std::string entry = as_entry(key, value);

		check(tippy_engine_write(engine_, entry.data(), entry.size(), &error));
	}

	Reader reader() override
	{
		auto direct = std::make_shared<DirectReader>(engine_, remote_, directory_, &cache_);

		return [direct](const std::string &key, std::string *value) { return direct->get(key, value); };
	}

	/* A scan sees all earlier writes. */
	void drain() override
	{
		TippyEngineBuffer out = {nullptr, 0, 0};
		bool more = false;

		check(tippy_engine_scan(engine_, empty_range_.data(), false, 1, &out, &more, &error));
	}

	/* The engine empties its memtable before it measures. */
	void rest() override
	{
		uint64_t bytes = 0;
		TippyEngineBuffer out = {reinterpret_cast<char *>(&bytes), 0, sizeof(bytes)};

		check(tippy_engine_measure(engine_, empty_range_.data(), empty_range_.size(), &out, &error));
		await_no_change(
			[this]
			{
				TippyEngineStats stats;

				check(tippy_engine_stats(engine_, &stats, &error));
				return std::pair(stats.disk_bytes - stats.held_bytes, tippy_engine_generation(engine_));
			});
	}

private:
	const char *const directory_;
	const TippyRemoteOptions remote_;
	const std::string empty_range_ = as_entry("z") + as_entry("z");
	TippyEngine *engine_ = nullptr;
	IndexCache cache_;
};

} // namespace

std::unique_ptr<Store>
open_leveldb(const char *directory)
{
	return std::make_unique<Plain>(directory);
}

std::unique_ptr<Store>
open_memory_node(const char *directory, const char *address)
{
	return std::make_unique<Remote>(directory, address);
}
