/*
 * policy.c
 *	  The policies, tippy.set_policy() and the function behind tippy.policies.
 *
 * The cluster's policies are records in etcd:
 *
 *	policies/NAME			a number; a word is stored as its place in its list
 *	policies/copies.REGION	a number
 *	policies/tables			{NAME: [value, ...]}: the values that some table has
 *
 * A table's own policy is the name of a constraint that is always true, such as
 * tippy_survive_region.  So it is in the relation cache, and it is shared, dumped,
 * inherited and dropped as the table's other constraints are.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/relation.h"
#include "access/table.h"
#include "catalog/pg_constraint.h"
#include "commands/defrem.h"
#include "executor/spi.h"
#include "funcapi.h"
#include "port/pg_bitutils.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "cluster/membership.h"
#include "cluster/placement.h"
#include "cluster/policy.h"

#define QUOTA_PREFIX "copies."
#define CONSTRAINT_PREFIX "tippy_"
#define TABLES_KEY "tables"

/* The value that takes a policy back. */
#define DEFAULT_WORD "default"
#define NO_VALUE (-1)

#define VALUE_BIT(value) (UINT64CONST(1) << (value))

typedef struct PolicyInfo
{
	const char *name;
	int initial;
	int least;
	int most;
	bool per_table;
	const char *words[2]; /* for its values, unless they are numbers */
} PolicyInfo;

typedef struct TablePolicy
{
	Oid table;
	TippyPolicy policy;
	int value;
} TablePolicy;

static const PolicyInfo policies[TIPPY_POLICY_COUNT] = {
	[TIPPY_POLICY_COPIES] = {"copies", 3, 1, TIPPY_MAX_NODES},
	[TIPPY_POLICY_TOLERATE] = {"tolerate", 1, 0, TIPPY_MAX_NODES - 1, true},
	[TIPPY_POLICY_SURVIVE_REGION] = {"survive", false, false, true, true, {"node", "region"}},
	[TIPPY_POLICY_PROMOTE] = {"on_region_loss", false, false, true, false, {"wait", "promote"}},
};

PG_FUNCTION_INFO_V1(tippy_set_policy);
PG_FUNCTION_INFO_V1(tippy_list_policies);

/* What follows a prefix, or NULL if the text does not begin with it. */
static const char *
after(const char *text, const char *prefix)
{
	return text != NULL && strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

static int
parse_value(const PolicyInfo *info, const char *text)
{
	char *end;
	long value = strtol(text, &end, 10);

	if (info->words[0] == NULL)
		return end != text && *end == '\0' && value >= info->least && value <= info->most ? (int) value : NO_VALUE;
	for (int i = 0; i < (int) lengthof(info->words); i++)
		if (strcmp(info->words[i], text) == 0)
			return i;
	return NO_VALUE;
}

static const char *
value_text(const PolicyInfo *info, int value)
{
	return info->words[0] != NULL ? info->words[value] : psprintf("%d", value);
}

/* The value that a constraint's name gives a policy, if any. */
static int
value_in_name(const PolicyInfo *info, const char *constraint)
{
	const char *text = after(after(after(constraint, CONSTRAINT_PREFIX), info->name), "_");

	return text != NULL && info->per_table ? parse_value(info, text) : NO_VALUE;
}

/* A partition may have both its parent's value and its own.  The stricter holds. */
static int
value_for(const TippyRecords *records, Relation rel, TippyPolicy policy)
{
	const TupleConstr *constraints = rel != NULL ? RelationGetDescr(rel)->constr : NULL;
	int value = NO_VALUE;

	for (int i = 0; constraints != NULL && i < constraints->num_check; i++)
		value = Max(value, value_in_name(&policies[policy], constraints->check[i].ccname));
	return value != NO_VALUE ? value : records->policies[policy];
}

static TippyDemand
make_demand(const TippyRecords *records, int tolerate, bool abroad)
{
	int followers = Min(tolerate, records->policies[TIPPY_POLICY_COPIES] - 1);

	return (TippyDemand){followers, abroad && followers > 0};
}

TippyDemand
tippy_demand_of(const TippyRecords *records, Relation rel)
{
	return make_demand(records, value_for(records, rel, TIPPY_POLICY_TOLERATE),
					   value_for(records, rel, TIPPY_POLICY_SURVIVE_REGION));
}

static uint64
values_in_force(const TippyRecords *records, TippyPolicy policy)
{
	return records->table_policies[policy] | VALUE_BIT(records->policies[policy]);
}

TippyDemand
tippy_least_demand(const TippyRecords *records)
{
	uint64 counts = values_in_force(records, TIPPY_POLICY_TOLERATE) & ~VALUE_BIT(0);

	return make_demand(records, counts != 0 ? pg_rightmost_one_pos64(counts) : 0,
					   values_in_force(records, TIPPY_POLICY_SURVIVE_REGION) == VALUE_BIT(true));
}

TippyDemand
tippy_most_demand(const TippyRecords *records)
{
	return make_demand(records, pg_leftmost_one_pos64(values_in_force(records, TIPPY_POLICY_TOLERATE)),
					   values_in_force(records, TIPPY_POLICY_SURVIVE_REGION) != VALUE_BIT(false));
}

/* The least number of copies in a region. */
static int
region_quota(const TippyRecords *records, const char *region)
{
	for (int i = 0; i < records->nquotas; i++)
		if (strcmp(NameStr(records->quotas[i].region), region) == 0)
			return records->quotas[i].copies;
	return 0;
}

void
tippy_policies_reset(TippyRecords *records)
{
	for (int i = 0; i < TIPPY_POLICY_COUNT; i++)
		records->policies[i] = policies[i].initial;
}

static bool
is_in_range(const json_t *value, int least, int most)
{
	return json_is_integer(value) && json_integer_value(value) >= least && json_integer_value(value) <= most;
}

static bool
decode_table_values(TippyRecords *records, TippyPolicy policy, const json_t *values)
{
	for (size_t i = 0; i < json_array_size(values); i++)
	{
		if (!policies[policy].per_table || !is_in_range(json_array_get(values, i), 0, policies[policy].most))
			return false;
		records->table_policies[policy] |= VALUE_BIT(json_integer_value(json_array_get(values, i)));
	}
	return true;
}

bool
tippy_decode_policy(TippyRecords *records, const char *name, json_t *value, const TippyEtcdPair *pair)
{
	const char *region = after(name, QUOTA_PREFIX);

	if (region != NULL)
	{
		if (records->nquotas == TIPPY_MAX_NODES || !is_in_range(value, 1, TIPPY_MAX_NODES))
			return false;
		namestrcpy(&records->quotas[records->nquotas].region, region);
		records->quotas[records->nquotas++].copies = (int) json_integer_value(value);
	}

	for (int i = 0; i < TIPPY_POLICY_COUNT; i++)
	{
		if (strcmp(name, TABLES_KEY) == 0 && !decode_table_values(records, i, json_object_get(value, policies[i].name)))
			return false;
		if (strcmp(name, policies[i].name) != 0)
			continue;
		if (!is_in_range(value, policies[i].least, policies[i].most))
			return false;
		records->policies[i] = (int) json_integer_value(value);
	}
	return true;
}

static List *
list_table_policies(void)
{
	Relation catalog = table_open(ConstraintRelationId, AccessShareLock);
	SysScanDesc scan = systable_beginscan(catalog, InvalidOid, false, NULL, 0, NULL);
	List *found = NIL;
	HeapTuple tuple;

	while ((tuple = systable_getnext(scan)) != NULL)
	{
		Form_pg_constraint form = (Form_pg_constraint) GETSTRUCT(tuple);

		for (int i = 0; form->contype == CONSTRAINT_CHECK && OidIsValid(form->conrelid) && i < TIPPY_POLICY_COUNT; i++)
		{
			TablePolicy policy = {form->conrelid, i, value_in_name(&policies[i], NameStr(form->conname))};

			if (policy.value != NO_VALUE)
				found = lappend(found, memcpy(palloc(sizeof(policy)), &policy, sizeof(policy)));
		}
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return found;
}

/* Only the choice of followers depends on this record.  A commit goes by its own tables. */
bool
tippy_publish_table_policies(const TippyRecords *records)
{
	uint64 values[TIPPY_POLICY_COUNT] = {0};
	json_t *record = tippy_json(json_pack("{}"));
	TippyEtcdTxn *txn;
	ListCell *cell;

	foreach (cell, list_table_policies())
		values[((TablePolicy *) lfirst(cell))->policy] |= VALUE_BIT(((TablePolicy *) lfirst(cell))->value);
	if (memcmp(values, records->table_policies, sizeof(values)) == 0)
		return true;

	for (int i = 0; i < TIPPY_POLICY_COUNT; i++)
	{
		json_t *list = tippy_json(json_array());

		for (uint64 left = values[i]; left != 0; left &= left - 1)
			json_array_append_new(list, json_integer(pg_rightmost_one_pos64(left)));
		if (values[i] != 0)
			json_object_set(record, policies[i].name, list);
	}
	txn = tippy_records_begin(records);
	tippy_etcd_put(txn, "policies/" TABLES_KEY, record, 0);
	tippy_etcd_commit(txn);
	return false;
}

static TippyPolicy
find_policy(const char *name)
{
	for (int i = 0; i < TIPPY_POLICY_COUNT; i++)
		if (strcmp(policies[i].name, name) == 0)
			return i;
	ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("unrecognized policy \"%s\"", name),
					errhint("The policies are copies, copies.<region>, tolerate, survive and on_region_loss.")));
}

/* NO_VALUE stands for the default. */
static int
require_value(const PolicyInfo *info, const char *text)
{
	int value = parse_value(info, text);

	if (value == NO_VALUE && strcmp(text, DEFAULT_WORD) != 0)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("invalid value for policy \"%s\": \"%s\"", info->name, text),
				 info->words[0] != NULL ? errhint("Use \"%s\" or \"%s\".", info->words[0], info->words[1]) :
										  errhint("Use a whole number from %d to %d.", info->least, info->most)));
	return value;
}

static void
warn_if_capped(const TippyRecords *records, Relation rel)
{
	const TippyMap *map = &records->map;
	int tolerate = value_for(records, rel, TIPPY_POLICY_TOLERATE);
	int secondaries = records->policies[TIPPY_POLICY_COPIES] - 1;
	int others = Max(0, pg_popcount64(tippy_nodes_in_state(map, TIPPY_NODE_UP)) - 1);

	if (tolerate > Min(secondaries, others))
		ereport(WARNING, (errmsg("policy \"tolerate\" is %d, but is capped at %d", tolerate, Min(secondaries, others)),
						  secondaries < others ? errhint("Set policy \"copies\" to at least %d.", tolerate + 1) :
												 errhint("It takes full effect when %d nodes are up.", tolerate + 1)));

	if (value_for(records, rel, TIPPY_POLICY_SURVIVE_REGION) &&
		(Min(tolerate, secondaries) == 0 || (map->primaries & ~tippy_region_of(map, map->self)) == 0))
		ereport(WARNING, (errmsg("policy \"survive\" is \"region\", but commits wait for no other region"),
						  errhint("That needs nodes in two regions, \"tolerate\" above 0 and \"copies\" above 1.")));
}

/*
 * Takes effect at once, whatever becomes of the transaction.  A new roster
 * keeps the count of the records true, and dates the removal of one.
 */
static void
write_policy(const char *name, int value)
{
	TippyRecords *records = palloc(sizeof(*records));
	char *key = psprintf("policies/%s", name);
	const char *region = after(name, QUOTA_PREFIX);
	TippyEtcdTxn *txn;

	do
	{
		tippy_map_sync();
		*records = *tippy_records();
		if (region != NULL && value != NO_VALUE && records->nquotas == TIPPY_MAX_NODES &&
			region_quota(records, region) == 0)
			ereport(ERROR, (errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
							errmsg("at most %d regions can have a number of copies", TIPPY_MAX_NODES)));

		txn = tippy_records_begin(records);
		if (value != NO_VALUE)
			tippy_etcd_put(txn, key, tippy_json(json_integer(value)), 0);
		else
			tippy_etcd_delete(txn, key);
		tippy_records_next_roster(txn, records);
	} while (!tippy_etcd_commit(txn));
	tippy_map_sync();
}

static void
set_quota(const char *name, const char *text)
{
	const char *region = after(name, QUOTA_PREFIX);
	int copies = require_value(&(PolicyInfo){name, 0, 0, TIPPY_MAX_NODES}, text);
	int nodes;

	tippy_map_sync();
	nodes = pg_popcount64(tippy_nodes_in_region(tippy_map(), region));
	if (nodes == 0 && region_quota(tippy_records(), region) == 0)
		ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("no node is in region \"%s\"", region),
						errhint("See tippy.nodes for the regions.")));

	write_policy(name, copies > 0 ? copies : NO_VALUE);
	if (copies > nodes)
		ereport(WARNING, (errmsg("policy \"%s\" is %d, but is capped at %d", name, copies, nodes),
						  errhint("It takes full effect when the region has %d nodes.", copies)));
}

/* The ALTER TABLE that gives a table a value, or NULL if there is nothing to do. */
static char *
command_for(Oid relid, const PolicyInfo *info, int value)
{
	Relation rel = relation_open(relid, AccessShareLock);
	const TupleConstr *constraints = RelationGetDescr(rel)->constr;
	bool has_it = false;
	StringInfoData actions;
	char *table = quote_qualified_identifier(get_namespace_name(RelationGetNamespace(rel)), get_rel_name(relid));

	if (rel->rd_rel->relkind != RELKIND_PARTITIONED_TABLE &&
		(rel->rd_rel->relkind != RELKIND_RELATION || rel->rd_rel->relam != get_table_am_oid("tippy", false)))
		ereport(ERROR, (errcode(ERRCODE_WRONG_OBJECT_TYPE),
						errmsg("\"%s\" is not a tippy table", RelationGetRelationName(rel))));

	initStringInfo(&actions);
	for (int i = 0; constraints != NULL && i < constraints->num_check; i++)
	{
		int present = value_in_name(info, constraints->check[i].ccname);

		if (present != NO_VALUE && present == value)
			has_it = true;
		else if (present != NO_VALUE)
			appendStringInfo(&actions, ", DROP CONSTRAINT %s", quote_identifier(constraints->check[i].ccname));
	}
	if (value != NO_VALUE && !has_it)
		appendStringInfo(&actions, ", ADD CONSTRAINT " CONSTRAINT_PREFIX "%s_%s CHECK (true) NOT VALID", info->name,
						 value_text(info, value));
	relation_close(rel, AccessShareLock);
	return actions.len > 0 ? psprintf("ALTER TABLE %s%s", table, actions.data + 1) : NULL;
}

/* A schema change, and so part of the transaction. */
static void
set_table_policy(Oid relid, const char *name, const char *text)
{
	const PolicyInfo *info = after(name, QUOTA_PREFIX) == NULL ? &policies[find_policy(name)] : NULL;
	char *command;

	if (info == NULL || !info->per_table)
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("policy \"%s\" cannot be set for a table", name),
						errhint("Leave out the table to set the policy for the cluster.")));

	command = command_for(relid, info, require_value(info, text));
	if (command != NULL)
	{
		SPI_connect();
		if (SPI_execute(command, false, 0) != SPI_OK_UTILITY)
			elog(ERROR, "could not run \"%s\"", command);
		SPI_finish();
	}
	if (tippy_in_cluster())
	{
		Relation rel = relation_open(relid, AccessShareLock);

		tippy_cluster_wait_registered();
		warn_if_capped(tippy_records(), rel);
		relation_close(rel, NoLock);
	}
}

Datum
tippy_set_policy(PG_FUNCTION_ARGS)
{
	const char *name;
	const char *value;

	if (PG_ARGISNULL(0) || PG_ARGISNULL(1))
		ereport(ERROR, (errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED), errmsg("a policy's name and value must not be null"),
						errhint("The value \"%s\" takes a policy back.", DEFAULT_WORD)));
	name = text_to_cstring(PG_GETARG_TEXT_PP(0));
	value = text_to_cstring(PG_GETARG_TEXT_PP(1));

	if (!PG_ARGISNULL(2))
		set_table_policy(PG_GETARG_OID(2), name, value);
	else if (!tippy_in_cluster())
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("cannot set a policy in a database that is not in a cluster"),
						errhint("Set tippy.etcd to make this server a node.")));
	else if (after(name, QUOTA_PREFIX) != NULL)
		set_quota(name, value);
	else
	{
		write_policy(name, require_value(&policies[find_policy(name)], value));
		warn_if_capped(tippy_records(), NULL);
	}
	PG_RETURN_VOID();
}

static void
add_policy(ReturnSetInfo *result, const char *name, const char *value, Oid table)
{
	Datum values[] = {CStringGetTextDatum(name), CStringGetTextDatum(value), ObjectIdGetDatum(table)};
	bool nulls[] = {false, false, !OidIsValid(table)};

	tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
}

Datum
tippy_list_policies(PG_FUNCTION_ARGS)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;
	const TippyRecords *records;
	ListCell *cell;

	InitMaterializedSRF(fcinfo, 0);
	tippy_cluster_wait_registered();
	records = tippy_in_cluster() ? tippy_records() : NULL;

	for (int i = 0; i < TIPPY_POLICY_COUNT; i++)
		add_policy(result, policies[i].name,
				   value_text(&policies[i], records != NULL ? records->policies[i] : policies[i].initial), InvalidOid);
	for (int i = 0; records != NULL && i < records->nquotas; i++)
		add_policy(result, psprintf(QUOTA_PREFIX "%s", NameStr(records->quotas[i].region)),
				   psprintf("%d", records->quotas[i].copies), InvalidOid);
	foreach (cell, list_table_policies())
	{
		const TablePolicy *own = lfirst(cell);

		add_policy(result, policies[own->policy].name, value_text(&policies[own->policy], own->value), own->table);
	}
	return (Datum) 0;
}
