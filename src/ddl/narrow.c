/*
 * narrow.c
 *	  Rid another node's statement of the names that belong to that node alone.
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "nodes/makefuncs.h"
#include "utils/lsyscache.h"

#include "ddl/internal.h"

static List *
keep_positions(List *names, List *positions)
{
	List *kept = NIL;
	ListCell *cell;

	foreach (cell, names)
		if (list_member_int(positions, foreach_current_index(cell)))
			kept = lappend(kept, lfirst(cell));
	return kept;
}

/* A table or function as the grammar of GRANT would name it. */
static Node *
name_for_grant(const ObjectAddress *object)
{
	char *schema = get_namespace_name(get_object_namespace(object));
	ObjectWithArgs *function;
	Oid *types;
	int count;

	if (object->classId == RelationRelationId)
		return (Node *) makeRangeVar(schema, get_rel_name(object->objectId), -1);

	function = makeNode(ObjectWithArgs);
	function->objname = list_make2(makeString(schema), makeString(get_func_name(object->objectId)));
	get_func_signature(object->objectId, &types, &count);
	for (int i = 0; i < count; i++)
		function->objargs = lappend(function->objargs, makeTypeNameFromOid(types[i], -1));
	return (Node *) function;
}

static void
narrow_grant(GrantStmt *statement, List *positions)
{
	List *names = NIL;
	ListCell *cell;

	statement->objects = keep_positions(statement->objects, positions);
	if (statement->targtype != ACL_TARGET_ALL_IN_SCHEMA)
		return;

	foreach (cell, statement->objects)
	{
		ListCell *object;

		foreach (object, tippy_shared_in_schema(statement->objtype, strVal(lfirst(cell))))
			names = lappend(names, name_for_grant(lfirst(object)));
	}
	statement->targtype = ACL_TARGET_OBJECT;
	statement->objects = names;
}

/* A sequence that comes to belong to one node's table belongs to none on the others. */
static void
narrow_sequence(AlterSeqStmt *statement, List *positions)
{
	ListCell *cell;

	foreach (cell, statement->options)
		if (!list_member_int(positions, foreach_current_index(cell)))
			lfirst_node(DefElem, cell)->arg = (Node *) list_make1(makeString("none"));
}

/* "positions" are those of the statement's TippyDdl on its first node. */
void
tippy_ddl_narrow(Node *node, List *positions)
{
	if (IsA(node, DropStmt))
		((DropStmt *) node)->objects = keep_positions(((DropStmt *) node)->objects, positions);
	else if (IsA(node, TruncateStmt))
		((TruncateStmt *) node)->relations = keep_positions(((TruncateStmt *) node)->relations, positions);
	else if (IsA(node, AlterSeqStmt))
		narrow_sequence((AlterSeqStmt *) node, positions);
	else if (IsA(node, GrantStmt))
		narrow_grant((GrantStmt *) node, positions);
}
