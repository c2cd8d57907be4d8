/*
 * custody.cpp
 *	  Find a data directory's store, and move it between local disk and a memory node.
 *
 * The ticket is the text file "memory_node" in the store's directory:
 *
 *		address HOST:PORT
 *		store TOKEN
 *		cluster DECIMAL
 *		turns TOKEN TOKEN
 *		restored DECIMAL
 *
 * While it exists the store is the node's, and any files beside it are a copy.
 * So writing it completes a move in, and removing it a move out; a move that is
 * interrupted begins again.
 */
#include <sstream>

#include "memnode/custody.h"
#include "memnode/pieces.h"
#include "memnode/secret.h"

namespace tippy::memnode
{

static const char *const ticket_name = "memory_node";
static const char *const old_ticket_name = "memory_node.old";

std::optional<Ticket>
Ticket::find(const Directory &root)
{
	uint64_t size = 0;

	return root.find(ticket_name, &size) ? std::optional(read(root)) : std::nullopt;
}

Ticket
Ticket::read(const Directory &root)
{
	std::istringstream in(root.read(ticket_name));
	std::string word;
	Ticket ticket;

	in >> word >> ticket.address >> word >> ticket.store >> word >> ticket.cluster;
	in >> word >> ticket.turns.last >> ticket.turns.next >> word >> ticket.restored;
	if (!in || !is_token(ticket.store) || !is_token(ticket.turns.last) || !is_token(ticket.turns.next))
		throw Failure(TIPPY_FAULT_REFUSED, "file \"" + root.path(ticket_name) + "\" is damaged");
	return ticket;
}

void
Ticket::write(const Directory &root) const
{
	root.write(ticket_name, "address " + address + "\nstore " + store + "\ncluster " + std::to_string(cluster) +
								"\nturns " + turns.last + " " + turns.next + "\nrestored " + std::to_string(restored) +
								"\n");
}

/* First the node catches up with the ticket, in case the last change was interrupted. */
void
take_turn(Connection *connection, const Node &node, const Directory &root, Ticket ticket)
{
	connection->call<Done>(ticket.turns, node.interruptible(node.timeout));
	ticket.turns = {ticket.turns.next, random_token()};
	ticket.write(root);
	connection->call<Done>(ticket.turns, node.interruptible(node.timeout));
	ticket.turns.last = ticket.turns.next;
	ticket.write(root);
}

/* A file of a point only ever grows, on the node as anywhere, so what is here already is right. */
void
download(Connection *connection, const Node &node, const Points &local, bool in_backup)
{
	auto listing = connection->call<Listing>(Export(), node.interruptible(node.timeout));

	local.create();
	for (const ListedFile &file : listing.files)
	{
		std::string path = local.leveldb.path(file.name);
		uint64_t done = 0;

		if (!local.leveldb.find(file.name, &done))
			append_piece(path, {});
		while (done < file.size)
		{
			auto size = static_cast<uint32_t>(std::min<uint64_t>(file.size - done, max_piece));
			auto piece = connection->call<Answer>(Fetch{file.name, done, size}, node.interruptible(node.timeout));

			if (piece.bytes.size() != size)
				throw malformed("a piece is of the wrong size");
			append_piece(path, piece.bytes);
			done += size;
		}
	}
	write_listing(local, listing, in_backup);
}

/* The points first, so that no copy of what is left passes for a store.  What salvage set aside stays. */
void
remove_local_copy(const Points &local)
{
	uint64_t size = 0;

	local.remove_others(Point());
	for (const std::string &name : local.leveldb.list())
		if (local.leveldb.find(name, &size))
			local.leveldb.remove(name);
}

namespace
{

/* The work of tippy_remote_recover(). */
class Start
{
public:
	Start(const TippyRemoteOptions &remote, const TippyEngineOptions &options)
		: remote_(remote), options_(options), local_(options), patience_(remote.start_timeout_ms),
		  first_state_(TIPPY_ENGINE_STATE_MAX, '\0')
	{
		first_state_.resize(options.save_state(first_state_.data()));
	}

	/* Returns the state of the point. */
	std::string recover(bool may_create, uint64_t backup_start, TippyRemoteMove *move);

private:
	template <typename Work> void persist(const Node &node, Work work) const;
	std::string claim(Connection *connection, const Node &node, const Turns &turns, bool salvage) const;
	void upload(Connection *connection, const Node &node, const Point &point) const;
	void move_in(const Point &point, uint64_t backup_start) const;
	std::string resume(Ticket ticket) const;
	void move_out(const Ticket &ticket) const;

	const TippyRemoteOptions &remote_;
	const TippyEngineOptions &options_;
	const Points local_;
	const Milliseconds patience_;
	std::string first_state_;
};

/* The node may be starting too, and a claim restarts the store's process. */
template <typename Work>
void
Start::persist(const Node &node, Work work) const
{
	Wait wait = node.interruptible(patience_);

	for (;;)
	{
		try
		{
			return work();
		}
		catch (const Failure &failure)
		{
			if (!is_transient(failure) || !wait.pause())
				throw node.blame(failure);
		}
	}
}

std::string
Start::claim(Connection *connection, const Node &node, const Turns &turns, bool salvage) const
{
	return connection->call<Answer>(Claim{turns, options_.sync, salvage, first_state_}, node.interruptible(patience_))
		.bytes;
}

void
Start::upload(Connection *connection, const Node &node, const Point &point) const
{
	for (const auto &[name, extent] : point.files)
	{
		uint64_t done = 0;

		do
		{
			Put put = {name, std::string(std::min<uint64_t>(extent.size - done, max_piece), '\0')};

			read_piece(local_.leveldb.path(name), done, put.bytes.size(), put.bytes.data());
			done += put.bytes.size();
			connection->call<Done>(std::move(put), node.interruptible(node.timeout));
		} while (done < extent.size);
	}
	connection->call<Done>(to_listing(point), node.interruptible(patience_));
}

/* Always to a new store, so that a restored backup or a standby never meets the original's. */
void
Start::move_in(const Point &point, uint64_t backup_start) const
{
	Node node(remote_, "");
	Turns turns = {random_token(), random_token()};

	persist(node,
			[&]
			{
				node.store = random_token();

				Connection connection(node, node.interruptible(node.timeout), true);

				upload(&connection, node, point);
				claim(&connection, node, turns, false);
			});
	Ticket{node.address, node.store, remote_.cluster, turns, backup_start}.write(local_.root);
	remove_local_copy(local_);
}

std::string
Start::resume(Ticket ticket) const
{
	Node node(remote_, ticket.store);
	std::string state;

	persist(node,
			[&]
			{
				Connection connection(node, node.interruptible(node.timeout));

				ticket = Ticket::read(local_.root);
				ticket.address = node.address;
				state = claim(&connection, node, ticket.turns, options_.salvage);
				take_turn(&connection, node, local_.root, ticket);
			});
	remove_local_copy(local_);
	return state;
}

/* The store stays, unsalvaged and with its turn, since this may be only a copy of the data directory that owns it. */
void
Start::move_out(const Ticket &ticket) const
{
	Node node(remote_, ticket.store);

	node.address = ticket.address;
	persist(node,
			[&]
			{
				Connection connection(node, node.interruptible(node.timeout));

				claim(&connection, node, ticket.turns, false);
				remove_local_copy(local_);
				download(&connection, node, local_, false);
			});
	local_.root.write(old_ticket_name, local_.root.read(ticket_name));
}

/* A base backup has the ticket of the server that it was taken from, and a copy of the store beside it. */
std::string
Start::recover(bool may_create, uint64_t backup_start, TippyRemoteMove *move)
{
	std::optional<Ticket> ticket = Ticket::find(local_.root);
	bool wants_node = remote_.address[0] != '\0';

	*move = TIPPY_REMOTE_STAYED;
	if (ticket && (backup_start == 0 || backup_start == ticket->restored))
	{
		if (ticket->cluster != remote_.cluster)
			throw Failure(TIPPY_FAULT_REFUSED,
						  "file \"" + local_.root.path(ticket_name) + "\" names the store of another database cluster");
		if (wants_node)
			return resume(*ticket);
		move_out(*ticket);
		*move = TIPPY_REMOTE_MOVED_OUT;
	}

	Point point = local_.recover(may_create, backup_start, first_state_);

	if (ticket)
	{
		local_.root.remove(ticket_name);
		local_.root.sync();
	}
	if (wants_node)
	{
		move_in(point, backup_start);
		*move = TIPPY_REMOTE_MOVED_IN;
	}
	return point.state;
}

} // namespace
} // namespace tippy::memnode

bool
tippy_remote_recover(const TippyRemoteOptions *remote, const TippyEngineOptions *options, bool may_create,
					 uint64_t backup_start, TippyEngineBuffer *state, TippyRemoteMove *move, TippyEngineError *error)
{
	return tippy::guard(error,
						[&]
						{
							tippy::memnode::Start start(*remote, *options);

							state->size =
								start.recover(may_create, backup_start, move).copy(state->data, state->capacity);
						});
}
