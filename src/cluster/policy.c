/*
 * policy.c
 *	  tippy.set_policy() and the function behind tippy.policies.
 */
#include "postgres.h"

#include "funcapi.h"
#include "port/pg_bitutils.h"
#include "utils/builtins.h"

#include "cluster/membership.h"

PG_FUNCTION_INFO_V1(tippy_set_policy);
PG_FUNCTION_INFO_V1(tippy_list_policies);

static TippyPolicy
find_policy(const char *name)
{
	for (int i = 0; i < TIPPY_POLICY_COUNT; i++)
		if (strcmp(tippy_policies[i].name, name) == 0)
			return i;
	ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("policy \"%s\" is not supported", name),
					errhint("The policies are \"copies\" and \"tolerate\".")));
}

static int
parse_value(const TippyPolicyInfo *policy, const char *text)
{
	char *end;
	long value = strtol(text, &end, 10);

	if (end == text || *end != '\0' || value < policy->least || value > policy->most)
		ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
						errmsg("invalid value for policy \"%s\": \"%s\"", policy->name, text),
						errhint("Use a whole number from %d to %d.", policy->least, policy->most)));
	return (int) value;
}

static void
warn_if_capped(const TippyRecords *records)
{
	int tolerate = records->policies[TIPPY_POLICY_TOLERATE];
	int secondaries = records->policies[TIPPY_POLICY_COPIES] - 1;
	int others = Max(0, pg_popcount64(tippy_nodes_in_state(&records->map, TIPPY_NODE_UP)) - 1);

	if (tolerate > Min(secondaries, others))
		ereport(WARNING, (errmsg("policy \"tolerate\" is %d, but is capped at %d", tolerate, Min(secondaries, others)),
						  secondaries < others ? errhint("Set policy \"copies\" to at least %d.", tolerate + 1) :
												 errhint("It takes full effect when %d nodes are up.", tolerate + 1)));
}

/* Takes effect at once, whatever becomes of the transaction. */
Datum
tippy_set_policy(PG_FUNCTION_ARGS)
{
	TippyPolicy policy;
	TippyEtcdTxn *txn;
	int value;

	if (PG_ARGISNULL(0) || PG_ARGISNULL(1))
		ereport(ERROR, (errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED), errmsg("a policy's name and value must not be null")));
	policy = find_policy(text_to_cstring(PG_GETARG_TEXT_PP(0)));
	value = parse_value(&tippy_policies[policy], text_to_cstring(PG_GETARG_TEXT_PP(1)));
	if (!PG_ARGISNULL(2))
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("a policy for one table is not supported"),
						errhint("Leave out the table to set the policy for the cluster.")));
	if (!tippy_in_cluster())
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("cannot set a policy in a database that is not in a cluster"),
						errhint("Set tippy.etcd to make this server a node.")));

	tippy_map_sync();
	do
	{
		txn = tippy_records_begin(tippy_records());
		tippy_records_put_policy(txn, policy, value);
		tippy_etcd_commit(txn);
		tippy_map_sync();
	} while (tippy_records()->policies[policy] != value);

	warn_if_capped(tippy_records());
	PG_RETURN_VOID();
}

Datum
tippy_list_policies(PG_FUNCTION_ARGS)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;
	bool in_cluster = tippy_in_cluster();

	InitMaterializedSRF(fcinfo, 0);
	tippy_cluster_wait_registered();
	for (int i = 0; i < TIPPY_POLICY_COUNT; i++)
	{
		int value = in_cluster ? tippy_records()->policies[i] : tippy_policies[i].initial;
		Datum values[] = {CStringGetTextDatum(tippy_policies[i].name), CStringGetTextDatum(psprintf("%d", value)), 0};
		bool nulls[] = {false, false, true};

		tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
	}
	return (Datum) 0;
}
