/*
 * stores.h
 *	  The two rivals, as the workloads see them.  Whatever fails is thrown.
 */
#ifndef TIPPY_BENCH_STORES_H
#define TIPPY_BENCH_STORES_H

#include <functional>
#include <memory>
#include <string>

#include "memnode/remote.h"

class Store
{
public:
	/* One thread's way to look up a key. */
	using Reader = std::function<bool(const std::string &key, std::string *value)>;

	virtual ~Store() = default;

	virtual void put(const std::string &key, std::string_view value) = 0;
	virtual Reader reader() = 0;

	/* Wait until LevelDB has applied all that was put. */
	virtual void drain() = 0;

	/* Move the memtable to a table, and wait until compaction has paused. */
	virtual void rest() = 0;

	TippyRemoteStatus status = {};
};

std::unique_ptr<Store> open_leveldb(const char *directory);
std::unique_ptr<Store> open_memory_node(const char *directory, const char *address);

#endif /* TIPPY_BENCH_STORES_H */
