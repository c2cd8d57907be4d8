/*
 * daemon.h
 *	  What the parts of tippy-memnode share.
 *
 * The gate greets each connection and hands it to the process of its store,
 * which it starts if need be.  So the stores share no memory, no LevelDB thread
 * and no protection domain, and a crash of one ends no other.  A store's process
 * may be killed at any time: the next begins at the newest point, and the server
 * sends the rest again.
 *
 *		DIR/STORE/turn		see custody.h
 *		DIR/STORE/tippy		as in a data directory
 */
#ifndef TIPPY_MEMNODE_DAEMON_H
#define TIPPY_MEMNODE_DAEMON_H

#include <atomic>

#include "memnode/transport.h"

namespace tippy::memnode
{

constexpr size_t max_stores = 256;

/* For a greeting, for a message to be taken, and for a writer's next word. */
constexpr Milliseconds peer_timeout{10000};

struct Settings
{
	std::vector<Address> addresses;
	std::string directory;
	std::string secret;
	uint64_t memory = 0;
	uint64_t memory_per_store = 0;
	bool tcp_only = false;
};

/* What each store has of the node's memory, where all processes see it. */
struct Ledger
{
	struct Line
	{
		std::atomic<uint64_t> used;	   /* see Account */
		std::atomic<uint64_t> buffers; /* the part of that which is no table */
		std::atomic<uint64_t> needed;  /* for all the tables in use to be in memory */
	};

	Line lines[max_stores];
};

/* What the gate gives the process of a store. */
struct Assignment
{
	std::string store;
	bool is_new;
	int channel; /* connections arrive on it */
	Ledger *ledger;
	size_t line;
};

/* Returns nothing when the daemon is to stop, and an assignment in each process that it forks. */
std::optional<Assignment> run_gate(const Settings &settings);

[[noreturn]] void run_store(const Settings &settings, const Assignment &assignment);

/* Pass a descriptor over a channel.  They return false and -1 on failure. */
bool send_descriptor(int channel, int descriptor);
int receive_descriptor(int channel);

void log(const std::string &text);
std::string megabytes(uint64_t bytes);

/* Call a function of engine.h with an error to fill, and throw that. */
template <typename Call>
void
succeed(Call call)
{
	TippyEngineError error = {};

	if (!call(&error))
		throw Failure(error.fault, error.message);
}

} // namespace tippy::memnode

#endif /* TIPPY_MEMNODE_DAEMON_H */
