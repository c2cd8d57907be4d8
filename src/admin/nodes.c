/*
 * nodes.c
 *	  tippy.origin() and the function behind tippy.nodes.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/uuid.h"

#include "admin/admin.h"
#include "cluster/membership.h"
#include "cluster/settings.h"
#include "common/identity.h"
#include "store/shard.h"

PG_FUNCTION_INFO_V1(tippy_origin);
PG_FUNCTION_INFO_V1(tippy_list_nodes);

bool
tippy_origin_names(TippyOrigin origin, Datum *region, Datum *node)
{
	const TippyOriginRecord *record = tippy_in_cluster() ? tippy_records_find_origin(tippy_records(), origin) : NULL;
	TippyLocalOrigin *local;
	int count;

	if (record != NULL)
	{
		*region = CStringGetTextDatum(NameStr(record->region));
		*node = CStringGetTextDatum(NameStr(record->node));
		return true;
	}

	/* All nodes of a cluster give the same answer, whatever their servers were once called. */
	if (tippy_in_cluster())
		return false;

	local = tippy_local_origins(&count);
	for (int i = 0; i < count; i++)
		if (local[i].origin == origin)
		{
			*region = CStringGetTextDatum(NameStr(local[i].region));
			*node = CStringGetTextDatum(NameStr(local[i].node));
			return true;
		}
	return false;
}

Datum
tippy_origin(PG_FUNCTION_ARGS)
{
	const TippyKey *key = (const TippyKey *) PG_GETARG_UUID_P(0);
	TupleDesc description = fcinfo->flinfo->fn_extra;
	Datum values[2];
	bool nulls[2];

	if (description == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(fcinfo->flinfo->fn_mcxt);

		get_call_result_type(fcinfo, NULL, &description);
		fcinfo->flinfo->fn_extra = BlessTupleDesc(description);
		MemoryContextSwitchTo(caller);
	}

	if (tippy_in_cluster())
		tippy_cluster_wait_registered();
	nulls[0] = nulls[1] = !tippy_origin_names(tippy_key_origin(key), &values[0], &values[1]);
	PG_RETURN_DATUM(HeapTupleGetDatum(heap_form_tuple(description, values, nulls)));
}

static void
add_node(ReturnSetInfo *result, const TippyNode *node, bool is_leader, int32 distance)
{
	Datum values[] = {CStringGetTextDatum(NameStr(node->name)),
					  CStringGetTextDatum(NameStr(node->region)),
					  CStringGetTextDatum(node->address),
					  CStringGetTextDatum(tippy_state_names[node->state]),
					  BoolGetDatum(is_leader),
					  Float8GetDatum(distance / 1000.0)};
	bool nulls[] = {false, false, node->address[0] == '\0', false, false, distance == TIPPY_NO_DISTANCE};

	tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
}

/* The prober's latest figure; or, for a peer that it has yet to measure, the peer's. */
static int32
distance_to(const TippyRecords *records, TippyNodeId id)
{
	TippyDatabase *database = tippy_database_find(MyDatabaseId);

	if (id == records->map.self)
		return 0;
	if (database == NULL || tippy_node_is_silent(MyDatabaseId, id))
		return TIPPY_NO_DISTANCE;
	if (database->distances[id] != TIPPY_NO_DISTANCE)
		return database->distances[id];
	return records->members[id].distances[records->map.self];
}

Datum
tippy_list_nodes(PG_FUNCTION_ARGS)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;
	const TippyRecords *records;

	InitMaterializedSRF(fcinfo, 0);
	if (!tippy_in_cluster())
	{
		TippyNode self = {.state = TIPPY_NODE_UP};

		namestrcpy(&self.name, tippy_node);
		namestrcpy(&self.region, tippy_region);
		strlcpy(self.address, tippy_advertise, TIPPY_ADDRESS_LEN);
		add_node(result, &self, true, 0);
		return (Datum) 0;
	}

	tippy_cluster_wait_registered();
	records = tippy_records();
	foreach_node_id (id, records->map.members)
	{
		TippyNode node = records->map.nodes[id];

		if (node.state == TIPPY_NODE_UP && (records->duties[TIPPY_DUTY_DRAIN] & TIPPY_NODE_BIT(id)))
			node.state = TIPPY_NODE_DRAINING;
		add_node(result, &node, id == records->map.leader, distance_to(records, id));
	}
	return (Datum) 0;
}
