/*
 * reader.cpp
 *	  One-sided reads of the tables on a memory node.
 *
 * A reader has a connection and a queue pair of its own, and reads only where
 * its last Catalog says, which the node keeps in place for it.  The node ends the
 * connection of a reader that keeps obsolete tables for long; that one connects
 * again.  Any other failure leaves the read to the engine, which reports it.
 */
#include <unordered_map>

#include "memnode/custody.h"

using namespace tippy::memnode;

struct TippyRemoteReader
{
public:
	explicit TippyRemoteReader(Node node) : node_(std::move(node))
	{
	}

	bool read(const TippyTable &table, uint64_t offset, size_t size, char *to);

private:
	static constexpr Milliseconds rest_after_failure{1000};

	uint64_t announced_generation() const;
	bool attempt(const TippyTable &table, uint64_t offset, size_t size, char *to);
	void look(const Wait &wait);

	const Node node_;
	std::optional<Connection> connection_;
	std::unordered_map<uint64_t, Place> places_; /* by the table's number */
	uint64_t generation_ = 0;
	Clock::time_point resting_until_;
};

uint64_t
TippyRemoteReader::announced_generation() const
{
	return __atomic_load_n(&node_.status->generation, __ATOMIC_RELAXED);
}

void
TippyRemoteReader::look(const Wait &wait)
{
	places_.clear();
	generation_ = announced_generation();
	for (const PlacedTable &table : connection_->call<Catalog>(Look(), wait).tables)
		places_[table.number] = table.place;
}

bool
TippyRemoteReader::attempt(const TippyTable &table, uint64_t offset, size_t size, char *to)
{
	Wait wait = node_.interruptible(node_.timeout);

	if (!connection_)
	{
		places_.clear();
		connection_.emplace(node_, wait).upgrade(false, wait);
	}

	/* Another process of the store may have given the number to another table. */
	if (table.address != connection_->incarnation)
		return false;
	if (generation_ != announced_generation() || places_.count(table.number) == 0)
		look(wait);

	auto found = places_.find(table.number);

	/* A read out of range would break the queue pair. */
	if (found == places_.end() || offset > found->second.size || size > found->second.size - offset)
		return false;
	for (size_t done = 0; done < size; done += max_piece)
	{
		Place piece = {found->second.address + offset + done, std::min(size - done, max_piece), found->second.key};

		connection_->transport->read(piece, to + done, wait);
		count(&node_.status->reads);
	}
	return true;
}

bool
TippyRemoteReader::read(const TippyTable &table, uint64_t offset, size_t size, char *to)
{
	Clock::time_point start = Clock::now();
	TippyEngineError error;
	bool done = false;

	if (connection_ && table.address != connection_->incarnation)
		connection_.reset();
	while (start >= resting_until_ && !__atomic_load_n(&node_.status->is_lost, __ATOMIC_RELAXED))
	{
		bool was_connected = connection_.has_value();

		if (tippy::guard(&error, [&] { done = attempt(table, offset, size, to); }))
			return done;
		connection_.reset();
		if (node_.is_interrupted != nullptr && node_.is_interrupted())
			break;

		/* Only an old connection that failed at once is worth a second attempt. */
		if (!was_connected || Clock::now() - start >= node_.timeout)
			resting_until_ = Clock::now() + rest_after_failure;
	}
	return false;
}

TippyRemoteReader *
tippy_remote_reader_create(const TippyRemoteOptions *remote, const char *directory)
{
	TippyRemoteReader *reader = nullptr;
	TippyEngineError error;

	tippy::guard(&error, [&] { reader = new TippyRemoteReader({*remote, Ticket::read({directory, false}).store}); });
	return reader;
}

void
tippy_remote_reader_free(TippyRemoteReader *reader)
{
	delete reader;
}

bool
tippy_remote_read(TippyRemoteReader *reader, const TippyTable *table, uint64_t offset, size_t size, char *to)
{
	return reader->read(*table, offset, size, to);
}
