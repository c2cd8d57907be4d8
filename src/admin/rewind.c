/*
 * rewind.c
 *	  Make a cluster of servers that were recovered to one restore point.
 *
 * The first of them puts the point's records into etcd, with every member awaited:
 * on timeline 0, which no server has, so that all are refused.  Each then claims its
 * own record, having shown that its recovery stopped at that point.  Logs and copies
 * are not part of the WAL, so all logs get a new epoch and all copies are built anew.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "commands/dbcommands.h"
#include "common/hashfn.h"
#include "miscadmin.h"
#include "storage/fd.h"
#include "utils/builtins.h"

#include "admin/point.h"
#include "cluster/mapfile.h"
#include "cluster/membership.h"
#include "cluster/restore.h"
#include "cluster/settings.h"
#include "common/identity.h"

#define CLAIM_TRIES 10

PG_FUNCTION_INFO_V1(tippy_resume_from_restore_point);

/* PostgreSQL ends a timeline's history file with the reason why it began. */
static bool
was_recovered_to(const char *name)
{
	char *reason = psprintf("\tat restore point \"%s\"\n", name);
	char tail[2 * MAXFNAMELEN] = "";
	long length = (long) strlen(reason);
	char path[MAXPGPATH];
	FILE *file;
	bool found;

	TLHistoryFilePath(path, GetWALInsertionTimeLine());
	if (length >= (long) sizeof(tail) || (file = AllocateFile(path, PG_BINARY_R)) == NULL)
		return false;
	found = fseek(file, -length, SEEK_END) == 0 && fread(tail, length, 1, file) == 1 && strcmp(tail, reason) == 0;
	FreeFile(file);
	return found;
}

/* In an awaited member's record, this stands in place of the backup's id. */
static uint32
point_id(const char *name)
{
	return hash_bytes((const unsigned char *) name, (int) strlen(name));
}

static void
prepare_pair(TippyEtcdPair *pair, const char *name)
{
	json_t *value = tippy_json(json_loads(pair->value, JSON_DECODE_ANY, NULL));

	if (strncmp(pair->key, "nodes/", strlen("nodes/")) == 0)
	{
		json_object_set_new(value, "timeline", json_integer(0));
		json_object_set_new(value, "backup", json_integer(point_id(name)));
	}
	else if (strncmp(pair->key, "logs/", strlen("logs/")) == 0)
	{
		json_object_set_new(value, "epoch", json_integer(json_integer_value(json_object_get(value, "epoch")) + 1));
		json_object_set(value, "stale", json_object_get(value, "followers"));
		json_object_set_new(value, "caught_up", json_array());
		json_object_set_new(value, "synchronous", json_array());
		json_object_set_new(value, "trusted", json_array());
	}
	pair->value = tippy_json_text(value);
}

static void
put_records(const TippyRecords *present, TippyRecords *stored, List *pairs, const char *name)
{
	ListCell *cell;

	foreach_node_id (node, present->map.members)
		if (present->members[node].lease != 0)
			ereport(ERROR, (errcode(ERRCODE_OBJECT_IN_USE),
							errmsg("cannot go back to restore point \"%s\" while node \"%s\" is running", name,
								   NameStr(present->map.nodes[node].name)),
							errhint("Stop all of the cluster's old nodes, and recover every node to the same point.")));

	foreach (cell, pairs)
		prepare_pair(lfirst(cell), name);
	tippy_restore_replace(present, stored, pairs);
	ereport(LOG, (errmsg("put the records of restore point \"%s\" into etcd", name)));
}

/* Returns true if the records already name this server. */
static bool
advance_claim(TippyRecords *stored, List *pairs, const char *name)
{
	TippyRecords *present = tippy_restore_read(stored->prefix);
	TippyNodeId self = tippy_records_find_node(present, tippy_node);
	TippyMember *me = &present->members[Max(self, 0)];
	TippyEtcdTxn *txn;

	tippy_restore_check_cluster(present, stored);
	if (self != TIPPY_NO_NODE && me->timeline == GetWALInsertionTimeLine() && me->backup == tippy_backup_id())
		return true;
	if (self == TIPPY_NO_NODE || me->timeline != 0 || me->backup != point_id(name))
	{
		put_records(present, stored, pairs, name);
		return false;
	}

	txn = tippy_records_begin(present);
	me->timeline = GetWALInsertionTimeLine();
	me->backup = tippy_backup_id();
	tippy_records_put_node(txn, present, self);
	(void) tippy_etcd_commit(txn);
	return false;
}

Datum
tippy_resume_from_restore_point(PG_FUNCTION_ARGS)
{
	char *name = text_to_cstring(PG_GETARG_TEXT_PP(0));
	char *database = get_database_name(MyDatabaseId);
	TippyMembership membership;
	char *text;

	PreventCommandDuringRecovery("tippy.resume_from_restore_point()");
	if (!tippy_has_etcd() || !tippy_membership_read(&membership))
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE), errmsg("this database is not in a cluster"),
						errhint("Give the server the settings that its node had.")));
	tippy_membership_verify(&membership, database);

	text = tippy_point_records(name);
	if (text == NULL || !was_recovered_to(name))
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("this server was not recovered to the cluster's restore point \"%s\"", name),
						errhint("Recover a base backup with that recovery_target_name, and promote it.")));

	for (int tries = 0; tries < CLAIM_TRIES; tries++)
	{
		List *pairs;
		TippyRecords *stored = tippy_mapfile_parse(text, tippy_records_prefix(tippy_cluster, database), &pairs);

		if (stored == NULL)
			ereport(ERROR,
					(errcode(ERRCODE_DATA_CORRUPTED), errmsg("the records of restore point \"%s\" are damaged", name)));
		if (advance_claim(stored, pairs, name))
		{
			tippy_restore_await(stored->changed);
			PG_RETURN_VOID();
		}
	}
	ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE), errmsg("the records in etcd keep changing"),
					errhint("Call tippy.resume_from_restore_point() on one node at a time.")));
}
