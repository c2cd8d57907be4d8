/*
 * link.c
 *	  A backend's side of its links.
 */
#include "postgres.h"

#include "lib/ilist.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "nodes/pg_list.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "cluster/monotonic.h"
#include "common/allocator.h"
#include "common/waits.h"
#include "peer/duct.h"
#include "peer/pool.h"
#include "peer/reply.h"

/* How long a worker that is starting, or restarting, may take to accept a duct. */
#define ACCEPT_TIMEOUT_MS 15000
#define LONGEST_SLEEP_MS 1000

/*
 * Making a duct costs more than a call to a near node, so released links
 * are kept for reuse.  But segments are limited, and a queue never gives back
 * the buffer in which it has put together a large message.
 */
#define MAX_SPARE_LINKS 4
#define LARGE_MESSAGE (2 * 1024 * 1024)

struct TippyLink
{
	dlist_node in_list;
	MemoryContext context;
	TippyDuct *duct;
	TimestampTz accept_by; /* 0 once the worker is known to have the duct */
	bool had_large_message;

	TippyNodeId node;
	bool used;	   /* has a batch been sent since it was acquired? */
	uint64 nsent;  /* batches, over the life of the duct */
	uint64 nended; /* likewise */

	StringInfo batch; /* being added to, or NULL */
	List *backlog;	  /* sent batches that wait for room in the queue */
	StringInfoData replies;
	bool broken; /* the reply at the cursor says so, and stays there */
};

static dlist_head held_links = DLIST_STATIC_INIT(held_links);
static dlist_head spare_links = DLIST_STATIC_INIT(spare_links);
static int nspare_links;

void
tippy_link_init(void)
{
	tippy_duct_init();
	tippy_pool_init();
	tippy_cluster_register_worker("tippy peer worker", "tippy_peer_main");
}

static TippyLink *
create_link(void)
{
	/* The context outlives the caller's only once nothing more can fail. */
	MemoryContext context = AllocSetContextCreate(CurrentMemoryContext, "tippy link", ALLOCSET_DEFAULT_SIZES);
	TippyLink *link = MemoryContextAllocZero(context, sizeof(TippyLink));

	tippy_keep_freed_memory();
	link->context = context;
	link->duct = tippy_duct_offer(context);
	link->accept_by = TimestampTzPlusMilliseconds(tippy_steady_now(), ACCEPT_TIMEOUT_MS);
	MemoryContextSetParent(context, TopMemoryContext);
	return link;
}

static void
destroy_link(TippyLink *link)
{
	tippy_duct_close(link->duct);
	MemoryContextDelete(link->context);
}

/* A spare link whose worker is still there, or NULL. */
static TippyLink *
take_spare_link(void)
{
	while (nspare_links > 0)
	{
		TippyLink *link = dlist_container(TippyLink, in_list, dlist_pop_head_node(&spare_links));

		nspare_links--;
		if (tippy_duct_receive(link->duct, &link->replies) == SHM_MQ_WOULD_BLOCK)
			return link;
		destroy_link(link);
	}
	return NULL;
}

TippyLink *
tippy_link_acquire(TippyNodeId node)
{
	TippyLink *link;

	if (node < 0 || node >= TIPPY_MAX_NODES)
		elog(ERROR, "invalid node id %d", node);

	link = take_spare_link();
	if (!link)
		link = create_link();
	link->node = node;
	link->used = false;
	dlist_push_tail(&held_links, &link->in_list);
	return link;
}

static StringInfo
current_batch(TippyLink *link)
{
	if (!link->batch)
	{
		MemoryContext caller = MemoryContextSwitchTo(link->context);

		link->batch = makeStringInfo();
		pq_sendbyte(link->batch, TIPPY_REQUEST_BATCH);
		pq_sendint32(link->batch, link->node);
		MemoryContextSwitchTo(caller);
	}
	return link->batch;
}

void
tippy_link_add(TippyLink *link, const char *sql, const StringInfoData *argument)
{
	StringInfo batch = current_batch(link);
	int sql_size = (int) strlen(sql) + 1;

	/* If this raises, no half of a command is left in the batch. */
	enlargeStringInfo(batch, 2 * (int) sizeof(int32) + sql_size + (argument ? argument->len : 0));

	pq_sendint32(batch, sql_size);
	appendBinaryStringInfo(batch, sql, sql_size);
	pq_sendint32(batch, argument ? argument->len : -1);
	if (argument && argument->len > 0)
		appendBinaryStringInfo(batch, argument->data, argument->len);
}

/* Move what fits from the backlog to the queue.  If the worker has gone, the next poll finds out. */
static void
push_backlog(TippyLink *link)
{
	while (link->backlog != NIL)
	{
		StringInfo batch = linitial(link->backlog);

		if (!link->broken && tippy_duct_send(link->duct, batch->data, batch->len) == SHM_MQ_WOULD_BLOCK)
			return;
		link->backlog = list_delete_first(link->backlog);
		pfree(batch->data);
		pfree(batch);
	}
}

void
tippy_link_send(TippyLink *link)
{
	StringInfo batch = current_batch(link);
	MemoryContext caller = MemoryContextSwitchTo(link->context);

	link->backlog = lappend(link->backlog, batch);
	MemoryContextSwitchTo(caller);
	link->batch = NULL;
	link->had_large_message |= batch->len > LARGE_MESSAGE;
	link->used = true;
	link->nsent++;
	tippy_duct_count_call();
	push_backlog(link);
}

static void
break_without_worker(TippyLink *link, bool unsent, const char *why)
{
	MemoryContext caller = MemoryContextSwitchTo(link->context);

	initStringInfo(&link->replies);
	tippy_reply_put_broken(&link->replies, TIPPY_FAULT_NO_WORKER, unsent, why);
	MemoryContextSwitchTo(caller);
}

/* Refill link->replies, if there is anything to refill it with. */
static bool
receive_replies(TippyLink *link)
{
	switch (tippy_duct_receive(link->duct, &link->replies))
	{
		case SHM_MQ_SUCCESS:
			link->accept_by = 0;
			link->had_large_message |= link->replies.len > LARGE_MESSAGE;
			return true;

		case SHM_MQ_DETACHED:
			break_without_worker(link, !link->used, "This server's peer worker has exited.");
			return true;

		case SHM_MQ_WOULD_BLOCK:
			break;
	}

	if (link->accept_by == 0 || tippy_steady_now() < link->accept_by)
		return false;
	link->accept_by = 0;
	if (!tippy_duct_withdraw(link->duct))
		return false;
	break_without_worker(link, true, "This server's peer worker is not running; max_worker_processes may be too low.");
	return true;
}

bool
tippy_link_poll(TippyLink *link, TippyReply *reply)
{
	StringInfoData unread;

	push_backlog(link);
	if (link->replies.cursor == link->replies.len && !receive_replies(link))
		return false;

	/* Running out of memory leaves the reply to be read again. */
	unread = link->replies;
	tippy_reply_get(&unread, link->node, reply);

	link->broken = reply->kind == TIPPY_REPLY_BROKEN;
	if (!link->broken)
		link->replies = unread;
	if (reply->kind == TIPPY_REPLY_END)
		link->nended++;
	return true;
}

bool
tippy_link_wait(TimestampTz deadline)
{
	long sleep_ms = LONGEST_SLEEP_MS;
	dlist_iter iter;

	CHECK_FOR_INTERRUPTS();
	if (deadline != 0)
		sleep_ms = Min(sleep_ms, TimestampDifferenceMilliseconds(tippy_steady_now(), deadline));
	if (sleep_ms <= 0)
		return false;

	tippy_nap(sleep_ms, TIPPY_WAIT_PEER);

	/* The caller need not poll a link for its batches to go out. */
	dlist_foreach (iter, &held_links)
		push_backlog(dlist_container(TippyLink, in_list, iter.cur));
	return true;
}

bool
tippy_link_next_row(TippyLink *link, StringInfo row)
{
	for (;;)
	{
		TippyReply reply;

		if (!tippy_link_poll(link, &reply))
			(void) tippy_link_wait(0);
		else if (reply.kind == TIPPY_REPLY_END)
			return false;
		else if (reply.kind == TIPPY_REPLY_ROW)
		{
			*row = reply.data;
			return true;
		}
		else if (reply.kind != TIPPY_REPLY_NOTICE)
			tippy_link_report(ERROR, link->node, &reply);
	}
}

void
tippy_link_cancel(TippyLink *link)
{
	if (link->nended < link->nsent)
		tippy_duct_cancel(link->duct, link->nsent);
}

/* Release a link in a way that leaves its duct as good as new, if it has nothing in it. */
static bool
release_for_reuse(TippyLink *link)
{
	static const char release = TIPPY_REQUEST_RELEASE;

	if (link->accept_by != 0 || link->broken || link->batch || link->nended < link->nsent ||
		link->replies.cursor < link->replies.len)
		return false;
	return !link->used || tippy_duct_send(link->duct, &release, 1) == SHM_MQ_SUCCESS;
}

void
tippy_link_release(TippyLink *link)
{
	dlist_delete(&link->in_list);
	if (nspare_links < MAX_SPARE_LINKS && !link->had_large_message && release_for_reuse(link))
	{
		dlist_push_head(&spare_links, &link->in_list);
		nspare_links++;
	}
	else
		destroy_link(link);
}
