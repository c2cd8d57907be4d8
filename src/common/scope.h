/*
 * scope.h
 *	  Run a user's code as its owner.
 */
#ifndef TIPPY_SCOPE_H
#define TIPPY_SCOPE_H

/* What to go back to.  An abort does so by itself. */
typedef struct TippyRoleScope
{
	Oid user;
	int security;
	int settings;
} TippyRoleScope;

/* For code such as an index's expressions: it cannot change role, and its settings do not outlast the scope. */
extern void tippy_become_owner(TippyRoleScope *scope, Oid owner);
extern void tippy_scope_end(const TippyRoleScope *scope);

#endif /* TIPPY_SCOPE_H */
