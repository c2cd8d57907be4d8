/*
 * rights.c
 *	  What a view's owner must be allowed.
 */
#include "postgres.h"

#include "catalog/pg_proc.h"
#include "utils/acl.h"
#include "utils/lsyscache.h"
#include "utils/rls.h"

#include "common/compat.h"
#include "view/definition.h"

static bool
may_read(const TippyInput *input, Oid role)
{
	ListCell *cell;

	if (pg_class_aclcheck(input->relid, role, ACL_SELECT) == ACLCHECK_OK)
		return true;
	foreach (cell, input->attnums)
		if (pg_attribute_aclcheck(input->relid, (AttrNumber) lfirst_int(cell), role, ACL_SELECT) != ACLCHECK_OK)
			return false;
	return pg_attribute_aclcheck_all(input->relid, role, ACL_SELECT, ACLMASK_ANY) == ACLCHECK_OK;
}

const char *
tippy_view_missing_right(const TippyDefinition *definition, Oid role)
{
	ListCell *cell;

	for (int i = 0; i < definition->ninputs; i++)
	{
		const TippyInput *input = &definition->inputs[i];

		if (!may_read(input, role))
			return psprintf("permission denied for table %s", get_rel_name(input->relid));
		if (check_enable_rls(input->relid, role, true) == RLS_ENABLED)
			return psprintf("row-level security applies to table %s", get_rel_name(input->relid));
	}
	foreach (cell, definition->functions)
		if (!tippy_function_permits(lfirst_oid(cell), role))
			return psprintf("permission denied for function %s", get_func_name(lfirst_oid(cell)));
	return NULL;
}

void
tippy_view_check_rights(const TippyDefinition *definition, Oid role)
{
	const char *missing = tippy_view_missing_right(definition, role);

	if (missing != NULL)
		ereport(ERROR,
				(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE), errmsg_internal("%s", missing),
				 errhint("A view's owner must be able to run its query, and be exempt from row-level security.")));
}
