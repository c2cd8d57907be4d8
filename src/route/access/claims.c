/*
 * claims.c
 *	  Write and check lists of claims.
 *
 * A claim, in wire.h's terms: int32 privileges, relation, and string role, which
 * is empty for the caller's.  An int32 zero ends the list.
 */
#include "postgres.h"

#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "storage/lockdefs.h"
#include "utils/acl.h"
#include "utils/lsyscache.h"

#include "common/compat.h"
#include "common/wire.h"
#include "repl/shared.h"
#include "route/access/claims.h"

static void
put_claim(StringInfo out, Oid table, AclMode privileges, Oid role)
{
	pq_sendint32(out, (uint32) privileges);
	tippy_wire_put_relation(out, table);
	tippy_wire_put_string(out, OidIsValid(role) ? GetUserNameFromId(role, false) : "");
}

void
tippy_claims_put(StringInfo out, const PlannedStmt *plan)
{
	ListCell *cell;

	foreach (cell, plan ? tippy_plan_permissions(plan) : NIL)
	{
		TippyPermissions *needed = lfirst(cell);

		if (needed->requiredPerms != 0 && tippy_is_shared_relid(needed->relid))
			put_claim(out, needed->relid, needed->requiredPerms, needed->checkAsUser);
	}
	pq_sendint32(out, 0);
}

void
tippy_claims_put_insert(StringInfo out, Oid table)
{
	put_claim(out, table, ACL_INSERT, InvalidOid);
	pq_sendint32(out, 0);
}

void
tippy_claims_check(StringInfo in)
{
	AclMode missing;

	while ((missing = pq_getmsgint(in, 4)) != 0)
	{
		Oid table = tippy_wire_get_relation(in, AccessShareLock);
		const char *name = tippy_wire_get_string(in);
		Oid role = *name ? get_role_oid(name, false) : GetUserId();

		missing &= ~pg_class_aclmask(table, role, missing, ACLMASK_ALL);
		for (AclMode privilege = 1; privilege <= missing; privilege <<= 1)
			if ((missing & privilege) && pg_attribute_aclcheck_all(table, role, privilege, ACLMASK_ANY) != ACLCHECK_OK)
				aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_TABLE, get_rel_name(table));
	}
}
