/*
 * duct.h
 *	  The queues between one link's backend and the peer worker.
 *
 * A duct is a dynamic shared memory segment with a queue each way.  The
 * backend makes it and offers it; the worker of its database accepts it.
 * Either side ends it by closing it, as it also does by exiting.
 *
 * A request is one message:
 *
 *	  request = 'B' node:int32 command*  |  'R'
 *	  command = length:int32 sql '\0' length:int32 argument
 *
 * 'B' is a batch; an argument's length is -1 if there is none.  'R' releases
 * the link, and is sent only when every batch has been answered, so that the
 * duct can serve the backend's next link.  reply.h describes the other way.
 */
#ifndef TIPPY_DUCT_H
#define TIPPY_DUCT_H

#include "lib/stringinfo.h"
#include "storage/shm_mq.h"

#define TIPPY_REQUEST_BATCH 'B'
#define TIPPY_REQUEST_RELEASE 'R'

typedef struct TippyDuct TippyDuct;

extern void tippy_duct_init(void);

/* For both sides.  Neither call waits; after SHM_MQ_WOULD_BLOCK, send the same message again. */
extern shm_mq_result tippy_duct_send(TippyDuct *duct, const char *data, Size length);
extern shm_mq_result tippy_duct_receive(TippyDuct *duct, StringInfo message);
extern void tippy_duct_close(TippyDuct *duct);

/* For the backend.  "withdraw" is true if the worker had not accepted the offer, and now never will. */
extern TippyDuct *tippy_duct_offer(MemoryContext context);
extern bool tippy_duct_withdraw(TippyDuct *duct);

/* Ask for the batches up to this one, counting the duct's first as 1, to be cancelled. */
extern void tippy_duct_cancel(TippyDuct *duct, uint64 batch);

/* For the worker.  "accept" returns NULL if there is no offer. */
extern void tippy_duct_listen(void);
extern TippyDuct *tippy_duct_accept(void);
extern uint64 tippy_duct_cancelled_through(TippyDuct *duct);
extern bool tippy_duct_abandoned(TippyDuct *duct);

extern void tippy_duct_count_call(void);

#endif /* TIPPY_DUCT_H */
