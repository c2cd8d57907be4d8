/*
 * native.c
 *	  PostgreSQL's own state of a shared sequence.
 *
 * nextval() has no hook, so redirect.c replaces the calls of it.  Lest a call
 * that escapes should issue a value that another node has too, the sequence
 * itself is "sealed": it stands at its last value, and PostgreSQL's nextval()
 * fails.  Its definition is untouched, and so is what pg_dump prints of that.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/relation.h"
#include "access/xact.h"
#include "commands/sequence.h"
#include "storage/bufmgr.h"
#include "utils/syscache.h"

#include "keys/shelf.h"
#include "sequence/internal.h"

/* The columns of a sequence. */
typedef struct NativeRow
{
	int64 last_value;
	int64 log_cnt;
	bool is_called;
} NativeRow;

FormData_pg_sequence
tippy_sequence_form(Oid sequence)
{
	HeapTuple tuple = SearchSysCache1(SEQRELID, ObjectIdGetDatum(sequence));
	FormData_pg_sequence form;

	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for sequence %u", sequence);
	memcpy(&form, GETSTRUCT(tuple), offsetof(FormData_pg_sequence, seqcycle) + sizeof(bool));
	ReleaseSysCache(tuple);
	return form;
}

int64
tippy_sequence_limit(const FormData_pg_sequence *form)
{
	return form->seqincrement > 0 ? form->seqmax : ~form->seqmin;
}

const TippyKeySource *
tippy_shared_sequence(Oid relid)
{
	const TippyKeySource *source = tippy_in_cluster() ? tippy_source_of(relid) : NULL;

	return source != NULL && source->column == InvalidAttrNumber ? source : NULL;
}

TippyPosition
tippy_native_get(Oid sequence)
{
	Relation rel = relation_open(sequence, AccessShareLock);
	Buffer buffer = ReadBuffer(rel, 0);
	Page page = BufferGetPage(buffer);
	TippyPosition position;
	HeapTupleHeader tuple;
	const NativeRow *row;

	LockBuffer(buffer, BUFFER_LOCK_SHARE);
	tuple = (HeapTupleHeader) PageGetItem(page, PageGetItemId(page, FirstOffsetNumber));
	row = (const NativeRow *) ((const char *) tuple + tuple->t_hoff);
	position = (TippyPosition){row->last_value, row->is_called};
	UnlockReleaseBuffer(buffer);
	relation_close(rel, NoLock);
	return position;
}

void
tippy_native_set(Oid sequence, TippyPosition position)
{
	Relation rel = relation_open(sequence, AccessExclusiveLock);
	NativeRow row = {position.value, 0, position.called};
	ItemPointerData tid;

	/* This gives it a new file, which only this transaction can see. */
	ResetSequence(sequence);
	CommandCounterIncrement();

	ItemPointerSet(&tid, 0, FirstOffsetNumber);
	tippy_overwrite(rel, &tid, &row, offsetof(NativeRow, is_called) + sizeof(bool));
	relation_close(rel, NoLock);
}

void
tippy_native_seal(Oid sequence)
{
	FormData_pg_sequence form = tippy_sequence_form(sequence);

	tippy_native_set(sequence, (TippyPosition){form.seqincrement > 0 ? form.seqmax : form.seqmin, true});
}
