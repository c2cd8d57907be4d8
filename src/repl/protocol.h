/*
 * protocol.h
 *	  What a sender and a follower say to each other.
 *
 * Each message is the argument of a call of tippy.receive(), in a pipeline.
 *
 *		hello	u8 'H', u8 version, u8 source's id, source's name, target's name,
 *				u64 epoch, u64 system identifier, u64 birth of the log,
 *				u64 end of the source's WAL
 *		data	u8 'D', u64 tenure, u64 acknowledged, u64 needed, and any number of frames
 *		answer	u8 TippyCopyState, u64 received, u64 applied,
 *				u64 position of the snapshot that the copy began with,
 *				u32 milliseconds of the lease, from when the message was sent
 *
 * Hello comes first.  What an answer calls received is durable.  The first frame
 * of a snapshot makes the follower discard its log.  Any error ends the session.
 */
#ifndef TIPPY_REPL_PROTOCOL_H
#define TIPPY_REPL_PROTOCOL_H

#include "cluster/protocol.h"

#define TIPPY_MESSAGE_HELLO 'H'
#define TIPPY_MESSAGE_DATA 'D'

/* The error by which a follower says that it holds commits which the source lacks. */
#define TIPPY_SQLSTATE_LOST_COMMITS "55T01"

#define TIPPY_ANSWER_SIZE 29

#endif /* TIPPY_REPL_PROTOCOL_H */
