/*
 * records.c
 *	  Read and write a cluster's records in etcd.
 *
 * They lie under /<tippy.cluster>/<database>/, and their values are JSON.
 * HEX is 16 hexadecimal digits, so that keys sort as the numbers do.
 *
 *	cluster			{format, id, roster, eras, traits: {encoding, locale, architecture}}
 *	nodes/NAME		{id, region, address, state, token, server, timeline, backup, dropped}
 *	logs/NAME		{epoch, phase, host, tenure, leased, followers, synchronous, caught_up, trusted, stale, unheard,
 *					 seal: null or {heir, forced, end, birth, resume}}
 *	origins/HEX		{region, node, owner, floor}
 *	runs/HEX/HEX	{primary}, by origin and first counter
 *	spans/, duties	see spans.c
 *	policies/		see policy.c
 *	distances/NAME	{token of a peer: microseconds, ...}
 *	alive/NAME		{roster, protocol}, under the node's lease
 *	leader			a name, under that node's lease
 *	outdated		the name of a node that has acted on records which these lack
 *
 * "cluster" is the charter.  Its roster counts the changes of members, spans,
 * duties and policies, and every transaction is conditional on its text.  Its
 * eras are the revisions from which the records were restored; see restore.c.  A
 * node has a log, and is a primary, from its admission on.  Records name nodes
 * by name.  Readers ignore keys and fields that they do not know; a change that
 * they must not ignore takes a new format.
 */
#include "postgres.h"

#include "utils/builtins.h"

#include "cluster/policy.h"
#include "cluster/protocol.h"
#include "cluster/records.h"
#include "cluster/spans.h"

const char *const tippy_state_names[] = {
	[TIPPY_NODE_JOINING] = "joining",
	[TIPPY_NODE_UP] = "up",
	[TIPPY_NODE_DOWN] = "down",
	[TIPPY_NODE_DRAINING] = "draining",
};

static const char *const phase_names[] = {
	[TIPPY_LOG_SERVING] = "serving",
	[TIPPY_LOG_YIELDING] = "yielding",
	[TIPPY_LOG_SEALED] = "sealed",
	[TIPPY_LOG_DEPOSED] = "deposed",
};

static bool
copy_text(char *target, const char *text, size_t size)
{
	return strlcpy(target, text, size) < size;
}

static json_t *
parse_charter(const TippyRecords *records)
{
	return tippy_json(json_loads(records->charter, 0, NULL));
}

const char *
tippy_records_trait(const TippyRecords *records, const char *name)
{
	if (records->charter[0] == '\0')
		return NULL;
	return json_string_value(json_object_get(json_object_get(parse_charter(records), "traits"), name));
}

bool
tippy_records_passed_over(const TippyRecords *records, int64 changed)
{
	const json_t *end = json_array_get(json_object_get(parse_charter(records), "eras"), changed >> TIPPY_ERA_SHIFT);

	return end != NULL && json_integer_value(end) < changed;
}

/*
 * Decoders.  Each gets what follows its kind's prefix in the key, and returns
 * false if the record is damaged.
 */
typedef bool (*Decoder)(TippyRecords *records, const char *name, json_t *value, const TippyEtcdPair *pair);

static bool
decode_charter(TippyRecords *records, const char *name, json_t *value, const TippyEtcdPair *pair)
{
	int format;
	const char *id;
	json_int_t roster;

	if (json_unpack(value, "{si}", "format", &format) != 0)
		return false;
	if (format != TIPPY_RECORDS_FORMAT)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("the records under \"%s\" in etcd have format %d, but this tippy reads format %d",
							   records->prefix, format, TIPPY_RECORDS_FORMAT),
						errhint("Install the version of tippy that the other members run.")));
	if (json_unpack(value, "{ss sI s{} s[]}", "id", &id, "roster", &roster, "traits", "eras") != 0)
		return false;
	records->roster = roster;
	records->map.revision |= (int64) json_array_size(json_object_get(value, "eras")) << TIPPY_ERA_SHIFT;
	return copy_text(records->cluster_id, id, TIPPY_TOKEN_LEN) &&
		   copy_text(records->charter, pair->value, TIPPY_CHARTER_LEN);
}

static bool
decode_node(TippyRecords *records, const char *name, json_t *value, const TippyEtcdPair *pair)
{
	const char *region;
	const char *address;
	const char *state;
	const char *token;
	const char *server;
	json_int_t timeline;
	json_int_t backup;
	int id;
	int dropped;
	TippyNode *node;
	TippyMember *member;

	if (json_unpack(value, "{si ss ss ss ss ss sI sI sb}", "id", &id, "region", &region, "address", &address, "state",
					&state, "token", &token, "server", &server, "timeline", &timeline, "backup", &backup, "dropped",
					&dropped) != 0 ||
		id < 0 || id >= TIPPY_MAX_NODES || (records->map.members & TIPPY_NODE_BIT(id)))
		return false;

	records->map.members |= TIPPY_NODE_BIT(id);
	node = &records->map.nodes[id];
	member = &records->members[id];
	member->timeline = (uint32) timeline;
	member->backup = (uint32) backup;
	member->dropped = dropped;
	member->node_revision = pair->modified;

	for (node->state = 0; strcmp(tippy_state_names[node->state], state) != 0; node->state++)
		if (node->state == lengthof(tippy_state_names) - 1)
			return false;
	return copy_text(NameStr(node->name), name, NAMEDATALEN) && copy_text(NameStr(node->region), region, NAMEDATALEN) &&
		   copy_text(node->address, address, TIPPY_ADDRESS_LEN) && copy_text(member->token, token, TIPPY_TOKEN_LEN) &&
		   tippy_parse_hex(server, '\0', &member->server);
}

bool
tippy_decode_set(const TippyRecords *records, const json_t *names, TippyNodeSet *set)
{
	for (size_t i = 0; i < json_array_size(names); i++)
	{
		TippyNodeId id = tippy_records_find_node(records, json_string_value(json_array_get(names, i)));

		if (id == TIPPY_NO_NODE)
			return false;
		*set |= TIPPY_NODE_BIT(id);
	}
	return json_is_array(names);
}

static bool
decode_seal(const TippyRecords *records, json_t *seal, TippyNode *node)
{
	const char *heir;
	const char *end;
	const char *birth;
	const char *resume;
	int forced;

	if (node->phase < TIPPY_LOG_SEALED)
		return true;
	if (json_unpack(seal, "{ss sb ss ss ss}", "heir", &heir, "forced", &forced, "end", &end, "birth", &birth, "resume",
					&resume) != 0)
		return false;

	/* The heir of a deposed node may have been removed since. */
	node->heir = tippy_records_find_node(records, heir);
	node->forced = forced;
	return (node->heir != TIPPY_NO_NODE || node->phase == TIPPY_LOG_DEPOSED) &&
		   tippy_parse_hex(end, '\0', &node->end) && tippy_parse_hex(birth, '\0', &node->birth) &&
		   tippy_parse_hex(resume, '\0', &node->resume);
}

static bool
decode_log(TippyRecords *records, const char *name, json_t *value, const TippyEtcdPair *pair)
{
	TippyNodeId id = tippy_records_find_node(records, name);
	json_int_t epoch;
	json_int_t tenure;
	const char *phase;
	const char *host;
	int leased;
	TippyNode *node;

	if (id == TIPPY_NO_NODE || json_unpack(value, "{sI ss ss sI sb}", "epoch", &epoch, "phase", &phase, "host", &host,
										   "tenure", &tenure, "leased", &leased) != 0)
		return false;
	records->members[id].log_revision = pair->modified;
	node = &records->map.nodes[id];
	node->epoch = epoch;
	node->host = tippy_records_find_node(records, host);
	node->tenure = tenure;
	node->leased = leased;
	for (node->phase = 0; strcmp(phase_names[node->phase], phase) != 0; node->phase++)
		if (node->phase == lengthof(phase_names) - 1)
			return false;

	records->map.admitted |= TIPPY_NODE_BIT(id);
	if (node->phase != TIPPY_LOG_DEPOSED)
		records->map.primaries |= TIPPY_NODE_BIT(id);
	return node->host != TIPPY_NO_NODE && decode_seal(records, json_object_get(value, "seal"), node) &&
		   tippy_decode_set(records, json_object_get(value, "followers"), &node->followers) &&
		   tippy_decode_set(records, json_object_get(value, "synchronous"), &node->synchronous) &&
		   tippy_decode_set(records, json_object_get(value, "caught_up"), &node->caught_up) &&
		   tippy_decode_set(records, json_object_get(value, "trusted"), &node->trusted) &&
		   tippy_decode_set(records, json_object_get(value, "stale"), &node->stale) &&
		   tippy_decode_set(records, json_object_get(value, "unheard"), &node->unheard);
}

static bool
decode_origin(TippyRecords *records, const char *name, json_t *value, const TippyEtcdPair *pair)
{
	const char *region;
	const char *node;
	const char *owner;
	const char *floor;
	TippyOriginRecord *origin;

	if (records->norigins == TIPPY_MAX_CLUSTER_ORIGINS ||
		json_unpack(value, "{ss ss ss ss}", "region", &region, "node", &node, "owner", &owner, "floor", &floor) != 0)
		return false;
	origin = &records->origins[records->norigins++];
	origin->owner = tippy_records_find_node(records, owner);
	return (origin->owner != TIPPY_NO_NODE || owner[0] == '\0') && tippy_parse_hex(name, '\0', &origin->origin) &&
		   tippy_parse_hex(floor, '\0', &origin->floor) && copy_text(NameStr(origin->region), region, NAMEDATALEN) &&
		   copy_text(NameStr(origin->node), node, NAMEDATALEN);
}

static bool
decode_run(TippyRecords *records, const char *name, json_t *value, const TippyEtcdPair *pair)
{
	TippyRun *run;

	if (records->nruns == TIPPY_MAX_RUNS)
		return false;
	run = &records->runs[records->nruns++];
	run->primary = tippy_records_find_node(records, json_string_value(json_object_get(value, "primary")));
	return run->primary != TIPPY_NO_NODE && tippy_parse_hex(name, '/', &run->origin) &&
		   tippy_parse_hex(strchr(name, '/') + 1, '\0', &run->first) &&
		   tippy_records_find_origin(records, run->origin) != NULL;
}

static bool
decode_distances(TippyRecords *records, const char *name, json_t *value, const TippyEtcdPair *pair)
{
	TippyNodeId id = tippy_records_find_node(records, name);

	if (id == TIPPY_NO_NODE)
		return true;
	foreach_node_id (peer, records->map.members)
	{
		json_t *distance = json_object_get(value, records->members[peer].token);

		if (json_is_integer(distance))
			records->members[id].distances[peer] = (int32) Min(json_integer_value(distance), PG_INT32_MAX);
	}
	return true;
}

static bool
decode_outdated(TippyRecords *records, const char *name, json_t *value, const TippyEtcdPair *pair)
{
	records->outdated = true;
	return true;
}

static bool
decode_alive(TippyRecords *records, const char *name, json_t *value, const TippyEtcdPair *pair)
{
	TippyNodeId id = tippy_records_find_node(records, name);

	if (id != TIPPY_NO_NODE)
	{
		records->members[id].lease = pair->lease;
		records->members[id].protocol = (int) json_integer_value(json_object_get(value, "protocol"));
		records->members[id].roster = json_integer_value(json_object_get(value, "roster"));
	}
	return true;
}

static bool
decode_leader(TippyRecords *records, const char *name, json_t *value, const TippyEtcdPair *pair)
{
	records->map.leader = tippy_records_find_node(records, json_string_value(value));
	records->leader_revision = pair->created;
	records->leader_lease = pair->lease;
	return true;
}

typedef struct RecordKind
{
	const char *key; /* a prefix if it ends in a slash */
	Decoder decode;
	bool durable;
} RecordKind;

/* A kind may refer to those before it. */
static const RecordKind kinds[] = {
	{"cluster", decode_charter, true},
	{"nodes/", decode_node, true},
	{"logs/", decode_log, true},
	{"origins/", decode_origin, true},
	{"runs/", decode_run, true},
	{"spans/", tippy_decode_span, true},
	{"duties", tippy_decode_duties, true},
	{"policies/", tippy_decode_policy, true},
	{"distances/", decode_distances, false},
	{"alive/", decode_alive, false},
	{"leader", decode_leader, false},
	{"outdated", decode_outdated, false},
};

static bool
is_of_kind(const char *key, const RecordKind *kind)
{
	size_t length = strlen(kind->key);

	return strncmp(key, kind->key, length) == 0 && (kind->key[length - 1] == '/' || key[length] == '\0');
}

bool
tippy_record_is_durable(const char *key)
{
	for (size_t i = 0; i < lengthof(kinds); i++)
		if (is_of_kind(key, &kinds[i]))
			return kinds[i].durable;
	return false;
}

TippyRecords *
tippy_records_decode(const char *prefix, List *pairs, int64 revision)
{
	TippyRecords *records = palloc0(sizeof(*records));
	ListCell *cell;

	strlcpy(records->prefix, prefix, TIPPY_PREFIX_LEN);
	records->map.revision = revision;
	records->map.self = records->map.leader = TIPPY_NO_NODE;
	tippy_policies_reset(records);
	for (TippyNodeId id = 0; id < TIPPY_MAX_NODES; id++)
	{
		records->map.nodes[id].host = id;
		records->map.nodes[id].heir = TIPPY_NO_NODE;
		for (TippyNodeId peer = 0; peer < TIPPY_MAX_NODES; peer++)
			records->members[id].distances[peer] = TIPPY_NO_DISTANCE;
	}

	for (const RecordKind *kind = kinds; kind < kinds + lengthof(kinds); kind++)
		foreach (cell, pairs)
		{
			const TippyEtcdPair *pair = lfirst(cell);
			json_t *value;

			if (!is_of_kind(pair->key, kind))
				continue;
			value = json_loads(pair->value, JSON_DECODE_ANY, NULL);
			if (value == NULL || !kind->decode(records, pair->key + strlen(kind->key), tippy_json(value), pair))
				ereport(ERROR, (errcode(ERRCODE_DATA_CORRUPTED),
								errmsg("the record \"%s%s\" in etcd is damaged", prefix, pair->key),
								errhint("Put its last value back; etcd keeps earlier revisions.")));
			if (kind->durable)
				records->changed = Max(records->changed, pair->modified);
		}
	records->changed |= records->map.revision >> TIPPY_ERA_SHIFT << TIPPY_ERA_SHIFT;
	records->map.primaries &= ~records->duties[TIPPY_DUTY_CLOSED];
	records->map.tolerate = tippy_least_demand(records).followers;
	records->map.promote = records->policies[TIPPY_POLICY_PROMOTE];
	return records;
}

TippyRecords *
tippy_records_read(const char *prefix)
{
	int64 revision;
	List *pairs = tippy_etcd_read(prefix, &revision);

	return tippy_records_decode(prefix, pairs, revision);
}

TippyEtcdTxn *
tippy_records_begin(const TippyRecords *records)
{
	TippyEtcdTxn *txn = tippy_etcd_begin(records->prefix);

	if (records->charter[0] != '\0')
		tippy_etcd_if_value(txn, "cluster", records->charter);
	else
		tippy_etcd_if_created(txn, "cluster", 0);
	return txn;
}

static void
put_charter(TippyEtcdTxn *txn, const TippyRecords *records, json_t *traits, json_t *eras)
{
	json_t *charter =
		tippy_json(json_pack("{si ss sI sO sO}", "format", TIPPY_RECORDS_FORMAT, "id", records->cluster_id, "roster",
							 (json_int_t) records->roster, "traits", traits, "eras", eras));

	if (strlen(tippy_json_text(charter)) >= TIPPY_CHARTER_LEN - MAXINT8LEN)
		ereport(ERROR, (errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
						errmsg("the name of the database's locale is too long for a cluster")));
	tippy_etcd_put(txn, "cluster", charter, 0);
}

void
tippy_records_found(TippyEtcdTxn *txn, TippyRecords *records, json_t *traits)
{
	strlcpy(records->cluster_id, tippy_new_token(), TIPPY_TOKEN_LEN);
	records->roster = 1;
	put_charter(txn, records, traits, tippy_json(json_array()));
}

void
tippy_records_next_roster(TippyEtcdTxn *txn, TippyRecords *records)
{
	json_t *charter = parse_charter(records);

	records->roster++;
	put_charter(txn, records, json_object_get(charter, "traits"), json_object_get(charter, "eras"));
}

void
tippy_records_next_era(TippyEtcdTxn *txn, TippyRecords *records)
{
	json_t *charter = parse_charter(records);
	json_t *eras = json_object_get(charter, "eras");

	json_array_append_new(eras, json_integer(records->changed));
	put_charter(txn, records, json_object_get(charter, "traits"), eras);
}

static char *
node_key(const char *kind, const TippyRecords *records, TippyNodeId id)
{
	return psprintf("%s/%s", kind, NameStr(records->map.nodes[id].name));
}

void
tippy_records_put_node(TippyEtcdTxn *txn, const TippyRecords *records, TippyNodeId id)
{
	const TippyNode *node = &records->map.nodes[id];
	const TippyMember *member = &records->members[id];
	json_t *value = json_pack("{si ss ss ss ss ss sI sI sb}", "id", id, "region", NameStr(node->region), "address",
							  node->address, "state", tippy_state_names[node->state], "token", member->token, "server",
							  tippy_hex(member->server), "timeline", (json_int_t) member->timeline, "backup",
							  (json_int_t) member->backup, "dropped", member->dropped);

	tippy_etcd_put(txn, node_key("nodes", records, id), tippy_json(value), 0);
	tippy_etcd_if_modified(txn, node_key("nodes", records, id), member->node_revision);
}

json_t *
tippy_encode_set(const TippyRecords *records, TippyNodeSet set)
{
	json_t *names = tippy_json(json_array());

	foreach_node_id (id, set)
		if (json_array_append_new(names, json_string(NameStr(records->map.nodes[id].name))) != 0)
			return NULL;
	return names;
}

static json_t *
encode_seal(const TippyRecords *records, const TippyNode *node)
{
	if (node->phase < TIPPY_LOG_SEALED)
		return json_null();
	return tippy_json(json_pack("{ss sb ss ss ss}", "heir",
								node->heir != TIPPY_NO_NODE ? NameStr(records->map.nodes[node->heir].name) : "",
								"forced", node->forced, "end", tippy_hex(node->end), "birth", tippy_hex(node->birth),
								"resume", tippy_hex(node->resume)));
}

/* Whoever takes a follower out of the synchronous set thereby ends the trust in it. */
void
tippy_records_put_log(TippyEtcdTxn *txn, const TippyRecords *records, TippyNodeId id)
{
	const TippyNode *node = &records->map.nodes[id];
	json_t *value = json_pack("{sI ss ss sI sb sO}", "epoch", (json_int_t) node->epoch, "phase",
							  phase_names[node->phase], "host", NameStr(records->map.nodes[node->host].name), "tenure",
							  (json_int_t) node->tenure, "leased", node->leased, "seal", encode_seal(records, node));

	json_object_set(tippy_json(value), "followers", tippy_encode_set(records, node->followers));
	json_object_set(value, "synchronous", tippy_encode_set(records, node->synchronous));
	json_object_set(value, "caught_up", tippy_encode_set(records, node->caught_up));
	json_object_set(value, "trusted", tippy_encode_set(records, node->trusted & node->synchronous));
	json_object_set(value, "stale", tippy_encode_set(records, node->stale & node->followers & ~node->caught_up));
	json_object_set(value, "unheard", tippy_encode_set(records, node->unheard & node->followers));

	tippy_etcd_put(txn, node_key("logs", records, id), value, 0);
	tippy_etcd_if_modified(txn, node_key("logs", records, id), records->members[id].log_revision);
}

void
tippy_records_if_dead(TippyEtcdTxn *txn, const TippyRecords *records, TippyNodeId id)
{
	tippy_etcd_if_created(txn, node_key("alive", records, id), 0);
}

void
tippy_records_put_alive(TippyEtcdTxn *txn, const TippyRecords *records, TippyNodeId id, int64 lease)
{
	json_t *value =
		json_pack("{sI si}", "roster", (json_int_t) records->members[id].roster, "protocol", TIPPY_PROTOCOL_VERSION);

	tippy_etcd_put(txn, node_key("alive", records, id), tippy_json(value), lease);
}

void
tippy_records_put_distances(TippyEtcdTxn *txn, const TippyRecords *records, TippyNodeId id)
{
	json_t *value = tippy_json(json_pack("{}"));

	foreach_node_id (peer, records->map.members)
		if (records->members[id].distances[peer] != TIPPY_NO_DISTANCE)
			json_object_set_new(value, records->members[peer].token,
								json_integer(records->members[id].distances[peer]));
	tippy_etcd_put(txn, node_key("distances", records, id), value, 0);
}

void
tippy_records_put_origin(TippyEtcdTxn *txn, const TippyRecords *records, const TippyOriginRecord *origin)
{
	const char *owner = origin->owner != TIPPY_NO_NODE ? NameStr(records->map.nodes[origin->owner].name) : "";
	json_t *value = json_pack("{ss ss ss ss}", "region", NameStr(origin->region), "node", NameStr(origin->node),
							  "owner", owner, "floor", tippy_hex(origin->floor));

	tippy_etcd_put(txn, psprintf("origins/%s", tippy_hex(origin->origin)), tippy_json(value), 0);
}

void
tippy_records_put_run(TippyEtcdTxn *txn, const TippyRecords *records, const TippyRun *run)
{
	tippy_etcd_put(txn, psprintf("runs/%s/%s", tippy_hex(run->origin), tippy_hex(run->first)),
				   tippy_json(json_pack("{ss}", "primary", NameStr(records->map.nodes[run->primary].name))), 0);
}

void
tippy_records_forget_node(TippyEtcdTxn *txn, TippyRecords *records, TippyNodeId id)
{
	tippy_etcd_delete(txn, node_key("nodes", records, id));
	tippy_etcd_delete(txn, node_key("logs", records, id));
	tippy_etcd_delete(txn, node_key("alive", records, id));
	tippy_etcd_delete(txn, node_key("distances", records, id));
	for (TippyOriginRecord *origin = records->origins; origin < records->origins + records->norigins; origin++)
	{
		if (origin->owner != id)
			continue;
		origin->owner = TIPPY_NO_NODE;
		if (tippy_span_at(records, origin->origin, 0).holder != TIPPY_NO_NODE)
			tippy_records_put_origin(txn, records, origin);
		else
			tippy_etcd_delete(txn, psprintf("origins/%s", tippy_hex(origin->origin)));
	}
	for (const TippyRun *run = records->runs; run < records->runs + records->nruns; run++)
		if (run->primary == id)
			tippy_etcd_delete(txn, psprintf("runs/%s/%s", tippy_hex(run->origin), tippy_hex(run->first)));

	if (records->map.admitted & TIPPY_NODE_BIT(id))
		records->retired |= TIPPY_NODE_BIT(id);
	for (int duty = 0; duty < TIPPY_DUTY_COUNT; duty++)
		records->duties[duty] &= ~TIPPY_NODE_BIT(id);
	tippy_records_put_duties(txn, records);
}
