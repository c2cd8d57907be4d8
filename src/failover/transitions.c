/*
 * transitions.c
 *	  Change the phase of a log, and who serves which shards.
 *
 *		from		to			by			when
 *		serving		sealed		an heir		the node is silent; also from yielding
 *		sealed		sealed		an heir		the earlier heir is silent or unfit
 *		sealed		deposed		the heir	it has applied the whole log, and takes the shards
 *		sealed		serving		the node	no follower has a whole copy, and no verdict contradicts its log
 *		serving		deposed		its host	it is silent, and has no shards
 *		deposed		serving		the node	its copies and its schema are in order
 *		serving		yielding	the node	it hosts shards that belong nearer to their origin
 *		yielding	serving		the node	it hands them over, or gives that up
 *
 * Each is one compare-and-swap on all the logs that it is about.  The sets of
 * followers are in the same records, so none can rest on an outdated set.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "cluster/placement.h"
#include "failover/internal.h"

#define MAX_ATTEMPTS 5

/* A transition, and the parameters that it has. */
typedef struct Change
{
	TippyNodeId node;
	TippyNodeId taker;
	uint64 epoch;
	TippyGrounds grounds;
	const TippySealedLog *log;
	TippyNodeSet holders;
	TippyLogPhase phase;
	XLogRecPtr own_last;

	/* Set by an edit. */
	TippyNodeSet logs;
	char *message;
} Change;

typedef bool (*Edit)(TippyRecords *records, TippyEtcdTxn *txn, Change *change);

static bool
commit_change(Edit edit, Change *change)
{
	TippyRecords *records = palloc(sizeof(TippyRecords));
	bool done = false;

	for (int attempt = 0; attempt < MAX_ATTEMPTS && !done; attempt++)
	{
		TippyEtcdTxn *txn;

		if (attempt > 0)
			tippy_map_sync();
		*records = *tippy_records();
		txn = tippy_records_begin(records);
		change->logs = 0;
		if (!edit(records, txn, change))
			break;
		foreach_node_id (id, change->logs)
			tippy_records_put_log(txn, records, id);
		done = tippy_etcd_commit(txn);
	}
	pfree(records);
	if (done)
		ereport(LOG, (errmsg_internal("%s", change->message)));
	return done;
}

static const char *
name_of(const TippyRecords *records, TippyNodeId id)
{
	return NameStr(records->map.nodes[id].name);
}

static bool
is_serving(const TippyRecords *records, TippyNodeId id)
{
	return (records->map.admitted & TIPPY_NODE_BIT(id)) && records->map.nodes[id].phase == TIPPY_LOG_SERVING;
}

static void
set_state(TippyRecords *records, TippyEtcdTxn *txn, TippyNodeId id, TippyNodeState state)
{
	records->map.nodes[id].state = state;
	tippy_records_put_node(txn, records, id);
}

static bool
is_silent(const TippyRecords *records, TippyNodeId id)
{
	return id != records->map.self && tippy_node_is_silent(MyDatabaseId, id);
}

/* The nearest follower that is alive and whole, a trusted one if there is any. */
TippyNodeId
tippy_choose_heir(const TippyRecords *records, TippyNodeId node)
{
	TippyNodeId heir = TIPPY_NO_NODE;
	int64 least = PG_INT64_MAX;

	foreach_node_id (id, records->map.nodes[node].caught_up)
	{
		int64 rank = (uint32) records->members[id].distances[node];

		if (!(records->map.nodes[node].trusted & TIPPY_NODE_BIT(id)))
			rank += (int64) PG_UINT32_MAX + 1;
		if (is_serving(records, id) && records->members[id].lease != 0 && !is_silent(records, id) && rank < least)
		{
			heir = id;
			least = rank;
		}
	}
	return heir;
}

bool
tippy_may_seal(const TippyRecords *records, TippyNodeId id, TippyNodeId heir, TippyGrounds grounds)
{
	const TippyNode *node = &records->map.nodes[id];

	if (node->phase == TIPPY_LOG_DEPOSED || node->state == TIPPY_NODE_JOINING || !is_serving(records, heir) ||
		!(node->caught_up & TIPPY_NODE_BIT(heir)))
		return false;

	if (node->phase != TIPPY_LOG_SEALED)
	{
		if (!is_silent(records, id))
			return false;
	}
	else if ((node->caught_up & TIPPY_NODE_BIT(node->heir)) && !is_silent(records, node->heir) &&
			 records->map.nodes[node->heir].phase < TIPPY_LOG_SEALED)
		return false;

	if (grounds == TIPPY_GROUNDS_TRUSTED)
		return (node->trusted & TIPPY_NODE_BIT(heir)) != 0;
	if (grounds == TIPPY_GROUNDS_OPERATOR)
		return true;

	/* A trusted follower that is alive will do it, and lose nothing. */
	foreach_node_id (follower, node->trusted)
		if (records->members[follower].lease != 0 && records->map.nodes[follower].phase < TIPPY_LOG_SEALED)
			return false;
	return records->map.promote && node->leased && records->members[id].lease == 0;
}

/* The heir's own log is written too: its commits stop waiting for the node, and two cannot seal each other. */
static bool
edit_seal(TippyRecords *records, TippyEtcdTxn *txn, Change *change)
{
	static const char *const reasons[] = {
		[TIPPY_GROUNDS_TRUSTED] = "it does not answer",
		[TIPPY_GROUNDS_POLICY] = "it has lost its lease, and policy \"on_region_loss\" is \"promote\"",
		[TIPPY_GROUNDS_OPERATOR] = "tippy.take_over() was called",
	};
	TippyNode *node = &records->map.nodes[change->node];

	if (!tippy_may_seal(records, change->node, change->taker, change->grounds))
		return false;
	if (change->grounds == TIPPY_GROUNDS_POLICY)
		tippy_records_if_dead(txn, records, change->node);

	node->phase = TIPPY_LOG_SEALED;
	change->epoch = ++node->epoch;
	node->heir = change->taker;
	node->forced |= !(node->trusted & TIPPY_NODE_BIT(change->taker));
	set_state(records, txn, change->node, TIPPY_NODE_DOWN);
	tippy_place_synchronous(records, change->taker);

	change->logs = TIPPY_NODE_BIT(change->node) | TIPPY_NODE_BIT(change->taker);
	change->message =
		psprintf("the log of node \"%s\" is sealed at epoch " UINT64_FORMAT " for heir \"%s\": %s", NameStr(node->name),
				 node->epoch, name_of(records, change->taker), reasons[change->grounds]);
	return true;
}

uint64
tippy_record_seal(TippyNodeId node, TippyNodeId heir, TippyGrounds grounds)
{
	Change change = {.node = node, .taker = heir, .grounds = grounds};

	return commit_change(edit_seal, &change) ? change.epoch : 0;
}

/* An epoch has one heir. */
static bool
is_sealed_in(const TippyNode *node, uint64 epoch)
{
	return node->phase == TIPPY_LOG_SEALED && node->epoch == epoch;
}

static void
set_end(TippyNode *node, const TippySealedLog *log)
{
	if (node->end != 0)
		return;
	node->end = log->last;
	node->birth = log->birth;
}

/* Whoever is heir later has the same end, and so gives the same verdicts. */
static bool
edit_end(TippyRecords *records, TippyEtcdTxn *txn, Change *change)
{
	TippyNode *node = &records->map.nodes[change->node];

	if (!is_sealed_in(node, change->epoch))
		return false;
	node->caught_up &= change->holders;
	node->synchronous &= change->holders;
	change->logs = TIPPY_NODE_BIT(change->node);

	if (change->log != NULL)
		set_end(node, change->log);
	change->message =
		change->log != NULL ?
			psprintf("the sealed log of node \"%s\" ends at %X/%X", NameStr(node->name), LSN_FORMAT_ARGS(node->end)) :
			psprintf("this node has no whole copy to succeed node \"%s\" with", NameStr(node->name));
	return true;
}

bool
tippy_record_end(TippyNodeId node, uint64 epoch, const TippySealedLog *log, TippyNodeSet holders)
{
	return commit_change(edit_end, &(Change){.node = node, .epoch = epoch, .log = log, .holders = holders});
}

bool
tippy_record_unfit(TippyNodeId node, uint64 epoch)
{
	return tippy_record_end(node, epoch, NULL, ~TIPPY_NODE_BIT(tippy_map()->self));
}

/* Begin a node's next tenure.  The copies of the followers that are not holders do not fit it. */
static void
next_tenure(TippyRecords *records, TippyNodeId id, Change *change)
{
	TippyNode *node = &records->map.nodes[id];

	node->tenure++;
	node->stale |= node->followers & ~change->holders;
	node->caught_up &= change->holders;
	tippy_place_synchronous(records, id);
	change->logs |= TIPPY_NODE_BIT(id);
}

static void
set_host(TippyRecords *records, TippyNodeSet wards, TippyNodeId host, Change *change)
{
	foreach_node_id (id, wards)
		records->map.nodes[id].host = host;
	change->logs |= wards;
}

static void
depose(TippyNode *node)
{
	node->phase = TIPPY_LOG_DEPOSED;
	node->followers = node->synchronous = node->caught_up = 0;
}

/* The deposed node follows its heir.  It has the rows, and sees for itself to those that differ. */
static bool
edit_promotion(TippyRecords *records, TippyEtcdTxn *txn, Change *change)
{
	TippyNodeId self = records->map.self;
	TippyNode *node = &records->map.nodes[change->node];
	TippyNode *heir = &records->map.nodes[self];
	TippyNodeSet keeps_copy = heir->caught_up & TIPPY_NODE_BIT(change->node);

	if (!is_sealed_in(node, change->epoch) || !is_serving(records, self))
		return false;
	if (keeps_copy == 0 && node->host == change->node)
		node->resume = change->own_last;
	set_end(node, change->log);
	depose(node);
	set_host(records, tippy_hosted_by(&records->map, change->node), self, change);
	next_tenure(records, change->node, change);

	heir->followers |= TIPPY_NODE_BIT(change->node);
	next_tenure(records, self, change);
	if (keeps_copy != 0 || node->resume != 0)
		heir->stale &= ~TIPPY_NODE_BIT(change->node);

	change->message =
		psprintf("node \"%s\" takes over the shards of node \"%s\"; they are also on: %s", NameStr(heir->name),
				 NameStr(node->name), tippy_node_names(&records->map, heir->caught_up));
	return true;
}

bool
tippy_record_promotion(TippyNodeId node, uint64 epoch, const TippySealedLog *log, TippyNodeSet holders,
					   XLogRecPtr own_last)
{
	return commit_change(edit_promotion,
						 &(Change){.node = node, .epoch = epoch, .log = log, .holders = holders, .own_last = own_last});
}

static bool
edit_handover(TippyRecords *records, TippyEtcdTxn *txn, Change *change)
{
	TippyNodeId self = records->map.self;
	TippyNode *giver = &records->map.nodes[self];
	TippyNodeSet taker = TIPPY_NODE_BIT(change->taker);
	TippyNodeSet eligible = change->taker == change->node ? giver->followers & ~giver->stale : giver->caught_up;

	if (giver->phase != TIPPY_LOG_YIELDING || giver->epoch != change->epoch ||
		records->map.nodes[change->node].host != self || !is_serving(records, change->taker) ||
		!(eligible & change->holders & taker) ||
		(records->map.nodes[change->taker].synchronous & ~change->holders) != 0)
		return false;

	/* A taker that has followed only its own shards has no more to follow. */
	giver->followers &= ~taker | giver->caught_up;
	giver->phase = TIPPY_LOG_SERVING;
	set_host(records, TIPPY_NODE_BIT(change->node), change->taker, change);
	next_tenure(records, self, change);
	next_tenure(records, change->taker, change);
	change->message = psprintf("node \"%s\" hands the shards of node \"%s\" to node \"%s\"", NameStr(giver->name),
							   name_of(records, change->node), name_of(records, change->taker));
	return true;
}

bool
tippy_record_handover(TippyNodeId ward, TippyNodeId taker, TippyNodeSet holders)
{
	const TippyMap *map = tippy_map();

	return commit_change(
		edit_handover,
		&(Change){.node = ward, .taker = taker, .epoch = map->nodes[map->self].epoch, .holders = holders});
}

static bool
edit_yielding(TippyRecords *records, TippyEtcdTxn *txn, Change *change)
{
	TippyNode *self = &records->map.nodes[records->map.self];

	if (self->phase >= TIPPY_LOG_SEALED || self->phase == change->phase)
		return false;
	self->phase = change->phase;
	change->logs = TIPPY_NODE_BIT(records->map.self);
	change->message =
		psprintf(change->phase == TIPPY_LOG_YIELDING ? "node \"%s\" holds transactions back to hand shards over" :
													   "node \"%s\" goes on without having handed shards over",
				 NameStr(self->name));
	return true;
}

bool
tippy_record_yielding(bool yielding)
{
	return commit_change(edit_yielding, &(Change){.phase = yielding ? TIPPY_LOG_YIELDING : TIPPY_LOG_SERVING});
}

static bool
edit_dismissal(TippyRecords *records, TippyEtcdTxn *txn, Change *change)
{
	TippyNode *node = &records->map.nodes[change->node];

	if (!is_serving(records, change->node) || tippy_hosted_by(&records->map, change->node) != 0)
		return false;
	depose(node);
	node->epoch++;
	node->heir = records->map.self;
	set_state(records, txn, change->node, TIPPY_NODE_DOWN);
	change->logs = TIPPY_NODE_BIT(change->node);
	change->message =
		psprintf("node \"%s\" is deposed again: it does not answer, and has no shards", NameStr(node->name));
	return true;
}

bool
tippy_record_dismissal(TippyNodeId node)
{
	return commit_change(edit_dismissal, &(Change){.node = node});
}

/* The new epoch has followers discard whatever they still hold of the old log. */
static bool
edit_return(TippyRecords *records, TippyEtcdTxn *txn, Change *change)
{
	TippyNode *self = &records->map.nodes[records->map.self];
	bool is_heirless =
		self->phase == TIPPY_LOG_SEALED && self->caught_up == 0 && (self->end == 0 || self->end == change->own_last);

	if ((self->phase != TIPPY_LOG_DEPOSED && !is_heirless) || self->epoch != change->epoch)
		return false;
	self->phase = TIPPY_LOG_SERVING;
	self->epoch++;
	set_state(records, txn, records->map.self, TIPPY_NODE_UP);
	change->logs = TIPPY_NODE_BIT(records->map.self);
	change->message = psprintf("node \"%s\" goes from down to up: %s", NameStr(self->name),
							   is_heirless ? "nobody can succeed it" : "it is fit to catch up and get its shards back");
	return true;
}

bool
tippy_record_return(uint64 epoch, XLogRecPtr last)
{
	return commit_change(edit_return, &(Change){.epoch = epoch, .own_last = last});
}
