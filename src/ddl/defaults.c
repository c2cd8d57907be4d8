/*
 * defaults.c
 *	  Give the rows of a table one value for a new column, on all nodes.
 *
 * ADD COLUMN evaluates its default once and keeps the value for the rows that
 * exist.  With now() or current_setting(), each node would keep another.  So a
 * peer adds the column with the first node's value as its default, and then
 * sets the default that was meant.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "common/wire.h"
#include "ddl/internal.h"

typedef enum Pin
{
	PIN_VALUE,
	PIN_NULL,
	PIN_NOTHING /* a partitioned table has no rows, but gets its partitions' default */
} Pin;

static void
put_column(StringInfo out, Relation rel, AttrNumber column)
{
	Form_pg_attribute attribute = TupleDescAttr(RelationGetDescr(rel), column - 1);
	bool isnull;
	Datum value = getmissingattr(RelationGetDescr(rel), column, &isnull);
	List *meant = tippy_sql_rows("SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef "
								 "WHERE adrelid = $1 AND adnum = $2::integer",
								 RelationGetRelid(rel), psprintf("%d", column));
	Oid output;
	bool is_varlena;

	tippy_wire_put_string(out, NameStr(attribute->attname));
	pq_sendbyte(out, rel->rd_rel->relkind == RELKIND_PARTITIONED_TABLE ? PIN_NOTHING : isnull ? PIN_NULL : PIN_VALUE);
	getTypeOutputInfo(attribute->atttypid, &output, &is_varlena);
	tippy_wire_put_string(out, isnull ? "" : OidOutputFunctionCall(output, value));
	tippy_wire_put_string(
		out, psprintf("ALTER TABLE ONLY %s ALTER COLUMN %s %s %s", tippy_qualified_name(RelationGetRelid(rel)),
					  quote_identifier(NameStr(attribute->attname)), meant != NIL ? "SET DEFAULT" : "DROP DEFAULT",
					  meant != NIL ? (char *) linitial((List *) linitial(meant)) : ""));
}

/*
 * Describe the columns that a table has gained since it had "old_columns",
 * dropped ones included.
 *
 * defaults := (name pin:int8 value sql)...
 */
void
tippy_defaults_put(StringInfo out, Oid relid, int old_columns)
{
	Relation rel = table_open(relid, AccessShareLock);
	TippyRoleScope scope;

	tippy_sql_begin(&scope, GetUserId());
	for (int column = old_columns + 1; column <= RelationGetNumberOfAttributes(rel); column++)
	{
		Form_pg_attribute attribute = TupleDescAttr(RelationGetDescr(rel), column - 1);

		if (attribute->attgenerated == '\0' && attribute->attidentity == '\0')
			put_column(out, rel, (AttrNumber) column);
	}
	tippy_scope_end(&scope);
	table_close(rel, AccessShareLock);
}

static void
replace_default(ColumnDef *column, const char *value)
{
	Constraint *pinned = makeNode(Constraint);
	A_Const *literal = makeNode(A_Const);
	ListCell *cell;

	literal->isnull = value == NULL;
	literal->location = -1;
	if (value != NULL)
		literal->val.sval = *makeString(pstrdup(value));
	pinned->contype = CONSTR_DEFAULT;
	pinned->raw_expr = (Node *) literal;
	pinned->location = -1;

	foreach (cell, column->constraints)
		if (lfirst_node(Constraint, cell)->contype == CONSTR_DEFAULT)
			column->constraints = foreach_delete_current(column->constraints, cell);
	column->constraints = lappend(column->constraints, pinned);
}

/* Edit an ALTER TABLE to keep the values in "in".  Pass the result to tippy_defaults_restore() after it. */
List *
tippy_defaults_pin(StringInfo in, Node *statement)
{
	List *statements = NIL;

	while (in->cursor < in->len)
	{
		const char *name = tippy_wire_get_string(in);
		Pin pin = pq_getmsgbyte(in);
		const char *value = tippy_wire_get_string(in);
		ListCell *cell;

		foreach (cell, castNode(AlterTableStmt, statement)->cmds)
		{
			AlterTableCmd *command = lfirst(cell);

			if (pin != PIN_NOTHING && command->subtype == AT_AddColumn &&
				strcmp(castNode(ColumnDef, command->def)->colname, name) == 0)
				replace_default((ColumnDef *) command->def, pin == PIN_NULL ? NULL : value);
		}
		statements = lappend(statements, pstrdup(tippy_wire_get_string(in)));
	}
	return statements;
}

void
tippy_defaults_restore(List *statements)
{
	TippyRoleScope scope;
	ListCell *cell;

	tippy_sql_begin(&scope, GetUserId());
	foreach (cell, statements)
		tippy_sql_run(lfirst(cell));
	tippy_scope_end(&scope);
}
