/*
 * scope.c
 *	  Run a user's code as its owner.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/guc.h"

#include "common/scope.h"

void
tippy_become_owner(TippyRoleScope *scope, Oid owner)
{
	GetUserIdAndSecContext(&scope->user, &scope->security);
	SetUserIdAndSecContext(owner, scope->security | SECURITY_RESTRICTED_OPERATION);
	scope->settings = NewGUCNestLevel();
}

void
tippy_scope_end(const TippyRoleScope *scope)
{
	AtEOXact_GUC(false, scope->settings);
	SetUserIdAndSecContext(scope->user, scope->security);
}
