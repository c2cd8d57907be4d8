/*
 * role.c
 *	  Tell other nodes from clients.
 */
#include "postgres.h"

#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "parser/parse_func.h"
#include "utils/acl.h"

#include "common/compat.h"
#include "peer/role.h"

bool
tippy_role_is_peer(void)
{
	static const Oid argument = BYTEAOID;
	Oid serve;

	if (superuser())
		return true;
	serve = LookupFuncName(list_make2(makeString("tippy"), makeString("serve")), 1, &argument, true);
	return OidIsValid(serve) && tippy_function_permits(serve, GetUserId());
}
