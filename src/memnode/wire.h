/*
 * wire.h
 *	  The messages between a server and its memory node.
 *
 * A frame is a message in the byte order of the machines, which must agree:
 *
 *		uint32	size of what follows the checksum
 *		uint32	CRC-32C of that
 *		uint8	type: the position of the message in the list at the end of this file
 *		the fields, in the order of fields(), without padding
 *
 * A number takes its own size, a bool or a fault one byte, and a string or a
 * list is a uint32 count and then its elements.
 */
#ifndef TIPPY_MEMNODE_WIRE_H
#define TIPPY_MEMNODE_WIRE_H

#include <string_view>
#include <tuple>
#include <variant>

#include "store/border.h"

namespace tippy::memnode
{

constexpr uint32_t protocol = 0x74706D00 + TIPPY_STORE_FORMAT;

constexpr size_t frame_header = 2 * sizeof(uint32_t);
constexpr size_t max_greeting = 1024;
constexpr size_t max_piece = size_t{1024} * 1024; /* of a file, a table or the answer to a Get or a Scan */
constexpr size_t max_request = 4 * max_piece;
constexpr size_t max_reply = 64 * max_piece;

/* So many batches may be in flight, each in a frame of at most this size. */
constexpr size_t batch_slots = 8;
constexpr size_t batch_slot_size = size_t{256} * 1024;
constexpr size_t max_batch_entries = batch_slot_size - TIPPY_ENGINE_STATE_MAX - 64;

/* The names of stores, turns and nonces are this many random hexadecimal digits. */
constexpr size_t token_length = 32;

#define TIPPY_FIELDS(...) \
	auto fields() \
	{ \
		return std::tie(__VA_ARGS__); \
	}

/* Any request may get this answer. */
struct Refusal
{
	TippyFault fault = TIPPY_FAULT_NONE;
	std::string text;
	TIPPY_FIELDS(fault, text)
};

struct Done
{
	TIPPY_FIELDS()
};

/* The answer to most requests.  The number is a ticket or a generation, or says "there is more" or "it is done". */
struct Answer
{
	uint64_t number = 0;
	std::string bytes;
	TIPPY_FIELDS(number, bytes)
};

/*
 * The greeting.  The node sends a Challenge, the server a Hello, the node
 * Admitted, and the store's process a Welcome.  Proofs are in secret.h.
 */

struct Challenge
{
	uint32_t version = protocol;
	std::string nonce;
	TIPPY_FIELDS(version, nonce)
};

struct Hello
{
	std::string store;
	bool create = false;
	std::string nonce;
	std::string proof;
	TIPPY_FIELDS(store, create, nonce, proof)
};

struct Admitted
{
	std::string proof;
	TIPPY_FIELDS(proof)
};

/* Each process of a store has another incarnation, and begins at the store's newest point. */
struct Welcome
{
	uint64_t incarnation = 0;
	TIPPY_FIELDS(incarnation)
};

/* Ask for a queue pair.  The answer is Done from a node that has none to give. */
struct Upgrade
{
	bool to_write = false;
	TIPPY_FIELDS(to_write)
};

/* Where to connect by rdma_cm, and what to say there.  Once connected, the node sends the Place of a writer's slots. */
struct Offer
{
	uint16_t port = 0;
	std::string password;
	TIPPY_FIELDS(port, password)
};

/* Memory that the other side may reach. */
struct Place
{
	uint64_t address = 0;
	uint64_t size = 0;
	uint32_t key = 0;
	TIPPY_FIELDS(address, size, key)
};

/*
 * Custody.  A store belongs to whoever knows its turn; see custody.h.
 */

/* Alone, a request to make "next" the store's turn. */
struct Turns
{
	std::string last;
	std::string next;
	TIPPY_FIELDS(last, next)
};

/* Take a store that nobody feeds, and roll it back.  The Answer has the state of its point. */
struct Claim
{
	Turns turns;
	bool sync = true;
	bool salvage = false;
	std::string first_state;
	TIPPY_FIELDS(turns, sync, salvage, first_state)
};

/* The answer is the newest Listing, whose files then stay for as long as the connection. */
struct Export
{
	TIPPY_FIELDS()
};

struct ListedFile
{
	std::string name;
	uint64_t size = 0;
	uint32_t crc = 0;
	TIPPY_FIELDS(name, size, crc)
};

/* A point.  As a request, it completes a new store whose files have been Put. */
struct Listing
{
	uint64_t number = 0;
	uint64_t position = 0;
	std::string state;
	std::vector<ListedFile> files;
	TIPPY_FIELDS(number, position, state, files)
};

struct Fetch
{
	std::string name;
	uint64_t offset = 0;
	uint32_t size = 0;
	TIPPY_FIELDS(name, offset, size)
};

/* Append to a file of a new store. */
struct Put
{
	std::string name;
	std::string bytes;
	TIPPY_FIELDS(name, bytes)
};

/*
 * Writing.  After a Feed, the server sends only batches, and the node only Progress.
 */

struct Feed
{
	Turns turns;
	uint64_t write_buffer_size = 0;
	uint64_t block_cache_size = 0;
	uint32_t max_open_files = 0;
	bool sync = true;
	uint64_t least_point = 0; /* the writer no longer has what this one held */
	TIPPY_FIELDS(turns, write_buffer_size, block_cache_size, max_open_files, sync, least_point)
};

struct Batch
{
	uint64_t sequence = 0;
	bool then_point = false;
	uint64_t position = TIPPY_POSITION_SAME;
	std::string state; /* for any point that holds this batch */
	std::string entries;
	TIPPY_FIELDS(sequence, then_point, position, state, entries)
};

/* Tells the node that an idle writer is alive. */
struct Pulse
{
	TIPPY_FIELDS()
};

struct Progress
{
	uint64_t applied = 0; /* the last batch that reads see */
	uint64_t durable = 0; /* the last that is in a point */
	uint64_t point = 0;	  /* the number of that point */
	Refusal trouble;
	bool stuck = false; /* the trouble keeps those two from moving */

	/* As in TippyRemoteStatus. */
	uint64_t generation = 0;
	uint64_t resident_bytes = 0;
	uint64_t needed_bytes = 0;
	uint64_t allowed_bytes = 0;
	TIPPY_FIELDS(applied, durable, point, trouble, stuck, generation, resident_bytes, needed_bytes, allowed_bytes)
};

/*
 * Reading tables.
 */

/* The answer is a Catalog, whose tables stay in memory until the next Look or the end of the connection. */
struct Look
{
	TIPPY_FIELDS()
};

struct PlacedTable
{
	uint64_t number = 0;
	Place place;
	TIPPY_FIELDS(number, place)
};

struct Catalog
{
	std::vector<PlacedTable> tables;
	TIPPY_FIELDS(tables)
};

/* What TCP has instead of an RDMA READ. */
struct Read
{
	uint64_t address = 0;
	uint32_t key = 0;
	uint32_t size = 0;
	TIPPY_FIELDS(address, key, size)
};

/*
 * Each of these stands for the function of that name in engine.h.
 */

struct Get
{
	uint32_t capacity = 0;
	std::string keys;
	TIPPY_FIELDS(capacity, keys)
};

struct Scan
{
	uint32_t capacity = 0;
	uint32_t limit = 0;
	bool with_data = false;
	std::string range;
	TIPPY_FIELDS(capacity, limit, with_data, range)
};

struct Measure
{
	std::string ranges;
	TIPPY_FIELDS(ranges)
};

/* The Answer has the generation, and all the tables that are in memory. */
struct Tables
{
	TIPPY_FIELDS()
};

struct Check
{
	TIPPY_FIELDS()
};

struct Compact
{
	std::string range;
	TIPPY_FIELDS(range)
};

struct Compacted
{
	uint64_t ticket = 0;
	TIPPY_FIELDS(ticket)
};

struct Stats
{
	TIPPY_FIELDS()
};

#undef TIPPY_FIELDS

using Message = std::variant<Refusal, Done, Answer, Challenge, Hello, Admitted, Welcome, Upgrade, Offer, Place, Turns,
							 Claim, Export, Listing, Fetch, Put, Feed, Batch, Pulse, Progress, Look, Catalog, Read, Get,
							 Scan, Measure, Tables, Check, Compact, Compacted, Stats>;

std::string encode(Message message);

/* The size of the frame that begins with this header.  Throws if that is above "most". */
size_t frame_size(const char *header, size_t most);

/* Throws unless the frame is whole and well formed, so that its fields can be used without further checks. */
Message decode(std::string_view frame);

/* The number of entries in a run.  Throws if the run is cut short. */
size_t count_entries(std::string_view entries);

bool is_token(std::string_view text);

Failure malformed(const std::string &what);

/* The message, if it is of this type.  A Refusal is thrown. */
template <typename Expected>
Expected
expect(Message message)
{
	if (auto *expected = std::get_if<Expected>(&message))
		return std::move(*expected);
	if (auto *refusal = std::get_if<Refusal>(&message))
		throw Failure(refusal->fault, refusal->text);
	throw malformed("it is of the wrong type");
}

} // namespace tippy::memnode

#endif /* TIPPY_MEMNODE_WIRE_H */
