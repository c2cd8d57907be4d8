/*
 * guard.h
 *	  Refuse the statements that would break a view.
 */
#ifndef TIPPY_VIEW_GUARD_H
#define TIPPY_VIEW_GUARD_H

#include "nodes/pg_list.h"

extern void tippy_view_guard_init(void);

/* Call these around a schema change.  The first returns the views that lack a right already, which excuses them. */
extern List *tippy_view_guard_before(Node *statement);
extern void tippy_view_guard_after(Node *statement, List *unfit);

/* Such a copy grants privileges last, and drops a view's index before the view. */
extern bool tippy_view_schema_is_being_copied(void);

#endif /* TIPPY_VIEW_GUARD_H */
