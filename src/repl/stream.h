/*
 * stream.h
 *	  The sender's connection to one follower.  Nothing here waits.
 */
#ifndef TIPPY_REPL_STREAM_H
#define TIPPY_REPL_STREAM_H

#include "repl/build.h"
#include "repl/state.h"

/* The most messages that may be unanswered. */
#define TIPPY_MAX_WINDOW 256

typedef enum TippyStreamPhase
{
	TIPPY_STREAM_DOWN,		 /* until retry_at */
	TIPPY_STREAM_CONNECTING, /* libpq is at work */
	TIPPY_STREAM_GREETING,	 /* hello is unanswered */
	TIPPY_STREAM_BUILDING,	 /* frames come from a builder */
	TIPPY_STREAM_LIVE		 /* frames come from the log */
} TippyStreamPhase;

/* What the sender knows of its own log in one round of its loop. */
typedef struct TippyRound
{
	TimestampTz now;
	TimestampTz wake_at; /* lowered by whoever has something to do by then */
	const char *database;
	uint64 epoch;
	uint64 tenure;
	bool may_build;
	XLogRecPtr birth;
	XLogRecPtr last;
	XLogRecPtr oldest_part;
	XLogRecPtr decoded;
	XLogRecPtr acknowledged;
	XLogRecPtr needed;
	bool log_is_ready; /* it holds all that a follower may have had before a crash */
	bool progress_wanted;
	bool hurried;
	TippyNodeSet synchronous;
} TippyRound;

typedef struct TippyStream
{
	TippyNodeId id;
	TippyStreamPhase phase;
	uint32 events; /* that the socket is to be watched for */
	int retry_ms;
	struct pg_conn *connection;

	/* The log that hello spoke of. */
	uint64 epoch;
	XLogRecPtr birth;

	TippyBuild *build;
	TippyLogReader reader;

	/* Counts of this connection's messages. */
	uint64 sent;
	uint64 answered;
	uint64 last_data;				 /* the latest that held frames */
	bool is_behind;					 /* the last one was full */
	uint64 window;					 /* how many may be unanswered */
	int64 sent_ms[TIPPY_MAX_WINDOW]; /* by number, in tippy_now_ms() */

	/* From the answers. */
	bool tried;		 /* there has been one, or a failure */
	bool regressed;	 /* it has lost some of what it had received */
	bool took_data;	 /* since the sender last looked */
	bool must_build; /* whatever they say */
	int lease_ms;
	int64 lease_end;
	XLogRecPtr snapshot;
	XLogRecPtr received;
	XLogRecPtr applied;
	TippyCopyState copy_state;
	int ask_ms; /* between questions about apply's progress */

	XLogRecPtr announced;
	XLogRecPtr proof; /* the copy counts once it has applied the log up to here */

	/* See send.c. */
	XLogRecPtr awaited_from; /* commits past here have waited for it */
	XLogRecPtr valid_from;	 /* its copy must be from a snapshot that is no older */
	uint64 stale_in;		 /* one more than the tenure that "valid_from" is for */

	TimestampTz sent_at;
	TimestampTz heard_at;
	TimestampTz retry_at;
	char *last_problem;
} TippyStream;

extern void tippy_stream_receive(TippyStream *stream, TippyRound *round, bool socket_ready);
extern void tippy_stream_send(TippyStream *stream, TippyRound *round);
extern void tippy_stream_close(TippyStream *stream);

#endif /* TIPPY_REPL_STREAM_H */
