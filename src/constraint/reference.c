/*
 * reference.c
 *	  Both ends of the search for parents.  In wire.h's terms:
 *
 *		request		relation table, string index, int16 count, and for each column:
 *					int16 its place in the index, type of value, type of operand;
 *					then for each parent: int8 its node + 1, its key
 *		reply		for each parent: int8 locked; nothing from a table without partitions
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/partition.h"
#include "catalog/pg_am.h"
#include "catalog/pg_constraint.h"
#include "catalog/pg_inherits.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "parser/parse_coerce.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "common/compat.h"
#include "constraint/reference.h"
#include "keys/home.h"
#include "repl/repl.h"
#include "route/unique/probe.h"
#include "route/xact/call.h"
#include "route/xact/serial.h"

/* A request, as the node that answers has read it. */
typedef struct Lookup
{
	int count;
	int places[INDEX_MAX_KEYS];
	TippyWireType *wires;
	Oid operands[INDEX_MAX_KEYS];
	StringInfoData keys;
} Lookup;

static char *
always_quoted(const char *name)
{
	const char *quoted = quote_identifier(name);

	return quoted == name ? psprintf("\"%s\"", name) : pstrdup(quoted);
}

/* Should a version of PostgreSQL word it otherwise, its checks are only slower. */
static char *
check_query(const TippyReference *reference, Relation parent, const AttrNumber *columns, const Oid *operators)
{
	StringInfoData query;

	initStringInfo(&query);
	appendStringInfo(&query, "SELECT 1 FROM %s%s.%s x", parent->rd_rel->relkind == RELKIND_RELATION ? "ONLY " : "",
					 always_quoted(get_namespace_name(RelationGetNamespace(parent))),
					 always_quoted(RelationGetRelationName(parent)));
	for (int i = 0; i < reference->count; i++)
	{
		Form_pg_attribute column = TupleDescAttr(RelationGetDescr(parent), columns[i] - 1);

		appendStringInfoString(&query, i == 0 ? " WHERE " : " AND ");
		generate_operator_clause(&query, always_quoted(NameStr(column->attname)), column->atttypid, operators[i],
								 psprintf("$%d", i + 1), reference->types[i]);
	}
	appendStringInfoString(&query, " FOR KEY SHARE OF x");
	return query.data;
}

static bool
describe_column(TippyReference *reference, int i, Relation parent, Relation index, AttrNumber column, Oid operator)
{
	int place = 0;
	Oid left;
	Oid right;

	while (index->rd_index->indkey.values[place] != column)
		place++;
	op_input_types(operator, & left, &right);
	tippy_wire_type(&reference->wires[i], reference->types[i], -1);
	if (parent->rd_rel->relkind == RELKIND_RELATION && column == tippy_home_of(parent) &&
		tippy_home_equality(get_opcode(operator)))
		reference->home = i;

	pq_sendint16(&reference->description, place);
	tippy_wire_put_type(&reference->description, reference->wires[i].type);
	tippy_wire_put_type(&reference->description, right);
	return IsBinaryCoercible(reference->types[i], right) &&
		   index->rd_indcollation[place] == TupleDescAttr(RelationGetDescr(parent), column - 1)->attcollation;
}

TippyReference *
tippy_reference_read(Oid constraint, TupleDesc child)
{
	TippyReference *reference = palloc0(sizeof(TippyReference));
	HeapTuple tuple = SearchSysCache1(CONSTROID, ObjectIdGetDatum(constraint));
	AttrNumber columns[INDEX_MAX_KEYS];
	Oid operators[INDEX_MAX_KEYS];
	Relation parent;
	Relation index;
	bool usable;

	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for constraint %u", constraint);
	reference->parent = ((Form_pg_constraint) GETSTRUCT(tuple))->confrelid;
	reference->index = ((Form_pg_constraint) GETSTRUCT(tuple))->conindid;
	DeconstructFkConstraintRow(tuple, &reference->count, reference->columns, columns, operators, NULL, NULL, NULL,
							   NULL);
	ReleaseSysCache(tuple);

	parent = table_open(reference->parent, RowShareLock);
	index = index_open(reference->index, AccessShareLock);
	usable = index->rd_rel->relam == BTREE_AM_OID;
	reference->home = -1;
	reference->wires = palloc(reference->count * sizeof(TippyWireType));
	initStringInfo(&reference->description);
	tippy_wire_put_relation(&reference->description, reference->parent);
	tippy_wire_put_string(&reference->description, RelationGetRelationName(index));
	pq_sendint16(&reference->description, reference->count);
	for (int i = 0; i < reference->count; i++)
	{
		reference->types[i] = TupleDescAttr(child, reference->columns[i] - 1)->atttypid;
		usable &= describe_column(reference, i, parent, index, columns[i], operators[i]);
	}
	reference->query = check_query(reference, parent, columns, operators);
	index_close(index, NoLock);
	table_close(parent, NoLock);
	return usable ? reference : NULL;
}

TippyParent
tippy_reference_parent(TippyReference *reference, const Datum *values)
{
	TippyParent parent = {.node = TIPPY_NO_NODE};

	if (reference->home >= 0)
		parent.node = tippy_home_node(reference->parent, values[reference->home], reference->types[reference->home]);
	initStringInfo(&parent.key);
	for (int i = 0; i < reference->count; i++)
		tippy_wire_put_value(&parent.key, &reference->wires[i], values[i], false);
	return parent;
}

static void
lock_on(TippyNodeSet allowed, TippyReference *reference, List *parents)
{
	StringInfoData replies[TIPPY_MAX_NODES];
	StringInfoData request;
	TippyNodeSet nodes = 0;
	List *asked = NIL;
	ListCell *cell;

	initStringInfo(&request);
	pq_sendbytes(&request, reference->description.data, reference->description.len);
	foreach (cell, parents)
	{
		TippyParent *parent = lfirst(cell);
		TippyNodeSet candidates = parent->node != TIPPY_NO_NODE ? allowed & TIPPY_NODE_BIT(parent->node) : allowed;

		if (parent->locked || candidates == 0)
			continue;
		nodes |= candidates;
		asked = lappend(asked, parent);
		pq_sendint8(&request, parent->node + 1);
		pq_sendbytes(&request, parent->key.data, parent->key.len);
	}

	tippy_call(nodes, "parents", &request, replies);
	foreach_node_id (node, nodes)
		foreach (cell, asked)
			((TippyParent *) lfirst(cell))->locked |= replies[node].len > 0 && pq_getmsgbyte(&replies[node]);
}

void
tippy_reference_lock(TippyReference *reference, List *parents)
{
	TippyNodeSet self = TIPPY_NODE_BIT(tippy_map()->self);
	ListCell *cell;

	lock_on(self, reference, parents);
	if (!IsolationIsSerializable())
		lock_on(tippy_map()->primaries & ~self, reference, parents);
	else
		foreach (cell, parents)
			if (((TippyParent *) lfirst(cell))->locked)
				tippy_serial_use(tippy_map()->self);
}

static bool
lock_parent(IndexScanDesc scan, ScanKey keys, TupleTableSlot *row)
{
	ItemPointerData tid;
	TM_FailureData failure;

	index_rescan(scan, keys, scan->numberOfKeys, NULL, 0);
	if (!index_getnext_slot(scan, ForwardScanDirection, row))
		return false;
	tid = row->tts_tid;
	return table_tuple_lock(scan->heapRelation, &tid, scan->xs_snapshot, row, GetCurrentCommandId(true),
							LockTupleKeyShare, LockWaitSkip, TUPLE_LOCK_FLAG_LOCK_UPDATE_IN_PROGRESS,
							&failure) == TM_Ok;
}

/* Each partition passes over all the keys, and marks those that it has. */
static void
search_table(const Lookup *lookup, Relation table, Relation index, StringInfo reply)
{
	MemoryContext context = AllocSetContextCreate(CurrentMemoryContext, "tippy parent", ALLOCSET_DEFAULT_SIZES);
	IndexScanDesc scan = tippy_index_beginscan(table, index, GetActiveSnapshot(), lookup->count);
	TupleTableSlot *row = table_slot_create(table, NULL);
	StringInfoData in = lookup->keys;
	ScanKeyData keys[INDEX_MAX_KEYS];

	for (int i = 0; i < lookup->count; i++)
	{
		int place = lookup->places[i];
		Oid equality = get_opfamily_member(index->rd_opfamily[place], index->rd_opcintype[place], lookup->operands[i],
										   BTEqualStrategyNumber);

		ScanKeyEntryInitialize(&keys[place], 0, (AttrNumber) (place + 1), BTEqualStrategyNumber, lookup->operands[i],
							   index->rd_indcollation[place], get_opcode(equality), 0);
	}

	for (int number = 0; in.cursor < in.len; number++)
	{
		TippyNodeId node = pq_getmsgbyte(&in) - 1;
		MemoryContext caller = MemoryContextSwitchTo(context);
		bool isnull;

		CHECK_FOR_INTERRUPTS();
		for (int i = 0; i < lookup->count; i++)
			keys[lookup->places[i]].sk_argument = tippy_wire_get_value(&in, &lookup->wires[i], &isnull);
		MemoryContextSwitchTo(caller);

		if (number == reply->len)
			pq_sendint8(reply, false);
		if (!reply->data[number] && (node == TIPPY_NO_NODE || node == tippy_map()->self))
			reply->data[number] = (char) lock_parent(scan, keys, row);
		MemoryContextReset(context);
	}

	ExecDropSingleTupleTableSlot(row);
	index_endscan(scan);
	MemoryContextDelete(context);
}

static Oid
index_of_partition(Relation partition, Oid root_index)
{
	ListCell *cell;

	foreach (cell, RelationGetIndexList(partition))
		if (lfirst_oid(cell) == root_index || list_member_oid(get_partition_ancestors(lfirst_oid(cell)), root_index))
			return lfirst_oid(cell);
	elog(ERROR, "partition \"%s\" lacks the index of a foreign key", RelationGetRelationName(partition));
}

static void
serve_parents(StringInfo request, StringInfo reply)
{
	Oid root = tippy_wire_get_relation(request, RowShareLock);
	Oid root_index = tippy_lock_constraint_index(root, tippy_wire_get_string(request), false);
	Lookup lookup = {.count = (int) pq_getmsgint(request, 2)};
	ListCell *cell;

	lookup.wires = palloc(lookup.count * sizeof(TippyWireType));
	for (int i = 0; i < lookup.count; i++)
	{
		lookup.places[i] = (int) pq_getmsgint(request, 2);
		tippy_wire_type(&lookup.wires[i], tippy_wire_get_type(request), -1);
		lookup.operands[i] = tippy_wire_get_type(request);
	}
	lookup.keys = *request;

	tippy_cluster_wait_open();
	PushActiveSnapshot(GetTransactionSnapshot());
	foreach (cell, get_rel_relkind(root) == RELKIND_RELATION ? list_make1_oid(root) :
															   find_all_inheritors(root, RowShareLock, NULL))
	{
		Relation table = table_open(lfirst_oid(cell), NoLock);

		if (table->rd_rel->relkind == RELKIND_RELATION)
		{
			Relation index = index_open(index_of_partition(table, root_index), AccessShareLock);

			search_table(&lookup, table, index, reply);
			index_close(index, NoLock);
		}
		table_close(table, NoLock);
	}
	PopActiveSnapshot();

	/* The children will not come after these parents in any one log. */
	if (tippy_serving_peer())
		tippy_repl_wait_visible();
}

void
tippy_reference_init(void)
{
	tippy_call_register("parents", serve_parents);
}
