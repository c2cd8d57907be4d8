/*
 * reclaim.cpp
 *	  Give back the space of deleted values.
 */
#include <chrono>
#include <thread>

#include <leveldb/write_batch.h>

#include "store/engine.h"
#include "store/reclaim.h"

using leveldb::Slice;

namespace tippy
{

constexpr uint64_t weigh_every = 16;
constexpr size_t max_samples = 1024;
constexpr size_t max_spaces = 4096;
constexpr uint64_t least_garbage = uint64_t{128} * 1024;
constexpr uint64_t garbage_share = 4; /* a quarter */

constexpr std::chrono::seconds pause{1};

void
flush_memtable(leveldb::DB *db)
{
	Slice nothing;

	db->CompactRange(&nothing, &nothing);
}

Reclaimer::Reclaimer(leveldb::DB *db) : db_(db)
{
	std::thread(&Reclaimer::run, this).detach();
}

std::unique_lock<std::mutex>
Reclaimer::begin_batch()
{
	return std::unique_lock(batch_mutex_);
}

void
Reclaimer::note_deletion(const Slice &key)
{
	std::lock_guard lock(mutex_);
	Garbage &garbage = spaces_[std::string(key.data(), TIPPY_SPACE_PREFIX)];

	changed_ = true;
	if (garbage.keys == 0 || key.compare(garbage.first) < 0)
		garbage.first.assign(key.data(), key.size());
	if (key.compare(garbage.last) > 0)
		garbage.last.assign(key.data(), key.size());

	if (garbage.keys % weigh_every == 0)
	{
		leveldb::ReadOptions options;
		std::string value;

		/* A key that cannot be read only counts for less. */
		options.fill_cache = false;
		options.verify_checksums = true;
		(void) db_->Get(options, key, &value);
		garbage.bytes += weigh_every * (key.size() + value.size());
	}
	if (garbage.keys++ % garbage.stride == 0)
		garbage.samples.push_back(key.ToString());
	if (garbage.samples.size() >= max_samples)
	{
		for (size_t i = 1; i < garbage.samples.size() / 2; i++)
			garbage.samples[i] = garbage.samples[2 * i];
		garbage.samples.resize(garbage.samples.size() / 2);
		garbage.stride *= 2;
	}
}

uint64_t
Reclaimer::request(const Slice &first, const Slice &last)
{
	std::lock_guard lock(mutex_);
	Garbage job;

	job.first = first.ToString();
	job.last = last.ToString();
	requests_.push_back(std::move(job));
	requested_.notify_one();
	return ++tickets_;
}

bool
Reclaimer::is_done(uint64_t ticket) const
{
	return served_ >= ticket;
}

uint64_t
Reclaimer::rounds() const
{
	return rounds_;
}

/* A request settles the garbage of all the spaces in its range. */
bool
Reclaimer::take_request(Garbage *job)
{
	std::unique_lock lock(mutex_);

	if (!requested_.wait_for(lock, pause, [this] { return !requests_.empty(); }))
		return false;
	*job = std::move(requests_.front());
	requests_.pop_front();
	for (auto it = spaces_.begin(); it != spaces_.end();)
	{
		const Garbage &garbage = it->second;

		if (garbage.first < job->first || garbage.last > job->last)
		{
			++it;
			continue;
		}
		job->samples.insert(job->samples.end(), garbage.samples.begin(), garbage.samples.end());
		it = spaces_.erase(it);
	}
	return true;
}

/* Garbage must pay for rewriting the range that it lies in. */
bool
Reclaimer::pays(uint64_t bytes, const std::string &first, const std::string &last) const
{
	leveldb::Range range(first, last);
	uint64_t size = 0;

	db_->GetApproximateSizes(&range, 1, &size);
	return bytes * garbage_share >= size;
}

/* Neighbouring spaces are taken together, so that small tables go too. */
bool
Reclaimer::take_ripe(Garbage *job)
{
	std::lock_guard lock(mutex_);

	for (auto start = spaces_.begin(); changed_ && start != spaces_.end() && requests_.empty();)
	{
		const std::string &first = start->second.first;
		uint64_t bytes = 0;
		auto end = start;

		while (end != spaces_.end() && pays(bytes + end->second.bytes, first, end->second.last))
			bytes += (end++)->second.bytes;
		if (end == start)
			++end;
		if (bytes < least_garbage && spaces_.size() <= max_spaces)
		{
			start = end;
			continue;
		}

		*job = Garbage();
		job->first = first;
		job->last = std::prev(end)->second.last;
		for (auto it = start; it != end; ++it)
			job->samples.insert(job->samples.end(), it->second.samples.begin(), it->second.samples.end());
		spaces_.erase(start, end);
		return true;
	}
	changed_ = !requests_.empty();
	return false;
}

/*
 * CompactRange() rewrites a file of the deepest level only if a file above
 * overlaps it, and a value can reach that level in one file with its own
 * deletion.  So first delete, beside each sample, a key that cannot exist.
 */
void
Reclaimer::compact(const Garbage &job)
{
	std::string end = job.last + '\0';
	Slice first(job.first);
	Slice last(end);
	leveldb::WriteBatch batch;

	batch.Delete(job.first + '\0');
	batch.Delete(end);
	for (const std::string &sample : job.samples)
		batch.Delete(sample + '\0');

	/* The last deletions of the job may not have been written yet. */
	begin_batch().unlock();
	flush_memtable(db_);
	if (db_->Write({}, &batch).ok())
		db_->CompactRange(&first, &last);
	rounds_++;
}

/*
 * A file that a reader was using when its compaction ended stays until LevelDB
 * next looks for obsolete files, which an idle one never does.  A flush makes it
 * look, so one follows each round of compactions, after the pause.
 */
void
Reclaimer::run()
{
	uint64_t swept = 0;

	for (;;)
	{
		Garbage job;

		if (take_request(&job))
		{
			compact(job);
			flush_memtable(db_);
			served_++;
		}
		else if (swept != rounds_)
		{
			swept = rounds_;
			flush_memtable(db_);
		}
		while (take_ripe(&job))
			compact(job);
	}
}

} // namespace tippy
