/*
 * membership.c
 *	  Decide whether the current database is in a cluster.
 *
 * On a server with tippy.etcd, every database that has the extension is, save
 * for templates.  From its admission on, a row in tippy.membership says so too.
 * The row reaches every backup, standby and clone of the database, which would
 * otherwise pass off one node's rows and copies as the whole of each table.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/heapam.h"
#include "access/htup_details.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/pg_database.h"
#include "commands/extension.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/inval.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "cluster/membership.h"
#include "cluster/settings.h"
#include "common/bookkeeping.h"
#include "common/identity.h"

static bool changing;

/* The catalog's last answer, which holds while the two counts are equal. */
static bool answer;
static Oid answer_table;
static uint64 invalidations = 1;
static uint64 answered_at;
static bool was_member;

/* The answer holds, and makes this process standalone. */
static bool known_standalone;

static void
forget_answer(void)
{
	invalidations++;
	known_standalone = false;
}

static void
invalidate_answer(Datum argument, Oid relid)
{
	if (!OidIsValid(relid) || !OidIsValid(answer_table) || relid == answer_table)
		forget_answer();
}

void
tippy_membership_init(void)
{
	CacheRegisterRelcacheCallback(invalidate_answer, 0);
}

void
tippy_membership_set_changing(bool value)
{
	changing = value;
	forget_answer();
}

Oid
tippy_membership_table(void)
{
	Oid table = tippy_own_relid("membership");

	return OidIsValid(table) && OidIsValid(get_extension_oid("tippy", true)) ? table : InvalidOid;
}

bool
tippy_membership_read(TippyMembership *membership)
{
	Oid relid = tippy_membership_table();
	Relation table = OidIsValid(relid) ? try_table_open(relid, AccessShareLock) : NULL;
	SysScanDesc scan;
	HeapTuple row;
	bool found;

	if (table == NULL)
		return false;
	scan = systable_beginscan(table, InvalidOid, false, SnapshotSelf, 0, NULL);
	row = systable_getnext(scan);
	found = row != NULL;

	/* As in a catalog, columns of fixed width that are never null lie as the struct does. */
	if (found)
		memcpy(membership, GETSTRUCT(row), offsetof(TippyMembership, bound) + sizeof(bool));
	systable_endscan(scan);
	table_close(table, AccessShareLock);
	return found;
}

void
tippy_membership_write(const TippyMembership *membership)
{
	Relation table = table_open(tippy_membership_table(), RowExclusiveLock);
	SysScanDesc scan = systable_beginscan(table, InvalidOid, false, SnapshotSelf, 0, NULL);
	HeapTuple old = systable_getnext(scan);
	Datum values[] = {NameGetDatum(&membership->cluster),		  NameGetDatum(&membership->database),
					  NameGetDatum(&membership->region),		  NameGetDatum(&membership->node),
					  NameGetDatum(&membership->cluster_id),	  NameGetDatum(&membership->token),
					  ObjectIdGetDatum(membership->database_oid), BoolGetDatum(membership->bound)};
	bool nulls[lengthof(values)] = {false};

	if (old != NULL)
		simple_heap_delete(table, &old->t_self);
	systable_endscan(scan);
	simple_heap_insert(table, heap_form_tuple(RelationGetDescr(table), values, nulls));
	CacheInvalidateRelcache(table);
	ForceSyncCommit();
	table_close(table, NoLock);
}

static void
verify_setting(const char *name, const char *value, const NameData *registered)
{
	if (strcmp(value, NameStr(*registered)) != 0)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("%s is \"%s\", but this database joined its cluster with \"%s\"", name, value,
							   NameStr(*registered)),
						errhint("Set %s = '%s' and restart the server.", name, NameStr(*registered))));
}

void
tippy_membership_verify(const TippyMembership *membership, const char *dbname)
{
	verify_setting("tippy.cluster", tippy_cluster, &membership->cluster);
	verify_setting("tippy.region", tippy_region, &membership->region);
	verify_setting("tippy.node", tippy_node, &membership->node);

	if (membership->database_oid != MyDatabaseId)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("database \"%s\" is a copy of a cluster's member", dbname),
						errdetail("It holds only one node's part of each tippy table."),
						errhint("Drop it, and copy the member with pg_dump.")));
	if (strcmp(dbname, NameStr(membership->database)) != 0)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("database \"%s\" joined its cluster as \"%s\"", dbname, NameStr(membership->database)),
						errhint("Give it that name again with ALTER DATABASE.")));
}

static bool
is_template(void)
{
	HeapTuple tuple = SearchSysCache1(DATABASEOID, ObjectIdGetDatum(MyDatabaseId));
	bool result = HeapTupleIsValid(tuple) && ((Form_pg_database) GETSTRUCT(tuple))->datistemplate;

	if (HeapTupleIsValid(tuple))
		ReleaseSysCache(tuple);
	return result;
}

static bool
was_created_here(Oid relid)
{
	HeapTuple tuple = SearchSysCache1(RELOID, ObjectIdGetDatum(relid));
	bool result = HeapTupleIsValid(tuple) && TransactionIdIsCurrentTransactionId(HeapTupleHeaderGetXmin(tuple->t_data));

	if (HeapTupleIsValid(tuple))
		ReleaseSysCache(tuple);
	return result;
}

static bool
ask_catalog(void)
{
	TippyMembership membership;

	answer_table = tippy_membership_table();
	if (!OidIsValid(answer_table) || ((changing || creating_extension) && was_created_here(answer_table)))
		return false;
	return (tippy_has_etcd() && !is_template()) || (tippy_membership_read(&membership) && membership.bound);
}

bool
tippy_in_cluster(void)
{
	if (known_standalone || !OidIsValid(MyDatabaseId))
		return false;
	if (!changing && tippy_database_find(MyDatabaseId) != NULL)
		return true;

	/* Code that runs outside a transaction only follows code that has waited for the entry. */
	if (!IsTransactionState() || HistoricSnapshotActive())
		return false;
	if (answered_at != invalidations)
	{
		uint64 seen = invalidations;

		answer = ask_catalog();
		answered_at = seen;
		was_member |= answer;
		known_standalone = seen == invalidations && !was_member && !tippy_has_etcd();
	}
	return answer;
}

/* Without etcd no database has an entry, so only the catalog can say otherwise. */
bool
tippy_is_standalone(void)
{
	return known_standalone || (!tippy_has_etcd() && !tippy_in_cluster() && !was_member);
}

TippyDatabase *
tippy_membership_entry(void)
{
	TippyDatabase *database = changing ? NULL : tippy_database_find(MyDatabaseId);

	if (database != NULL || !IsTransactionState())
		return database;

	/* The entry may be gone because the extension is. */
	AcceptInvalidationMessages();
	if (!tippy_in_cluster())
		return NULL;

	if (RecoveryInProgress())
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("cannot use a cluster's tables on a standby server"),
						errdetail("A standby holds only one node's part of each tippy table."),
						errhint("Connect to a node of the cluster.")));
	if (!tippy_has_etcd())
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("this database is a member of a cluster, but tippy.etcd is not set"),
						errdetail("Alone, it may hold only a part of each tippy table."),
						errhint("Set tippy.etcd as it was and restart the server.")));
	return tippy_database_claim(TIPPY_PHASE_ACTIVE);
}
