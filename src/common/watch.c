/*
 * watch.c
 *	  Pass the events of a transaction on to the callbacks that are armed.
 *
 * A callback with nothing to do is a few instructions, but they have left the
 * processor's caches by the time the next statement comes, and there are dozens.
 */
#include "postgres.h"

#include "port/pg_bitutils.h"
#include "utils/resowner.h"

#include "common/watch.h"

#define MAX_CALLBACKS (sizeof(TippyWatch) * BITS_PER_BYTE)
#define BIT(number) (UINT64CONST(1) << (number))

typedef union Callback
{
	TippyEventCallback event;
	TippyReleaseCallback release;
} Callback;

static Callback callbacks[MAX_CALLBACKS];
static int registered;

static TippyWatch of_events;
static TippyWatch of_release;
static TippyWatch lasting;
static TippyWatch armed;

static TippyWatch
add_callback(TippyWatch *watch, Callback callback)
{
	TippyWatch bit;

	if (registered == MAX_CALLBACKS)
		elog(ERROR, "too many transaction callbacks");
	bit = BIT(registered);
	callbacks[registered++] = callback;
	*(watch != NULL ? watch : &lasting) |= bit;
	armed |= lasting;
	return bit;
}

void
tippy_watch_events(TippyWatch *watch, TippyEventCallback callback)
{
	of_events |= add_callback(watch, (Callback){.event = callback});
}

void
tippy_watch_release(TippyWatch *watch, TippyReleaseCallback callback)
{
	of_release |= add_callback(watch, (Callback){.release = callback});
}

void
tippy_watch_arm(TippyWatch watch)
{
	Assert(watch != 0);
	armed |= watch;
}

/* Only after the last call has returned, for an error in that leads to an abort. */
static void
disarm(int number)
{
	armed &= ~BIT(number) | lasting;
}

/* One callback may arm another, so "armed" is read anew after each. */
static void
pass_event(XactEvent event, void *argument)
{
	bool ends = event == XACT_EVENT_COMMIT || event == XACT_EVENT_ABORT || event == XACT_EVENT_PREPARE;
	TippyWatch left = of_events;

	while ((left & armed) != 0)
	{
		int number = pg_leftmost_one_pos64(left & armed);

		left &= BIT(number) - 1;
		callbacks[number].event(event);
		if (ends)
			disarm(number);
	}
}

static void
pass_release(ResourceReleasePhase phase, bool committed, bool top_level, void *argument)
{
	TippyWatch left = of_release;

	if (phase != RESOURCE_RELEASE_AFTER_LOCKS || !top_level || CurrentResourceOwner != TopTransactionResourceOwner)
		return;
	while ((left & armed) != 0)
	{
		int number = pg_leftmost_one_pos64(left & armed);

		left &= BIT(number) - 1;
		callbacks[number].release(committed);
		disarm(number);
	}
}

void
tippy_watch_init(void)
{
	RegisterXactCallback(pass_event, NULL);
	RegisterResourceReleaseCallback(pass_release, NULL);
}
