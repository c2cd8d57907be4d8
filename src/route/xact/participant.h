/*
 * participant.h
 *	  The parts of the current transaction that run on other nodes.
 */
#ifndef TIPPY_PARTICIPANT_H
#define TIPPY_PARTICIPANT_H

#include "datatype/timestamp.h"
#include "lib/stringinfo.h"

#include "cluster/cluster.h"
#include "common/watch.h"

/*
 * One batch of commands sent to a participant, and its answer.  It belongs to
 * the memory context in which it was sent; deleting that drops the answer.
 */
typedef struct TippyExchange TippyExchange;

#define TIPPY_EXCHANGE_NOTICES 0x01	   /* pass the peer's notices on to the client */
#define TIPPY_EXCHANGE_READ_AHEAD 0x02 /* for a cursor that may outlive the savepoint */
#define TIPPY_EXCHANGE_COMMITS 0x04	   /* its last command commits the far transaction */
#define TIPPY_EXCHANGE_ALONE 0x08	   /* a READ COMMITTED read, which need not outlast its batch */

/* The first byte of each row that tippy.serve() returns. */
#define TIPPY_MESSAGE_PART 'p'	/* more follow */
#define TIPPY_MESSAGE_READ 'r'	/* the last; the far transaction has not written */
#define TIPPY_MESSAGE_WROTE 'w' /* the last; it has */

/*
 * Send tippy.serve(request), then the command "then"; either may be NULL.
 * The far transaction and its savepoints are opened as needed.
 */
extern TippyExchange *tippy_exchange_send(TippyNodeId node, const StringInfoData *request, const char *then, int flags);

/* If not zero, what is sent belongs to this level of savepoints, and not to the current one. */
extern int tippy_sending_level;

/*
 * Wait for the next message, which is valid until the next call.  Returns
 * false once the batch has succeeded, and raises the error if it has failed.
 */
extern bool tippy_exchange_next(TippyExchange *exchange, StringInfo message);

/* Have the message just given out, as far as it has been read, last as long as the exchange. */
extern StringInfo tippy_exchange_keep(TippyExchange *exchange, const StringInfoData *message);

/* Wait for the end of the batch without raising; an interrupt only ends the wait. */
extern bool tippy_exchange_succeeds(TippyExchange *exchange, TimestampTz deadline);

extern void tippy_exchange_free(TippyExchange *exchange);

/* Keep the node's transaction until this level of savepoints ends. */
extern void tippy_participant_keep(TippyNodeId node, int level);

/* The nodes that the transaction has used, and those among them where it wrote. */
extern TippyNodeSet tippy_participants(void);
extern TippyNodeSet tippy_participants_written(void);

/* Armed when the transaction first uses another node. */
extern TippyWatch tippy_participants_watch;

/* The node that has committed for this transaction, if one has. */
extern TippyNodeId tippy_participant_committed(void);

/* Send a command outside any far transaction, after PREPARE TRANSACTION. */
extern TippyExchange *tippy_participant_finish(TippyNodeId node, const char *command);

/* These two never wait.  Releasing rolls back whatever is still open. */
extern void tippy_participants_end_savepoint(bool commit);
extern void tippy_participants_release(void);

/* Times that this backend has waited for answers after sending. */
extern uint64 tippy_round_trips;

#endif /* TIPPY_PARTICIPANT_H */
