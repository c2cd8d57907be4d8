/*
 * service.c
 *	  The threads of the storage worker.
 *
 * The writer empties the queue into the engine, the keeper makes the points
 * that checkpoints wait for, and each channel has a thread.  So the worker's
 * main thread never waits for a disk.  These threads touch shared memory but
 * call nothing of PostgreSQL's, and run with all signals blocked.
 */
#include "postgres.h"

#include <pthread.h>
#include <signal.h>
#include <time.h>

#include "miscadmin.h"
#include "port/atomics.h"
#include "utils/memutils.h"

#include "store/hooks.h"
#include "store/internal.h"

#define BATCH_SIZE ((Size) 1024 * 1024)
#define WRITER_NAP_MS 200
#define KEEPER_NAP_MS 500
#define RETRY_PAUSE_US 200000L
#define HEALTH_CHECK_MS 100
#define STOP_TIMEOUT_S 30

TippyEngine *(*tippy_engine_open_hook)(const TippyEngineOptions *options, TippyEngineError *error) = tippy_engine_open;

static TippyEngine *engine;
static pthread_t threads[TIPPY_CHANNELS + 2];
static int nthreads;
static pg_atomic_uint32 stopping;

/* Signalled when the tail of the queue moves. */
static pthread_mutex_t tail_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t tail_moved = PTHREAD_COND_INITIALIZER;

static sem_t keeper_bell;
static pg_atomic_uint64 wanted_position;
static pg_atomic_uint64 synced_position;

static bool
is_stopping(void)
{
	return pg_atomic_read_u32(&stopping) != 0;
}

static void *
run_writer(void *buffer)
{
	TippyEngineBuffer batch = {buffer, 0, BATCH_SIZE};
	TippyEngineError error;

	while (!is_stopping())
	{
		uint64 end = tippy_queue_peek(&batch);

		if (batch.size == 0)
			tippy_semaphore_wait(tippy_queue_bell(), end < tippy_queue_head() ? 1 : WRITER_NAP_MS);
		else if (tippy_engine_write(engine, batch.data, batch.size, &error))
		{
			pthread_mutex_lock(&tail_mutex);
			tippy_queue_pop(end);
			pthread_cond_broadcast(&tail_moved);
			pthread_mutex_unlock(&tail_mutex);
		}
		else
			nanosleep(&(struct timespec){.tv_nsec = RETRY_PAUSE_US * 1000}, NULL);
	}
	return NULL;
}

/* Wait until the engine has all that is in the queue now, unless it cannot write. */
static bool
drain(TippyEngineError *error)
{
	uint64 head = tippy_queue_head();
	bool healthy = true;

	if (tippy_queue_tail() >= head)
		return true;

	sem_post(tippy_queue_bell());
	pthread_mutex_lock(&tail_mutex);
	while (healthy && tippy_queue_tail() < head)
	{
		struct timespec until = tippy_monotonic_after(HEALTH_CHECK_MS);

		if (pthread_cond_clockwait(&tail_moved, &tail_mutex, CLOCK_MONOTONIC, &until) == 0)
			continue;

		/* The writer is leaving, and the request stays for the next worker. */
		if (is_stopping())
		{
			pthread_mutex_unlock(&tail_mutex);
			pthread_exit(NULL);
		}
		healthy = tippy_engine_is_healthy(engine, error);
	}
	pthread_mutex_unlock(&tail_mutex);
	return healthy;
}

static void *
run_keeper(void *unused)
{
	TippyEngineError error;

	while (!is_stopping())
	{
		uint64 position = pg_atomic_read_u64(&wanted_position);

		/* The engine remembers a failure, and the next round tries again. */
		pg_memory_barrier();
		if (position == pg_atomic_read_u64(&synced_position))
			tippy_engine_release(engine, &error);
		else if (drain(&error) && tippy_engine_sync(engine, position, &error))
			pg_atomic_exchange_u64(&synced_position, position);
		tippy_semaphore_wait(&keeper_bell, KEEPER_NAP_MS);
	}
	return NULL;
}

/* What the engine lacks may still be in the queue, though the cache has lost it. */
static void
serve_get(const TippyStoreRequest *request, TippyStoreReply *reply)
{
	if (!tippy_engine_get(engine, request->entries, request->size, &reply->out, &reply->error) ||
		!tippy_has_absent(reply->out.data, reply->out.size))
		return;
	reply->out.size = 0;
	if (drain(&reply->error))
		tippy_engine_get(engine, request->entries, request->size, &reply->out, &reply->error);
}

static void
serve(const TippyStoreRequest *request, TippyStoreReply *reply)
{
	TippyEngineError *error = &reply->error;
	TippyEngineStats stats;

	switch (request->operation)
	{
		case TIPPY_OP_GET:
			serve_get(request, reply);
			reply->ticket = tippy_engine_generation(engine);
			break;
		case TIPPY_OP_TABLES:
			tippy_engine_tables(engine, request->number, &reply->out, &reply->ticket, &reply->yes, error);
			break;
		case TIPPY_OP_SCAN:
		case TIPPY_OP_GLANCE:
			if (request->operation == TIPPY_OP_GLANCE || drain(error))
				tippy_engine_scan(engine, request->entries, request->with_data, request->number, &reply->out,
								  &reply->yes, error);
			break;
		case TIPPY_OP_MEASURE:
			if (drain(error))
				tippy_engine_measure(engine, request->entries, request->size, &reply->out, error);
			break;
		case TIPPY_OP_SYNC:
			if (drain(error))
				tippy_engine_sync(engine, request->number, error);
			break;
		case TIPPY_OP_CHECK:
			tippy_engine_check(engine, error);
			break;
		case TIPPY_OP_COMPACT:
			if (drain(error))
				tippy_engine_compact(engine, request->entries, &reply->ticket, error);
			break;
		case TIPPY_OP_COMPACTED:
			tippy_engine_compacted(engine, request->number, &reply->yes, error);
			break;
		case TIPPY_OP_STATS:
			if (tippy_engine_stats(engine, &stats, error))
			{
				memcpy(reply->out.data, &stats, sizeof(stats));
				reply->out.size = sizeof(stats);
			}
			break;
	}
}

static void *
run_channel(void *number)
{
	while (!is_stopping())
		tippy_channel_serve(*(const int *) number, serve);
	return NULL;
}

static int
start_thread(void *(*run)(void *), void *argument)
{
	return pthread_create(&threads[nthreads++], NULL, run, argument);
}

/* Open the engine and start the threads.  A failure is fatal. */
void
tippy_service_start(void)
{
	static int numbers[TIPPY_CHANNELS];
	TippyEngineOptions options = tippy_engine_options();
	void *batch = MemoryContextAlloc(TopMemoryContext, BATCH_SIZE);
	TippyEngineError error;
	sigset_t all;
	sigset_t before;
	int failure;

	pg_atomic_init_u32(&stopping, 0);
	pg_atomic_init_u64(&wanted_position, TIPPY_POSITION_SAME);
	pg_atomic_init_u64(&synced_position, TIPPY_POSITION_SAME);
	sem_init(&keeper_bell, false, 0);

	/* Threads inherit the mask, LevelDB's too. */
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	engine = tippy_engine_open_hook(&options, &error);
	if (engine == NULL)
	{
		pthread_sigmask(SIG_SETMASK, &before, NULL);
		tippy_status_publish(&error);
		tippy_report_fault(FATAL, "open", &error);
	}

	failure = start_thread(run_writer, batch);
	if (failure == 0)
		failure = start_thread(run_keeper, NULL);
	for (int i = 0; i < TIPPY_CHANNELS && failure == 0; i++)
	{
		numbers[i] = i;
		failure = start_thread(run_channel, &numbers[i]);
	}
	pthread_sigmask(SIG_SETMASK, &before, NULL);

	/* Those that did start may already have taken entries from the queue. */
	errno = failure;
	if (failure != 0)
		ereport(PANIC, (errcode(ERRCODE_INSUFFICIENT_RESOURCES), errmsg("could not start a thread for tippy: %m")));
}

/* Empty the queue, end the threads, and make a last point at the given position. */
bool
tippy_service_stop(uint64 position, TippyEngineError *error)
{
	struct timespec until;

	if (!drain(error))
		return false;

	pg_atomic_exchange_u32(&stopping, 1);
	sem_post(tippy_queue_bell());
	sem_post(&keeper_bell);
	for (int i = 0; i < TIPPY_CHANNELS; i++)
		tippy_channel_wake(i);

	clock_gettime(CLOCK_REALTIME, &until);
	until.tv_sec += STOP_TIMEOUT_S;
	for (int i = 0; i < nthreads; i++)
	{
		if (pthread_timedjoin_np(threads[i], NULL, &until) != 0)
		{
			*error = (TippyEngineError){TIPPY_FAULT_IO, "LevelDB does not answer"};
			tippy_engine_is_healthy(engine, error);
			return false;
		}
	}
	return tippy_engine_sync(engine, position, error);
}

/* Have all that is in the queue now made durable, without waiting for that. */
void
tippy_service_request_sync(uint64 position)
{
	if (pg_atomic_exchange_u64(&wanted_position, position) != position)
		sem_post(&keeper_bell);
}

uint64
tippy_service_synced(void)
{
	return pg_atomic_read_u64(&synced_position);
}

bool
tippy_service_is_healthy(TippyEngineError *error)
{
	return tippy_engine_is_healthy(engine, error);
}
