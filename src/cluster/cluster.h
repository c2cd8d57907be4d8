/*
 * cluster.h
 *	  The members and the shard map, as this node last heard them from etcd.
 *
 * Each database that has the extension, on a server with tippy.etcd set, is a
 * member of the cluster of the databases with its name.  These functions speak
 * of the caller's database.  Unless they say so, they never wait for etcd.
 */
#ifndef TIPPY_CLUSTER_H
#define TIPPY_CLUSTER_H

#include "port/pg_bitutils.h"

#include "common/key.h"

#define TIPPY_MAX_NODES 64
#define TIPPY_ADDRESS_LEN 272

/* Given at joining, the same on all nodes, and below TIPPY_MAX_NODES. */
typedef int TippyNodeId;
#define TIPPY_NO_NODE (-1)

typedef uint64 TippyNodeSet;
#define TIPPY_NODE_BIT(id) (UINT64CONST(1) << (id))

/* The least member that is above "id", or TIPPY_NO_NODE. */
static inline TippyNodeId
tippy_next_node(TippyNodeSet set, TippyNodeId id)
{
	TippyNodeSet rest = id + 1 < TIPPY_MAX_NODES ? set >> (id + 1) : 0;

	return rest != 0 ? id + 1 + pg_rightmost_one_pos64(rest) : TIPPY_NO_NODE;
}

/* The set is evaluated anew for each step. */
#define foreach_node_id(id, set) \
	for (TippyNodeId id = tippy_next_node(set, TIPPY_NO_NODE); (id) != TIPPY_NO_NODE; (id) = tippy_next_node(set, id))

typedef enum TippyNodeState
{
	TIPPY_NODE_JOINING,
	TIPPY_NODE_UP,
	TIPPY_NODE_DOWN,
	TIPPY_NODE_DRAINING
} TippyNodeState;

/* docs/failover.md has the table of transitions. */
typedef enum TippyLogPhase
{
	TIPPY_LOG_SERVING,
	TIPPY_LOG_YIELDING, /* new transactions wait while it hands shards over */
	TIPPY_LOG_SEALED,	/* it has failed, and its heir is about to take its shards */
	TIPPY_LOG_DEPOSED	/* the heir has them */
} TippyLogPhase;

typedef struct TippyNode
{
	NameData name;
	NameData region;
	char address[TIPPY_ADDRESS_LEN];
	TippyNodeState state;

	TippyNodeId host; /* the primary of the runs that name this node; itself, but for a failover */
	uint64 tenure;	  /* grows whenever this node gains or loses shards */

	/* Its outgoing log. */
	uint64 epoch;
	TippyLogPhase phase;
	TippyNodeSet followers;
	TippyNodeSet synchronous; /* the followers that a commit is to wait for */
	TippyNodeSet caught_up;	  /* the followers that hold a whole copy */
	TippyNodeSet trusted;	  /* the synchronous ones that hold every acknowledged commit */
	TippyNodeSet stale;		  /* the followers whose copy, if they have one, is of no use */
	TippyNodeSet unheard;	  /* the followers that do not answer this node */
	bool leased;			  /* it serves only while it holds its lease in etcd */

	/* Of a log that is sealed or deposed. */
	TippyNodeId heir;
	bool forced;   /* the heir may lack acknowledged commits */
	uint64 end;	   /* the last entry that counts; 0 until that is settled */
	uint64 birth;  /* of the log that "end" is in */
	uint64 resume; /* where the heir's log stood, if this node had no whole copy of it; else 0 */
} TippyNode;

typedef struct TippyMap
{
	int64 revision; /* etcd's */
	TippyNodeId self;
	TippyNodeId leader;
	TippyNodeSet members;
	TippyNodeSet admitted;	/* members that have a log */
	TippyNodeSet primaries; /* those that are not deposed, and so may hold primary rows, up or down */
	bool promote;			/* policy "on_region_loss" is "promote" */
	int tolerate;			/* how many synchronous followers the policies ask for */
	TippyNode nodes[TIPPY_MAX_NODES];
} TippyMap;

extern void tippy_cluster_init(void);

/*
 * Is this database a member, or on its way to be one?  Cheap.  It is false in
 * the transaction that creates the extension, and true for a member that must
 * not serve, such as a standby.
 */
extern bool tippy_in_cluster(void);

/*
 * This backend's copy of the map, brought up to date from shared memory.
 * Cheap.  The next call may overwrite it.  Empty until the node has registered.
 */
extern const TippyMap *tippy_map(void);

/*
 * Wait, with a deadline, until this node has joined and may read and write, or
 * raise the reason why it must not.  Cheap once it is open.
 */
extern void tippy_cluster_wait_joined(void);

/*
 * The same, for a transaction that is about to use shared tables.  The hook
 * holds it up while this node does not serve, and pins the map.
 */
extern void tippy_cluster_wait_open(void);
extern void (*tippy_cluster_entry_hook)(void);

/*
 * While the map is pinned, its hosts and tenures stay as they are, and no node
 * leaves its primaries.  "is_outdated" tells whether that makes a difference.
 */
extern void tippy_map_pin(bool pinned);
extern bool tippy_map_is_outdated(void);

/*
 * Sleep until the map may have changed.  Returns false at the deadline, which is
 * in tippy_now_ms().  Call ConditionVariableCancelSleep() after the loop.
 */
extern bool tippy_map_wait(int64 deadline);

/* The nodes whose shards a node serves. */
extern TippyNodeSet tippy_hosted_by(const TippyMap *map, TippyNodeId host);

/* Wait, with a deadline, until the map is at least as new as etcd is now. */
extern void tippy_map_sync(void);

/*
 * For a key that an origin has issued, as in a home column.  The nodes that may
 * have its rows are one, two while its shard moves, or all if it names no shard.
 * "primary" is the one if that is certain, and else TIPPY_NO_NODE.  The answers
 * are good until the transaction ends.
 */
extern bool tippy_key_names_shard(const TippyKey *key);
extern TippyNodeSet tippy_key_nodes(const TippyKey *key);
extern TippyNodeId tippy_key_primary(const TippyKey *key);

/* Where a new row of such a key goes; TIPPY_NO_NODE if its origin has no shards. */
extern TippyNodeId tippy_key_destination(const TippyKey *key);

/*
 * Turn such a key into the shard key of a new row.  That is one of this node's if
 * the row may be stored here, and then the result is true.
 */
extern bool tippy_key_place(TippyKey *key);

/* Are rows being moved between nodes?  Then copies may have a row twice, or lack it. */
extern bool tippy_rows_are_moving(void);

/* The primary of a stored row, by its shard key.  Neither waits nor raises. */
extern TippyNodeId tippy_row_primary(const TippyKey *key);

/* What the record of this node's log should say; it holds only for the revision that it was made under. */
typedef struct TippyCopyReport
{
	int64 revision;
	TippyNodeSet caught_up;
	TippyNodeSet trusted;
} TippyCopyReport;

extern void tippy_cluster_report_copies(const TippyCopyReport *report);

/* This node has lost commits.  For the rest of its epoch it answers no probe, so that it is failed over. */
extern void tippy_cluster_resign(void);
extern bool tippy_cluster_has_resigned(void);

/* Has the map been read from etcd since the server started, or has that failed? */
extern bool tippy_cluster_has_asked_etcd(void);

/* Until when, in tippy_now_ms(), etcd is sure to count this node as alive. */
extern int64 tippy_cluster_lease_end(void);

/* Has this node's probe of a peer gone unanswered for tippy.failure_timeout? */
extern bool tippy_node_is_silent(Oid database, TippyNodeId node);

/* All such peers in this database.  This node is never among them. */
extern TippyNodeSet tippy_silent_nodes(void);

/* Is this a "host:port" or a "[host]:port"? */
extern bool tippy_is_address(const char *address);

/*
 * Start connecting to a member's database without blocking, as PQconnectStart()
 * does, with tippy.peer_conninfo and the server's encoding.  Needs no
 * connection to a database.
 */
extern struct pg_conn *tippy_connect_start(const char *address, const char *dbname, const char *purpose);

/*
 * Have a background worker run "function", with the database's OID as its
 * argument, for as long as that database is a member.  Call while the library
 * is preloaded.  The worker connects by itself, and is restarted if it exits.
 */
extern void tippy_cluster_register_worker(const char *type, const char *function);

/* The same, for a worker that is not restarted if it returns once the node is open. */
extern void tippy_cluster_register_join_worker(const char *type, const char *function);

/*
 * Have the launcher, which is connected to no database, call this after a
 * member was dropped and its workers have exited.  Call while preloaded.
 */
extern void tippy_cluster_on_leave(void (*callback)(Oid database));

/*
 * Joining.  A registered node is "joining" and owns no rows.  The layer that
 * knows about schemas holds off schema changes, copies the schema and calls
 * this, which makes the node a primary by compare-and-swap and waits until
 * every other primary knows it; only then is the node open.  It returns false,
 * having done nothing, if the primaries are no longer those given, and raises
 * if one of them does not respond.  Call it outside a transaction.
 *
 * If there are tables already, keys that the node's origin issued before now
 * name no shard, for rows that hold them may be anywhere.
 */
extern bool tippy_cluster_admit(TippyNodeSet primaries, bool has_tables);
extern bool tippy_cluster_is_open(void);

/* Say what keeps this node from joining, for those who wait for it to open.  NULL clears it. */
extern void tippy_cluster_set_join_problem(const char *why);

#endif /* TIPPY_CLUSTER_H */
