/*
 * entry.c
 *	  Write the operations of an entry, holding one value and one frame at a time.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/tableam.h"
#include "catalog/pg_type.h"
#include "commands/defrem.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/syscache.h"

#include "am/am.h"
#include "repl/entry.h"
#include "repl/shared.h"

/* Allocates in the current context. */
void
tippy_columns_init(TippyColumns *columns, Relation rel)
{
	TupleDesc descriptor = RelationGetDescr(rel);

	*columns = (TippyColumns){
		.offsets = palloc(descriptor->natts * sizeof(int)),
		.types = palloc(descriptor->natts * sizeof(TippyWireType)),
	};
	for (int i = 0; i < descriptor->natts; i++)
	{
		Form_pg_attribute column = TupleDescAttr(descriptor, i);
		TippyWireType *type = &columns->types[columns->count];

		if (column->attisdropped)
			continue;
		tippy_wire_type(type, column->atttypid, column->atttypmod);
		columns->offsets[columns->count++] = i;
	}
}

static void
put_type_name(StringInfo out, Oid type)
{
	HeapTuple tuple = SearchSysCache1(TYPEOID, ObjectIdGetDatum(type));

	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for type %u", type);
	tippy_wire_put_string(out, NameStr(((Form_pg_type) GETSTRUCT(tuple))->typname));
	ReleaseSysCache(tuple);
}

/* A table's name and shape: equal bytes on all nodes that have the same schema. */
void
tippy_describe_table(StringInfo out, Relation rel)
{
	TupleDesc descriptor = RelationGetDescr(rel);
	int count = 0;

	for (int i = 0; i < descriptor->natts; i++)
		count += !TupleDescAttr(descriptor, i)->attisdropped;

	tippy_wire_put_string(out, get_namespace_name(RelationGetNamespace(rel)));
	tippy_wire_put_string(out, RelationGetRelationName(rel));
	pq_sendint16(out, count);
	for (int i = 0; i < descriptor->natts; i++)
	{
		Form_pg_attribute column = TupleDescAttr(descriptor, i);
		Oid element;

		if (column->attisdropped)
			continue;
		tippy_wire_put_string(out, NameStr(column->attname));

		/* The name of an array type depends on which other types the node has. */
		element = get_element_type(column->atttypid);
		put_type_name(out, OidIsValid(element) ? element : column->atttypid);
	}
}

/* The OIDs of this database's shared tables, none of them locked. */
List *
tippy_shared_tables(void)
{
	Oid method = get_table_am_oid("tippy", false);
	Relation classes = table_open(RelationRelationId, AccessShareLock);
	TableScanDesc scan = table_beginscan_catalog(classes, 0, NULL);
	List *tables = NIL;
	HeapTuple tuple;

	while ((tuple = heap_getnext(scan, ForwardScanDirection)) != NULL)
	{
		Form_pg_class class = (Form_pg_class) GETSTRUCT(tuple);

		if (class->relam == method && tippy_class_can_replicate(class))
			tables = lappend_oid(tables, class->oid);
	}
	table_endscan(scan);
	table_close(classes, AccessShareLock);
	return tables;
}

/* The writer lives as long as the current context, and serves one entry after another. */
void
tippy_entry_init(TippyEntryWriter *writer, void (*emit)(const TippyFrame *frame))
{
	*writer = (TippyEntryWriter){
		.emit = emit,
		.buffer = palloc(TIPPY_FRAME_HEADER + TIPPY_FRAME_PAYLOAD),
		.row_context = AllocSetContextCreate(CurrentMemoryContext, "tippy log row", ALLOCSET_DEFAULT_SIZES),
	};
}

void
tippy_entry_begin(TippyEntryWriter *writer, const TippyFrame *header)
{
	writer->frame = *header;
}

static void
emit_frame(TippyEntryWriter *writer)
{
	tippy_frame_seal(&writer->frame, writer->buffer);
	writer->emit(&writer->frame);
	writer->frame.part++;
	writer->frame.length = 0;
}

void
tippy_entry_append(TippyEntryWriter *writer, const char *bytes, size_t length)
{
	while (length > 0)
	{
		size_t piece;

		if (writer->frame.length == TIPPY_FRAME_PAYLOAD)
			emit_frame(writer);
		piece = Min(length, TIPPY_FRAME_PAYLOAD - writer->frame.length);
		memcpy(writer->buffer + TIPPY_FRAME_HEADER + writer->frame.length, bytes, piece);
		writer->frame.length += piece;
		bytes += piece;
		length -= piece;
	}
}

/* An entry without operations leaves no trace. */
void
tippy_entry_end(TippyEntryWriter *writer)
{
	writer->frame.flags |= TIPPY_FRAME_LAST;
	if (writer->frame.length > 0)
		emit_frame(writer);
}

/* Append an operation, and empty its body for the next. */
static void
put_operation(TippyEntryWriter *writer, TippyOperation kind, StringInfo body)
{
	char bytes[TIPPY_OP_HEADER];
	StringInfoData header = {.data = bytes, .maxlen = TIPPY_OP_HEADER};

	pq_writeint8(&header, kind);
	pq_writeint32(&header, body->len);
	tippy_entry_append(writer, bytes, TIPPY_OP_HEADER);
	tippy_entry_append(writer, body->data, body->len);
	resetStringInfo(body);
}

/* All that is allocated between these two calls is freed by the second. */
static MemoryContext
begin_operations(TippyEntryWriter *writer, StringInfo body)
{
	MemoryContext caller = MemoryContextSwitchTo(writer->row_context);

	initStringInfo(body);
	return caller;
}

static void
end_operations(TippyEntryWriter *writer, MemoryContext caller)
{
	MemoryContextSwitchTo(caller);
	MemoryContextReset(writer->row_context);
}

void
tippy_entry_put_table(TippyEntryWriter *writer, uint32 table, Relation rel)
{
	StringInfoData body;
	MemoryContext caller = begin_operations(writer, &body);

	pq_sendint32(&body, table);
	tippy_describe_table(&body, rel);
	put_operation(writer, TIPPY_OP_TABLE, &body);
	end_operations(writer, caller);
}

/* For the operations that hold a table's number alone. */
void
tippy_entry_put_number(TippyEntryWriter *writer, TippyOperation kind, uint32 table)
{
	StringInfoData body;
	MemoryContext caller = begin_operations(writer, &body);

	pq_sendint32(&body, table);
	put_operation(writer, kind, &body);
	end_operations(writer, caller);
}

void
tippy_entry_put_integer(TippyEntryWriter *writer, TippyOperation kind, uint64 integer)
{
	StringInfoData body;
	MemoryContext caller = begin_operations(writer, &body);

	pq_sendint64(&body, integer);
	put_operation(writer, kind, &body);
	end_operations(writer, caller);
}

void
tippy_entry_put_part(TippyEntryWriter *writer, uint64 id, TransactionId xid)
{
	StringInfoData body;
	MemoryContext caller = begin_operations(writer, &body);

	pq_sendint64(&body, id);
	pq_sendint32(&body, xid);
	put_operation(writer, TIPPY_OP_PART, &body);
	end_operations(writer, caller);
}

static void
put_with_nodes(TippyEntryWriter *writer, TippyOperation kind, uint64 integer, TippyNodeSet nodes)
{
	StringInfoData body;
	MemoryContext caller = begin_operations(writer, &body);

	pq_sendint64(&body, integer);
	pq_sendint64(&body, nodes);
	put_operation(writer, kind, &body);
	end_operations(writer, caller);
}

void
tippy_entry_put_marker(TippyEntryWriter *writer, int64 version, TippyNodeSet drained)
{
	put_with_nodes(writer, TIPPY_OP_MARKER, version, drained);
}

void
tippy_entry_put_decision(TippyEntryWriter *writer, uint64 id, TippyNodeSet writers)
{
	put_with_nodes(writer, TIPPY_OP_DECISION, id, writers);
}

void
tippy_entry_put_erase(TippyEntryWriter *writer, uint32 table, const TippyRowId *id)
{
	StringInfoData body;
	MemoryContext caller = begin_operations(writer, &body);

	pq_sendint32(&body, table);
	tippy_put_row_id(&body, id);
	put_operation(writer, TIPPY_OP_ERASE, &body);
	end_operations(writer, caller);
}

void
tippy_put_row_id(StringInfo out, const TippyRowId *id)
{
	pq_sendbytes(out, (const char *) id->key.bytes, TIPPY_KEY_LEN);
	pq_sendint64(out, id->serial);
}

TippyRowId
tippy_get_row_id(StringInfo in)
{
	TippyRowId id;

	pq_copymsgbytes(in, (char *) id.key.bytes, TIPPY_KEY_LEN);
	id.serial = pq_getmsgint64(in);
	return id;
}

static void
put_values(TippyEntryWriter *writer, StringInfo body, TippyColumns *columns, const Datum *values, const bool *nulls,
		   bool is_update)
{
	for (int i = 0; i < columns->count; i++)
	{
		Datum value = values[columns->offsets[i]];
		bool isnull = nulls[columns->offsets[i]];

		if (is_update && !isnull && columns->types[i].length == -1 && VARATT_IS_EXTERNAL_ONDISK(DatumGetPointer(value)))
			put_operation(writer, TIPPY_OP_UNCHANGED, body);
		else
		{
			tippy_wire_put_value(body, &columns->types[i], value, isnull);
			put_operation(writer, TIPPY_OP_VALUE, body);
		}
	}
}

/* An insert has no old id, and a delete has no new id and no values. */
void
tippy_entry_put_row(TippyEntryWriter *writer, uint32 table, TippyColumns *columns, const TippyRowId *old_id,
					const TippyRowId *new_id, uint64 clock, const Datum *values, const bool *nulls)
{
	StringInfoData body;
	MemoryContext caller = begin_operations(writer, &body);

	pq_sendint32(&body, table);
	if (old_id != NULL)
		tippy_put_row_id(&body, old_id);
	if (new_id == NULL)
		put_operation(writer, TIPPY_OP_DELETE, &body);
	else
	{
		tippy_put_row_id(&body, new_id);
		pq_sendint64(&body, clock);
		put_operation(writer, old_id != NULL ? TIPPY_OP_UPDATE : TIPPY_OP_INSERT, &body);
		put_values(writer, &body, columns, values, nulls, old_id != NULL);
	}
	end_operations(writer, caller);
}

/*
 * Insert all of this node's primary rows of a table, after clearing it if asked.
 * Otherwise a table without rows goes unmentioned.
 */
void
tippy_entry_put_rows(TippyEntryWriter *writer, Relation rel, Snapshot snapshot, bool clear)
{
	TippyNodeId self = tippy_map()->self;
	TupleTableSlot *slot = table_slot_create(rel, NULL);
	TableScanDesc scan = tippy_beginscan_all(rel, snapshot);
	bool described = clear;
	TippyColumns columns;

	tippy_columns_init(&columns, rel);
	if (clear)
	{
		tippy_entry_put_integer(writer, TIPPY_OP_TENURE, tippy_map()->nodes[self].tenure);
		tippy_entry_put_table(writer, TIPPY_BULK_TABLE, rel);
		tippy_entry_put_number(writer, TIPPY_OP_CLEAR, TIPPY_BULK_TABLE);
	}

	while (table_scan_getnextslot(scan, ForwardScanDirection, slot))
	{
		TippyRowId id;
		uint64 clock;

		CHECK_FOR_INTERRUPTS();
		tippy_slot_identity(slot, &id, &clock);
		if (tippy_row_primary(&id.key) != self)
			continue;
		if (!described)
			tippy_entry_put_table(writer, TIPPY_BULK_TABLE, rel);
		described = true;

		slot_getallattrs(slot);
		tippy_entry_put_row(writer, TIPPY_BULK_TABLE, &columns, NULL, &id, clock, slot->tts_values, slot->tts_isnull);
	}
	table_endscan(scan);
	ExecDropSingleTupleTableSlot(slot);
}
