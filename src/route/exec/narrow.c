/*
 * narrow.c
 *	  Guess the node of each keyed row, then make sure.
 *
 * The guess comes from this node's rows and copies, or else from its neighbours'.
 * It counts only once the node has the key in the statement's own snapshot, since
 * a row may have been deleted there and inserted elsewhere.
 */
#include "postgres.h"

#include "access/xact.h"
#include "executor/executor.h"

#include "cluster/placement.h"
#include "route/exec/lookup.h"
#include "route/exec/narrow.h"

static TippyNodeSet
region_nodes(void)
{
	const TippyMap *map = tippy_map();
	TippyNodeSet self = TIPPY_NODE_BIT(map->self);

	/* Such a transaction cannot look around. */
	if (IsolationIsSerializable())
		return self;
	return self | (map->primaries & tippy_region_of(map, map->self));
}

TippyNodeSet
tippy_first_nodes(const TippyFetch *fetch)
{
	return tippy_access_is_keyed_late(fetch->access) ? fetch->far_nodes & region_nodes() : fetch->far_nodes;
}

static TippyNodeId
guess_node(TippyFetch *fetch, ExprContext *econtext, TippyNodeSet region)
{
	TippyNodeId guess = tippy_lookup_here(fetch, econtext);
	TippyNodeSet neighbours = guess == TIPPY_NO_NODE ? region & fetch->far_nodes : 0;
	TippyExchange *exchanges[TIPPY_MAX_NODES];

	foreach_node_id (node, neighbours)
		exchanges[node] = tippy_lookup_start(fetch, econtext, node);
	foreach_node_id (node, neighbours)
	{
		TippyNodeId answer = tippy_lookup_finish(exchanges[node]);

		if (answer == node || guess == TIPPY_NO_NODE)
			guess = answer;
	}
	return guess;
}

static bool
guesses_hold(TippyStatement *statement, List *keyed, const TippyNodeId *guesses, TippyNodeSet nodes,
			 ExprContext *econtext)
{
	TippyNodeId self = tippy_map()->self;
	List *exchanges = NIL;
	bool hold = true;
	ListCell *cell;

	if (nodes != 0)
		statement->snapshot = tippy_snapshot_request(nodes);
	statement->covered |= nodes;
	foreach (cell, keyed)
	{
		TippyFetch *fetch = lfirst(cell);
		TippyNodeId guess = guesses[foreach_current_index(cell)];

		fetch->viewpoint.snapshot = statement->snapshot;
		exchanges = lappend(exchanges, guess != self ? tippy_lookup_start(fetch, econtext, guess) : NULL);
	}
	if (nodes != 0 && !tippy_snapshot_confirm(statement->snapshot))
	{
		tippy_snapshot_retake(statement->snapshot);
		return guesses_hold(statement, keyed, guesses, 0, econtext);
	}

	foreach (cell, keyed)
	{
		TippyExchange *exchange = list_nth(exchanges, foreach_current_index(cell));

		hold &= (exchange ? tippy_lookup_finish(exchange) : tippy_lookup_here(lfirst(cell), econtext)) ==
				guesses[foreach_current_index(cell)];
	}
	return hold;
}

TippyNodeId
tippy_narrow_by_keys(TippyStatement *statement, ExprContext *econtext)
{
	TippyNodeSet nodes = 0;
	TippyNodeSet region;
	List *keyed = NIL;
	TippyNodeId *guesses;
	ListCell *cell;

	foreach (cell, statement->fetches)
	{
		TippyFetch *fetch = lfirst(cell);

		if (!fetch->access->late && tippy_fetch_wants_lookup(fetch))
			keyed = lappend(keyed, fetch);
		else
			nodes |= tippy_first_nodes(fetch);
	}
	if (keyed == NIL || (nodes & ~(region = region_nodes())) != 0)
		return TIPPY_NO_NODE;

	guesses = palloc(list_length(keyed) * sizeof(TippyNodeId));
	tippy_check_permissions(statement->query->plannedstmt);
	foreach (cell, keyed)
	{
		TippyNodeId guess = guess_node(lfirst(cell), econtext, region);

		if (guess == TIPPY_NO_NODE || !(region & TIPPY_NODE_BIT(guess)))
			return guess;
		guesses[foreach_current_index(cell)] = guess;
		nodes |= TIPPY_NODE_BIT(guess);
	}

	nodes &= ~TIPPY_NODE_BIT(tippy_map()->self);
	if (nodes == 0 || guesses_hold(statement, keyed, guesses, nodes, econtext))
		foreach (cell, keyed)
			tippy_fetch_set_nodes(lfirst(cell), TIPPY_NODE_BIT(guesses[foreach_current_index(cell)]));
	return TIPPY_NO_NODE;
}
