/*
 * reply.h
 *	  Replies on their way from the peer worker to a backend.
 *
 * A message holds as many replies as were at hand:
 *
 *	  message = (kind:byte length:int32 body)*
 *	  body	  = value							 for a row
 *			  | (code:byte text '\0')*			 for a notice or an error, with libpq's field codes
 *			  | cause:byte unsent:byte why '\0'	 for a broken link
 */
#ifndef TIPPY_REPLY_H
#define TIPPY_REPLY_H

#include "libpq-fe.h"

#include "peer/link.h"

typedef enum TippyLinkFault
{
	TIPPY_FAULT_UNREACHABLE,
	TIPPY_FAULT_LOST,
	TIPPY_FAULT_ALL_LENT,
	TIPPY_FAULT_CANCELLED,
	TIPPY_FAULT_NO_WORKER
} TippyLinkFault;

/* Returns false, having put nothing, if the value does not fit in a message. */
extern bool tippy_reply_put_row(StringInfo message, const PGresult *result);
extern void tippy_reply_put_report(StringInfo message, TippyReplyKind kind, const PGresult *result);
extern void tippy_reply_put_end(StringInfo message);
extern void tippy_reply_put_broken(StringInfo message, TippyLinkFault fault, bool unsent, const char *why);

/* Read the reply at the message's cursor, which came over a link to "node". */
extern void tippy_reply_get(StringInfo message, TippyNodeId node, TippyReply *reply);

#endif /* TIPPY_REPLY_H */
