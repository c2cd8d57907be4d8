/*
 * remote.h
 *	  The C interface to a store on a memory node.  docs/memory-nodes.md gives the whole picture.
 *
 * Like engine.h, whose contracts hold here too, nothing behind it knows PostgreSQL.
 */
#ifndef TIPPY_MEMNODE_REMOTE_H
#define TIPPY_MEMNODE_REMOTE_H

#include "store/engine.h"

#ifdef __cplusplus
extern "C"
{
#endif

	/* Shared by all who use one store, and changed atomically.  Starts out zeroed. */
	typedef struct TippyRemoteStatus
	{
		uint64_t reads;	   /* one-sided, or what TCP has instead */
		uint64_t writes;   /* batches */
		uint64_t requests; /* that the node's processor answers */
		uint64_t bytes_sent;
		uint64_t bytes_received;
		uint64_t tcp_connections; /* made so far to read or write */
		uint64_t queue_pairs;

		/* The node's last word. */
		uint64_t generation;
		uint64_t resident_bytes; /* this store's tables in memory, obsolete ones included */
		uint64_t needed_bytes;	 /* by all stores, or by this one if it is nearer to its own limit */
		uint64_t allowed_bytes;	 /* from there on, no new values should be written */

		uint64_t is_lost; /* it has not answered within the timeout */
	} TippyRemoteStatus;

	typedef struct TippyRemoteOptions
	{
		const char *address;	 /* empty for local disk */
		const char *secret_file; /* empty for no secret */
		uint64_t cluster;		 /* tells the owner of a store from a stranger with a copy of its ticket */
		int timeout_ms;			 /* of silence, after which the node counts as lost */
		int start_timeout_ms;	 /* for tippy_remote_recover() to find it */
		TippyRemoteStatus *status;

		/* Asked while tippy_remote_recover() and tippy_remote_read() wait.  May be NULL. */
		bool (*is_interrupted)(void);
	} TippyRemoteOptions;

	typedef enum TippyRemoteMove
	{
		TIPPY_REMOTE_STAYED,
		TIPPY_REMOTE_MOVED_IN,
		TIPPY_REMOTE_MOVED_OUT
	} TippyRemoteMove;

	extern bool tippy_remote_is_address(const char *text);

	/* tippy_engine_recover(), wherever the store is.  It is then moved to where the address says. */
	extern bool tippy_remote_recover(const TippyRemoteOptions *remote, const TippyEngineOptions *options,
									 bool may_create, uint64_t backup_start, TippyEngineBuffer *state,
									 TippyRemoteMove *move, TippyEngineError *error);

	/* Does not wait for the node, and connects again whenever it must. */
	extern TippyEngine *tippy_remote_open(const TippyRemoteOptions *remote, const TippyEngineOptions *options,
										  TippyEngineError *error);

	/* One thread's connection for the reads of direct.h.  Returns NULL on failure. */
	typedef struct TippyRemoteReader TippyRemoteReader;
	extern TippyRemoteReader *tippy_remote_reader_create(const TippyRemoteOptions *remote, const char *directory);
	extern void tippy_remote_reader_free(TippyRemoteReader *reader);
	extern bool tippy_remote_read(TippyRemoteReader *reader, const TippyTable *table, uint64_t offset, size_t size,
								  char *to);

#ifdef __cplusplus
}
#endif

#endif /* TIPPY_MEMNODE_REMOTE_H */
