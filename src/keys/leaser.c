/*
 * leaser.c
 *	  Keep the shelf in step with etcd, and this node's reserves filled.
 *
 * The leaser also deletes the records of sequences that are gone, and mends
 * etcd from the shelf.  A record that etcd has lost, or has in an older version
 * than a node, is written back "in doubt": nothing is leased from it until every
 * primary has compared it with its own copy, since any of them may have used a
 * block that the others never heard of.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "cluster/database.h"
#include "cluster/monotonic.h"
#include "common/bookkeeping.h"
#include "common/worker.h"
#include "keys/leaser.h"
#include "keys/registry.h"
#include "keys/shelf.h"
#include "repl/repl.h"

/* A watch can fall silent without ending. */
#define REREAD_INTERVAL_MS 30000
#define RETRY_MS 250
#define IDLE_MS 1000

/* A sequence as etcd last showed it. */
typedef struct Record
{
	TippyToken token;
	int64 revision; /* 0 if etcd lacks it */
	TippyBlocks *blocks;
	bool registered;
} Record;

PGDLLEXPORT void tippy_leaser_main(Datum database);

static MemoryContext records_context;
static HTAB *records;
static int64 next_read;
static int64 read_at_version; /* of the schema */

static void
commit(void)
{
	bool wrote = TransactionIdIsValid(GetTopTransactionIdIfAny());

	tippy_worker_commit();
	if (wrote)
		tippy_shelf_announce();
}

static Record *
record_of(TippyToken token)
{
	bool found;
	Record *record = hash_search(records, &token, HASH_ENTER, &found);

	if (!found)
		*record = (Record){token};
	return record;
}

/* List the sequences that etcd or the shelf has, and note which of them this node's schema has. */
static void
read_records(void)
{
	MemoryContext caller = MemoryContextSwitchTo(records_context);
	HASHCTL control = {.keysize = sizeof(TippyToken), .entrysize = sizeof(Record), .hcxt = records_context};
	ListCell *cell;

	MemoryContextReset(records_context);
	records = hash_create("tippy sequences", 64, &control, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	foreach (cell, tippy_lease_read(""))
	{
		const TippyEtcdPair *pair = lfirst(cell);
		TippyBlocks *blocks = tippy_blocks_decode(pair->value);

		*record_of(blocks->token) = (Record){blocks->token, pair->modified, blocks};
	}
	MemoryContextSwitchTo(caller);

	/* In this order, so that no sequence that was born by that version is missed. */
	tippy_worker_begin();
	read_at_version = tippy_repl_schema_version();
	foreach (cell, tippy_shelf_tokens())
		record_of(*(TippyToken *) lfirst(cell));
	foreach (cell, tippy_sources())
		record_of(((TippyKeySource *) lfirst(cell))->token)->registered = true;
	commit();
}

/* A copy of the shelf's blocks that may be edited, or NULL. */
static TippyBlocks *
copy_of_own(TippyToken token, int64 *mark)
{
	const TippyBlocks *own;
	TippyBlocks *copy = NULL;

	tippy_worker_begin();
	if ((own = tippy_shelf_get(token)) != NULL)
	{
		copy = memcpy(palloc(sizeof(TippyBlocks)), own, sizeof(TippyBlocks));
		copy->blocks = memcpy(palloc(own->count * sizeof(TippyBlock)), own->blocks, own->count * sizeof(TippyBlock));
		*mark = tippy_shelf_mark(own);
	}
	commit();
	return copy;
}

/* Bring etcd and the shelf to agree on a sequence.  A write to etcd calls for another round. */
static void
reconcile(Record *record)
{
	TippyNodeSet self = TIPPY_NODE_BIT(tippy_map()->self);
	int64 mark;
	TippyBlocks *own = copy_of_own(record->token, &mark);
	TippyBlocks *theirs = record->blocks;
	TippyBlocks *newest = own == NULL || (theirs != NULL && theirs->version >= own->version) ? theirs : own;
	TippyNodeSet doubt = theirs != NULL ? tippy_lease_doubt(theirs) : 0;

	if (newest == NULL)
		return;
	if (!record->registered && newest->born <= read_at_version)
	{
		if (theirs != NULL)
			tippy_lease_delete(record->token);
		tippy_worker_begin();
		tippy_shelf_remove(record->token);
		commit();
		record->blocks = NULL;
	}
	else if (own != NULL && theirs != NULL && tippy_blocks_absorb(newest, newest == own ? theirs : own))
	{
		newest->version++;
		newest->doubt = tippy_map()->primaries;
		if (tippy_lease_write(newest, record->revision))
			ereport(WARNING, (errmsg("values of a shared sequence may have been issued twice"),
							  errdetail("etcd was set back, and leased them before this node could correct it."),
							  errhint("Check the columns that draw from sequences for duplicates.")));
		next_read = 0;
	}
	else if (newest == own || (doubt & self) != 0)
	{
		newest->doubt = (doubt != 0 ? doubt : tippy_map()->primaries) & ~self;
		if (tippy_lease_write(newest, record->revision) && newest == own)
			ereport(LOG, (errmsg("wrote the blocks of a sequence back to etcd, which had lost them")));
		next_read = 0;
	}
	else if (own == NULL || own->version < theirs->version)
	{
		tippy_worker_begin();
		tippy_shelf_put(theirs);
		commit();
	}
}

static void
replenish(Record *record)
{
	int64 mark;
	TippyBlocks *own = record->blocks != NULL ? copy_of_own(record->token, &mark) : NULL;

	if (own == NULL || own->version != record->blocks->version || tippy_lease_doubt(record->blocks) != 0 ||
		!tippy_blocks_replenish(own, tippy_map()->self, mark, false))
		return;
	own->version++;
	own->doubt = 0;
	next_read = 0;
	tippy_lease_write(own, record->revision);
}

static bool
schema_has_changed(void)
{
	bool changed = false;

	/* The extension may be on its way out. */
	tippy_worker_begin();
	if (OidIsValid(tippy_own_relid("sequence_blocks")))
		changed = tippy_repl_schema_version() != read_at_version;
	commit();
	return changed;
}

static void
run_round(void)
{
	HASH_SEQ_STATUS status;
	Record *record;
	List *all = NIL;
	ListCell *cell;
	bool asked = tippy_shelf_take_request(false);
	bool urgent = tippy_shelf_take_request(true);
	bool reads = tippy_etcd_watch_fired() || urgent || tippy_now_ms() >= next_read;

	if (reads || (hash_get_num_entries(records) > 0 && schema_has_changed()))
	{
		next_read = 0;
		read_records();
		next_read = tippy_now_ms() + REREAD_INTERVAL_MS;
		reads = true;
	}
	tippy_etcd_watch(tippy_lease_prefix());
	if (!reads && !asked)
		return;

	/* A search of a hash table cannot outlast a transaction. */
	hash_seq_init(&status, records);
	while ((record = hash_seq_search(&status)) != NULL)
		all = lappend(all, record);

	if (reads)
		foreach (cell, all)
			reconcile(lfirst(cell));
	if (!tippy_cluster_is_open())
		return;
	foreach (cell, all)
	{
		/* A backend is waiting for the shelf. */
		if (tippy_shelf_take_request(true))
		{
			next_read = 0;
			break;
		}
		replenish(lfirst(cell));
	}
}

/* A node that is refused may be a stale twin, or be talking to the wrong etcd. */
static bool
may_work(void)
{
	TippyDatabase *database = tippy_database_find(MyDatabaseId);

	return database != NULL && !database->refused && tippy_map()->self != TIPPY_NO_NODE;
}

/* Tell the log of an error, unless it is the same as the last. */
static void
recover(char *last, Size size)
{
	ErrorData *error = CopyErrorData();

	HOLD_INTERRUPTS();
	if (strncmp(last, error->message, size - 1) != 0)
		EmitErrorReport();
	strlcpy(last, error->message, size);
	FlushErrorState();
	AbortOutOfAnyTransaction();
	LWLockReleaseAll();
	RESUME_INTERRUPTS();
}

void
tippy_leaser_main(Datum database)
{
	static char last_error[256];
	static int64 retry_at;
	static bool was_open;
	MemoryContext round = AllocSetContextCreate(TopMemoryContext, "tippy leaser", ALLOCSET_DEFAULT_SIZES);

	records_context = AllocSetContextCreate(TopMemoryContext, "tippy sequences", ALLOCSET_DEFAULT_SIZES);
	tippy_worker_connect(DatumGetObjectId(database), BGWORKER_BYPASS_ALLOWCONN);
	tippy_worker_set("synchronous_commit", "local");
	tippy_shelf_attend();

	for (;;)
	{
		MemoryContextSwitchTo(round);
		MemoryContextReset(round);
		tippy_worker_reload();

		PG_TRY();
		{
			if (tippy_cluster_is_open() != was_open)
				next_read = 0;
			was_open = tippy_cluster_is_open();

			if (!may_work())
				retry_at = tippy_now_ms() + RETRY_MS;
			if (tippy_now_ms() >= retry_at)
			{
				run_round();
				last_error[0] = '\0';
			}
			tippy_etcd_sleep(Min(tippy_ms_until(Max(next_read, retry_at)), IDLE_MS));
		}
		PG_CATCH();
		{
			MemoryContextSwitchTo(round);
			recover(last_error, sizeof(last_error));
			next_read = 0;
			retry_at = tippy_now_ms() + RETRY_MS;
		}
		PG_END_TRY();
	}
}

void
tippy_leaser_init(void)
{
	tippy_cluster_register_worker("tippy leaser", "tippy_leaser_main");
}
