/*
 * access.c
 *	  Accesses as lists of nodes, which the plan cache can copy.
 */
#include "postgres.h"

#include "nodes/nodeFuncs.h"

#include "route/access/access.h"

List *
tippy_access_pack(const TippyAccess *access)
{
	List *numbers = list_make4_int(access->kind, (int) access->table, (int) access->check_as, access->late);
	List *parts = list_make4(numbers, access->home, access->query, access->params);

	linitial(parts) = list_concat(numbers, list_make3_int(access->vouched, access->needs, (int) access->key_index));
	return list_concat(parts, list_make2(access->key, access->key_types));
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
	access->key_index = list_nth_int(numbers, 6);
	access->home = lsecond(packed);
	access->query = lthird(packed);
	access->params = lfourth(packed);
	access->key = list_nth(packed, 4);
	access->key_types = list_nth(packed, 5);
	return access;
}

List *
tippy_access_expressions(const TippyAccess *access)
{
	List *expressions = list_concat_copy(access->params, access->key);

	return access->home ? lappend(expressions, access->home) : expressions;
}

TippyAccess *
tippy_access_with_expressions(const TippyAccess *access, List *expressions)
{
	TippyAccess *copy = memcpy(palloc(sizeof(TippyAccess)), access, sizeof(TippyAccess));

	copy->params = list_truncate(list_copy(expressions), list_length(access->params));
	copy->key = list_truncate(list_copy_tail(expressions, list_length(access->params)), list_length(access->key));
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
