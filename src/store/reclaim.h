/*
 * reclaim.h
 *	  Give back the space of deleted values.
 *
 * LevelDB compacts where writes land, and so would keep a dropped table for
 * ever.  The reclaimer estimates the garbage of each space from the deletions
 * that pass, and has a space compacted once that is a fair part of it.
 */
#ifndef TIPPY_RECLAIM_H
#define TIPPY_RECLAIM_H

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include <leveldb/db.h>

namespace tippy
{

class Reclaimer
{
public:
	/* Starts a thread that runs until the process ends. */
	explicit Reclaimer(leveldb::DB *db);

	/* Note each key before it is deleted, and hold the lock from then until it is. */
	std::unique_lock<std::mutex> begin_batch();
	void note_deletion(const leveldb::Slice &key);

	uint64_t request(const leveldb::Slice &first, const leveldb::Slice &last);
	bool is_done(uint64_t ticket) const;
	uint64_t rounds() const;

private:
	struct Garbage
	{
		uint64_t keys = 0;
		uint64_t bytes = 0;
		uint64_t stride = 1; /* every so many keys, one is kept as a sample */
		std::vector<std::string> samples;
		std::string first;
		std::string last;
	};

	void run();
	bool take_request(Garbage *job);
	bool pays(uint64_t bytes, const std::string &first, const std::string &last) const;
	bool take_ripe(Garbage *job);
	void compact(const Garbage &job);

	leveldb::DB *const db_;
	std::atomic<uint64_t> served_{0};
	std::atomic<uint64_t> rounds_{0};
	std::mutex batch_mutex_;

	std::mutex mutex_; /* guards what follows */
	std::condition_variable requested_;
	std::map<std::string, Garbage> spaces_;
	std::deque<Garbage> requests_;
	uint64_t tickets_ = 0;
	bool changed_ = false; /* since take_ripe() last found nothing */
};

/* Move what LevelDB holds in memory to a table file, and wait for that. */
void flush_memtable(leveldb::DB *db);

} // namespace tippy

#endif /* TIPPY_RECLAIM_H */
