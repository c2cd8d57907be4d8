/*
 * probe.c
 *	  Both ends of the check of keys against other nodes' rows.
 *
 * A probe sees uncommitted rows and waits for their fate, as a local check
 * does.  Two writers of one key may so wait for each other.  The deadlock
 * detector then picks one of the probes, which concedes the key.
 *
 * A rival that this very transaction wrote may have come after a trigger took the
 * key from its first row.  Such keys are sent back, in the form of a request, and
 * checked again as deferrable ones are.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/relation.h"
#include "catalog/index.h"
#include "executor/executor.h"
#include "libpq/pqformat.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "repl/repl.h"
#include "route/unique/probe.h"
#include "route/unique/rival.h"
#include "route/xact/call.h"
#include "route/xact/deadlock.h"

/* The answer to a sifting is a byte of these for each key. */
#define HAS_RIVAL 0x01
#define IS_GONE 0x02

void
tippy_run_put_start(StringInfo out, TippyRunKind kind, Oid index)
{
	pq_sendint8(out, kind);
	tippy_wire_put_relation(out, IndexGetRelation(index, false));
	tippy_wire_put_string(out, get_rel_name(index));
}

Oid
tippy_lock_constraint_index(Oid table, const char *name, bool may_lack)
{
	Oid id = get_relname_relid(name, get_rel_namespace(table));
	Relation index = OidIsValid(id) ? try_relation_open(id, AccessShareLock) : NULL;
	bool usable = index != NULL && index->rd_index != NULL && index->rd_index->indrelid == table &&
				  index->rd_index->indisready && tippy_index_constrains(index);

	if (index != NULL)
		relation_close(index, NoLock);
	if (!usable && !may_lack)
		ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE), errmsg("index \"%s\" has been changed", name),
						errhint("The transaction might succeed if retried.")));
	return usable ? id : InvalidOid;
}

TippyKeyRun
tippy_run_read(const StringInfoData *message)
{
	TippyKeyRun run = {.keys = *message};
	Oid table;

	run.kind = pq_getmsgbyte(&run.keys);
	table = tippy_wire_get_relation(&run.keys, AccessShareLock);
	run.index = tippy_lock_constraint_index(table, tippy_wire_get_string(&run.keys), run.kind == TIPPY_RUN_UNFINISHED);
	run.nodes = pq_getmsgint64(&run.keys);
	return run;
}

static void
report_exclusion(TippySearch *search, TippyRunKind kind, const char *key)
{
	const char *name = RelationGetRelationName(search->index);
	Datum values[INDEX_MAX_KEYS];
	bool nulls[INDEX_MAX_KEYS];
	char *other = NULL;

	if (!TTS_EMPTY(search->row))
	{
		GetPerTupleExprContext(search->form->estate)->ecxt_scantuple = search->row;
		FormIndexDatum(search->form->info, search->row, search->form->estate, values, nulls);
		other = BuildIndexValueDescription(search->index, values, nulls);
	}
	ereport(ERROR,
			(errcode(ERRCODE_EXCLUSION_VIOLATION),
			 kind == TIPPY_RUN_EXISTING ? errmsg("could not create exclusion constraint \"%s\"", name) :
										  errmsg("conflicting key value violates exclusion constraint \"%s\"", name),
			 key && other ? errdetail("Key %s conflicts with existing key %s.", key, other) : 0,
			 errtableconstraint(search->table, name)));
}

static void
report_rival(TippySearch *search, TippyRunKind kind)
{
	const char *name = RelationGetRelationName(search->index);
	char *key = BuildIndexValueDescription(search->index, search->values, search->nulls);

	if (search->index->rd_index->indisexclusion)
		report_exclusion(search, kind, key);
	ereport(ERROR,
			(errcode(ERRCODE_UNIQUE_VIOLATION), errmsg("duplicate key value violates unique constraint \"%s\"", name),
			 key ? errdetail("Key %s already exists.", key) : 0, errtableconstraint(search->table, name)));
}

static void
wait_or_concede(TippySearch *search, TippyRunKind kind)
{
	MemoryContext context = CurrentMemoryContext;

	tippy_deadlock_volunteer(true);
	PG_TRY();
	{
		tippy_search_wait(search);
	}
	PG_CATCH();
	{
		tippy_deadlock_volunteer(false);
		if (geterrcode() != ERRCODE_T_R_DEADLOCK_DETECTED)
			PG_RE_THROW();

		/* Another error follows at once, so nothing goes on without an abort. */
		MemoryContextSwitchTo(context);
		FlushErrorState();
		report_rival(search, kind);
	}
	PG_END_TRY();
	tippy_deadlock_volunteer(false);
}

/* Read a key, and return the node that holds its row. */
static TippyNodeId
next_key(TippySearch *search, TippyKeyRun *run)
{
	TippyNodeId holder = pq_getmsgbyte(&run->keys);

	tippy_search_read_key(search, &run->keys);
	return holder;
}

static void
put_run(StringInfo out, const TippyKeyRun *run)
{
	tippy_run_put_start(out, run->kind, run->index);
	pq_sendint64(out, run->nodes);
	pq_sendbytes(out, run->keys.data + run->keys.cursor, run->keys.len - run->keys.cursor);
}

static void
add_run(StringInfo request, const TippyKeyRun *run)
{
	StringInfoData message;

	initStringInfo(&message);
	put_run(&message, run);
	tippy_probe_add(request, &message);
	pfree(message.data);
}

static TippyKeyRun
next_run(StringInfo request)
{
	StringInfoData message = {.len = (int) pq_getmsgint(request, 4)};

	message.data = unconstify(char *, pq_getmsgbytes(request, message.len));
	return tippy_run_read(&message);
}

static void
add_key(TippyKeyRun *run, TippyNodeId holder, const TippySearch *search)
{
	pq_sendint8(&run->keys, holder);
	pq_sendbytes(&run->keys, search->key.data, search->key.len);
}

/* Is there a rival that is committed, or ours? */
static bool
find_settled_rival(TippySearch *search, TippyRunKind kind, const ItemPointerData *except)
{
	while (tippy_search_rival(search, except))
	{
		if (!TransactionIdIsValid(search->pending))
			return true;
		wait_or_concede(search, kind);
	}
	return false;
}

static void
probe_run(TippyKeyRun *run, StringInfo reply)
{
	TippySearch *search = tippy_search_begin(run->index);
	TippyNodeId self = tippy_map()->self;
	TippyKeyRun doubtful = {TIPPY_RUN_DEFERRABLE, run->index, TIPPY_NODE_BIT(self)};

	initStringInfo(&doubtful.keys);
	while (run->keys.cursor < run->keys.len)
	{
		TippyNodeId holder = next_key(search, run);
		ItemPointerData own;

		if (holder != self)
			pg_atomic_fetch_add_u32(tippy_search_counter(search->form, search->values, search->nulls), 1);
		else if (run->kind != TIPPY_RUN_DEFERRABLE || !tippy_search_own(search, &own))
			continue;
		if (!find_settled_rival(search, run->kind, holder == self ? &own : NULL))
			continue;

		if (run->kind == TIPPY_RUN_DEFERRABLE || run->kind == TIPPY_RUN_EXISTING || !tippy_search_found_ours(search))
		{
			tippy_repl_wait_visible();
			report_rival(search, run->kind);
		}
		doubtful.nodes |= TIPPY_NODE_BIT(holder);
		add_key(&doubtful, holder, search);
	}
	tippy_search_end(search);
	if (doubtful.keys.len > 0)
		add_run(reply, &doubtful);
	pfree(doubtful.keys.data);
}

static void
serve_probe(StringInfo request, StringInfo reply)
{
	tippy_cluster_wait_open();
	while (request->cursor < request->len)
	{
		TippyKeyRun run = next_run(request);

		if (OidIsValid(run.index) && (run.nodes & TIPPY_NODE_BIT(tippy_map()->self)))
			probe_run(&run, reply);
	}

	/* A key may be free only through a deletion that is not yet acknowledged. */
	tippy_repl_wait_visible();
}

void
tippy_probe_add(StringInfo request, const StringInfoData *run)
{
	pq_sendint32(request, run->len);
	pq_sendbytes(request, run->data, run->len);
}

void
tippy_probe(TippyNodeSet nodes, const StringInfoData *request)
{
	StringInfoData replies[TIPPY_MAX_NODES];

	tippy_call(nodes, "probe", request, replies);
	foreach_node_id (node, nodes)
	{
		while (replies[node].cursor < replies[node].len)
			tippy_probe_again(next_run(&replies[node]));
		pfree(replies[node].data);
	}
}

void
tippy_probe_again(TippyKeyRun run)
{
	StringInfoData request;

	tippy_probe_sift(&run);
	if (run.keys.len == 0)
		return;
	initStringInfo(&request);
	add_run(&request, &run);
	tippy_call(run.nodes, "probe", &request, NULL);
}

static void
serve_sift(StringInfo request, StringInfo reply)
{
	TippyKeyRun run = tippy_run_read(request);
	TippySearch *search = tippy_search_begin(run.index);

	tippy_cluster_wait_open();
	while (run.keys.cursor < run.keys.len)
	{
		bool here = next_key(search, &run) == tippy_map()->self;
		ItemPointerData own;

		if (here && !tippy_search_own(search, &own))
			pq_sendint8(reply, IS_GONE);
		else
			pq_sendint8(reply, tippy_search_rival(search, here ? &own : NULL) ? HAS_RIVAL : 0);
	}
	tippy_search_end(search);
	tippy_repl_wait_visible();
}

void
tippy_probe_sift(TippyKeyRun *run)
{
	StringInfoData replies[TIPPY_MAX_NODES];
	StringInfoData request;
	TippyKeyRun kept;
	TippySearch *search;

	initStringInfo(&request);
	put_run(&request, run);
	tippy_call(run->nodes, "sift", &request, replies);

	initStringInfo(&kept.keys);
	search = tippy_search_begin(run->index);
	while (run->keys.cursor < run->keys.len)
	{
		TippyNodeId holder = next_key(search, run);
		int verdict = 0;

		foreach_node_id (node, run->nodes)
			verdict |= pq_getmsgbyte(&replies[node]);
		if (verdict == HAS_RIVAL)
			add_key(&kept, holder, search);
	}
	tippy_search_end(search);
	run->keys = kept.keys;

	foreach_node_id (node, run->nodes)
		pfree(replies[node].data);
	pfree(request.data);
}

void
tippy_probe_init(void)
{
	tippy_rival_init();
	tippy_call_register("probe", serve_probe);
	tippy_call_register("sift", serve_sift);
}
