/*
 * follow.c
 *	  Follow a schema change: give sequences their blocks, and tables their homes.
 *
 * A sequence gets a new token, and so new blocks, when it becomes shared and when
 * it is restarted.  The record in etcd is made first and the token is committed
 * with the change, so a rollback leaves the old blocks in force.
 *
 * A table that takes its home from a token may have rows already.  They stay
 * where they are, and their values are noted as naming no shard in that table.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/partition.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_type.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "rewrite/rewriteHandler.h"
#include "storage/lmgr.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "am/am.h"
#include "cluster/database.h"
#include "cluster/spans.h"
#include "common/compat.h"
#include "common/wire.h"
#include "keys/shelf.h"
#include "repl/repl.h"
#include "route/xact/call.h"
#include "sequence/internal.h"
#include "sequence/sequence.h"

#define NO_TOKEN 0

List *
tippy_shared_members(Oid relid)
{
	List *members = NIL;
	ListCell *cell;

	foreach (cell, find_all_inheritors(relid, AccessShareLock, NULL))
	{
		Relation rel;

		if (get_rel_relkind(lfirst_oid(cell)) != RELKIND_RELATION)
			continue;
		rel = table_open(lfirst_oid(cell), AccessShareLock);
		if (tippy_is_shared_table(rel))
			members = lappend_oid(members, lfirst_oid(cell));
		table_close(rel, AccessShareLock);
	}
	return members;
}

/*
 * ranges  := count:int32 (first:int64 last:int64)...
 * sources := count:int32 (relation column:string token:int64 increment:int64 ranges)...
 *
 * The column is empty for a sequence.  No token removes a table's entry.
 */
static void
put_ranges(StringInfo out, const TippyRanges *ranges)
{
	pq_sendint32(out, ranges->count);
	for (int i = 0; i < ranges->count; i++)
	{
		pq_sendint64(out, ranges->ranges[i].first);
		pq_sendint64(out, ranges->ranges[i].last);
	}
}

static void
add_ranges(StringInfo in, TippyRanges *ranges)
{
	for (uint32 count = pq_getmsgint(in, 4); count > 0; count--)
	{
		int64 first = pq_getmsgint64(in);

		tippy_ranges_add(ranges, (TippyRange){first, pq_getmsgint64(in)});
	}
}

static void
put_sources(StringInfo out, List *sources)
{
	ListCell *cell;

	pq_sendint32(out, list_length(sources));
	foreach (cell, sources)
	{
		const TippyKeySource *source = lfirst(cell);

		tippy_wire_put_relation(out, source->relid);
		tippy_wire_put_string(
			out, source->column != InvalidAttrNumber ? get_attname(source->relid, source->column, false) : "");
		pq_sendint64(out, source->token);
		pq_sendint64(out, source->increment);
		put_ranges(out, &source->unhomed);
	}
}

/* The lock keeps out whoever would route by the old entry while another node has committed the new one. */
static List *
install_sources(StringInfo in)
{
	List *sources = NIL;

	for (uint32 count = pq_getmsgint(in, 4); count > 0; count--)
	{
		TippyKeySource *source = palloc0(sizeof(TippyKeySource));

		source->relid = tippy_wire_get_relation(in, AccessExclusiveLock);
		source->column = get_attnum(source->relid, tippy_wire_get_string(in));
		source->token = pq_getmsgint64(in);
		source->increment = pq_getmsgint64(in);
		add_ranges(in, &source->unhomed);

		if (get_rel_relkind(source->relid) == RELKIND_SEQUENCE)
			tippy_native_seal(source->relid);
		if (source->token != NO_TOKEN)
			tippy_source_put(source);
		else
			tippy_source_remove(source->relid);
		sources = lappend(sources, source);
	}
	return sources;
}

void
tippy_sequences_put(StringInfo out)
{
	put_sources(out, tippy_sources());
}

void
tippy_sequences_get(StringInfo in)
{
	install_sources(in);
}

/* Its shard may have moved. */
static bool
is_stored_under(const TippyRowId *id, TippyKey key)
{
	const TippyRecords *records = tippy_records();
	TippyNodeId holder = tippy_row_holder(records, &id->key);

	return holder != TIPPY_NO_NODE && tippy_key_counter(&id->key) == tippy_key_counter(&key) &&
		   tippy_key_origin(&id->key) == tippy_stored_origin(records, tippy_key_origin(&key), holder);
}

/* Gather the values of the rows that are not where the blocks say, among all that a snapshot may still see. */
static void
find_misplaced(TippyKeySource *source)
{
	Relation rel = table_open(source->relid, NoLock);
	Oid type = getBaseType(TupleDescAttr(RelationGetDescr(rel), source->column - 1)->atttypid);
	const TippyBlocks *blocks = tippy_shelf_await(source->token, 0);
	TupleTableSlot *slot = table_slot_create(rel, NULL);
	SnapshotData snapshot;
	TableScanDesc scan;

	InitNonVacuumableSnapshot(snapshot, GlobalVisTestFor(rel));
	scan = tippy_beginscan_all(rel, &snapshot);
	while (table_scan_getnextslot(scan, ForwardScanDirection, slot))
	{
		bool isnull;
		Datum datum = slot_getattr(slot, source->column, &isnull);
		int64 value = isnull ? 0 : tippy_integer_of(datum, type);
		int64 ordinal = tippy_ordinal(source->increment, value);
		const TippyBlock *block = tippy_blocks_find(blocks, ordinal);
		TippyRowId id;
		uint64 clock;

		CHECK_FOR_INTERRUPTS();
		tippy_slot_identity(slot, &id, &clock);
		if (isnull || tippy_ranges_contain(&source->unhomed, value))
			continue;
		if (block == NULL ||
			(block->origin != TIPPY_NO_ORIGIN && !is_stored_under(&id, tippy_block_key(block, ordinal))))
			tippy_ranges_add(&source->unhomed, (TippyRange){value, value});
	}
	table_endscan(scan);
	ExecDropSingleTupleTableSlot(slot);
	table_close(rel, NoLock);
}

/*
 * request := survey:int8 sources
 * reply   := ranges, for each source if it is a survey
 */
static void
serve_install(StringInfo request, StringInfo reply)
{
	bool survey = pq_getmsgbyte(request);
	List *sources = install_sources(request);
	ListCell *cell;

	foreach (cell, survey ? sources : NIL)
	{
		TippyKeySource *source = lfirst(cell);

		/* From the commit on, this node must be able to issue values without etcd. */
		if (source->token != NO_TOKEN && source->column == InvalidAttrNumber)
			tippy_shelf_await(source->token, 0);
		else if (source->token != NO_TOKEN)
			find_misplaced(source);
		put_ranges(reply, &source->unhomed);
	}
}

static void
install_everywhere(List *sources, bool survey)
{
	TippyNodeSet nodes = tippy_map()->primaries | TIPPY_NODE_BIT(tippy_map()->self);
	StringInfoData replies[TIPPY_MAX_NODES];
	StringInfoData request;
	List *with_rows = NIL;
	ListCell *cell;

	if (sources == NIL)
		return;
	initStringInfo(&request);
	pq_sendint8(&request, survey);
	put_sources(&request, sources);
	tippy_call(nodes, "sequence.install", &request, replies);
	if (!survey)
		return;

	foreach (cell, sources)
	{
		TippyKeySource *source = lfirst(cell);

		foreach_node_id (node, nodes)
			add_ranges(&replies[node], &source->unhomed);
		if (source->unhomed.count > 0)
			with_rows = lappend(with_rows, source);
	}
	install_everywhere(with_rows, false);
}

static TippyKeySource *
make_source(Oid relid, AttrNumber column, const TippyKeySource *sequence)
{
	TippyKeySource *source = palloc0(sizeof(TippyKeySource));

	source->relid = relid;
	source->column = column;
	source->token = sequence != NULL ? sequence->token : NO_TOKEN;
	source->increment = sequence != NULL ? sequence->increment : 0;
	return source;
}

/* Make the record of a new token in etcd, with a first block for every primary. */
static TippyKeySource *
renew(const FormData_pg_sequence *form, TippyPosition position)
{
	TippyBlocks blocks = {.version = 1,
						  .born = tippy_repl_schema_version() + 1,
						  .increment = form->seqincrement,
						  .limit = tippy_sequence_limit(form),
						  .blocks = palloc(0)};

	tippy_blocks_set(&blocks, tippy_ordinal(form->seqincrement, position.value), position.called);
	do
	{
		CHECK_FOR_INTERRUPTS();
		if (!pg_strong_random(&blocks.token, sizeof(blocks.token)))
			ereport(ERROR, (errcode(ERRCODE_INTERNAL_ERROR), errmsg("could not generate a random token")));
	} while (blocks.token == NO_TOKEN || !tippy_lease_write(&blocks, 0));

	return make_source(form->seqrelid, InvalidAttrNumber,
					   &(TippyKeySource){.token = blocks.token, .increment = blocks.increment});
}

static bool
set_limit(TippyBlocks *blocks, void *limit)
{
	blocks->limit = *(int64 *) limit;
	return true;
}

static void
check_shareable(const FormData_pg_sequence *form)
{
	bool unlogged = get_rel_persistence(form->seqrelid) != RELPERSISTENCE_PERMANENT;

	if (form->seqcycle || unlogged)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("tippy tables in a cluster do not support %s", unlogged ? "unlogged sequences" : "CYCLE"),
				 errdetail("Sequence \"%s\" cannot be shared.", get_rel_name(form->seqrelid)),
				 unlogged ? errhint("Make the sequence logged.") :
							errhint("Use NO CYCLE, and take the remainder of nextval().")));
}

/* The sequence's new entry, or NULL if its old one stands. */
static TippyKeySource *
follow_sequence(Oid sequence)
{
	const TippyKeySource *old = tippy_shared_sequence(sequence);
	FormData_pg_sequence form;
	TippyPosition native;
	int64 limit;

	if (old == NULL)
		LockRelationOid(sequence, AccessExclusiveLock);
	form = tippy_sequence_form(sequence);
	check_shareable(&form);

	/* Only a restart leaves a sealed sequence "not called". */
	native = tippy_native_get(sequence);
	if (old == NULL || !native.called)
		return renew(&form, native);
	if (old->increment != form.seqincrement)
		return renew(&form, tippy_sequence_position(old));

	limit = tippy_sequence_limit(&form);
	if (tippy_shelf_await(old->token, 0)->limit < limit)
		tippy_shelf_change(old->token, set_limit, &limit);
	return NULL;
}

/* Those that a table's defaults draw from, and the shared ones that it owns. */
static List *
sequences_of(Oid table)
{
	Relation rel = table_open(table, AccessShareLock);
	List *sequences = NIL;
	ListCell *cell;

	for (int i = 0; i < RelationGetNumberOfAttributes(rel); i++)
		if (!TupleDescAttr(RelationGetDescr(rel), i)->attisdropped)
			sequences = list_concat_unique_oid(sequences, tippy_sequences_in(build_column_default(rel, i + 1)));
	foreach (cell, getOwnedSequences(table))
		if (tippy_shared_sequence(lfirst_oid(cell)) != NULL)
			sequences = list_append_unique_oid(sequences, lfirst_oid(cell));
	table_close(rel, AccessShareLock);
	return sequences;
}

/* The sequence whose next value is a column's whole default, here or in a table of which this is a partition. */
static Oid
serial_sequence(Oid table, const char *column)
{
	Relation rel = table_open(table, AccessShareLock);
	AttrNumber number = get_attnum(table, column);
	Oid type = getBaseType(get_atttype(table, number));
	Node *value = strip_implicit_coercions(build_column_default(rel, number));
	List *sequences = tippy_sequences_in(value);

	table_close(rel, AccessShareLock);
	if (type != INT2OID && type != INT4OID && type != INT8OID)
		return InvalidOid;
	if (value == NULL && get_rel_relispartition(table))
		return serial_sequence(get_partition_parent(table, true), column);
	if (value != NULL && sequences != NIL &&
		(IsA(value, NextValueExpr) || (IsA(value, FuncExpr) && ((FuncExpr *) value)->funcid == F_NEXTVAL)))
		return linitial_oid(sequences);
	return InvalidOid;
}

static const TippyKeySource *
find_source(List *sources, Oid relid)
{
	ListCell *cell;

	foreach (cell, sources)
		if (((TippyKeySource *) lfirst(cell))->relid == relid)
			return lfirst(cell);
	return tippy_shared_sequence(relid);
}

AttrNumber
tippy_serial_key(Oid table, Oid *sequence)
{
	Relation rel = table_open(table, AccessShareLock);
	Oid key = tippy_home_column(rel) == InvalidAttrNumber ? tippy_primary_key_index(rel) : InvalidOid;
	AttrNumber column = InvalidAttrNumber;

	*sequence = InvalidOid;
	if (OidIsValid(key))
	{
		Relation index = index_open(key, AccessShareLock);

		for (int i = 0; !OidIsValid(*sequence) && i < IndexRelationGetNumberOfKeyAttributes(index); i++)
		{
			column = index->rd_index->indkey.values[i];
			*sequence = serial_sequence(table, get_attname(table, column, false));
		}
		index_close(index, AccessShareLock);
	}
	table_close(rel, AccessShareLock);
	return OidIsValid(*sequence) ? column : InvalidAttrNumber;
}

static bool
retypes_columns(const Node *statement)
{
	ListCell *cell;

	if (statement != NULL && IsA(statement, AlterTableStmt))
		foreach (cell, ((const AlterTableStmt *) statement)->cmds)
			if (lfirst_node(AlterTableCmd, cell)->subtype == AT_AlterColumnType)
				return true;
	return false;
}

static bool
needs_survey(const TippyKeySource *source, const Node *statement)
{
	const TippyKeySource *old = tippy_source_of(source->relid);

	if (old == NULL)
		return source->token != NO_TOKEN;
	return old->token != source->token || old->column != source->column || retypes_columns(statement) ||
		   (old->unhomed.count > 0 && statement != NULL && IsA(statement, TruncateStmt));
}

static List *
tables_homed_by(TippyToken token)
{
	List *tables = NIL;
	ListCell *cell;

	foreach (cell, tippy_sources())
		if (((TippyKeySource *) lfirst(cell))->token == token &&
			((TippyKeySource *) lfirst(cell))->column != InvalidAttrNumber)
			tables = lappend_oid(tables, ((TippyKeySource *) lfirst(cell))->relid);
	return tables;
}

void
tippy_sequences_follow(List *relids, Node *statement)
{
	List *sequences = NIL;
	List *tables = NIL;
	List *changed = NIL;
	ListCell *cell;

	CommandCounterIncrement();
	foreach (cell, relids)
	{
		char kind = get_rel_relkind(lfirst_oid(cell));

		if (kind == RELKIND_SEQUENCE)
			sequences = list_append_unique_oid(sequences, lfirst_oid(cell));
		else if (kind == RELKIND_RELATION || kind == RELKIND_PARTITIONED_TABLE)
		{
			sequences = list_concat_unique_oid(sequences, sequences_of(lfirst_oid(cell)));
			tables = list_concat_unique_oid(tables, tippy_shared_members(lfirst_oid(cell)));
		}
	}

	foreach (cell, sequences)
	{
		const TippyKeySource *old = tippy_shared_sequence(lfirst_oid(cell));
		TippyKeySource *source = follow_sequence(lfirst_oid(cell));

		if (source != NULL)
			changed = lappend(changed, source);
		if (source != NULL && old != NULL)
			tables = list_concat_unique_oid(tables, tables_homed_by(old->token));
	}

	foreach (cell, tables)
	{
		Oid sequence;
		AttrNumber column = tippy_serial_key(lfirst_oid(cell), &sequence);
		TippyKeySource *source = make_source(lfirst_oid(cell), column, find_source(changed, sequence));

		if (needs_survey(source, statement))
			changed = lappend(changed, source);
	}
	install_everywhere(changed, true);
}

void
tippy_follow_init(void)
{
	tippy_call_register("sequence.install", serve_install);
}
