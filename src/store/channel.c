/*
 * channel.c
 *	  Requests to the storage worker, and their replies.
 *
 * A channel is a mailbox in shared memory with a thread of the worker behind
 * it.  A backend borrows one for a single exchange.  Threads cannot use
 * latches, so both sides wake each other with semaphores.
 *
 *		FREE -> FILLING -> SENT -> ANSWERED -> FREE		by backend, backend, thread, backend
 *							 `---> ABANDONED -> FREE	by backend, thread
 *
 * A request that is sent while the worker is down waits for the next worker.
 */
#include "postgres.h"

#include "port/atomics.h"
#include "storage/ipc.h"
#include "utils/memutils.h"
#include "utils/wait_event.h"

#include "common/shared.h"
#include "common/waits.h"
#include "store/hooks.h"
#include "store/internal.h"

/* Signals end a wait at once; this is for those that come just before it. */
#define WAIT_STEP_MS 50

enum
{
	FREE,
	FILLING,
	SENT,
	ANSWERED,
	ABANDONED
};

typedef struct Channel
{
	pg_atomic_uint32 state;
	pg_atomic_uint64 calls;
	sem_t sent;
	sem_t answered;
	TippyStoreRequest request;
	TippyStoreReply reply;
	char input[TIPPY_REQUEST_MAX];
	char output[TIPPY_REPLY_MAX];
} Channel;

typedef struct Channels
{
	sem_t free; /* counts the free channels */
	Channel each[TIPPY_CHANNELS];
} Channels;

static Channels *channels;

static Size
channels_size(void)
{
	return sizeof(Channels);
}

static void
start_channels(void *memory, LWLockPadded *locks)
{
	int failed;

	channels = memory;
	failed = sem_init(&channels->free, true, TIPPY_CHANNELS);
	for (int i = 0; i < TIPPY_CHANNELS; i++)
	{
		Channel *channel = &channels->each[i];

		pg_atomic_init_u32(&channel->state, FREE);
		pg_atomic_init_u64(&channel->calls, 0);
		failed |= sem_init(&channel->sent, true, 0) | sem_init(&channel->answered, true, 0);
	}
	if (failed)
		elog(FATAL, "could not create semaphore: %m");
}

void
tippy_channel_init(void)
{
	static const TippySharedArea area = {"tippy channels", 0, channels_size, start_channels};

	tippy_shared_request(&area);
}

static bool
change_state(Channel *channel, uint32 from, uint32 to)
{
	return pg_atomic_compare_exchange_u32(&channel->state, &from, to);
}

static void
release(Channel *channel)
{
	pg_atomic_exchange_u32(&channel->state, FREE);
	sem_post(&channels->free);
}

static void
abandon(int code, Datum argument)
{
	Channel *channel = (Channel *) DatumGetPointer(argument);

	if (!change_state(channel, SENT, ABANDONED))
		release(channel);
}

static bool
await(sem_t *semaphore)
{
	bool posted;

	pgstat_report_wait_start(tippy_wait_event(TIPPY_WAIT_STORE));
	posted = tippy_semaphore_wait(semaphore, WAIT_STEP_MS);
	pgstat_report_wait_end();
	return posted;
}

/* Prefers low numbers, whose threads and buffers are warm. */
static Channel *
borrow(TippyWait *wait, bool needs_writes)
{
	while (sem_trywait(&channels->free) != 0 && !await(&channels->free))
		tippy_wait_check(wait, needs_writes);
	for (int i = 0;; i = (i + 1) % TIPPY_CHANNELS)
		if (change_state(&channels->each[i], FREE, FILLING))
			return &channels->each[i];
}

static void
check_or_abandon(Channel *channel, TippyWait *wait, bool needs_writes)
{
	PG_ENSURE_ERROR_CLEANUP(abandon, PointerGetDatum(channel));
	tippy_wait_check(wait, needs_writes);
	PG_END_ENSURE_ERROR_CLEANUP(abandon, PointerGetDatum(channel));
}

static const TippyStoreReply *
exchange(const TippyStoreRequest *request)
{
	static TippyStoreReply reply;
	bool needs_writes = request->operation == TIPPY_OP_MEASURE;
	TippyWait wait = {0};
	Channel *channel;

	Assert(request->size <= TIPPY_REQUEST_MAX);
	if (reply.out.data == NULL)
		reply.out.data = MemoryContextAlloc(TopMemoryContext, TIPPY_REPLY_MAX);
	tippy_worker_need();

	channel = borrow(&wait, needs_writes);
	channel->request = *request;
	if (request->size > 0)
		memcpy(channel->input, request->entries, request->size);
	pg_atomic_fetch_add_u64(&channel->calls, 1);
	change_state(channel, FILLING, SENT);
	sem_post(&channel->sent);

	/* The state decides; a semaphore may carry a post from an earlier exchange. */
	do
	{
		if (!await(&channel->answered))
			check_or_abandon(channel, &wait, needs_writes);
	} while (pg_atomic_read_u32(&channel->state) != ANSWERED);
	pg_read_barrier();

	reply.error.fault = channel->reply.error.fault;
	if (reply.error.fault != TIPPY_FAULT_NONE)
		reply.error = channel->reply.error;
	reply.ticket = channel->reply.ticket;
	reply.yes = channel->reply.yes;
	reply.out.size = channel->reply.out.size;
	memcpy(reply.out.data, channel->output, reply.out.size);
	release(channel);
	return &reply;
}

/*
 * Have the worker serve a request, and raise its error if it fails.  The reply
 * is valid until the next call.  A request that is cancelled may still be served.
 */
const TippyStoreReply *
tippy_channel_call(const TippyStoreRequest *request)
{
	const TippyStoreReply *reply;

	for (reply = exchange(request); tippy_waits_out(&reply->error); reply = exchange(request))
		tippy_wait_nap(&(TippyWait){0}, WAIT_STEP_MS);
	if (reply->error.fault != TIPPY_FAULT_NONE)
		tippy_report_fault(ERROR, request->operation == TIPPY_OP_SYNC ? "write to" : "read from", &reply->error);
	return reply;
}

/* Serve the request in a channel, or else sleep until there may be one. */
void
tippy_channel_serve(int number, void (*serve)(const TippyStoreRequest *request, TippyStoreReply *reply))
{
	Channel *channel = &channels->each[number];
	uint32 state = pg_atomic_read_u32(&channel->state);

	if (state != SENT && state != ABANDONED)
	{
		sem_wait(&channel->sent);
		return;
	}
	pg_read_barrier();

	channel->request.entries = channel->input;
	channel->reply.error.fault = TIPPY_FAULT_NONE;
	channel->reply.out = (TippyEngineBuffer){channel->output, 0, sizeof(channel->output)};
	if (state == SENT)
		serve(&channel->request, &channel->reply);

	if (change_state(channel, SENT, ANSWERED))
		sem_post(&channel->answered);
	else
		release(channel);
}

void
tippy_channel_wake(int number)
{
	sem_post(&channels->each[number].sent);
}

uint64
tippy_channel_calls(void)
{
	uint64 calls = 0;

	for (int i = 0; i < TIPPY_CHANNELS; i++)
		calls += pg_atomic_read_u64(&channels->each[i].calls);
	return calls;
}
