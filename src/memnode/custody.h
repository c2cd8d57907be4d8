/*
 * custody.h
 *	  Which data directory owns a store on a memory node, and moving a store between the two.
 *
 * A data directory whose store is on a node keeps a ticket in its place.  A
 * copy of the directory has the ticket too, and must not get the store: the two
 * would each remove the other's values as garbage, or one would go on from WAL
 * that the store has left behind.
 *
 * So the node keeps a random token, the store's turn, and serves only who knows
 * it.  The owner replaces it at every start and checkpoint.  Meanwhile the ticket
 * holds both turns, so that one of them is right whenever either side crashes.  It
 * drops the old one before the checkpoint passes, or a copy of the node's
 * directory from before the checkpoint would still do.
 */
#ifndef TIPPY_MEMNODE_CUSTODY_H
#define TIPPY_MEMNODE_CUSTODY_H

#include "memnode/connection.h"
#include "store/point.h"

namespace tippy::memnode
{

struct Ticket
{
	static std::optional<Ticket> find(const Directory &root);
	static Ticket read(const Directory &root);
	void write(const Directory &root) const;

	std::string address; /* as of the last start */
	std::string store;
	uint64_t cluster = 0;
	Turns turns;
	uint64_t restored = 0; /* the start of the base backup that is being recovered with this store */
};

/* Have the ticket and the node agree on a new turn. */
void take_turn(Connection *connection, const Node &node, const Directory &root, Ticket ticket);

/* Add the node's newest point, and what is missing of its files, to a store on local disk. */
void download(Connection *connection, const Node &node, const Points &local, bool in_backup);

void remove_local_copy(const Points &local);

} // namespace tippy::memnode

#endif /* TIPPY_MEMNODE_CUSTODY_H */
