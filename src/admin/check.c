/*
 * check.c
 *	  The findings of tippy.check() that no view shows.  The rest are in SQL.
 */
#include "postgres.h"

#include "funcapi.h"
#include "miscadmin.h"
#include "utils/builtins.h"

#include "admin/admin.h"
#include "cluster/database.h"
#include "cluster/placement.h"
#include "cluster/secrets.h"
#include "cluster/settings.h"

/* Long enough for a node to find that etcd is out of its reach. */
#define ANSWER_TIMEOUT_MS 10000

#define ROUND_TRIPS_PER_TIMEOUT 4

PG_FUNCTION_INFO_V1(tippy_is_serving);
PG_FUNCTION_INFO_V1(tippy_member_findings);
PG_FUNCTION_INFO_V1(tippy_etcd_findings);
PG_FUNCTION_INFO_V1(tippy_ask_for_findings);

static void
add_finding(ReturnSetInfo *result, const char *severity, const char *problem, const char *cure)
{
	Datum values[] = {CStringGetTextDatum(severity), CStringGetTextDatum(problem), CStringGetTextDatum(cure)};
	bool nulls[lengthof(values)] = {false};

	tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
}

static char *
with_reason(const char *problem, const char *reason)
{
	return reason[0] != '\0' ? psprintf("%s: %s", problem, reason) : pstrdup(problem);
}

/* Can the status views be read without waiting? */
Datum
tippy_is_serving(PG_FUNCTION_ARGS)
{
	const TippyDatabase *database = tippy_database_find(MyDatabaseId);

	PG_RETURN_BOOL(!tippy_in_cluster() || (database != NULL && database->loaded && !database->refused));
}

static void
check_agent(ReturnSetInfo *result, const TippyDatabase *database)
{
	TippyProblem problem;
	char *join_problem;

	LWLockAcquire(tippy_cluster_lock, LW_SHARED);
	problem = database->problem;
	join_problem = pstrdup(database->join_problem);
	LWLockRelease(tippy_cluster_lock);

	if (problem.code != 0)
		add_finding(result, "error", with_reason(problem.message, problem.detail),
					problem.hint[0] != '\0' ? problem.hint : "See this node's log.");
	else if (!database->open)
		add_finding(result, "error", with_reason("this node has yet to join", join_problem),
					"Every other node must be up, and able to connect to this one and the other way round.");
}

static void
check_peers(ReturnSetInfo *result, const TippyDatabase *database, const TippyMap *map)
{
	int32 longest = 0;

	if (map->nodes[map->self].phase >= TIPPY_LOG_SEALED)
		add_finding(result, "error", "this node has been failed over, and has yet to return",
					"If that lasts, see what \"tippy steward\" says in its log.");

	foreach_node_id (id, map->members & ~TIPPY_NODE_BIT(map->self))
	{
		char *reason;

		longest = Max(longest, database->distances[id]);
		if (!tippy_node_is_silent(MyDatabaseId, id))
			continue;

		LWLockAcquire(tippy_cluster_lock, LW_SHARED);
		reason = pstrdup(database->silences[id]);
		LWLockRelease(tippy_cluster_lock);
		add_finding(
			result, "error", with_reason(psprintf("node \"%s\" does not answer", NameStr(map->nodes[id].name)), reason),
			"If it runs, check the network, its pg_hba.conf, that the peers' role may connect, and this node's "
			"tippy.peer_conninfo; tippy.check() there may say more.  If not, start it, or remove it with tippy.remove_node().");
	}

	if (tippy_failure_timeout < longest / 1000 * ROUND_TRIPS_PER_TIMEOUT)
		add_finding(result, "warning",
					psprintf("tippy.failure_timeout is too short for a round trip of %d ms", longest / 1000),
					psprintf("Set it to %d ms or more.", (longest / 1000 + 1) * ROUND_TRIPS_PER_TIMEOUT));
}

/* etcd does not say where its members are.  One counts as here if it is much nearer than any other region. */
static void
check_etcd(ReturnSetInfo *result, const TippyDatabase *database, const TippyMap *map, const char *prefix)
{
	int members = tippy_etcd_count_members();
	int32 abroad = PG_INT32_MAX;

	foreach_node_id (id, map->members & ~tippy_region_of(map, map->self))
		if (database->distances[id] != TIPPY_NO_DISTANCE)
			abroad = Min(abroad, database->distances[id]);

	if (members < 3)
		add_finding(result, "warning",
					psprintf("etcd has %s, and nothing fails over while one is down",
							 members == 1 ? "one member" : "two members"),
					"Run three members, at three sites.");
	if (abroad != PG_INT32_MAX && 2 * tippy_etcd_count_within(psprintf("%sleader", prefix), abroad / 2) >= members)
		add_finding(result, "warning",
					psprintf("etcd has no majority without region \"%s\", so nobody could take over from it",
							 NameStr(map->nodes[map->self].region)),
					"Move members of etcd to a third site, so that no region has half of them.");
}

Datum
tippy_member_findings(PG_FUNCTION_ARGS)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;
	const TippyDatabase *database;

	InitMaterializedSRF(fcinfo, 0);
	if (!tippy_in_cluster())
		return (Datum) 0;

	if (tippy_peer_conninfo_has_secret())
		add_finding(result, "warning", "tippy.peer_conninfo holds a password, and so does every backup of its file",
					"Put the password in a file, and name that with passfile=.");

	database = tippy_database_find(MyDatabaseId);
	if (database == NULL)
	{
		add_finding(result, "error", "this database belongs to a cluster, but does not run as one of its nodes",
					"Any statement on a tippy table names the cause.");
		return (Datum) 0;
	}
	check_agent(result, database);
	if (database->loaded && !database->refused)
		check_peers(result, database, tippy_map());
	return (Datum) 0;
}

/* Raises if etcd has gone, and the agent has yet to notice. */
Datum
tippy_etcd_findings(PG_FUNCTION_ARGS)
{
	const TippyDatabase *database = tippy_in_cluster() ? tippy_database_find(MyDatabaseId) : NULL;

	InitMaterializedSRF(fcinfo, 0);
	if (database != NULL && database->open && database->problem.code == 0 &&
		tippy_map()->members != TIPPY_NODE_BIT(tippy_map()->self))
		check_etcd((ReturnSetInfo *) fcinfo->resultinfo, database, tippy_map(), tippy_records()->prefix);
	return (Datum) 0;
}

/* The other nodes' findings in JSON, or null for one that gave none in time. */
Datum
tippy_ask_for_findings(PG_FUNCTION_ARGS)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;
	StringInfoData *answers;
	TippyNodeSet peers;

	InitMaterializedSRF(fcinfo, 0);
	if (!tippy_in_cluster())
		return (Datum) 0;

	peers = tippy_answering_peers(tippy_map(), tippy_map()->admitted);
	answers = tippy_ask_nodes(peers, "SELECT coalesce(pg_catalog.json_agg(f), '[]') FROM tippy.node_findings() f",
							  ANSWER_TIMEOUT_MS);
	foreach_node_id (id, peers)
	{
		Datum values[] = {CStringGetTextDatum(NameStr(tippy_map()->nodes[id].name)), (Datum) 0};
		bool nulls[] = {false, answers[id].len == 0};

		if (!nulls[1])
			values[1] = PointerGetDatum(cstring_to_text_with_len(answers[id].data, answers[id].len));
		tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
	}
	return (Datum) 0;
}
