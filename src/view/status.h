/*
 * status.h
 *	  How the views are doing on this node.
 */
#ifndef TIPPY_VIEW_STATUS_H
#define TIPPY_VIEW_STATUS_H

#include "view/shared.h"

/* Its "view" is invalid if no worker has taken it up.  Only the owner gets the error's text, which can quote a row. */
extern TippyViewStatus tippy_view_status(Oid view);

/* Has it been filled, as the active snapshot sees it, since it was created or last refreshed? */
extern bool tippy_view_was_built(Oid view);

#endif /* TIPPY_VIEW_STATUS_H */
