/*
 * ledger.c
 *	  Tell whether snapshots on several nodes see half of a commit.
 *
 * The parts of a distributed commit become visible one node at a time.  Each
 * node lists the parts that are in progress or ended lately, and reports with
 * a snapshot which of them it sees.  A reader compares the reports.
 *
 * A commit that two nodes list must look the same on both.  If A lists it and
 * B does not, it has either not reached B, or left B's list.  Every part is
 * entered before any part commits; so if the commit ended on A before the
 * reader began, it had reached B by then, and has left B's list.  That means
 * it is visible on B, provided that whatever left B's list did so before the
 * reader began.  Any other case counts as a disagreement.
 *
 * A report:
 *
 *		int64	age of the newest end that is not listed
 *		int32	count
 *		count times: int64 id, int64 nodes, int8 visible, int64 age of its end
 *
 * Ages are in microseconds.  They, and not times, cross between nodes, and are
 * taken to date from their arrival, which errs toward disagreement.
 */
#include "postgres.h"

#include <time.h>

#include "access/transam.h"
#include "access/twophase.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "storage/latch.h"
#include "storage/procarray.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

#include "common/compat.h"
#include "common/shared.h"
#include "route/ledger.h"

/* Ended parts that are kept, at least, and for how long, at most. */
#define ENDED_PARTS 512
#define KEEP_ENDED_US (SECS_PER_MINUTE * USECS_PER_SEC)

/* How far a report reaches back beyond its reader's age: time for the trip. */
#define REPORT_MARGIN_US (3 * USECS_PER_SEC)

#define LONGEST_PAUSE_US (2 * USECS_PER_SEC)

typedef struct Part
{
	Oid database;
	TransactionId xid;
	TippyCommitId id;
	TippyNodeSet nodes;
	TippyInstant ended; /* when it was first found committed; 0 until then */
} Part;

typedef struct Ledger
{
	TippyInstant forgotten; /* the newest end of a part that has been removed */
	TippyInstant paused_until;
	int count;
	Part parts[FLEXIBLE_ARRAY_MEMBER];
} Ledger;

typedef struct ReportedPart
{
	TippyCommitId id;
	TippyNodeSet nodes;
	bool visible;
	TippyInstant ended; /* no later than this */
} ReportedPart;

struct TippyReport
{
	TippyInstant unlisted; /* what is not listed ended no later than this */
	int count;
	ReportedPart parts[FLEXIBLE_ARRAY_MEMBER]; /* by id */
};

static Ledger *ledger;
static LWLock *ledger_lock;

TippyInstant
tippy_instant_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * USECS_PER_SEC + now.tv_nsec / 1000;
}

static int
capacity(void)
{
	return MaxBackends + max_prepared_xacts + ENDED_PARTS;
}

static Size
ledger_size(void)
{
	return offsetof(Ledger, parts) + capacity() * sizeof(Part);
}

static void
start_ledger(void *memory, LWLockPadded *locks)
{
	ledger = memory;
	ledger->forgotten = tippy_instant_now();
	ledger_lock = &locks[0].lock;
}

void
tippy_ledger_init(void)
{
	static const TippySharedArea area = {"tippy ledger", 1, ledger_size, start_ledger};

	tippy_shared_request(&area);
}

static void
remove_part(Part *part)
{
	ledger->forgotten = Max(ledger->forgotten, part->ended);
	*part = ledger->parts[--ledger->count];
}

/* The caller holds the lock exclusively. */
static void
notice_ends(void)
{
	for (int i = ledger->count - 1; i >= 0; i--)
	{
		Part *part = &ledger->parts[i];

		if (part->ended != 0 || TransactionIdIsInProgress(part->xid))
			continue;
		if (TransactionIdDidCommit(part->xid))
			part->ended = tippy_instant_now();
		else
			remove_part(part);
	}
}

static void
remove_oldest(void)
{
	Part *oldest = NULL;

	for (Part *part = ledger->parts; part < ledger->parts + ledger->count; part++)
		if (part->ended != 0 && (oldest == NULL || part->ended < oldest->ended))
			oldest = part;
	if (oldest == NULL)
		elog(ERROR, "the ledger is full of transactions in progress");
	remove_part(oldest);
}

static Part *
find_part(TippyCommitId id)
{
	for (Part *part = ledger->parts; part < ledger->parts + ledger->count; part++)
		if (part->id == id && part->database == MyDatabaseId)
			return part;
	return NULL;
}

void
tippy_ledger_add(TippyCommitId id, TippyNodeSet nodes, TransactionId xid)
{
	LWLockAcquire(ledger_lock, LW_EXCLUSIVE);
	notice_ends();
	if (find_part(id) == NULL)
	{
		if (ledger->count == capacity())
			remove_oldest();
		ledger->parts[ledger->count++] = (Part){.database = MyDatabaseId, .xid = xid, .id = id, .nodes = nodes};
	}
	LWLockRelease(ledger_lock);
}

void
tippy_ledger_tidy(void)
{
	TippyInstant too_old = tippy_instant_now() - KEEP_ENDED_US;

	LWLockAcquire(ledger_lock, LW_EXCLUSIVE);
	notice_ends();
	for (int i = ledger->count - 1; i >= 0; i--)
		if (ledger->parts[i].ended != 0 && ledger->parts[i].ended < too_old)
			remove_part(&ledger->parts[i]);
	LWLockRelease(ledger_lock);
}

bool
tippy_ledger_in_progress(TippyCommitId id)
{
	Part *part;
	bool in_progress;

	LWLockAcquire(ledger_lock, LW_EXCLUSIVE);
	notice_ends();
	part = find_part(id);
	in_progress = part != NULL && part->ended == 0;
	LWLockRelease(ledger_lock);
	return in_progress;
}

void
tippy_ledger_pause(int64 microseconds)
{
	TippyInstant until = tippy_instant_now() + Min(microseconds, LONGEST_PAUSE_US);

	LWLockAcquire(ledger_lock, LW_EXCLUSIVE);
	ledger->paused_until = Max(ledger->paused_until, until);
	LWLockRelease(ledger_lock);
}

/* Readers may renew the pause, but only hold any one commit up for so long. */
void
tippy_ledger_obey_pause(void)
{
	TippyInstant limit = tippy_instant_now() + LONGEST_PAUSE_US;

	for (;;)
	{
		int64 left;

		LWLockAcquire(ledger_lock, LW_SHARED);
		left = Min(ledger->paused_until, limit) - tippy_instant_now();
		LWLockRelease(ledger_lock);
		if (left <= 0)
			return;

		(void) WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, left / 1000 + 1, PG_WAIT_EXTENSION);
		ResetLatch(MyLatch);
		CHECK_FOR_INTERRUPTS();
	}
}

void
tippy_report_write(StringInfo out, Snapshot snapshot, int64 age)
{
	Part *parts;
	int count = 0;
	TippyInstant unlisted;
	TippyInstant now;

	LWLockAcquire(ledger_lock, LW_EXCLUSIVE);
	notice_ends();
	now = tippy_instant_now();
	unlisted = ledger->forgotten;
	parts = palloc(ledger->count * sizeof(Part));
	for (Part *part = ledger->parts; part < ledger->parts + ledger->count; part++)
	{
		if (part->database != MyDatabaseId)
			continue;
		if (part->ended == 0 || now - part->ended <= age + REPORT_MARGIN_US)
			parts[count++] = *part;
		else
			unlisted = Max(unlisted, part->ended);
	}
	LWLockRelease(ledger_lock);

	pq_sendint64(out, now - unlisted);
	pq_sendint32(out, count);
	for (Part *part = parts; part < parts + count; part++)
	{
		pq_sendint64(out, part->id);
		pq_sendint64(out, part->nodes);
		pq_sendint8(out, part->ended != 0 && !XidInMVCCSnapshot(part->xid, snapshot));
		pq_sendint64(out, part->ended != 0 ? now - part->ended : 0);
	}
	pfree(parts);
}

static int
compare_ids(const void *a, const void *b)
{
	TippyCommitId first = ((const ReportedPart *) a)->id;
	TippyCommitId second = ((const ReportedPart *) b)->id;

	return (first > second) - (first < second);
}

TippyReport *
tippy_report_read(StringInfo in)
{
	TippyInstant now = tippy_instant_now();
	TippyInstant unlisted = now - pq_getmsgint64(in);
	int count = (int) pq_getmsgint(in, 4);
	TippyReport *report = palloc(offsetof(TippyReport, parts) + count * sizeof(ReportedPart));

	report->unlisted = unlisted;
	report->count = count;
	for (ReportedPart *part = report->parts; part < report->parts + count; part++)
	{
		part->id = pq_getmsgint64(in);
		part->nodes = pq_getmsgint64(in);
		part->visible = pq_getmsgbyte(in) != 0;
		part->ended = now - pq_getmsgint64(in);
	}
	qsort(report->parts, count, sizeof(ReportedPart), compare_ids);
	return report;
}

static bool
agrees_on(const ReportedPart *part, const TippyReport *other, TippyInstant start)
{
	const ReportedPart *twin = bsearch(part, other->parts, other->count, sizeof(ReportedPart), compare_ids);

	if (twin)
		return twin->visible == part->visible;
	return part->visible && part->ended <= start;
}

bool
tippy_reports_agree(TippyNodeSet nodes, TippyReport *const *reports, TippyInstant start)
{
	foreach_node_id (node, nodes)
	{
		const TippyReport *report = reports[node];

		if (report->unlisted > start)
			return false;
		for (const ReportedPart *part = report->parts; part < report->parts + report->count; part++)
			foreach_node_id (other, part->nodes & nodes)
				if (!agrees_on(part, reports[other], start))
					return false;
	}
	return true;
}
