/*
 * log.h
 *	  A log on disk: the same for the node that writes it and for its followers.
 */
#ifndef TIPPY_REPL_LOG_H
#define TIPPY_REPL_LOG_H

#include "access/xlogdefs.h"
#include "datatype/timestamp.h"
#include "lib/stringinfo.h"
#include "storage/fd.h"

#include "cluster/cluster.h"

#define TIPPY_LOG_VERSION 2
#define TIPPY_FRAME_HEADER 48
#define TIPPY_FRAME_PAYLOAD (64 * 1024)

/* In place of a source's id: this node's own log. */
#define TIPPY_OUTGOING TIPPY_NO_NODE

#define TIPPY_FRAME_LAST 0x01	/* ends its entry */
#define TIPPY_FRAME_SCHEMA 0x02 /* the entry's transaction changed the catalogs */
#define TIPPY_FRAME_WHOLE 0x04	/* the entry is a snapshot, and replaces all before it */
#define TIPPY_FRAME_PART 0x08	/* the entry's transaction is only prepared */
#define TIPPY_FRAME_FINISH 0x10 /* the entry commits such a part, or rolls it back */

/* An entry is one transaction, cut into frames. */
typedef struct TippyFrame
{
	uint8 flags;
	uint32 part; /* from 0 within the entry */
	XLogRecPtr position;
	XLogRecPtr previous; /* the position of the entry before */
	XLogRecPtr settled;	 /* with this entry, every part up to there is finished */
	TimestampTz commit_time;
	uint32 length;	   /* of the payload */
	const char *bytes; /* the header, and then the payload */
} TippyFrame;

#define TippyFramePayload(frame) ((frame)->bytes + TIPPY_FRAME_HEADER)
#define TippyFrameSize(frame) (TIPPY_FRAME_HEADER + (frame)->length)

/* These values are stored and sent. */
typedef enum TippyCopyState
{
	TIPPY_COPY_VOID = 0,	/* nothing here can be relied on */
	TIPPY_COPY_LOADING = 1, /* the log begins with a snapshot that is not yet applied */
	TIPPY_COPY_WHOLE = 2,
	TIPPY_COPY_OWN = 3 /* only the shards that the source has inherited from this node */
} TippyCopyState;

typedef struct TippyLogControl
{
	/* Which log this is. */
	uint64 epoch;
	uint64 system; /* the writer's system identifier */
	XLogRecPtr birth;

	/* Outgoing: the log is durable up to "durable", and lacks nothing up to "confirmed". */
	XLogRecPtr durable;
	XLogRecPtr confirmed;
	XLogRecPtr settled; /* no part up to here is needed any more */

	/* Incoming. */
	TippyCopyState state;
	XLogRecPtr snapshot; /* the position that the copy was built at */
	XLogRecPtr repaired; /* see tippy_source_expect_repair() */
	int64 revision;		 /* of a map in which this node was a follower */
} TippyLogControl;

typedef struct TippyLogWriter
{
	TippyNodeId log;
	File file; /* the last segment; not above zero if closed */
	XLogRecPtr segment;
	off_t size;
	off_t synced;	  /* of that size */
	off_t zeroed;	  /* the file goes on up to here, if that is more */
	XLogRecPtr last;  /* the last complete entry */
	uint32 next_part; /* not zero within an entry */
} TippyLogWriter;

typedef struct TippyLogReader
{
	TippyNodeId log;
	File file;
	XLogRecPtr segment;
	off_t offset;
	XLogRecPtr position; /* all up to here has been read */
	uint32 next_part;
	char *buffer;
	const char *problem; /* why the last read failed */
} TippyLogReader;

/* frame.c */
extern void tippy_frame_seal(TippyFrame *frame, char *bytes);
extern bool tippy_frame_parse_header(TippyFrame *frame, const char *bytes);
extern bool tippy_frame_verify(const TippyFrame *frame);
extern bool tippy_frame_parse(TippyFrame *frame, const char *bytes, size_t available);
extern void tippy_control_encode(const TippyLogControl *control, StringInfo out);
extern bool tippy_control_decode(TippyLogControl *control, StringInfo in, const char *path);

/* log.c */
extern bool tippy_log_read_control(TippyNodeId log, TippyLogControl *control);
extern void tippy_log_write_control(TippyNodeId log, const TippyLogControl *control);

extern void tippy_log_create(TippyLogWriter *writer, TippyNodeId log, XLogRecPtr base);
extern bool tippy_log_recover(TippyLogWriter *writer, TippyNodeId log);
extern bool tippy_log_append(TippyLogWriter *writer, const TippyFrame *frame);
extern void tippy_log_sync(TippyLogWriter *writer);
extern void tippy_log_close(TippyLogWriter *writer);

extern void tippy_log_begin_read(TippyLogReader *reader, TippyNodeId log, XLogRecPtr after);
extern bool tippy_log_seek(TippyLogReader *reader, XLogRecPtr segment, off_t offset);
extern bool tippy_log_read(TippyLogReader *reader, TippyFrame *frame);
extern void tippy_log_rewind(TippyLogReader *reader, const TippyLogReader *mark);
extern uint64 tippy_log_unread_bytes(const TippyLogReader *reader);
extern void tippy_log_end_read(TippyLogReader *reader);

extern XLogRecPtr tippy_log_first(TippyNodeId log);
extern bool tippy_log_has_entry(TippyNodeId log, XLogRecPtr position, XLogRecPtr last, bool if_unreadable);
extern bool tippy_log_is_overfull(TippyNodeId log, XLogRecPtr after);
extern void tippy_log_trim(TippyNodeId log, XLogRecPtr needed, XLogRecPtr must_keep);
extern void tippy_log_remove_segments(TippyNodeId log);
extern void tippy_log_remove(TippyNodeId log);
extern bool tippy_log_exists(TippyNodeId log);
extern void tippy_log_remove_database(Oid database);

#endif /* TIPPY_REPL_LOG_H */
