/*
 * commands.c
 *	  tippy.rebalance(), drain_node() and their kin, and the function behind tippy.moves.
 *
 * A command records a duty, which no rollback, cancel or crash takes back, and
 * then only watches the movers carry it out.
 */
#include "postgres.h"

#include "funcapi.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/guc.h"

#include "cluster/membership.h"
#include "cluster/monotonic.h"
#include "cluster/placement.h"
#include "common/identity.h"
#include "move/internal.h"

#define LOOK_INTERVAL_MS 1000

/* Edits the duties, or raises.  "node" is the one that the command names. */
typedef void (*Order)(TippyRecords *records, TippyNodeId node);
typedef bool (*IsDone)(const TippyRecords *records, TippyNodeId node);

enum MoveColumn
{
	MOVE_SOURCE,
	MOVE_TARGET,
	MOVE_REASON,
	MOVE_PHASE,
	MOVE_SHARD,
	MOVE_BYTES,
	MOVE_ROWS_MOVED,
	MOVE_BYTES_MOVED,
	MOVE_WAITING_FOR,
	MOVE_COLUMNS
};

PG_FUNCTION_INFO_V1(tippy_rebalance);
PG_FUNCTION_INFO_V1(tippy_drain_node);
PG_FUNCTION_INFO_V1(tippy_undrain_node);
PG_FUNCTION_INFO_V1(tippy_remove_node);
PG_FUNCTION_INFO_V1(tippy_list_moves);

static int move_timeout_ms = 120000;

/* Each mover's report, by its node's name. */
static json_t *
read_progress(void)
{
	json_t *reports = tippy_json(json_pack("{}"));
	int64 revision;
	ListCell *cell;

	foreach (cell, tippy_etcd_read(psprintf("%s" TIPPY_PROGRESS_PREFIX, tippy_records()->prefix), &revision))
	{
		const TippyEtcdPair *pair = lfirst(cell);

		json_object_set_new(reports, pair->key, json_loads(pair->value, 0, NULL));
	}
	return reports;
}

static void
report_stall(json_t *reports)
{
	StringInfoData detail;
	const char *node;
	json_t *report;

	initStringInfo(&detail);
	json_object_foreach (reports, node, report)
	{
		const char *what = json_string_value(json_object_get(report, "waiting_for"));

		if (what != NULL && what[0] != '\0')
			appendStringInfo(&detail, "%sNode \"%s\" waits for %s.", detail.len > 0 ? "\n" : "", node, what);
	}
	ereport(ERROR, (errcode(ERRCODE_QUERY_CANCELED), errmsg("no shard has moved within tippy.move_timeout"),
					detail.len > 0 ? errdetail_internal("%s", detail.data) : 0,
					errhint("The work goes on in the background; see tippy.moves and tippy.replication.")));
}

/* A number that changes as long as something gets done. */
static int64
activity(json_t *reports)
{
	int64 sum = tippy_records()->roster;
	const char *node;
	json_t *report;

	json_object_foreach (reports, node, report)
		sum += json_integer_value(json_object_get(report, "rows_moved"));
	return sum;
}

static void
await(IsDone is_done, TippyNodeId node)
{
	MemoryContext look = AllocSetContextCreate(CurrentMemoryContext, "tippy progress", ALLOCSET_SMALL_SIZES);
	int64 next_look = tippy_now_ms() + Min(LOOK_INTERVAL_MS, move_timeout_ms);
	int64 active_at = tippy_now_ms();
	int64 seen = tippy_records()->roster;

	while (!is_done(tippy_records(), node))
	{
		MemoryContext caller;
		json_t *reports;

		if (tippy_map_wait(next_look))
			continue;
		ConditionVariableCancelSleep();

		caller = MemoryContextSwitchTo(look);
		reports = read_progress();
		if (activity(reports) != seen)
			active_at = tippy_now_ms();
		else if (tippy_now_ms() - active_at >= move_timeout_ms)
			report_stall(reports);
		seen = activity(reports);
		next_look = tippy_now_ms() + LOOK_INTERVAL_MS;
		MemoryContextSwitchTo(caller);
		MemoryContextReset(look);
	}
	ConditionVariableCancelSleep();
}

/* Record an order, and return the node that "name" stands for. */
static TippyNodeId
give_order(Order order, const char *name)
{
	TippyRecords *records = palloc(sizeof(*records));
	TippyNodeId node;
	TippyEtcdTxn *txn;

	if (!tippy_in_cluster())
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE), errmsg("this database is not in a cluster"),
						errhint("Set tippy.etcd to make this server a node.")));
	if (tippy_spans_in_use())
		ereport(ERROR, (errcode(ERRCODE_ACTIVE_SQL_TRANSACTION),
						errmsg("cannot move shards in a transaction that has used them"),
						errhint("Call the function in a transaction of its own.")));
	tippy_cluster_wait_joined();

	do
	{
		tippy_map_sync();
		*records = *tippy_records();
		node = tippy_records_find_node(records, name);
		if (node == TIPPY_NO_NODE)
			ereport(ERROR, (errcode(ERRCODE_UNDEFINED_OBJECT), errmsg("node \"%s\" does not exist", name),
							errhint("See tippy.nodes.")));
		order(records, node);

		txn = tippy_records_begin(records);
		if (records->map.admitted & TIPPY_NODE_BIT(node))
			tippy_records_put_duties(txn, records);
		else
			tippy_records_forget_node(txn, records, node);
	} while (!tippy_etcd_commit(txn));
	tippy_map_sync();
	return node;
}

/* Every primary must hear of a move. */
static void
check_primaries_are_up(const TippyRecords *records)
{
	TippyNodeSet down = records->map.primaries & tippy_nodes_in_state(&records->map, TIPPY_NODE_DOWN) &
						~records->duties[TIPPY_DUTY_CLOSED];

	if (down != 0)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("cannot move shards while a node is down and no other has taken over from it"),
						errdetail("Down: %s.", tippy_node_names(&records->map, down)),
						errhint("Start the node, or see tippy.take_over().")));
}

static void
order_rebalance(TippyRecords *records, TippyNodeId node)
{
	check_primaries_are_up(records);
	records->duties[TIPPY_DUTY_REBALANCE] |= tippy_fit_nodes(records);
}

static bool
is_balanced(const TippyRecords *records, TippyNodeId node)
{
	return (records->duties[TIPPY_DUTY_REBALANCE] & records->map.primaries) == 0;
}

Datum
tippy_rebalance(PG_FUNCTION_ARGS)
{
	if (tippy_in_cluster())
		await(is_balanced, give_order(order_rebalance, tippy_node));
	PG_RETURN_VOID();
}

static void
check_admitted(const TippyRecords *records, TippyNodeId node)
{
	if (!(records->map.admitted & TIPPY_NODE_BIT(node)))
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("node \"%s\" is still joining", NameStr(records->map.nodes[node].name))));
}

static void
order_drain(TippyRecords *records, TippyNodeId node)
{
	check_admitted(records, node);
	check_primaries_are_up(records);
	if ((tippy_fit_nodes(records) & ~TIPPY_NODE_BIT(node)) == 0)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("no other node can take the shards of node \"%s\"", NameStr(records->map.nodes[node].name)),
				 errhint("Add a node first.")));
	records->duties[TIPPY_DUTY_DRAIN] |= TIPPY_NODE_BIT(node);
}

static bool
is_drained(const TippyRecords *records, TippyNodeId node)
{
	if ((records->map.members & TIPPY_NODE_BIT(node)) && !tippy_has_duty(records, node, TIPPY_DUTY_DRAIN))
		ereport(ERROR, (errcode(ERRCODE_QUERY_CANCELED), errmsg("the drain was called off by tippy.undrain_node()")));
	return !(records->map.members & TIPPY_NODE_BIT(node)) ||
		   (tippy_has_duty(records, node, TIPPY_DUTY_EMPTY) && tippy_placement_is_settled(records));
}

Datum
tippy_drain_node(PG_FUNCTION_ARGS)
{
	await(is_drained, give_order(order_drain, text_to_cstring(PG_GETARG_TEXT_PP(0))));
	PG_RETURN_VOID();
}

static void
order_undrain(TippyRecords *records, TippyNodeId node)
{
	check_admitted(records, node);
	if (tippy_has_duty(records, node, TIPPY_DUTY_CLOSED))
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("the removal of node \"%s\" can no longer be stopped", NameStr(records->map.nodes[node].name)),
				 errhint("When it is gone, let it join with a new database.")));
	records->duties[TIPPY_DUTY_DRAIN] &= ~TIPPY_NODE_BIT(node);
	records->duties[TIPPY_DUTY_EMPTY] &= ~TIPPY_NODE_BIT(node);
	records->duties[TIPPY_DUTY_REMOVE] &= ~TIPPY_NODE_BIT(node);
}

Datum
tippy_undrain_node(PG_FUNCTION_ARGS)
{
	give_order(order_undrain, text_to_cstring(PG_GETARG_TEXT_PP(0)));
	PG_RETURN_VOID();
}

static void
order_removal(TippyRecords *records, TippyNodeId node)
{
	const TippyNode *leaver = &records->map.nodes[node];

	if (node == records->map.self)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_IN_USE), errmsg("cannot remove the node that runs the command"),
						errhint("Call tippy.remove_node() on another node.")));
	if (!(records->map.admitted & TIPPY_NODE_BIT(node)))
		return;

	if (leaver->state == TIPPY_NODE_DOWN &&
		(leaver->phase == TIPPY_LOG_DEPOSED || tippy_has_duty(records, node, TIPPY_DUTY_EMPTY)))
		records->duties[TIPPY_DUTY_CLOSED] |= TIPPY_NODE_BIT(node);
	order_drain(records, node);
	records->duties[TIPPY_DUTY_REMOVE] |= TIPPY_NODE_BIT(node);
}

static bool
is_removed(const TippyRecords *records, TippyNodeId node)
{
	if ((records->map.admitted & TIPPY_NODE_BIT(node)) && !tippy_has_duty(records, node, TIPPY_DUTY_REMOVE))
		ereport(ERROR, (errcode(ERRCODE_QUERY_CANCELED), errmsg("the removal was called off by tippy.undrain_node()")));
	return !(records->map.admitted & TIPPY_NODE_BIT(node));
}

Datum
tippy_remove_node(PG_FUNCTION_ARGS)
{
	await(is_removed, give_order(order_removal, text_to_cstring(PG_GETARG_TEXT_PP(0))));
	PG_RETURN_VOID();
}

static const char *
reason_for(const TippyRecords *records, TippyNodeId source, const TippySpan *span)
{
	if (tippy_has_duty(records, source, TIPPY_DUTY_DRAIN))
		return tippy_has_duty(records, source, TIPPY_DUTY_REMOVE) ? "remove" : "drain";
	if (span != NULL && span->end == TIPPY_COUNTER_END && tippy_span_issuer(records, span) != TIPPY_NO_NODE)
		return "redirect";
	return "rebalance";
}

/* Without a span, the row is for a duty that is between two moves. */
static void
add_move(ReturnSetInfo *result, const TippyRecords *records, json_t *reports, TippyNodeId source, const TippySpan *span)
{
	static const char *const counters[] = {"bytes", "rows_moved", "bytes_moved"};
	const TippyNode *nodes = records->map.nodes;
	bool leaving = tippy_has_duty(records, source, TIPPY_DUTY_EMPTY);
	TippyNodeId worker = leaving ? tippy_remover(records) : nodes[source].host;
	json_t *report = worker != TIPPY_NO_NODE ? json_object_get(reports, NameStr(nodes[worker].name)) : NULL;
	const char *waiting_for = json_string_value(json_object_get(report, "waiting_for"));
	const char *phase = leaving ? "leaving" : "planning";
	Datum values[MOVE_COLUMNS] = {0};
	bool nulls[MOVE_COLUMNS] = {0};
	TippyKey shard;

	nulls[MOVE_TARGET] = nulls[MOVE_SHARD] = span == NULL;
	if (span != NULL)
	{
		shard = tippy_key_make(span->origin, span->first);
		phase = tippy_span_phase_names[span->phase];
		values[MOVE_SHARD] = PointerGetDatum(&shard);
		values[MOVE_TARGET] = CStringGetTextDatum(NameStr(nodes[span->holder].name));
	}
	values[MOVE_SOURCE] = CStringGetTextDatum(NameStr(nodes[source].name));
	values[MOVE_REASON] = CStringGetTextDatum(reason_for(records, source, span));
	values[MOVE_PHASE] = CStringGetTextDatum(phase);
	for (size_t i = 0; i < lengthof(counters); i++)
	{
		values[MOVE_BYTES + i] = Int64GetDatum(json_integer_value(json_object_get(report, counters[i])));
		nulls[MOVE_BYTES + i] = span == NULL;
	}
	nulls[MOVE_WAITING_FOR] = waiting_for == NULL || waiting_for[0] == '\0';
	if (!nulls[MOVE_WAITING_FOR])
		values[MOVE_WAITING_FOR] = CStringGetTextDatum(waiting_for);
	tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
}

Datum
tippy_list_moves(PG_FUNCTION_ARGS)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;
	TippyRecords *records;
	TippyNodeSet idle;
	json_t *reports;

	InitMaterializedSRF(fcinfo, 0);
	if (!tippy_in_cluster())
		return (Datum) 0;
	tippy_cluster_wait_registered();
	records = palloc(sizeof(*records));
	*records = *tippy_records();
	idle = records->duties[TIPPY_DUTY_REBALANCE] | records->duties[TIPPY_DUTY_REMOVE] |
		   (records->duties[TIPPY_DUTY_DRAIN] & ~records->duties[TIPPY_DUTY_EMPTY]);
	if (idle == 0 && !tippy_rows_are_moving())
		return (Datum) 0;

	/* No leader is known while etcd is out of reach. */
	reports = records->map.leader != TIPPY_NO_NODE ? read_progress() : NULL;
	for (TippySpan span = {0}; tippy_span_next(records, &span);)
		if (span.phase != TIPPY_SPAN_SETTLED)
		{
			add_move(result, records, reports, span.giver, &span);
			idle &= ~(TIPPY_NODE_BIT(span.giver) | TIPPY_NODE_BIT(span.holder));
		}
	foreach_node_id (id, idle & records->map.admitted)
		add_move(result, records, reports, id, NULL);
	return (Datum) 0;
}

void
tippy_move_commands_init(void)
{
	DefineCustomIntVariable("tippy.move_timeout", "Time that a command waits for shards that do not move.", NULL,
							&move_timeout_ms, move_timeout_ms, 1, INT_MAX, PGC_USERSET, GUC_UNIT_MS, NULL, NULL, NULL);
}
