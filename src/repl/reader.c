/*
 * reader.c
 *	  Read entries, and keep track of the prepared transactions in a log.
 *
 * A prepared part of a distributed commit is in the log twice.  PREPARE writes
 * its rows as a part, which followers store and do not apply.  COMMIT PREPARED
 * writes them again, as an ordinary entry that also finishes the part.  So apply
 * and new copies need know nothing of parts, and only an heir looks for them.
 */
#include "postgres.h"

#include "libpq/pqformat.h"
#include "miscadmin.h"

#include "repl/reader.h"

void
tippy_entry_damaged(const char *why)
{
	ereport(ERROR, (errcode(ERRCODE_DATA_CORRUPTED), errmsg("could not read the stored log: %s", why)));
}

void
tippy_entry_next(TippyEntryReader *reader)
{
	if (!tippy_log_read(&reader->log, &reader->frame))
		tippy_entry_damaged(reader->log.problem);
	reader->offset = 0;
}

/* Take the entry's next bytes; with "out" NULL, skip them. */
static void
read_bytes(TippyEntryReader *reader, char *out, uint32 length)
{
	while (length > 0)
	{
		uint32 piece = Min(length, reader->frame.length - reader->offset);

		if (piece == 0 && (reader->frame.flags & TIPPY_FRAME_LAST))
			tippy_entry_damaged("an entry ends within an operation");
		if (piece == 0)
			tippy_entry_next(reader);
		else if (out != NULL)
			out = (char *) memcpy(out, TippyFramePayload(&reader->frame) + reader->offset, piece) + piece;
		reader->offset += piece;
		length -= piece;
	}
}

bool
tippy_entry_has_more(const TippyEntryReader *reader)
{
	return reader->offset < reader->frame.length || !(reader->frame.flags & TIPPY_FRAME_LAST);
}

void
tippy_entry_skip(TippyEntryReader *reader)
{
	while (!(reader->frame.flags & TIPPY_FRAME_LAST))
	{
		CHECK_FOR_INTERRUPTS();
		tippy_entry_next(reader);
	}
	reader->offset = reader->frame.length;
}

TippyOperation
tippy_entry_read(TippyEntryReader *reader, StringInfo body, bool with_value)
{
	char bytes[TIPPY_OP_HEADER];
	StringInfoData header = {.data = bytes, .len = TIPPY_OP_HEADER};
	TippyOperation kind;
	uint32 length;

	read_bytes(reader, bytes, TIPPY_OP_HEADER);
	kind = pq_getmsgbyte(&header);
	length = pq_getmsgint(&header, 4);

	*body = (StringInfoData){0};
	if (with_value || kind != TIPPY_OP_VALUE)
	{
		body->data = palloc(length);
		body->len = body->maxlen = (int) length;
	}
	read_bytes(reader, body->data, length);
	return kind;
}

/* Bring the list up to date with an entry whose first frame is current. */
static List *
note_entry(TippyEntryReader *reader, List *parts)
{
	off_t offset = reader->log.offset - TippyFrameSize(&reader->frame);
	StringInfoData body;
	ListCell *cell;

	if (tippy_entry_read(reader, &body, false) == TIPPY_OP_PART)
	{
		TippyLogPart *part = palloc(sizeof(TippyLogPart));

		part->id = pq_getmsgint64(&body);
		part->xid = pq_getmsgint(&body, 4);
		part->position = reader->frame.position;
		part->previous = reader->frame.previous;
		part->segment = reader->log.segment;
		part->offset = offset;
		parts = lappend(parts, part);
	}
	else
	{
		XLogRecPtr finished = pq_getmsgint64(&body);

		foreach (cell, parts)
		{
			TippyLogPart *part = lfirst(cell);

			if (part->position != finished)
				continue;
			parts = foreach_delete_current(parts, cell);
			pfree(part);
		}
	}
	pfree(body.data);
	return parts;
}

List *
tippy_parts_scan(TippyNodeId log, XLogRecPtr after, XLogRecPtr through)
{
	TippyEntryReader reader;
	List *parts = NIL;

	tippy_log_begin_read(&reader.log, log, after);
	while (reader.log.position < through)
	{
		CHECK_FOR_INTERRUPTS();
		tippy_entry_next(&reader);
		if (reader.frame.flags & (TIPPY_FRAME_PART | TIPPY_FRAME_FINISH))
			parts = note_entry(&reader, parts);
		tippy_entry_skip(&reader);
	}
	tippy_log_end_read(&reader.log);
	return parts;
}

void
tippy_part_open(TippyEntryReader *reader, TippyNodeId log, const TippyLogPart *part)
{
	tippy_log_begin_read(&reader->log, log, part->previous);
	if (!tippy_log_seek(&reader->log, part->segment, part->offset))
		tippy_entry_damaged(reader->log.problem);
	tippy_entry_next(reader);
	if (reader->frame.position != part->position)
		tippy_entry_damaged("a prepared transaction is not where it was");
}

XLogRecPtr
tippy_parts_settled(List *unfinished, XLogRecPtr position)
{
	return unfinished != NIL ? ((TippyLogPart *) linitial(unfinished))->previous : position;
}

void
tippy_part_finish(TippyEntryWriter *writer, const TippyLogWriter *log, const TippyLogPart *part, bool commit,
				  XLogRecPtr position, TimestampTz time, List *unfinished)
{
	TippyFrame header = {.flags = TIPPY_FRAME_FINISH,
						 .position = position,
						 .previous = log->last,
						 .settled = tippy_parts_settled(unfinished, position),
						 .commit_time = time};
	TippyEntryReader reader;

	if (commit)
	{
		tippy_part_open(&reader, log->log, part);
		header.flags |= reader.frame.flags & TIPPY_FRAME_SCHEMA;
	}
	tippy_entry_begin(writer, &header);
	tippy_entry_put_integer(writer, TIPPY_OP_FINISH, part->position);
	while (commit)
	{
		tippy_entry_append(writer, TippyFramePayload(&reader.frame), reader.frame.length);
		if (reader.frame.flags & TIPPY_FRAME_LAST)
		{
			tippy_log_end_read(&reader.log);
			break;
		}
		tippy_entry_next(&reader);
	}
	tippy_entry_end(writer);
}
