/*
 * shelf.h
 *	  A store's tables in memory, within the node's limits.
 *
 * LevelDB writes its tables to the store's directory, and the shelf takes each
 * into a region of its own as soon as it is in use.  One that does not fit is
 * left out for the time being, and its values are read through the engine.
 *
 * A region lasts as long as any edition has it, and a reader keeps its edition
 * until it asks for the next, or its queue pair is gone.  A reader that keeps an
 * obsolete table for long has its connection cut.
 */
#ifndef TIPPY_MEMNODE_SHELF_H
#define TIPPY_MEMNODE_SHELF_H

#include "memnode/daemon/daemon.h"

namespace tippy::memnode
{

/* One store's line of the ledger. */
class Account
{
public:
	Account(const Settings &settings, const Assignment &assignment);

	/* Returns false, and takes nothing, if that would pass a limit. */
	bool take(uint64_t bytes) const;
	void give_back(uint64_t bytes) const;

	/* A store cannot open without its buffers, so they may displace other stores' tables, which are then in excess. */
	bool take_for_buffers(uint64_t bytes) const;
	void give_back_buffers() const;
	uint64_t excess() const;

	/* Writers are told to stop somewhat below the limits, to leave room for what is under way. */
	void set_needed(uint64_t bytes) const;
	void report(Progress *progress) const;

	Failure no_room(const char *for_what) const;

private:
	uint64_t total(std::atomic<uint64_t> Ledger::Line::*column) const;

	const Settings &settings_;
	Ledger *const ledger_;
	Ledger::Line *const line_;
};

struct Edition
{
	uint64_t generation = 0;
	std::vector<TippyTable> tables;
	std::map<uint64_t, std::shared_ptr<Region>> regions; /* by the table's number */
};

class Shelf
{
public:
	/* "overhead" is the memory that the store takes besides its tables. */
	Shelf(TippyEngine *engine, Directory files, const Account &account, uint64_t overhead, uint64_t incarnation);

	/* Catch up with LevelDB.  Returns whether there is a new edition.  One thread at a time. */
	bool tend();

	std::shared_ptr<const Edition> current();

	/* The current edition, for a reader that lets go of its last.  It must leave before its socket goes. */
	std::shared_ptr<const Edition> lend(const Socket *reader);
	void leave(const Socket *reader);

	uint64_t resident_bytes() const;

private:
	struct Loan
	{
		std::shared_ptr<const Edition> edition;
		Clock::time_point due = Clock::time_point::max();
	};

	void list_tables();
	std::shared_ptr<Region> load(const TippyTable &table);
	void publish(std::shared_ptr<const Edition> edition);
	void recall_loans();

	TippyEngine *const engine_;
	const Directory files_;
	const Account &account_;
	const uint64_t overhead_;
	const uint64_t incarnation_;
	std::atomic<uint64_t> resident_{0};

	/* As LevelDB last listed them. */
	std::vector<TippyTable> in_use_;
	uint64_t listed_generation_ = 0;

	std::mutex mutex_; /* guards what follows */
	std::shared_ptr<const Edition> current_;
	std::map<const Socket *, Loan> loans_;
};

} // namespace tippy::memnode

#endif /* TIPPY_MEMNODE_SHELF_H */
