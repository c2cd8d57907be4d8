/*
 * entry.h
 *	  What a log's entries say.
 *
 * An entry is a run of operations, cut into frames at any byte.  An operation
 * is a u8 kind, a u32 length and that many bytes.  Strings and values are as in
 * common/wire.h.  A row's id is its 16-byte key and its u64 serial.
 */
#ifndef TIPPY_REPL_ENTRY_H
#define TIPPY_REPL_ENTRY_H

#include "utils/rel.h"
#include "utils/snapshot.h"

#include "common/wire.h"
#include "repl/log.h"

typedef enum TippyOperation
{
	/*
	 * u32 table, schema, name, u16 count, and a name and a type's name for
	 * each column that is not dropped.  Gives the number a meaning for the rest
	 * of the entry.  Numbers rise from 1; TIPPY_BULK_TABLE may be used again.
	 */
	TIPPY_OP_TABLE = 'T',

	/* An insert or an update is followed by an operation for each column. */
	TIPPY_OP_INSERT = 'I',	  /* u32 table, id, u64 clock */
	TIPPY_OP_UPDATE = 'U',	  /* u32 table, old id, new id, u64 clock */
	TIPPY_OP_DELETE = 'D',	  /* u32 table, id */
	TIPPY_OP_VALUE = 'v',	  /* a value, or null */
	TIPPY_OP_UNCHANGED = 'u', /* a large value that the update left alone */

	/* u32 table, id: a delete of a row that the follower may lack. */
	TIPPY_OP_ERASE = 'E',

	/* u64 tenure: "the source's rows" in the rest of the entry are those that it served then. */
	TIPPY_OP_TENURE = 'N',

	/* u32 table: remove all of the source's rows. */
	TIPPY_OP_CLEAR = 'C',

	/* u32 table: ignore the entry's operations on it, earlier ones too. */
	TIPPY_OP_SUPERSEDE = 'X',

	/* i64 version of the schema, u64 set of the followers that were drained for it. */
	TIPPY_OP_MARKER = 'M',

	/* u64 zero: for an entry that only takes up a position. */
	TIPPY_OP_NOTHING = '0',

	/* Distributed commits; see reader.c and decisions.c.  The first two begin their entries. */
	TIPPY_OP_PART = 'P',	/* u64 id of the commit, u32 xid */
	TIPPY_OP_FINISH = 'F',	/* u64 position of the part */
	TIPPY_OP_DECISION = 'd' /* u64 id of the commit, u64 set of the nodes that have prepared */
} TippyOperation;

#define TIPPY_OP_HEADER 5

/* The number of a table that is being sent whole. */
#define TIPPY_BULK_TABLE 0

/* Cuts operations into frames, and hands each to "emit". */
typedef struct TippyEntryWriter
{
	void (*emit)(const TippyFrame *frame);
	TippyFrame frame;
	char *buffer;
	MemoryContext row_context;
} TippyEntryWriter;

/* How the columns of a table travel. */
typedef struct TippyColumns
{
	int count;
	int *offsets; /* in the tuple descriptor */
	TippyWireType *types;
} TippyColumns;

extern void tippy_columns_init(TippyColumns *columns, Relation rel);
extern void tippy_describe_table(StringInfo out, Relation rel);
extern void tippy_put_row_id(StringInfo out, const TippyRowId *id);
extern TippyRowId tippy_get_row_id(StringInfo in);
extern List *tippy_shared_tables(void);

extern void tippy_entry_init(TippyEntryWriter *writer, void (*emit)(const TippyFrame *frame));
extern void tippy_entry_begin(TippyEntryWriter *writer, const TippyFrame *header);
extern void tippy_entry_append(TippyEntryWriter *writer, const char *bytes, size_t length);
extern void tippy_entry_end(TippyEntryWriter *writer);

extern void tippy_entry_put_table(TippyEntryWriter *writer, uint32 table, Relation rel);
extern void tippy_entry_put_number(TippyEntryWriter *writer, TippyOperation kind, uint32 table);
extern void tippy_entry_put_integer(TippyEntryWriter *writer, TippyOperation kind, uint64 integer);
extern void tippy_entry_put_part(TippyEntryWriter *writer, uint64 id, TransactionId xid);
extern void tippy_entry_put_decision(TippyEntryWriter *writer, uint64 id, TippyNodeSet writers);
extern void tippy_entry_put_erase(TippyEntryWriter *writer, uint32 table, const TippyRowId *id);
extern void tippy_entry_put_marker(TippyEntryWriter *writer, int64 version, TippyNodeSet drained);
extern void tippy_entry_put_row(TippyEntryWriter *writer, uint32 table, TippyColumns *columns, const TippyRowId *old_id,
								const TippyRowId *new_id, uint64 clock, const Datum *values, const bool *nulls);
extern void tippy_entry_put_rows(TippyEntryWriter *writer, Relation rel, Snapshot snapshot, bool clear);

#endif /* TIPPY_REPL_ENTRY_H */
