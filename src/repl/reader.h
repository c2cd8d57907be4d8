/*
 * reader.h
 *	  Read the operations of a log's entries, and find its unfinished parts.
 */
#ifndef TIPPY_REPL_READER_H
#define TIPPY_REPL_READER_H

#include "repl/entry.h"

/* Begin and end it through "log".  These functions raise if the log is damaged or trimmed. */
typedef struct TippyEntryReader
{
	TippyLogReader log;
	TippyFrame frame;
	uint32 offset; /* in the frame's payload */
} TippyEntryReader;

/* Read the next frame.  The caller knows that there is one. */
extern void tippy_entry_next(TippyEntryReader *reader);
extern bool tippy_entry_has_more(const TippyEntryReader *reader);
extern void tippy_entry_skip(TippyEntryReader *reader);

/* The body is allocated in the current context.  A value's is skipped unless "with_value". */
extern TippyOperation tippy_entry_read(TippyEntryReader *reader, StringInfo body, bool with_value);
extern void tippy_entry_damaged(const char *why);

/* An entry that holds the rows of a prepared transaction, which a later one commits or rolls back. */
typedef struct TippyLogPart
{
	uint64 id; /* of the distributed commit */
	TransactionId xid;
	XLogRecPtr position;
	XLogRecPtr previous;
	XLogRecPtr segment; /* where it is stored */
	off_t offset;
} TippyLogPart;

/* The parts past "after" that are unfinished at the entry "through", oldest first. */
extern List *tippy_parts_scan(TippyNodeId log, XLogRecPtr after, XLogRecPtr through);

/* Begin to read a part's entry; its first frame is current. */
extern void tippy_part_open(TippyEntryReader *reader, TippyNodeId log, const TippyLogPart *part);

/* Write the entry that finishes a part, which the caller has taken out of "unfinished". */
extern void tippy_part_finish(TippyEntryWriter *writer, const TippyLogWriter *log, const TippyLogPart *part,
							  bool commit, XLogRecPtr position, TimestampTz time, List *unfinished);

/* What the header of an entry is to call settled. */
extern XLogRecPtr tippy_parts_settled(List *unfinished, XLogRecPtr position);

#endif /* TIPPY_REPL_READER_H */
