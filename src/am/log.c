/*
 * log.c
 *	  Hand new values to the store and to the WAL.
 *
 * A row's new large columns are logged just before it, each in records of its
 * own, as heap logs TOAST chunks.  Values are logged even where wal_level
 * "minimal" lets heap skip the stubs: a commit does not sync LevelDB.
 */
#include "postgres.h"

#include "access/heaptoast.h"
#include "access/sysattr.h"
#include "access/table.h"
#include "catalog/catalog.h"
#include "miscadmin.h"

#include "am/log.h"

#define PARTS_PER_RECORD 8
#define ROWS_PER_RECORD 128

void
tippy_put_writes(const TippyWrite *writes, int count)
{
	TippyValue *rows = palloc(count * sizeof(TippyValue));

	for (int i = 0; i < count; i++)
	{
		ListCell *cell;

		foreach (cell, writes[i].larges)
		{
			const TippyLarge *large = lfirst(cell);

			tippy_store_put(large->values, large->count);
		}
		rows[i] = writes[i].row;
	}
	tippy_store_put(rows, count);
}

/* Start a note, which stays empty if the change is not to be decoded. */
static void
begin_note(StringInfo out, Relation rel, TippyAction action, const TippyLarge *large, const TippyVersion *old)
{
	TippyNote note;

	*out = (StringInfoData){0};
	if (action == TIPPY_ACTION_NONE || !RelationIsLogicallyLogged(rel))
		return;
	memset(&note, 0, sizeof(note));
	note.format = TIPPY_NOTE_FORMAT;
	note.action = action;
	note.file = tippy_relation_file(rel);
	if (large != NULL)
	{
		note.handle = large->handle;
		note.size = large->size;
	}
	if (old != NULL)
		note.old = *old;
	initStringInfo(out);
	appendBinaryStringInfo(out, (char *) &note, sizeof(note));
}

static void
log_larges(Relation rel, bool decoded, const TippyWrite *write)
{
	Relation toast;
	ListCell *cell;

	if (write->larges == NIL || !RelationIsPermanent(rel))
		return;

	/* The lock keeps the file that the note names until we commit. */
	toast = table_open(rel->rd_rel->reltoastrelid, RowExclusiveLock);
	foreach (cell, write->larges)
	{
		const TippyLarge *large = lfirst(cell);
		StringInfoData note;

		begin_note(&note, toast, decoded ? TIPPY_ACTION_LARGE : TIPPY_ACTION_NONE, large, NULL);
		for (int i = 0; i < large->count; i += PARTS_PER_RECORD)
		{
			CHECK_FOR_INTERRUPTS();
			tippy_store_log(&large->values[i], Min(large->count - i, PARTS_PER_RECORD), note.data, note.len);
		}
	}
	table_close(toast, NoLock);
}

/* Log rows whose stubs are in place, with their locators, which only now can be made. */
static void
log_rows(Relation rel, const TippyWrite *writes, int count, bool locate, StringInfo note)
{
	TippyValue *values = palloc(2 * count * sizeof(TippyValue));

	for (int i = 0; i < count; i++)
	{
		values[i] = writes[i].row;
		if (locate)
			values[count + i] =
				tippy_locator_make(writes[i].row.key.space, &writes[i].version, &writes[i].stub->t_self);
	}
	if (locate)
		tippy_store_put(&values[count], count);
	if (RelationIsPermanent(rel))
		tippy_store_log(values, locate ? 2 * count : count, note->data, note->len);
}

void
tippy_log_inserts(Relation rel, TippyAction action, const TippyWrite *writes, int count, bool locate)
{
	StringInfoData note;
	int end;

	begin_note(&note, rel, action, NULL, NULL);
	for (int first = 0; first < count; first = end)
	{
		/* Only the first row of a record may have large columns. */
		end = first + 1;
		while (end < count && end - first < ROWS_PER_RECORD && writes[end].larges == NIL)
			end++;
		log_larges(rel, note.len > 0, &writes[first]);
		log_rows(rel, &writes[first], end - first, locate, &note);
	}
}

/*
 * The old row as heap would log it: whole under REPLICA IDENTITY FULL; else its
 * key, if that is going, changing or stored apart; else NULL.  "row" is the new
 * row, or NULL for a delete.
 */
static HeapTuple
replica_identity(Relation rel, TupleTableSlot *old, HeapTuple row)
{
	TupleDesc desc = RelationGetDescr(rel);
	bool full = rel->rd_rel->relreplident == REPLICA_IDENTITY_FULL;
	Bitmapset *key = RelationGetIndexAttrBitmap(rel, INDEX_ATTR_BITMAP_IDENTITY_KEY);
	HeapTuple identity;
	bool *isnull;

	if (!full && (rel->rd_rel->relreplident == REPLICA_IDENTITY_NOTHING || bms_is_empty(key)))
		return NULL;

	slot_getallattrs(old);
	isnull = palloc(desc->natts * sizeof(bool));
	for (int i = 0; i < desc->natts; i++)
		isnull[i] = old->tts_isnull[i] || !(full || bms_is_member(i + 1 - FirstLowInvalidHeapAttributeNumber, key));
	identity = heap_form_tuple(desc, old->tts_values, isnull);

	if (HeapTupleHasExternal(identity))
		return toast_flatten_tuple(identity, desc);
	if (full || row == NULL || tippy_columns_differ(rel, key, identity, row))
		return identity;
	return NULL;
}

static void
describe_old_row(StringInfo note, Relation rel, TippyAction action, TupleTableSlot *old, HeapTuple row)
{
	HeapTuple identity;

	begin_note(note, rel, action, NULL, tippy_slot_version(old));
	if (note->len > 0 && (identity = replica_identity(rel, old, row)) != NULL)
		appendBinaryStringInfo(note, (char *) identity->t_data, (int) identity->t_len);
}

void
tippy_log_update(Relation rel, TupleTableSlot *old, HeapTuple row, const TippyWrite *write, bool locate)
{
	StringInfoData note;

	describe_old_row(&note, rel, TIPPY_ACTION_UPDATE, old, row);
	log_larges(rel, note.len > 0, write);
	log_rows(rel, write, 1, locate, &note);
}

void
tippy_log_delete(Relation rel, TupleTableSlot *old)
{
	StringInfoData note;

	describe_old_row(&note, rel, TIPPY_ACTION_DELETE, old, NULL);
	if (note.len > 0)
		tippy_store_log(NULL, 0, note.data, note.len);
}
