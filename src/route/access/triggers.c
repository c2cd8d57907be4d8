/*
 * triggers.c
 *	  Find out what a statement's triggers could need.
 *
 * A node that works for another can reach no third, and cannot keep a trigger for
 * the commit.  Users' triggers may do anything, so they fire on the node that got
 * the statement.  Those of a foreign key are known: if it leads from one home
 * column to another, parent and child are on one node.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/pg_constraint.h"
#include "catalog/pg_trigger.h"
#include "catalog/pg_type.h"
#include "commands/trigger.h"
#include "miscadmin.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "keys/home.h"
#include "route/access/triggers.h"
#include "route/xact/participant.h"

/* A foreign key, as seen from the table that one of its triggers is on. */
typedef struct Link
{
	int count;
	AttrNumber own[INDEX_MAX_KEYS];
	AttrNumber other[INDEX_MAX_KEYS];
} Link;

static void
read_link(const Trigger *trigger, bool on_child, Link *link)
{
	HeapTuple tuple = SearchSysCache1(CONSTROID, ObjectIdGetDatum(trigger->tgconstraint));

	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for constraint %u", trigger->tgconstraint);
	DeconstructFkConstraintRow(tuple, &link->count, on_child ? link->own : link->other,
							   on_child ? link->other : link->own, NULL, NULL, NULL, NULL, NULL);
	ReleaseSysCache(tuple);
}

/* A generated column may change with any other. */
static bool
assigns_any(Relation rel, const Bitmapset *assigned, const AttrNumber *columns, int count)
{
	for (int i = 0; i < count; i++)
		if (bms_is_member(columns[i] - FirstLowInvalidHeapAttributeNumber, assigned) ||
			TupleDescAttr(RelationGetDescr(rel), columns[i] - 1)->attgenerated)
			return true;
	return false;
}

/* Only a key means the same node in any table. */
static bool
is_home_key(Relation rel, AttrNumber column)
{
	return rel->rd_rel->relkind == RELKIND_RELATION && column == tippy_home_of(rel) &&
		   getBaseType(TupleDescAttr(RelationGetDescr(rel), column - 1)->atttypid) == UUIDOID;
}

static int
need_of_link(Relation rel, const Trigger *trigger, const Link *link, List **tables)
{
	bool followed = list_member_oid(*tables, trigger->tgconstrrelid);
	int needs = TIPPY_NEEDS_COORDINATOR;
	Relation other;

	if (trigger->tgdeferrable || trigger->tgfoid == F_RI_FKEY_SETNULL_DEL ||
		trigger->tgfoid == F_RI_FKEY_SETDEFAULT_DEL)
		return needs;

	other = table_open(trigger->tgconstrrelid, AccessShareLock);
	*tables = list_append_unique_oid(*tables, trigger->tgconstrrelid);
	for (int i = 0; i < link->count; i++)
		if (is_home_key(rel, link->own[i]) && is_home_key(other, link->other[i]))
			needs = TIPPY_NEEDS_HOMED_ROWS;

	/* Cascades may run in a circle. */
	if (trigger->tgfoid == F_RI_FKEY_CASCADE_DEL && needs == TIPPY_NEEDS_HOMED_ROWS)
		needs |= followed ? TIPPY_NEEDS_COORDINATOR : tippy_triggers_need(other, CMD_DELETE, NULL, tables);
	table_close(other, NoLock);
	return needs;
}

static int
need_of_trigger(Relation rel, const Trigger *trigger, CmdType command, const Bitmapset *columns, List **tables)
{
	int side = RI_FKey_trigger_type(trigger->tgfoid);
	int event = command == CMD_INSERT ? TRIGGER_TYPE_INSERT :
				command == CMD_UPDATE ? TRIGGER_TYPE_UPDATE :
										TRIGGER_TYPE_DELETE;
	Link link;

	/* A check that is yet to be made must learn that its row is gone. */
	if (command == CMD_DELETE && (side == RI_TRIGGER_FK || trigger->tgfoid == F_UNIQUE_KEY_RECHECK))
		return TIPPY_NEEDS_OLD_ROWS;
	if (!(trigger->tgtype & event))
		return 0;

	if (side == RI_TRIGGER_NONE)
	{
		bool spared = command == CMD_UPDATE && trigger->tgnattr > 0 &&
					  !assigns_any(rel, columns, trigger->tgattr, trigger->tgnattr);

		return spared ? 0 : TIPPY_NEEDS_COORDINATOR;
	}

	read_link(trigger, side == RI_TRIGGER_FK, &link);
	if (command != CMD_UPDATE)
		return need_of_link(rel, trigger, &link, tables);
	if (assigns_any(rel, columns, link.own, link.count))
		return TIPPY_NEEDS_COORDINATOR;

	/* A child that is new in its transaction is checked at every update. */
	return side == RI_TRIGGER_FK ? TIPPY_NEEDS_OLD_ROWS : 0;
}

int
tippy_triggers_need(Relation rel, CmdType command, const Bitmapset *columns, List **tables)
{
	/* Opening other tables may rebuild this one's list. */
	TriggerDesc *triggers = CopyTriggerDesc(rel->trigdesc);
	int needs = 0;

	for (int i = 0; triggers != NULL && i < triggers->numtriggers; i++)
		if (triggers->triggers[i].tgenabled != TRIGGER_DISABLED)
			needs |= need_of_trigger(rel, &triggers->triggers[i], command, columns, tables);
	FreeTriggerDesc(triggers);
	return needs;
}

bool
tippy_triggers_allow_sending(int needs, bool homed)
{
	/* A foreign key's action compares two snapshots, of which only one would travel. */
	if (InNoForceRLSOperation() && IsolationUsesXactSnapshot())
		return false;
	if ((needs & TIPPY_NEEDS_HOMED_ROWS) && !homed)
		return false;
	if ((needs & TIPPY_NEEDS_OLD_ROWS) && tippy_participants_written() != 0)
		return false;
	return !(needs & TIPPY_NEEDS_COORDINATOR);
}
