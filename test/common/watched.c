/*
 * watched.c
 *	  Callbacks that tell the client when they are called.
 *
 * "first" and "second" are registered in that order, under a watch each.
 */
#include "postgres.h"

#include "fmgr.h"

#include "common/watch.h"

PG_MODULE_MAGIC;

PG_FUNCTION_INFO_V1(arm_first);
PG_FUNCTION_INFO_V1(arm_second);
PG_FUNCTION_INFO_V1(arm_relay);

PGDLLEXPORT void _PG_init(void);

static TippyWatch first;
static TippyWatch second;
static bool relays;

static void
report(const char *who, XactEvent event)
{
	static const char *const names[] = {[XACT_EVENT_PRE_COMMIT] = "pre-commit",
										[XACT_EVENT_COMMIT] = "commit",
										[XACT_EVENT_ABORT] = "abort",
										[XACT_EVENT_PRE_PREPARE] = "pre-prepare",
										[XACT_EVENT_PREPARE] = "prepare"};

	elog(NOTICE, "%s %s", who, names[event]);
}

static void
first_event(XactEvent event)
{
	report("first", event);
}

static void
first_release(bool committed)
{
	elog(NOTICE, "first %s", committed ? "kept" : "undone");
}

static void
second_event(XactEvent event)
{
	report("second", event);
	if (relays)
		tippy_watch_arm(first);
	relays = false;
}

Datum
arm_first(PG_FUNCTION_ARGS)
{
	tippy_watch_arm(first);
	PG_RETURN_VOID();
}

Datum
arm_second(PG_FUNCTION_ARGS)
{
	tippy_watch_arm(second);
	PG_RETURN_VOID();
}

/* Arm the second, whose next call arms the first. */
Datum
arm_relay(PG_FUNCTION_ARGS)
{
	relays = true;
	return arm_second(fcinfo);
}

void
_PG_init(void)
{
	tippy_watch_events(&first, first_event);
	tippy_watch_release(&first, first_release);
	tippy_watch_events(&second, second_event);
}
