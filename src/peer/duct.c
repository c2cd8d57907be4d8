/*
 * duct.c
 *	  The queues between one link's backend and the peer worker.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "port/atomics.h"
#include "storage/ipc.h"
#include "storage/proc.h"
#include "storage/shmem.h"

#include "common/shared.h"
#include "peer/duct.h"
#include "peer/link.h"

#define REQUEST_QUEUE_SIZE ((Size) 32 * 1024)
#define REPLY_QUEUE_SIZE ((Size) 64 * 1024)

/* What must overtake the requests in the queue. */
typedef struct Signals
{
	pg_atomic_uint64 cancelled_through;
	pg_atomic_uint32 abandoned;
} Signals;

#define REQUEST_QUEUE_OFFSET MAXALIGN(sizeof(Signals))
#define REPLY_QUEUE_OFFSET (REQUEST_QUEUE_OFFSET + REQUEST_QUEUE_SIZE)
#define SEGMENT_SIZE (REPLY_QUEUE_OFFSET + REPLY_QUEUE_SIZE)

struct TippyDuct
{
	dsm_segment *segment;
	Signals *signals;
	shm_mq_handle *out;
	shm_mq_handle *in;
};

typedef struct Offer
{
	Oid database;
	dsm_handle segment;
} Offer;

typedef struct Listener
{
	Oid database; /* InvalidOid if the entry is free */
	Latch *latch;
} Listener;

/* Where backends find workers.  The lock guards the offers and the listeners. */
typedef struct Exchange
{
	pg_atomic_uint64 calls;
	pg_atomic_uint32 noffers; /* may be read without the lock */
	LWLock *lock;
	Listener *listeners;
	Offer offers[FLEXIBLE_ARRAY_MEMBER];
} Exchange;

static Exchange *exchange;

/* As many as PostgreSQL allows segments. */
static int
max_offers(void)
{
	return 64 + 5 * MaxBackends;
}

static Size
listeners_offset(void)
{
	return MAXALIGN(offsetof(Exchange, offers) + max_offers() * sizeof(Offer));
}

static Size
exchange_size(void)
{
	return listeners_offset() + max_worker_processes * sizeof(Listener);
}

static void
exchange_start(void *memory, LWLockPadded *locks)
{
	exchange = memory;
	pg_atomic_init_u64(&exchange->calls, 0);
	pg_atomic_init_u32(&exchange->noffers, 0);
	exchange->lock = &locks[0].lock;
	exchange->listeners = (Listener *) ((char *) memory + listeners_offset());
}

void
tippy_duct_init(void)
{
	static const TippySharedArea area = {"tippy peer", 1, exchange_size, exchange_start};

	tippy_shared_request(&area);
}

void
tippy_duct_count_call(void)
{
	pg_atomic_fetch_add_u64(&exchange->calls, 1);
}

uint64
tippy_link_calls(void)
{
	return pg_atomic_read_u64(&exchange->calls);
}

static shm_mq *
queue_at(dsm_segment *segment, Size offset)
{
	return (shm_mq *) ((char *) dsm_segment_address(segment) + offset);
}

/* Take one side of a segment's queues, for longer than the current transaction. */
static TippyDuct *
attach(dsm_segment *segment, Size out_offset, Size in_offset)
{
	TippyDuct *duct = palloc(sizeof(TippyDuct));

	duct->segment = segment;
	duct->signals = dsm_segment_address(segment);
	shm_mq_set_sender(queue_at(segment, out_offset), MyProc);
	shm_mq_set_receiver(queue_at(segment, in_offset), MyProc);
	duct->out = shm_mq_attach(queue_at(segment, out_offset), segment, NULL);
	duct->in = shm_mq_attach(queue_at(segment, in_offset), segment, NULL);
	dsm_pin_mapping(segment);
	return duct;
}

shm_mq_result
tippy_duct_send(TippyDuct *duct, const char *data, Size length)
{
	return shm_mq_send(duct->out, length, data, true, true);
}

/* The message stays valid until the next call.  It is not terminated by a zero. */
shm_mq_result
tippy_duct_receive(TippyDuct *duct, StringInfo message)
{
	Size length;
	void *data;
	shm_mq_result result = shm_mq_receive(duct->in, &length, &data, true);

	if (result == SHM_MQ_SUCCESS)
		*message = (StringInfoData){.data = data, .len = (int) length};
	return result;
}

void
tippy_duct_close(TippyDuct *duct)
{
	/* The other side is about to be woken, and must find this set. */
	pg_atomic_write_u32(&duct->signals->abandoned, 1);
	shm_mq_detach(duct->out);
	shm_mq_detach(duct->in);
	dsm_detach(duct->segment);
	pfree(duct);
}

/* The caller holds the lock. */
static void
remove_offer(uint32 index)
{
	exchange->offers[index] = exchange->offers[pg_atomic_sub_fetch_u32(&exchange->noffers, 1)];
}

static bool
withdraw(dsm_segment *segment)
{
	bool found = false;

	LWLockAcquire(exchange->lock, LW_EXCLUSIVE);
	for (uint32 i = 0; !found && i < pg_atomic_read_u32(&exchange->noffers); i++)
	{
		found = exchange->offers[i].segment == dsm_segment_handle(segment);
		if (found)
			remove_offer(i);
	}
	LWLockRelease(exchange->lock);
	return found;
}

bool
tippy_duct_withdraw(TippyDuct *duct)
{
	return withdraw(duct->segment);
}

/* At exit this runs before the queues' own callbacks, which wake the worker. */
static void
abandon(dsm_segment *segment, Datum unused)
{
	Signals *signals = dsm_segment_address(segment);

	pg_atomic_write_u32(&signals->abandoned, 1);
	withdraw(segment);
}

TippyDuct *
tippy_duct_offer(MemoryContext context)
{
	dsm_segment *segment = dsm_create(SEGMENT_SIZE, 0);
	Signals *signals = dsm_segment_address(segment);
	MemoryContext caller = MemoryContextSwitchTo(context);
	TippyDuct *duct;
	uint32 index;

	pg_atomic_init_u64(&signals->cancelled_through, 0);
	pg_atomic_init_u32(&signals->abandoned, 0);
	shm_mq_create(queue_at(segment, REQUEST_QUEUE_OFFSET), REQUEST_QUEUE_SIZE);
	shm_mq_create(queue_at(segment, REPLY_QUEUE_OFFSET), REPLY_QUEUE_SIZE);
	duct = attach(segment, REQUEST_QUEUE_OFFSET, REPLY_QUEUE_OFFSET);
	on_dsm_detach(segment, abandon, 0);
	MemoryContextSwitchTo(caller);

	LWLockAcquire(exchange->lock, LW_EXCLUSIVE);
	index = pg_atomic_read_u32(&exchange->noffers);
	if (index >= (uint32) max_offers())
		elog(ERROR, "more ducts are on offer than there can be segments");
	exchange->offers[index] = (Offer){MyDatabaseId, dsm_segment_handle(segment)};
	pg_atomic_write_u32(&exchange->noffers, index + 1);
	for (int i = 0; i < max_worker_processes; i++)
		if (exchange->listeners[i].database == MyDatabaseId)
			SetLatch(exchange->listeners[i].latch);
	LWLockRelease(exchange->lock);
	return duct;
}

void
tippy_duct_cancel(TippyDuct *duct, uint64 batch)
{
	PGPROC *worker;

	pg_atomic_write_u64(&duct->signals->cancelled_through, batch);
	worker = shm_mq_get_receiver(shm_mq_get_queue(duct->out));
	if (worker)
		SetLatch(&worker->procLatch);
}

static void
stop_listening(int code, Datum index)
{
	LWLockAcquire(exchange->lock, LW_EXCLUSIVE);
	exchange->listeners[DatumGetInt32(index)].database = InvalidOid;
	LWLockRelease(exchange->lock);
}

void
tippy_duct_listen(void)
{
	int index = 0;

	/* There is an entry for every background worker, so one is free. */
	LWLockAcquire(exchange->lock, LW_EXCLUSIVE);
	while (OidIsValid(exchange->listeners[index].database))
		index++;
	exchange->listeners[index] = (Listener){MyDatabaseId, MyLatch};
	LWLockRelease(exchange->lock);
	before_shmem_exit(stop_listening, Int32GetDatum(index));
}

/*
 * The lock is held while attaching, so that the backend finds either its offer
 * or a worker whose exit it will notice, and its segment cannot vanish.
 */
TippyDuct *
tippy_duct_accept(void)
{
	TippyDuct *duct = NULL;

	if (pg_atomic_read_u32(&exchange->noffers) == 0)
		return NULL;

	LWLockAcquire(exchange->lock, LW_EXCLUSIVE);
	for (uint32 i = 0; !duct && i < pg_atomic_read_u32(&exchange->noffers); i++)
	{
		if (exchange->offers[i].database == MyDatabaseId)
		{
			duct = attach(dsm_attach(exchange->offers[i].segment), REPLY_QUEUE_OFFSET, REQUEST_QUEUE_OFFSET);
			remove_offer(i);
		}
	}
	LWLockRelease(exchange->lock);
	return duct;
}

uint64
tippy_duct_cancelled_through(TippyDuct *duct)
{
	/* Whoever has seen a batch also sees the cancel that came before it. */
	pg_read_barrier();
	return pg_atomic_read_u64(&duct->signals->cancelled_through);
}

bool
tippy_duct_abandoned(TippyDuct *duct)
{
	return pg_atomic_read_u32(&duct->signals->abandoned) != 0;
}
