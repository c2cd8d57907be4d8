/*
 * feeder.h
 *	  The asynchronous flush: batches on their way to a memory node.
 *
 * A write only adds its entries to a batch.  The feeder's thread sends the
 * batches in order, several at a time, and keeps each until the node says that
 * it is in a point.  A node that restarts begins at its newest point, so sending
 * again all that was kept restores exactly what it had.
 *
 * Any thread may call.  A wait throws once the node has been lost for its
 * timeout, or says that it cannot go on.
 */
#ifndef TIPPY_MEMNODE_FEEDER_H
#define TIPPY_MEMNODE_FEEDER_H

#include <condition_variable>
#include <deque>

#include "memnode/connection.h"

namespace tippy::memnode
{

class Feeder
{
public:
	/* Starts a thread that runs until the process ends. */
	Feeder(Node node, const TippyEngineOptions &options);

	/* Waits only while too much is kept. */
	void write(std::string_view entries);

	/* Wait for a point that holds all earlier writes. */
	void make_point(uint64_t position);

	/* The process of the store, and whether it has applied all earlier writes. */
	struct Contact
	{
		uint64_t incarnation;
		bool is_settled;
	};

	Contact await_contact(bool settle);

	void check_contact();
	void check_health();

private:
	using Lock = std::unique_lock<std::mutex>;

	template <typename Condition> void await(Lock *lock, bool needs_writes, Condition condition);
	Batch *open_batch(size_t size);
	std::optional<Batch> next_to_send();
	void note_progress(const Progress &progress);
	void feed();
	void run();

	const Node node_;
	const TippyEngineOptions options_;
	const size_t most_kept_;
	const Bell bell_;

	/* The thread's own. */
	Clock::time_point heard_ = Clock::now();
	uint64_t point_ = 0;

	std::mutex mutex_; /* guards what follows */
	std::condition_variable changed_;
	std::deque<Batch> kept_; /* from durable_ + 1 to last_ */
	size_t kept_bytes_ = 0;
	size_t bytes_since_point_ = 0;
	uint64_t durable_ = 0;
	uint64_t applied_ = 0;
	uint64_t sent_ = 0;	  /* on this connection */
	uint64_t closed_ = 0; /* to further entries */
	uint64_t last_ = 0;
	std::optional<uint64_t> incarnation_; /* while connected */
	std::optional<Failure> outage_;
	std::optional<Failure> trouble_;
	bool stuck_ = false;
};

} // namespace tippy::memnode

#endif /* TIPPY_MEMNODE_FEEDER_H */
