/*
 * replay.c
 *	  Turn the operations of an entry into changes of this node's copies.
 *
 * Several entries may share a transaction, but none is split.  A snapshot is the
 * exception.  It goes in many short transactions, so as not to hold up a schema
 * change, and starts over after a crash, which is harmless since it begins by
 * removing the source's rows.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "catalog/namespace.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/syscache.h"

#include "cluster/database.h"
#include "cluster/spans.h"
#include "repl/batch.h"
#include "repl/copies.h"
#include "repl/reader.h"
#include "repl/repl.h"
#include "repl/replay.h"

#define CLEAR_BATCH_ROWS 200000

/* What a number stands for in the current entry. */
typedef struct EntryTable
{
	StringInfoData description;
	bool superseded;
	TippyCopies *open; /* NULL until a row needs it */
	uint64 opened_in;  /* the batch with which it is closed again */
} EntryTable;

static TippyEntryReader input;

static MemoryContext entry_context;
static List *entry_tables;
static bool in_snapshot;
static int64 snapshot_version;
static uint64 entry_tenure;
static bool repairing; /* see tippy_source_expect_repair() */

static void
mismatch(const char *why, const char *schema, const char *name)
{
	ereport(ERROR, (errcode(ERRCODE_UNDEFINED_TABLE), errmsg("cannot apply rows to table \"%s.%s\"", schema, name),
					errdetail_internal("%s", why)));
}

static Oid
find_table(const char *schema, const char *name)
{
	Oid relid = get_relname_relid(name, get_namespace_oid(schema, true));

	if (!OidIsValid(relid))
		mismatch("It does not exist on this node.", schema, name);
	return relid;
}

/* Which rows are the source's is told by the map, which must so be that of the entry. */
static void
check_tenure(void)
{
	if (tippy_map()->nodes[tippy_applier.source].tenure != entry_tenure)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("shards changed hands before this copy had caught up")));
}

/* A snapshot's rows fit one version of the schema, and nothing drains them. */
static void
check_snapshot_version(void)
{
	if (in_snapshot)
		check_tenure();
	if (in_snapshot && tippy_repl_schema_version() != snapshot_version)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("the schema changed while a new copy was being built")));
}

static TippyCopies *
open_table(StringInfo description)
{
	const char *schema;
	const char *name;
	TippyCopies *table = in_snapshot ? NULL : tippy_copies_described(description);
	Oid relid;

	if (table != NULL)
		return table;
	description->cursor = 0;
	schema = tippy_wire_get_string(description);
	name = tippy_wire_get_string(description);
	do
	{
		relid = find_table(schema, name);
		tippy_batch_lock_table(relid, !in_snapshot);
		check_snapshot_version();
	} while (find_table(schema, name) != relid);

	table = tippy_copies_open(relid);
	if (!tippy_is_replicated_kind(table->rel))
		mismatch("It is not a permanent tippy table on this node.", schema, name);
	if (table != tippy_copies_described(description))
		mismatch("It has other columns on this node.", schema, name);
	return table;
}

void
tippy_replay_clear(void)
{
	TippyNodeSet hosted = tippy_hosted_by(tippy_map(), tippy_applier.source);
	List *tables;
	ListCell *cell;

	if (hosted == 0)
		return;
	tippy_batch_commit();
	tippy_batch_await_older();
	tippy_batch_begin();
	tippy_decisions_remove(NIL, hosted);
	MemoryContextSwitchTo(entry_context);
	tables = tippy_shared_tables();

	foreach (cell, tables)
	{
		bool empty = false;

		while (!empty)
		{
			tippy_batch_restart();
			tippy_batch_lock_table(lfirst_oid(cell), false);
			empty = !SearchSysCacheExists1(RELOID, ObjectIdGetDatum(lfirst_oid(cell)));
			if (!empty)
			{
				TippyCopies *table = tippy_copies_open(lfirst_oid(cell));

				empty = !tippy_is_replicated_kind(table->rel) || tippy_copies_clear(table, CLEAR_BATCH_ROWS);
				check_tenure();
			}
		}
	}
	tippy_batch_restart();
}

static EntryTable *
entry_table(StringInfo body)
{
	uint32 number = pq_getmsgint(body, 4);
	MemoryContext caller = MemoryContextSwitchTo(entry_context);

	while ((uint32) list_length(entry_tables) <= number)
		entry_tables = lappend(entry_tables, palloc0(sizeof(EntryTable)));
	MemoryContextSwitchTo(caller);
	return list_nth(entry_tables, (int) number);
}

static void
define_table(StringInfo body)
{
	EntryTable *table = entry_table(body);
	MemoryContext caller = MemoryContextSwitchTo(entry_context);

	initStringInfo(&table->description);
	appendBinaryStringInfo(&table->description, body->data + body->cursor, body->len - body->cursor);
	table->open = NULL;
	MemoryContextSwitchTo(caller);
}

/* The table that an operation is about, or NULL if it is to be ignored. */
static TippyCopies *
target_table(StringInfo body)
{
	EntryTable *table = entry_table(body);

	if (table->superseded)
		return NULL;
	if (table->description.data == NULL)
		tippy_entry_damaged("a table is used before it is described");
	if (table->open == NULL || table->opened_in != tippy_batch.number)
	{
		table->open = open_table(&table->description);
		table->opened_in = tippy_batch.number;
	}
	tippy_copies_use(table->open);
	return table->open;
}

static void
read_row(TippyCopies *table, bool is_update)
{
	TupleTableSlot *row = ExecClearTuple(table->row);

	memset(row->tts_isnull, true, row->tts_tupleDescriptor->natts * sizeof(bool));
	for (int i = 0; i < table->columns.count; i++)
	{
		int offset = table->columns.offsets[i];
		StringInfoData body;
		TippyOperation kind = tippy_entry_read(&input, &body, true);

		if (kind == TIPPY_OP_VALUE)
			row->tts_values[offset] = tippy_wire_get_value(&body, &table->columns.types[i], &row->tts_isnull[offset]);
		else if (kind == TIPPY_OP_UNCHANGED && is_update)
			row->tts_values[offset] = slot_getattr(table->old, offset + 1, &row->tts_isnull[offset]);
		else
			tippy_entry_damaged("a row lacks a column");
		pfree(body.data);
	}
	ExecStoreVirtualTuple(row);
}

/* Is an operation, which this leaves unread, about a row of this node's own shards? */
static bool
is_own_row(TippyOperation kind, StringInfoData body)
{
	const TippyRecords *records = tippy_records();
	TippyRowId id = tippy_get_row_id(&body);
	bool own = tippy_row_holder(records, &id.key) == records->map.self;

	if (kind == TIPPY_OP_UPDATE)
	{
		id = tippy_get_row_id(&body);
		if ((tippy_row_holder(records, &id.key) == records->map.self) != own)
			tippy_entry_damaged("a row moves between shards of which this node follows only some");
	}
	return own;
}

static void
apply_row(TippyOperation kind, StringInfo body)
{
	TippyCopies *table = target_table(body);
	TippyRowId id = {0};
	bool found = true;
	uint64 clock;

	if (table == NULL || (tippy_applier.own_only && !is_own_row(kind, *body)))
		return;
	tippy_batch.rows++;

	if (kind != TIPPY_OP_INSERT)
	{
		id = tippy_get_row_id(body);
		found = tippy_copies_find(table, &id, repairing || kind == TIPPY_OP_ERASE);
	}
	if (kind == TIPPY_OP_DELETE || kind == TIPPY_OP_ERASE)
	{
		if (found)
			tippy_copies_delete(table);
	}
	else
	{
		TippyRowId old_id = id;

		/* The repair of a row would not reach it under a new identity. */
		id = tippy_get_row_id(body);
		if (repairing && kind == TIPPY_OP_UPDATE && memcmp(&id, &old_id, sizeof(id)) != 0)
			tippy_entry_damaged("a row that may await repair is moved");
		if (!found)
			return;
		clock = pq_getmsgint64(body);
		read_row(table, kind == TIPPY_OP_UPDATE);
		if (kind == TIPPY_OP_UPDATE)
			tippy_copies_update(table, &id, clock);
		else
			tippy_copies_insert(table, &id, clock);
	}
	ExecClearTuple(table->row);
}

/* Wait until this node has the marker's schema; if "between_entries", outside a transaction. */
static void
pass_marker(StringInfo body, bool between_entries)
{
	int64 version = pq_getmsgint64(body);
	TippyNodeSet drained = pq_getmsgint64(body);

	if (!(drained & TIPPY_NODE_BIT(tippy_map()->self)))
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("the schema changed before this copy had caught up")));

	for (long pause = 1; !tippy_schema_has_reached(version); pause = Min(2 * pause, TIPPY_APPLY_POLL_MS))
	{
		if (between_entries)
		{
			tippy_batch_commit();
			tippy_applier_publish();
		}
		tippy_applier_nap(pause);
		tippy_batch_begin();
	}
	snapshot_version = version;
}

/* Read an entry that changes the schema through once, for what governs its earlier operations. */
static void
look_ahead(void)
{
	while (tippy_entry_has_more(&input))
	{
		StringInfoData body;
		TippyOperation kind = tippy_entry_read(&input, &body, false);

		if (kind == TIPPY_OP_SUPERSEDE)
			entry_table(&body)->superseded = true;
		else if (kind == TIPPY_OP_MARKER)
			pass_marker(&body, true);
		MemoryContextReset(tippy_batch.row_context);
	}
}

static void
apply_operation(void)
{
	StringInfoData body;
	TippyOperation kind = tippy_entry_read(&input, &body, false);
	TippyCopies *table;
	TippyDecision decision;

	switch (kind)
	{
		case TIPPY_OP_TABLE:
			if (in_snapshot)
				tippy_batch_restart();
			define_table(&body);
			break;
		case TIPPY_OP_INSERT:
		case TIPPY_OP_UPDATE:
		case TIPPY_OP_DELETE:
		case TIPPY_OP_ERASE:
			apply_row(kind, &body);
			break;
		case TIPPY_OP_CLEAR:
			if ((table = target_table(&body)) != NULL)
				(void) tippy_copies_clear(table, PG_UINT64_MAX);
			check_tenure();
			break;
		case TIPPY_OP_TENURE:
			entry_tenure = pq_getmsgint64(&body);
			check_tenure();
			break;
		case TIPPY_OP_DECISION:
			decision.id = pq_getmsgint64(&body);
			decision.writers = pq_getmsgint64(&body);
			tippy_decision_store(&decision);
			break;
		case TIPPY_OP_MARKER:
			pass_marker(&body, in_snapshot);
			if (in_snapshot)
				tippy_replay_clear();
			break;
		case TIPPY_OP_SUPERSEDE:
			if (!entry_table(&body)->superseded)
				tippy_entry_damaged("a table is superseded without notice");
			break;
		case TIPPY_OP_VALUE:
		case TIPPY_OP_UNCHANGED:
			/* They belong to an ignored row. */
		case TIPPY_OP_PART:
		case TIPPY_OP_FINISH:
		case TIPPY_OP_NOTHING:
			break;
		default:
			tippy_entry_damaged("an operation is of an unknown kind");
	}
}

bool
tippy_replay_entry(const TippySource *now)
{
	TippyLogReader start;

	tippy_entry_next(&input);
	start = input.log;
	start.offset -= TippyFrameSize(&input.frame);
	start.position = tippy_batch.position;
	start.next_part = 0;
	if (input.frame.position > now->acknowledged)
	{
		tippy_log_rewind(&input.log, &start);
		return false;
	}

	tippy_batch_begin();
	in_snapshot = input.frame.flags & TIPPY_FRAME_WHOLE;
	repairing = input.frame.position <= now->repaired;
	if (input.frame.flags & TIPPY_FRAME_PART)
		tippy_entry_skip(&input);
	else if (input.frame.flags & TIPPY_FRAME_SCHEMA)
	{
		tippy_batch_restart();
		look_ahead();
		tippy_log_rewind(&input.log, &start);
		tippy_entry_next(&input);
	}

	while (tippy_entry_has_more(&input))
	{
		CHECK_FOR_INTERRUPTS();
		apply_operation();
		MemoryContextReset(tippy_batch.row_context);
		if (in_snapshot && tippy_batch.rows >= TIPPY_BATCH_ROWS)
			tippy_batch_restart();
	}
	check_snapshot_version();

	tippy_batch.position = input.frame.position;
	tippy_batch.settled = in_snapshot ? tippy_batch.position : Max(tippy_batch.settled, input.frame.settled);
	tippy_batch.commit_time = input.frame.commit_time;
	entry_tables = NIL;
	MemoryContextReset(entry_context);

	if (in_snapshot)
	{
		tippy_batch_commit();
		XLogFlush(XactLastCommitEnd);
		tippy_applier_set_copy_state(TIPPY_COPY_WHOLE);
		in_snapshot = false;
	}
	return true;
}

void
tippy_replay_begin(void)
{
	tippy_log_begin_read(&input.log, tippy_applier.source, tippy_batch.position);
}

void
tippy_replay_end(void)
{
	tippy_log_end_read(&input.log);
	entry_tables = NIL;
	in_snapshot = false;
	MemoryContextReset(entry_context);
}

void
tippy_replay_init(void)
{
	entry_context = AllocSetContextCreate(TopMemoryContext, "tippy apply entry", ALLOCSET_DEFAULT_SIZES);
	entry_tenure = tippy_map()->nodes[tippy_applier.source].tenure;
}
