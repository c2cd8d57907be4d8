/*
 * ask.c
 *	  Put one question to several nodes, and do without those that are slow.
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "admin/admin.h"
#include "cluster/monotonic.h"
#include "peer/link.h"

/* Take what has arrived on a link.  Returns true when nothing more will. */
static bool
take_replies(TippyLink *link, StringInfo answer)
{
	TippyReply reply;

	while (tippy_link_poll(link, &reply))
	{
		if (reply.kind == TIPPY_REPLY_ROW)
			*answer = reply.data;
		else if (reply.kind == TIPPY_REPLY_END || reply.kind == TIPPY_REPLY_BROKEN)
			return true;
	}
	return false;
}

TippyNodeSet
tippy_answering_peers(const TippyMap *map, TippyNodeSet nodes)
{
	return nodes & ~TIPPY_NODE_BIT(map->self) & ~tippy_silent_nodes();
}

StringInfoData *
tippy_ask_nodes(TippyNodeSet nodes, const char *query, int timeout_ms)
{
	TimestampTz deadline = TimestampTzPlusMilliseconds(tippy_steady_now(), timeout_ms);
	StringInfoData *answers = palloc0(TIPPY_MAX_NODES * sizeof(StringInfoData));
	TippyLink **links = palloc0(TIPPY_MAX_NODES * sizeof(TippyLink *));

	PG_TRY();
	{
		TippyNodeSet awaited = nodes;

		foreach_node_id (id, nodes)
		{
			links[id] = tippy_link_acquire(id);
			tippy_link_add(links[id], query, NULL);
			tippy_link_send(links[id]);
		}
		do
		{
			foreach_node_id (id, awaited)
				if (take_replies(links[id], &answers[id]))
					awaited &= ~TIPPY_NODE_BIT(id);
		} while (awaited != 0 && tippy_link_wait(deadline));
	}
	PG_FINALLY();
	{
		foreach_node_id (id, nodes)
			if (links[id] != NULL)
				tippy_link_release(links[id]);
	}
	PG_END_TRY();
	return answers;
}
