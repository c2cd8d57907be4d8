/*
 * queue.c
 *	  The shared write buffer: entries on their way to LevelDB.
 *
 * It is a ring of records, each a word with its size and then its entries.  A
 * backend claims room by advancing the head, copies without a lock, and stores
 * the size last.  The worker's writer thread takes records from the tail, stops
 * at a size that is still zero, and zeroes what it has written to LevelDB.
 * Nothing between the claim and the size can fail, and the death of a process
 * resets shared memory, so no record stays unfinished.
 *
 * A bit of the head closes the queue, in one step with respect to all claims.
 * It is open only while the worker holds back checkpoints; see worker.c.
 */
#include "postgres.h"

#include "access/xlogutils.h"
#include "miscadmin.h"
#include "port/atomics.h"

#include "common/shared.h"
#include "store/internal.h"
#include "store/mapping.h"

#define CLOSED UINT64CONST(1)
#define WORD sizeof(pg_atomic_uint64)

/* The writer looks by itself now and then; backends ring each time that so much has gathered. */
#define BELL_INTERVAL (128 * 1024)

/* Records of this size, which bulk loads and sweeps make, leave a quarter of the ring to the other writers. */
#define BULK_SIZE ((Size) 32 * 1024)

typedef struct Queue
{
	pg_atomic_uint64 head;
	char head_line[PG_CACHE_LINE_SIZE];
	pg_atomic_uint64 tail;
	pg_atomic_uint64 stalls;
	sem_t bell;
	char tail_line[PG_CACHE_LINE_SIZE];
	char ring[FLEXIBLE_ARRAY_MEMBER];
} Queue;

static Queue *queue;
static Size ring_size;
static TippyMapping mapping;

static Size
queue_size(void)
{
	return offsetof(Queue, ring) + tippy_queue_bytes();
}

static void
start_queue(void *memory, LWLockPadded *locks)
{
	queue = memory;
	ring_size = tippy_queue_bytes();
	tippy_mapping_init(&mapping, queue->ring, ring_size);
	pg_atomic_init_u64(&queue->head, CLOSED);
	pg_atomic_init_u64(&queue->tail, 0);
	pg_atomic_init_u64(&queue->stalls, 0);
	if (sem_init(&queue->bell, true, 0) != 0)
		elog(FATAL, "could not create semaphore: %m");
}

void
tippy_queue_init(void)
{
	static const TippySharedArea area = {"tippy queue", 0, queue_size, start_queue};

	tippy_shared_request(&area);
}

static pg_atomic_uint64 *
word_at(uint64 position)
{
	return (pg_atomic_uint64 *) (queue->ring + position % ring_size);
}

static Size
record_size(Size size)
{
	return WORD + TYPEALIGN(WORD, size);
}

/* How much of a stretch of the ring lies before its end. */
static Size
before_wrap(uint64 position, Size size)
{
	return Min(size, ring_size - position % ring_size);
}

/* Redo needs no open queue, for it syncs by itself before every restartpoint. */
static uint64
claim(Size size)
{
	TippyWait wait = {0};
	Size room = size < BULK_SIZE ? ring_size : ring_size - ring_size / 4;
	bool stalled = false;

	for (;;)
	{
		uint64 tail = pg_atomic_read_u64(&queue->tail);
		uint64 head = pg_atomic_read_u64(&queue->head);
		bool fits = (head & ~CLOSED) + size <= tail + room;

		if (fits && (InRecovery || (head & CLOSED) == 0))
		{
			if (pg_atomic_compare_exchange_u64(&queue->head, &head, head + size))
				return head & ~CLOSED;
			continue;
		}
		if (!fits && !stalled)
		{
			stalled = true;
			pg_atomic_fetch_add_u64(&queue->stalls, 1);
			sem_post(&queue->bell);
		}
		tippy_wait_nap(&wait, 1);
	}
}

static void
push_record(const char *entries, Size size)
{
	uint64 start = claim(record_size(size));
	Size first = before_wrap(start + WORD, size);

	tippy_mapping_prepare(&mapping, word_at(start + WORD), first);
	memcpy(word_at(start + WORD), entries, first);
	memcpy(queue->ring, entries + first, size - first);
	pg_write_barrier();
	pg_atomic_write_u64(word_at(start), size);

	if (start / BELL_INTERVAL != (start + record_size(size)) / BELL_INTERVAL)
		sem_post(&queue->bell);
}

/* Wait for room and add entries.  After an error, some of them may have been added. */
void
tippy_queue_push(const char *entries, Size size)
{
	const char *end = entries + size;

	tippy_worker_need();
	while (entries < end)
	{
		const char *cut = entries;

		while (cut < end)
		{
			TippyEntry entry;
			const char *next = tippy_entry_read(cut, &entry);

			if (next - entries > TIPPY_QUEUE_RECORD_MAX)
				break;
			cut = next;
		}
		if (cut == entries)
			elog(ERROR, "entry is too large for the write buffer");
		push_record(entries, cut - entries);
		entries = cut;
	}

	/* Without a worker nothing holds back checkpoints, so nothing may wait for one. */
	if (!IsUnderPostmaster && !InRecovery)
		tippy_store_flush();
}

/* Copy the finished records at the tail, and return where they end. */
uint64
tippy_queue_peek(TippyEngineBuffer *out)
{
	uint64 at = tippy_queue_tail();
	uint64 head = tippy_queue_head();

	for (out->size = 0; at < head;)
	{
		Size size = pg_atomic_read_u64(word_at(at));
		Size first = before_wrap(at + WORD, size);

		if (size == 0 || out->size + size > out->capacity)
			break;
		pg_read_barrier();
		memcpy(out->data + out->size, word_at(at + WORD), first);
		memcpy(out->data + out->size + first, queue->ring, size - first);
		out->size += size;
		at += record_size(size);
	}
	return at;
}

void
tippy_queue_pop(uint64 end)
{
	uint64 tail = tippy_queue_tail();
	Size first = before_wrap(tail, end - tail);

	memset(word_at(tail), 0, first);
	memset(queue->ring, 0, end - tail - first);
	pg_memory_barrier();
	pg_atomic_write_u64(&queue->tail, end);
}

void
tippy_queue_set_open(bool open)
{
	if (open)
		pg_atomic_fetch_and_u64(&queue->head, ~CLOSED);
	else
		pg_atomic_fetch_or_u64(&queue->head, CLOSED);
}

bool
tippy_queue_is_open(void)
{
	return (pg_atomic_read_u64(&queue->head) & CLOSED) == 0;
}

uint64
tippy_queue_head(void)
{
	return pg_atomic_read_u64(&queue->head) & ~CLOSED;
}

uint64
tippy_queue_tail(void)
{
	return pg_atomic_read_u64(&queue->tail);
}

sem_t *
tippy_queue_bell(void)
{
	return &queue->bell;
}

uint64
tippy_queue_stalls(void)
{
	return pg_atomic_read_u64(&queue->stalls);
}
