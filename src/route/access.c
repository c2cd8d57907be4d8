/*
 * access.c
 *	  Accesses as lists of nodes, which the plan cache can copy.
 */
#include "postgres.h"

#include "access/table.h"
#include "nodes/nodeFuncs.h"

#include "cluster/cluster.h"
#include "repl/repl.h"
#include "route/access.h"

bool
tippy_is_shared_relid(Oid table)
{
	Relation rel;
	bool shared;

	if (!tippy_in_cluster())
		return false;
	rel = table_open(table, NoLock);
	shared = tippy_is_shared_table(rel);
	table_close(rel, NoLock);
	return shared;
}

List *
tippy_access_pack(const TippyAccess *access)
{
	List *numbers = list_make4_int(access->kind, (int) access->table, (int) access->check_as, access->late);

	numbers = lappend_int(lappend_int(numbers, access->vouched), access->needs);
	return list_make4(numbers, access->home, access->query, access->params);
}

TippyAccess *
tippy_access_unpack(List *packed)
{
	TippyAccess *access = palloc(sizeof(TippyAccess));
	List *numbers = linitial(packed);

	access->kind = linitial_int(numbers);
	access->table = lsecond_int(numbers);
	access->check_as = lthird_int(numbers);
	access->late = lfourth_int(numbers);
	access->vouched = list_nth_int(numbers, 4);
	access->needs = list_nth_int(numbers, 5);
	access->home = lsecond(packed);
	access->query = lthird(packed);
	access->params = lfourth(packed);
	return access;
}

List *
tippy_access_expressions(const TippyAccess *access)
{
	return access->home ? lappend(list_copy(access->params), access->home) : access->params;
}

TippyAccess *
tippy_access_with_expressions(const TippyAccess *access, List *expressions)
{
	TippyAccess *copy = memcpy(palloc(sizeof(TippyAccess)), access, sizeof(TippyAccess));

	copy->params = list_truncate(list_copy(expressions), list_length(access->params));
	copy->home = access->home ? llast(expressions) : NULL;
	return copy;
}

List *
tippy_access_result_types(const TippyAccess *access)
{
	Query *query = access->query;
	List *types = NIL;
	ListCell *cell;

	foreach (cell, query->commandType == CMD_SELECT ? query->targetList : query->returningList)
	{
		TargetEntry *entry = lfirst(cell);

		if (!entry->resjunk)
			types = lappend_oid(types, exprType((Node *) entry->expr));
	}
	return types;
}
