/*
 * connection.h
 *	  A server's connection to its store on a memory node.
 */
#ifndef TIPPY_MEMNODE_CONNECTION_H
#define TIPPY_MEMNODE_CONNECTION_H

#include "memnode/transport.h"

namespace tippy::memnode
{

/* Where a store is. */
struct Node
{
	Node(const TippyRemoteOptions &options, std::string store);

	/* The failure, with the name of the node. */
	Failure blame(const Failure &failure) const;

	/* A wait that the caller's is_interrupted() ends too. */
	Wait interruptible(Milliseconds limit) const;

	std::string address;
	std::string secret_file;
	std::string store;
	Milliseconds timeout;
	TippyRemoteStatus *status;
	bool (*is_interrupted)();
};

class Connection
{
public:
	/* Connects and greets. */
	Connection(const Node &node, const Wait &wait, bool create = false);

	template <typename Expected> Expected call(Message request, const Wait &wait)
	{
		count(&socket.status->requests);
		return socket.call<Expected>(std::move(request), wait);
	}

	/* Set up "transport". */
	void upgrade(bool to_write, const Wait &wait);

	Socket socket;
	uint64_t incarnation = 0;
	std::unique_ptr<Transport> transport;
};

inline bool
is_transient(const Failure &failure)
{
	return failure.fault == TIPPY_FAULT_UNREACHABLE;
}

} // namespace tippy::memnode

#endif /* TIPPY_MEMNODE_CONNECTION_H */
